"""The mitmproxy engine, for one caller."""

from weakref import WeakSet

from sidecar.engines.mitm.http1_client import Http1ClientConnection
from sidecar.engines.mitm.http2_client import ClientChannel, Http2ClientConnection
from sidecar.engines.mitm.upstreams import Http1Upstreams, Http2Upstreams
from sidecar.entry import Entry
from sidecar.gate.phases import Gate
from sidecar.stream import Stream

type _Connection = Http1ClientConnection | Http2ClientConnection


class MitmproxyEngine:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        # Apart, so that gRPC is never put on a connection that was not offered HTTP/2.
        self._for_http1 = Http1Upstreams(gate)
        self._for_http2 = Http2Upstreams(gate)
        self._connections: WeakSet[_Connection] = WeakSet()
        self._unread: set[ClientChannel] = set()

    def serve(self, stream: Stream, entry: Entry, http2: bool) -> None:
        connection: _Connection = (
            Http2ClientConnection(self._gate, self._for_http2, stream, entry, self._unread)
            if http2
            else Http1ClientConnection(self._gate, self._for_http1, stream, entry)
        )
        self._connections.add(connection)
        stream.attach(connection)

    def tick(self) -> None:
        self._for_http1.tick()
        self._for_http2.tick()
        for connection in list(self._connections):
            if not connection.closed:
                connection.tick()

    def reset(self) -> None:
        self._for_http1.reset()
        self._for_http2.reset()
