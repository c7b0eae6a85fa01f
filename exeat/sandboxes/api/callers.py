"""Who is calling the manager: the kernel says so on its Unix socket, and the broker on TCP."""

import os
import socket
import struct
import time
from collections import Counter
from dataclasses import replace
from weakref import WeakSet

from aiohttp import web

from broker.remote.line import Denied
from exeat.fleet.link import line_to
from exeat.office.tokens import digest
from exeat.sandboxes.api import vouching
from exeat.sandboxes.api.keeper import Keeper
from exeat.sandboxes.api.vouching import Caller, Shown
from exeat.service.errors import Forbidden, TooMany, Unauthenticated, Unavailable
from exeat.service.principal import ANONYMOUS, Principal, owner

REMEMBERED = 5  # seconds for which the broker is not asked about a credential again
MAX_FAILURES = 20  # from one address in one window, which is less than the broker allows this host
WINDOW = 60
MAX_KNOWN = 10_000


class Neighbours:
    """The manager's own user may do everything, as it could to the files."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._owner = owner(keeper.station.config)
        self._admitted: WeakSet[object] = WeakSet()

    async def __call__(self, request: web.Request) -> Principal:
        if request.task not in self._admitted:  # the task is the connection's
            assert request.transport
            require_neighbour(request.transport.get_extra_info("socket"))
            self._admitted.add(request.task)
        station = self._keeper.station
        await self._keeper.currency.catch_up(station)
        if self._owner.config is not station.config:
            self._owner = replace(self._owner, config=station.config)
        return self._owner


def require_neighbour(connection: socket.socket) -> None:
    """No sandbox sees the socket. It has this user's id, so its network must tell it apart."""
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    pid, user, _ = struct.unpack("iII", peer)
    if user != os.geteuid():
        raise Forbidden("this manager is another user's", "set an EXEAT_HOME of your own")
    try:
        is_here = os.readlink(f"/proc/{pid}/ns/net") == os.readlink("/proc/self/ns/net")
    except OSError:
        is_here = False
    if not is_here:
        reason = "the manager's socket is not for a process in a sandbox or a container"
        raise Forbidden(reason, "from there, use sandboxes.listen and a token")


class Strangers:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._known: dict[str, tuple[float, Caller]] = {}
        self._window = 0
        self._failures: Counter[str | None] = Counter()

    async def __call__(self, request: web.Request) -> Principal:
        if (header := request.headers.get("Authorization")) is None:
            return ANONYMOUS
        scheme, _, token = header.partition(" ")
        if scheme.lower() != "bearer" or not token.isascii():
            raise Unauthenticated("only a token is taken", "send Authorization: Bearer TOKEN")
        key, now, station = digest(token := token.strip()), time.monotonic(), self._keeper.station
        until, caller = self._known.get(key, (0, None))
        if caller is None or now > until:
            if (window := int(now // WINDOW)) != self._window:
                self._window, self._failures = window, Counter()
            if caller is None and self._failures[request.remote] >= MAX_FAILURES:
                raise TooMany("too many tokens from this address were refused", "wait a minute")
            caller = await self._ask(token)
            self._known.pop(key, None)
            if caller is None:
                self._failures[request.remote] += 1
                raise Unauthenticated("the broker does not take this token", "sign in again")
            self._known[key] = now + REMEMBERED, caller
            if len(self._known) > MAX_KNOWN:
                del self._known[next(iter(self._known))]
        await self._keeper.currency.catch_up(station)
        return caller.principal(station.config)

    async def _ask(self, token: str) -> Caller | None:
        line = line_to(self._keeper.station.config)
        try:
            found = await line.ask("POST", vouching.PATH, list[Caller], Shown(credential=token))
        except Denied as denied:
            raise Unavailable(f"the broker would not check the token: {denied.reason}") from None
        return found[0] if found else None
