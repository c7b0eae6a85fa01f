"""The upstream's end over HTTP/2: one connection, shared by a caller's requests to one host."""

import asyncio
from weakref import WeakSet

from h2.errors import ErrorCodes
from mitmproxy.proxy.layers.http import _events as http

from policies.errors import Code, Refusal
from sidecar.engines.mitm.checks import (
    TooLarge,
    Unfit,
    check_http2_fields,
    declared_length,
    http2_reply,
)
from sidecar.engines.mitm.http1_upstream import closed_early
from sidecar.engines.mitm.http2 import MAX_STREAMS, ClientLayer, Part
from sidecar.engines.mitm.layers import guarded, new_request
from sidecar.engines.mitm.multiplex import Channel, Multiplexer, lowered
from sidecar.gate.exchange import Exchange
from sidecar.gate.messages import End, Outgoing, ReplyHead
from sidecar.gate.replies import MAX_REPLY_HEAD, head_too_large
from sidecar.stream import Stream

LAST_STREAM = 2**30  # well short of the last id there is


class Http2Upstream(Multiplexer["UpstreamChannel"]):
    BODY_EVENTS = (http.RequestData, http.RequestTrailers, http.RequestEndOfMessage)

    def __init__(self, stream: Stream, address: str, tls: bool) -> None:
        super().__init__(stream, ClientLayer(MAX_REPLY_HEAD))
        self.address = address
        self.scheme = b"https" if tls else b"http"
        self.idle_seconds = 0
        self.greeting: asyncio.Future[Refusal | None] = asyncio.get_running_loop().create_future()
        self._promised: WeakSet[UpstreamChannel] = WeakSet()  # one may be dropped unused
        self._retiring = False
        stream.attach(self)

    @property
    def busy(self) -> bool:
        return bool(self.channels or self._promised)

    def promise(self) -> "UpstreamChannel | None":
        """A place for one more stream, if there is room."""
        if self._retiring or not self._has_room(len(self._promised)):
            return None
        self.idle_seconds = 0
        self._promised.add(channel := UpstreamChannel(self))
        return channel

    def admit(self, channel: "UpstreamChannel") -> bool:
        """Number a stream that is about to begin, unless the upstream has since withdrawn."""
        self._promised.discard(channel)
        if not self._has_room(0):
            return False
        channel.number = self._frames.get_next_available_stream_id()
        self.channels[channel.number] = channel
        self._retiring |= channel.number > LAST_STREAM
        return True

    def dismiss(self, channel: "UpstreamChannel") -> None:
        self._promised.discard(channel)
        self.release(channel, ErrorCodes.CANCEL)
        if self._retiring:
            self.retire()

    def retire(self) -> None:
        """Take no more streams, and close after the last."""
        self._retiring = True
        if not self.busy:
            self.shut(ErrorCodes.NO_ERROR)
            self.stream.close()

    def dispatch(self, parts: dict[int, Part]) -> None:
        if self._layer.greeted and not self.greeting.done():
            self.greeting.set_result(None)
        for number, part in parts.items():
            if channel := self.channels.get(number):
                channel.receive(part)
        if (last := self._frames.last_stream) is not None:
            for channel in [each for number, each in self.channels.items() if number > last]:
                channel.decline()
            self.retire()

    def refusal_for(self, unfit: Unfit) -> Refusal:
        if not self._layer.greeted:
            return _no_http2()
        return head_too_large() if isinstance(unfit, TooLarge) else unfit.of_reply()

    def fail(self, refusal: Refusal) -> None:
        lost = refusal.code is Code.UPSTREAM_CLOSED
        channels = self.shut(ErrorCodes.NO_ERROR if lost else ErrorCodes.PROTOCOL_ERROR)
        self.stream.close()
        if not self.greeting.done():
            self.greeting.set_result(_no_http2() if lost else refusal)
        for channel in channels:
            own = Refusal(refusal.code, refusal.reason, refusal.hint)  # each gets its decision's id
            channel.fail(own, stale=lost and channel.number > 1)

    def eof_received(self) -> None:
        self.fail(closed_early())

    def connection_lost(self, exc: Exception | None) -> None:
        self.fail(closed_early())

    def _has_room(self, promised: int) -> bool:
        limit = min(MAX_STREAMS, self._frames.remote_settings.max_concurrent_streams)
        going = self.closed or self._frames.last_stream is not None
        return not going and len(self.channels) + promised < limit


class UpstreamChannel(Channel):
    def __init__(self, connection: Http2Upstream) -> None:
        super().__init__(connection, 0)  # it is numbered when it begins
        self.address = connection.address
        self.declined = False  # the upstream has said that it did nothing with the request
        self._connection = connection
        self._exchange: Exchange | None = None
        self._heard = self._to_head = False
        self._owed: int | None = None  # of the length that the reply declared

    # The exchange's calls.

    @guarded
    def begin(self, exchange: Exchange, request: Outgoing, data: bytes, end: End) -> None:
        self._exchange, self._to_head = exchange, request.method == b"HEAD"
        connection = self._connection
        (_, host), *fields = lowered(request.headers)
        head = new_request(
            b"HTTP/2.0", request.method, connection.scheme, host, request.target, fields
        )
        if connection.admit(self):
            event = http.RequestHeaders(self.number, head, not (data or end or end is None))
            connection.write(self, event, data, end)
        else:
            self.decline()

    def send(self, data: bytes, end: End) -> None:
        self._connection.write(self, None, data, end)

    def abort(self) -> None:
        self._leave()

    # The connection's calls.

    @guarded
    def receive(self, part: Part) -> None:
        try:
            self._report(part)
        except Unfit as unfit:
            raise unfit.of_reply() from None
        if part.reset == ErrorCodes.REFUSED_STREAM:
            self.decline()
        elif part.reset is not None:
            why = part.reset.name if isinstance(part.reset, ErrorCodes) else "an unknown code"
            self.fail(Refusal(Code.UPSTREAM_CLOSED, f"the upstream reset the stream with {why}"))

    def on_blocked(self) -> None:
        if self._exchange:
            self._exchange.upstream_blocked(self.blocked)

    def decline(self) -> None:
        self.declined = not self._heard
        reason = "the upstream did not take the request"
        self.fail(Refusal(Code.UPSTREAM_CLOSED, reason, "send it again"), stale=True)

    def fail(self, refusal: Refusal, stale: bool = False) -> None:
        if exchange := self._leave():
            exchange.upstream_lost(refusal, stale=stale and not self._heard)

    # Reading.

    def _report(self, part: Part) -> None:
        final: ReplyHead | None = None
        for block in part.heads:
            self._heard = True
            head = http2_reply(block)
            if head.status >= 200:
                final, length = head, declared_length(head.headers)
                self._owed = None if self._to_head or head.status in (204, 304) else length
            elif self._exchange:
                self._exchange.reply(head, b"", None)

        data, end = b"".join(part.body), part.end
        if self._owed is not None:
            self._owed -= len(data)
        if end is not None:
            check_http2_fields(end)
            if self._owed:  # h2 sees this only when the stream's last frame is DATA
                raise closed_early()
        exchange = self._exchange if end is None else self._leave()
        if exchange and (final or data or end is not None):
            exchange.reply(final, data, end)

    def _leave(self) -> Exchange | None:
        exchange, self._exchange = self._exchange, None
        self._connection.dismiss(self)
        return exchange


def _no_http2() -> Refusal:
    return Refusal(
        Code.UPSTREAM_PROTOCOL, "the upstream did not answer in HTTP/2", "use HTTP/1.1 for it"
    )
