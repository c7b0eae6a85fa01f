"""A small HTTPS site on loopback that remembers what reached it."""

import json
import ssl
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

ARCHIVE_BYTES = 400_000


class Visit(NamedTuple):
    method: str
    path: str
    authorization: str
    recorded: int
    """How many allowed requests the audit log held as this one arrived."""


class Site(ThreadingHTTPServer):
    def __init__(self, host: str, tls: ssl.SSLContext, count_recorded: Callable[[], int]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.host = host
        self.port = self.server_address[1]
        self.visits: list[Visit] = []
        self.count_recorded = count_recorded
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    @property
    def authority(self) -> str:
        return f"{self.host}:{self.port}"

    def handle_error(self, request: Any, client_address: Any) -> None:
        """The sidecar hangs up on a download that is over budget, as it should."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Site

    def do_GET(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "")
        self.server.visits.append(
            Visit(self.command, self.path, token, self.server.count_recorded())
        )
        if self.path.endswith("/archive"):
            body = bytes(ARCHIVE_BYTES)
        else:
            body = json.dumps({"you_sent": token} if self.path.endswith("/echo") else {}).encode()
        self.send_response(200 if self.command == "GET" else 201)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """The demo tells the story itself."""
