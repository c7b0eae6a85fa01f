"""One caller's upstream connections, for its HTTP/1 clients and for its HTTP/2 clients."""

import asyncio
from collections.abc import Hashable

from policies.errors import Code, Refusal
from sidecar.engines.mitm.http1_upstream import Http1Upstream
from sidecar.engines.mitm.http2_upstream import Http2Upstream, UpstreamChannel
from sidecar.engines.pool import IDLE_SECONDS, MAX_IDLE, Pool
from sidecar.gate.ends import Route, Upstream
from sidecar.gate.phases import Gate


class Http1Upstreams:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._pool: Pool[Http1Upstream] = Pool(gate.dialler)

    def reuse(self, route: Route, repeatable: bool) -> Upstream | None:
        return self._pool.take(route, repeatable)

    async def connect(self, route: Route) -> Upstream:
        pool = self._pool
        return Http1Upstream(pool, route, *await pool.dial(route, ["http/1.1"]), trailers=False)

    def tick(self) -> None:
        self._pool.tick()

    def reset(self) -> None:
        self._pool.close()
        self._pool = Pool(self._gate.dialler)


class Http2Upstreams(Http1Upstreams):
    """Over TLS the upstream chooses. Without it, HTTP/2 is taken on the client's word."""

    def __init__(self, gate: Gate) -> None:
        super().__init__(gate)
        self._shared: dict[Hashable, list[Http2Upstream]] = {}
        self._dialling: dict[Hashable, asyncio.Future[bool]] = {}  # whether it gave one to share

    def reuse(self, route: Route, repeatable: bool) -> Upstream | None:
        return self._share(route) or super().reuse(route, repeatable)

    async def connect(self, route: Route) -> Upstream:
        """Requests that come together wait for one connection, and do not each dial their own."""
        key = route.key
        while not (channel := self._share(route)):
            if key not in self._dialling:
                return await self._dial_for_all(route)
            if not await asyncio.shield(self._dialling[key]):
                return await self._dial(route)
        return channel

    def tick(self) -> None:
        super().tick()
        idle = 0
        for key, connections in list(self._shared.items()):
            for connection in connections:
                if not connection.busy:
                    idle += 1
                    connection.idle_seconds += 1
                    if connection.idle_seconds > IDLE_SECONDS or idle > MAX_IDLE:
                        connection.retire()
            connections[:] = [each for each in connections if not each.closed]
            if not connections:
                del self._shared[key]

    def reset(self) -> None:
        super().reset()
        shared, self._shared = self._shared, {}
        for connections in shared.values():
            for connection in connections:
                connection.retire()

    def _share(self, route: Route) -> UpstreamChannel | None:
        for connection in self._shared.get(route.key, ()):
            if connection.address in route.addresses and (channel := connection.promise()):
                return channel
        return None

    async def _dial_for_all(self, route: Route) -> Upstream:
        outcome = self._dialling[route.key] = asyncio.get_running_loop().create_future()
        upstream = None
        try:
            upstream = await self._dial(route)
            return upstream
        finally:
            del self._dialling[route.key]
            outcome.set_result(isinstance(upstream, UpstreamChannel))

    async def _dial(self, route: Route) -> Upstream:
        pool = self._pool
        stream, address = await pool.dial(route, ["h2", "http/1.1"])
        if route.tls and not (stream.tls and stream.tls.selected_alpn_protocol() == "h2"):
            return Http1Upstream(pool, route, stream, address, trailers=True)
        connection = Http2Upstream(stream, address, route.tls)
        try:
            channel = await self._first_channel(connection)
        except BaseException:
            stream.abort()
            raise
        pool.remember_session(route, stream)
        if pool is self._pool:
            self._shared.setdefault(route.key, []).append(connection)
        else:
            connection.retire()  # it was verified under the configuration before a reload
        return channel

    async def _first_channel(self, connection: Http2Upstream) -> UpstreamChannel:
        """Waits for the upstream's settings, which say how many streams it will take."""
        try:
            async with asyncio.timeout(self._gate.limits.connect_timeout):
                refusal = await connection.greeting
        except TimeoutError:
            refusal = Refusal(Code.UPSTREAM_TIMEOUT, "the upstream did not begin HTTP/2 in time")
        if not refusal and (channel := connection.promise()):
            return channel
        raise refusal or Refusal(Code.UPSTREAM_CLOSED, "the upstream is taking no requests")
