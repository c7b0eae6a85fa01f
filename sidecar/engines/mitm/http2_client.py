"""The sandbox's end over HTTP/2: each stream is a request, and is judged by itself."""

from h2.errors import ErrorCodes
from mitmproxy.proxy.layers.http import _events as http

from policies.errors import Refusal
from sidecar.engines.mitm.checks import TooLarge, Unfit, check_http2_fields, http2_request
from sidecar.engines.mitm.grpc import grpc_refusal
from sidecar.engines.mitm.http2 import Part, ServerLayer
from sidecar.engines.mitm.http2_upstream import UpstreamChannel
from sidecar.engines.mitm.layers import guarded, new_response
from sidecar.engines.mitm.multiplex import Channel, Multiplexer, lowered
from sidecar.entry import Entry
from sidecar.gate.ends import Route, Upstream, Upstreams
from sidecar.gate.exchange import Exchange
from sidecar.gate.messages import End, Headers, ReplyHead, RequestHead, refusal_reply
from sidecar.gate.parse import headers_too_large
from sidecar.gate.phases import Gate, too_many
from sidecar.gate.records import as_refusal
from sidecar.stream import Stream

MAX_RESETS = 1000  # at once, on one connection; changes of settings count too
RESETS_A_SECOND = 200
DISCARD_SECONDS = 5  # of an upload that has had its answer: some clients read only after sending


class Http2ClientConnection(Multiplexer["ClientChannel"]):
    BODY_EVENTS = (http.ResponseData, http.ResponseTrailers, http.ResponseEndOfMessage)

    def __init__(
        self,
        gate: Gate,
        upstreams: Upstreams,
        stream: Stream,
        entry: Entry,
        unread: "set[ClientChannel]",
    ) -> None:
        super().__init__(stream, ServerLayer(gate.limits.header_bytes))
        self.gate = gate
        self.upstreams = upstreams
        self.entry = entry
        self.unread = unread  # the caller's replies that have ended, but wait here to be taken
        self._frames.resets_left = MAX_RESETS
        self._last_received = self._stuck_seconds = 0

    def dispatch(self, parts: dict[int, Part]) -> None:
        for number, part in parts.items():
            if self.closed:
                break
            if part.heads:
                self.channels[number] = ClientChannel(self, number, part.heads[0])
            if channel := self.channels.get(number):
                channel.receive(part)

    def refusal_for(self, unfit: Unfit) -> Refusal:
        if isinstance(unfit, TooLarge):
            return headers_too_large(self.gate.limits.header_bytes)
        return unfit.of_request()

    def fail(self, refusal: Refusal) -> None:
        if not self.closed:
            self.gate.refuse(self.entry, refusal)
            for channel in self.shut(ErrorCodes.PROTOCOL_ERROR):
                channel.abandon(Refusal(refusal.code, refusal.reason, refusal.hint))
            self.stream.linger()

    def eof_received(self) -> None:
        self.connection_lost(None)
        self.stream.close()

    def connection_lost(self, exc: Exception | None) -> None:
        for channel in self.shut(ErrorCodes.NO_ERROR):
            channel.abandon()

    @guarded
    def tick(self) -> None:
        frames = self._frames
        frames.resets_left = min(MAX_RESETS, (frames.resets_left or 0) + RESETS_A_SECOND)
        for channel in list(self.channels.values()):
            channel.tick()
        unfinished = (frames.unfinished or not self._layer.greeted) and self._blocked_at is None
        stuck = unfinished and frames.received == self._last_received
        self._stuck_seconds = self._stuck_seconds + 1 if stuck else 0
        self._last_received = frames.received
        if self._stuck_seconds > self.gate.limits.header_timeout:
            raise Unfit("did not finish its head in time").of_request()


class ClientChannel(Channel):
    def __init__(self, connection: Http2ClientConnection, number: int, block: Headers) -> None:
        super().__init__(connection, number)
        self._connection = connection
        self._block = block
        self._exchange: Exchange | None = None
        self._upstream: Upstream | None = None
        self._read_whole = self._replied = False
        self._last_unsent = self._seconds = 0

    # The connection's calls.

    @guarded
    def receive(self, part: Part) -> None:
        if part.reset is not None:
            return self.abandon()
        data, end = b"".join(part.body), part.end
        self._read_whole = end is not None
        if self._replied:
            return self._close_if_done()
        try:
            check_http2_fields(end or ())
            if self._exchange:
                return self._exchange.request(data, end)
            return self._open(data, end)
        except Unfit as unfit:
            raise unfit.of_request() from None

    def on_blocked(self) -> None:
        if self._exchange:
            self._exchange.client_blocked(self.blocked)
        elif self._replied:
            self._close_if_done()

    def tick(self) -> None:
        """Until the reply has ended, it is the exchange that keeps time."""
        if self._replied:
            unsent = self._connection.unsent(self)
            self._seconds = self._seconds + 1 if unsent == self._last_unsent else 0
            self._last_unsent = unsent
            if self.blocked and self._seconds > self._connection.gate.limits.idle_timeout:
                self._close(ErrorCodes.CANCEL)
            elif not self.blocked and self._seconds > DISCARD_SECONDS:
                self._close(ErrorCodes.NO_ERROR)  # RFC 9113 section 8.1

    def abandon(self, refusal: Refusal | None = None) -> None:
        exchange = self._exchange
        self._close(ErrorCodes.CANCEL)
        if exchange and refusal:
            exchange.abort(refusal)
        elif exchange:
            exchange.client_closed()

    def fail(self, refusal: Refusal) -> None:
        if self._exchange:
            self._exchange.abort(refusal)
        elif self._replied:
            self.cut()
        else:
            fields = dict(self._block)
            known = RequestHead(fields.get(b":method", b"?"), fields.get(b":path", b""), [])
            refusal = self._connection.gate.refuse(self._connection.entry, refusal, known)
            self.send(*refusal_reply(refusal), ())

    # The exchange's calls.

    def send(self, head: ReplyHead | None, data: bytes, end: End) -> None:
        try:
            if self.number not in self._connection.channels:
                return
            if head and head.status >= 400 and any(n == b"Exeat-Denied" for n, _ in head.headers):
                self._refuse(head, data)
            elif not (head and head.status < 200 and self.blocked):  # no window holds a 1xx back
                self._write(head, data, end)
        except Exception as error:
            self.abandon(as_refusal(error))

    def cut(self) -> None:
        self._close(ErrorCodes.INTERNAL_ERROR)
        self._connection.flush()

    def reuse(self, route: Route, repeatable: bool) -> Upstream | None:
        self._upstream = self._connection.upstreams.reuse(route, repeatable)
        return self._upstream

    async def connect(self, route: Route) -> Upstream:
        self._upstream = None
        self._upstream = await self._connection.upstreams.connect(route)
        return self._upstream

    # Opening, answering and closing.

    def _open(self, data: bytes, end: End) -> None:
        gate, entry = self._connection.gate, self._connection.entry
        head = http2_request(self._block, entry.tls, streamed=bool(data or end or end is None))
        if len(self._connection.unread) >= gate.limits.connections:
            raise too_many(gate.limits.connections)
        self._exchange = Exchange(gate, entry, head, self, self)
        self._exchange.open(data, end)

    def _refuse(self, head: ReplyHead, body: bytes) -> None:
        if isinstance(self._upstream, UpstreamChannel) and self._upstream.declined:
            # RFC 9113 section 8.7: the client has the body, and now knows to send it again.
            self._close(ErrorCodes.REFUSED_STREAM)
        elif in_grpc := grpc_refusal(self._block, head, body):
            self._write(in_grpc, b"", ())
        else:
            self._write(head, b"" if (b":method", b"HEAD") in self._block else body, ())
        self._connection.flush()  # at shutdown, there is no next turn of the loop

    def _write(self, head: ReplyHead | None, data: bytes, end: End) -> None:
        event = None
        if head:
            response = new_response(b"HTTP/2.0", head.status, b"", lowered(head.headers))
            event = http.ResponseHeaders(self.number, response, not (data or end or end is None))
        if end is not None:
            self._exchange = self._upstream = None
            self._block = []  # a reply that is never read would keep it, outside any limit
        self._connection.write(self, event, data, end)
        if end is not None:
            self._replied = True
            self.pause(False)
            self._close_if_done()

    def _close_if_done(self) -> None:
        if self.blocked and self.number in self._connection.channels:
            self._connection.unread.add(self)
        elif self._read_whole:
            self._close(ErrorCodes.INTERNAL_ERROR)
        else:
            self._connection.unread.discard(self)

    def _close(self, code: ErrorCodes) -> None:
        self._exchange = self._upstream = None
        self._replied = True
        self._connection.unread.discard(self)
        self._connection.release(self, code)
