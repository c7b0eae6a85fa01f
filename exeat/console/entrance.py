"""The way into a local console: a link that works once, and a host name of the console's own.

A browser sends a host's cookies to every port of it, so on 127.0.0.1 any other local server that
its user visits would be given the sign-in. Under `.localhost`, a random name is this one's alone.
"""

import errno
import hmac
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from exeat.office.tokens import digest
from exeat.service.errors import Unauthenticated
from exeat.service.service import Service
from policies.errors import ExeatError

LIFE = 900


class Entrance:
    """Use it on the event loop, where nothing comes between a check and `spend`."""

    def __init__(self, service: Service) -> None:
        self.host: str | None = f"exeat-{secrets.token_hex(8)}.localhost"
        self._service = service
        self._key, self._until = "", 0.0

    def link(self) -> str:
        """It ends the one before."""
        key = secrets.token_urlsafe(32)
        self._key, self._until = digest(key), time.time() + LIFE
        return f"{self._service.url}/sign-in/link?key={key}"

    def check(self, key: str) -> None:
        if not hmac.compare_digest(digest(key), self._key) or time.time() > self._until:
            raise Unauthenticated("this link has been used, or has expired")

    def spend(self) -> None:
        self._key = ""


@contextmanager
def holding_ipv6(port: int) -> Iterator[None]:
    """A browser tries ::1 first for a name under `.localhost`, and would take the link there.

    Bound and not listening, the port is nobody else's, and the browser goes on to 127.0.0.1.
    """
    with ExitStack() as held:
        try:
            held.enter_context(socket.socket(socket.AF_INET6)).bind(("::1", port))
        except OSError as error:
            if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):  # no IPv6 here
                reason = f"another program has [::1]:{port}, where a browser would look first"
                raise ExeatError(reason, "choose another port with --port") from None
        yield
