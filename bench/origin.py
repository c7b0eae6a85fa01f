"""nginx, as the upstream. It answers 200 only to the real token, so a 200 proves the swap."""

import random
import secrets
from pathlib import Path

from bench.certificates import Authority
from bench.processes import Process, free_port, listening, program

HOST = "localhost"  # the one name that every program here resolves without DNS
BASE = "/repos/acme/app"
REPLY_SIZE = 1024

_CONFIG = """\
daemon off;
master_process off;
pid nginx.pid;
error_log stderr;
events {{ worker_connections 2048; }}
http {{
    access_log off;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    uwsgi_temp_path temp;
    scgi_temp_path temp;
    client_max_body_size 0;
    keepalive_requests 10000000;
    keepalive_timeout 600s;
    default_type application/octet-stream;
    server {{
        listen 127.0.0.1:{port} ssl http2 backlog=1024;
        listen 127.0.0.1:{tunnel_port} ssl;
        ssl_certificate server.pem;
        ssl_certificate_key server.pem;
        ssl_protocols TLSv1.3;
        if ($http_authorization != "Bearer {token}") {{ return 401; }}
        location {base}/issues/ {{ default_type application/json; return 200 '{reply}'; }}
        location {base}/releases/ {{ alias ./; }}
        location {base}/uploads/ {{
            proxy_request_buffering off;
            proxy_pass http://127.0.0.1:{sink_port};
        }}
    }}
}}
"""


def new_token() -> str:
    return f"ghp_{secrets.token_hex(18)}"


class Origin:
    def __init__(self, folder: Path, sink_port: int) -> None:
        self._folder = folder
        self.port, self.tunnel_port = free_port(), free_port()
        self.token = new_token()
        authority = Authority("bench origin")
        self.ca_file = folder / "ca.pem"
        self.ca_file.write_bytes(authority.certificate)
        (folder / "server.pem").write_bytes(authority.issue(HOST))
        words = "Steps to reproduce: open the page, then sign in. " * 30
        config = _CONFIG.format(
            port=self.port,
            tunnel_port=self.tunnel_port,
            sink_port=sink_port,
            token=self.token,
            base=BASE,
            reply=f'{{"body": "{words}'[: REPLY_SIZE - 2] + '"}',
        )
        (folder / "nginx.conf").write_text(config)
        command = [program("nginx"), "-p", f"{folder}/", "-c", "nginx.conf", "-e", "stderr"]
        self.process = Process(command, folder, lambda: listening(self.port), unprivileged=True)

    def url(self, path: str, tunnel: bool = False) -> str:
        return f"https://{HOST}:{self.tunnel_port if tunnel else self.port}{BASE}/{path}"

    def release(self, size: int) -> Path:
        """A file under releases/: noise, as an archive is, with the real token at its end."""
        path = self._folder / f"{size}.bin"
        if not path.exists():
            noise, echo = random.Random(0).randbytes(2**20), f" {self.token}\n".encode()
            with path.open("wb") as file:
                while left := size - len(echo) - file.tell():
                    file.write(noise[:left])
                file.write(echo)
            path.chmod(0o644)
        return path
