"""The way into a local console: a link that works once, and a host name of the console's own.

A browser sends a host's cookies to every port of it, so on 127.0.0.1 any other local server that
its user visits would be given the sign-in. Under `.localhost`, a random name is this one's alone.
"""

import hmac
import ipaddress
import secrets
import time

from exeat.office.tokens import digest
from exeat.service.errors import Forbidden, Unauthenticated
from exeat.service.service import Service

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

    def check_host(self, host: str) -> None:
        """Another site's name that has been pointed at loopback (DNS rebinding) gets nothing."""
        try:
            own = ipaddress.ip_address(host).is_loopback
        except ValueError:
            own = host in ("localhost", self.host)
        if not own:
            raise Forbidden("this console does not go by that name", "use the link that it printed")
