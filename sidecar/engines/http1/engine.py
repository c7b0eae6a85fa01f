"""The HTTP/1.1 engine, for one caller."""

from sidecar.engines.http1.client import ClientConnection
from sidecar.engines.http1.upstream import UpstreamConnection
from sidecar.engines.pool import Pool
from sidecar.entry import Entry
from sidecar.gate.ends import Route
from sidecar.gate.phases import Gate
from sidecar.stream import Stream


class Http1Engine:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._pool: Pool[UpstreamConnection] = Pool(gate.dialler)

    def serve(self, stream: Stream, entry: Entry, http2: bool) -> None:
        assert not http2
        stream.attach(ClientConnection(self._gate, self, stream, entry))

    def tick(self) -> None:
        self._pool.tick()

    def reset(self) -> None:
        self._pool.close()
        self._pool = Pool(self._gate.dialler)

    def reuse(self, route: Route, repeatable: bool) -> UpstreamConnection | None:
        return self._pool.take(route, repeatable)

    async def connect(self, route: Route) -> UpstreamConnection:
        pool = self._pool
        return UpstreamConnection(pool, route, *await pool.dial(route, ["http/1.1"]))
