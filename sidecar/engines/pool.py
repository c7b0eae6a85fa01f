"""One caller's idle upstream connections, and the TLS sessions with which to open more."""

import ssl
import time
from collections.abc import Hashable, Sequence
from typing import Protocol

from sidecar.dialler import Dialler
from sidecar.gate.ends import Route
from sidecar.stream import Stream

MAX_IDLE = 512
MAX_SESSIONS = 256
IDLE_SECONDS = 60
FRESH_SECONDS = 1  # no server closes an idle connection this soon without saying that it will


class Pooled(Protocol):
    address: str
    stream: Stream


class Pool[T: Pooled]:
    """A reload makes a new pool, so nothing verified under one `upstream` serves another."""

    def __init__(self, dialler: Dialler) -> None:
        self.dialler = dialler
        self._idle: dict[Hashable, dict[T, float]] = {}
        self._count = 0
        self._sessions: dict[Hashable, ssl.SSLSession] = {}
        self._closed = False

    async def dial(self, route: Route, alpn: Sequence[str]) -> tuple[Stream, str]:
        return await self.dialler.dial(route, alpn, self._sessions.get(route.key))

    def remember_session(self, route: Route, stream: Stream) -> None:
        """Call this after a reply: TLS 1.3 sends its tickets after the handshake."""
        if stream.tls and (session := stream.tls.session):
            if len(self._sessions) >= MAX_SESSIONS:
                self._sessions.clear()
            self._sessions[route.key] = session

    def take(self, route: Route, repeatable: bool) -> T | None:
        """The connection that was used last, if it leads to an address that the route permits."""
        if idle := self._idle.get(route.key):
            connection, since = idle.popitem()
            self._count -= 1
            fresh = repeatable or time.monotonic() - since < FRESH_SECONDS
            if fresh and connection.address in route.addresses:
                return connection
            connection.stream.close()
        return None

    def put(self, route: Route, connection: T) -> None:
        if self._closed or self._count >= MAX_IDLE:
            connection.stream.close()
        else:
            self._idle.setdefault(route.key, {})[connection] = time.monotonic()
            self._count += 1

    def discard(self, route: Route, connection: T) -> None:
        if self._idle.get(route.key, {}).pop(connection, None) is not None:
            self._count -= 1

    def tick(self) -> None:
        self._close_older_than(time.monotonic() - IDLE_SECONDS)

    def close(self) -> None:
        self._closed = True
        self._close_older_than(float("inf"))

    def _close_older_than(self, moment: float) -> None:
        for key, idle in list(self._idle.items()):
            for connection in [each for each, since in idle.items() if since < moment]:
                del idle[connection]
                self._count -= 1
                connection.stream.close()
            if not idle:
                del self._idle[key]
