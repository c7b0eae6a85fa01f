"""A slow reader, and the server that reads uploads with it."""

import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

RATE = 250e6  # bytes a second
PIECE = 2**20


def read_slowly(read: Callable[[int], bytes], size: int) -> int:
    """Read up to `size` bytes, and return how many came.

    It first stalls for half as long as the reading takes: that is slower than any sender, so a
    proxy that does not push back has to keep what it is sent.
    """
    time.sleep(size / RATE / 2)
    began, received = time.monotonic(), 0
    while received < size and (piece := read(min(PIECE, size - received))):
        received += len(piece)
        time.sleep(max(0.0, began + received / RATE - time.monotonic()))
    return received


class Sink:
    """Answers 200 to a PUT of /…/SIZE that brings SIZE bytes."""

    def __init__(self) -> None:
        self._server = HTTPServer(("127.0.0.1", 0), _Upload)
        self.port = self._server.server_port
        Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def stop(self) -> None:
        self._server.shutdown()
        self._server.server_close()


class _Upload(BaseHTTPRequestHandler):
    timeout = 60

    def do_PUT(self) -> None:
        size = int(self.path.rpartition("/")[2])
        whole = read_slowly(self.rfile.read, size) == size
        self.send_response_only(200 if whole else 400)
        self.send_header("Content-Length", "0")
        self.end_headers()
