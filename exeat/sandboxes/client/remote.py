"""A manager on another machine."""

import os
import socket
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from exeat.sandboxes.client.pace import Pace
from policies.errors import ExeatError

TIMEOUT = 10  # seconds, to connect
_KEEP_ALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 6, "TCP_NODELAY": 1}


@dataclass(frozen=True)
class Remote:
    """A manager that listens on TCP.

    `token` is one of its broker's. By default it is EXEAT_TOKEN, the content of EXEAT_TOKEN_FILE,
    or what `exeat login` kept for EXEAT_BROKER. `ca_file` is by default EXEAT_MANAGER_CA.
    """

    url: str
    token: str | None = field(default=None, repr=False)
    ca_file: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            is_near = parts.hostname in ("localhost", "127.0.0.1", "::1")
            is_safe = parts.scheme == "https" or (parts.scheme == "http" and is_near)
            is_bare = self.url.rstrip("/") == f"{parts.scheme}://{parts.netloc}"
            is_plain = self.url.isascii() and self.url.isprintable() and "@" not in self.url
            if is_safe and is_bare and is_plain and parts.hostname and parts.port != 0:
                return
        except ValueError:
            pass
        raise ExeatError("that is not a manager's address", "write it like https://HOST:PORT")

    def __str__(self) -> str:
        return f"the manager at {self.url}"

    @property
    def address(self) -> str:
        return f"{self.url} {self._ca_file}"

    async def headers(self, pace: Pace) -> str:
        token = self.token or os.environ.get("EXEAT_TOKEN") or await pace.do(_kept_token)
        if not ((token := token.strip()).isascii() and token.isprintable()):
            raise ExeatError("the token holds characters that no token has", "copy it again")
        return f"Host: {urlsplit(self.url).netloc}\r\nAuthorization: Bearer {token}\r\n"

    def dial(self) -> socket.socket:
        parts, context = urlsplit(self.url), None
        if parts.scheme == "https":
            import ssl

            context = ssl.create_default_context(cafile=self._ca_file)
        port = parts.port or (443 if context else 80)
        connection = socket.create_connection((parts.hostname, port), TIMEOUT)
        # A command may be silent for hours, so only the kernel can tell that its host has gone.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        if context is None:
            return connection
        return context.wrap_socket(connection, server_hostname=parts.hostname)

    @property
    def _ca_file(self) -> str | os.PathLike[str] | None:
        return self.ca_file or os.environ.get("EXEAT_MANAGER_CA") or None


def _kept_token() -> str:
    if file := os.environ.get("EXEAT_TOKEN_FILE"):
        return Path(file).read_text("latin-1")
    from exeat.office import logins

    if (broker := os.environ.get("EXEAT_BROKER", "").rstrip("/")) and logins.read_login(broker):
        return logins.current_token(broker)
    hint = "set EXEAT_TOKEN, or set EXEAT_BROKER and run `exeat login`"
    raise ExeatError("there is no token to show the manager", hint)
