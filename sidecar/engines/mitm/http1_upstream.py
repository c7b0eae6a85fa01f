"""The upstream's end over HTTP/1: one connection, carrying one request at a time."""

import asyncio

from mitmproxy.proxy.layers.http import _events as http
from mitmproxy.proxy.layers.http._base import HttpEvent

from policies.errors import Code, Refusal
from sidecar.engines.http1.wire import USUALLY_BODILESS, chunk
from sidecar.engines.mitm.checks import TooLarge, Unfit
from sidecar.engines.mitm.http1 import CHUNKED, STREAM, ClientLayer, checked, persistent
from sidecar.engines.mitm.layers import guarded, new_request
from sidecar.engines.pool import Pool
from sidecar.gate.ends import Route
from sidecar.gate.exchange import Exchange
from sidecar.gate.messages import End, Outgoing, ReplyHead
from sidecar.gate.replies import MAX_REPLY_HEAD, head_too_large
from sidecar.stream import Stream


def closed_early() -> Refusal:
    return Refusal(Code.UPSTREAM_CLOSED, "the upstream closed before its reply was whole")


class Http1Upstream(asyncio.Protocol):
    def __init__(
        self,
        pool: "Pool[Http1Upstream]",
        route: Route,
        stream: Stream,
        address: str,
        *,
        trailers: bool,
    ) -> None:
        """`trailers`: whether the client's end can pass a reply's on. If not, they are refused."""
        self.stream = stream
        self.address = address
        self.pause = stream.pause
        self._pool = pool
        self._route = route
        self._layer = ClientLayer(MAX_REPLY_HEAD, trailers)
        self._exchange: Exchange | None = None
        self._requests = 0
        self._chunked = self._sent = self._heard = self._upgraded = False
        stream.attach(self)

    # The exchange's calls.

    @guarded
    def begin(self, exchange: Exchange, request: Outgoing, data: bytes, end: End) -> None:
        self._requests += 1
        self._exchange, self._heard = exchange, False
        if self.stream.is_closing():
            raise closed_early()
        self._chunked = request.length is None
        fields = [*request.headers, CHUNKED] if self._chunked else request.headers
        self._has_body = request.length != 0
        self._closing = self._has_body and request.method in USUALLY_BODILESS
        if self._closing:
            fields = [*fields, (b"Connection", b"close")]
        head = new_request(b"HTTP/1.1", request.method, b"", b"", request.target, fields)
        self._layer.restart()
        self._write([http.RequestHeaders(STREAM, head, False)], data, end)

    @guarded
    def send(self, data: bytes, end: End) -> None:
        self._write([], data, end)

    def abort(self) -> None:
        self._exchange = None
        if self._upgraded:
            self.stream.close()  # a WebSocket's last frames may still be on their way out
        else:
            self.stream.abort()

    # The stream's calls.

    @guarded
    def data_received(self, data: bytes) -> None:
        self._heard = True
        if self._exchange is None:
            self._retire()  # unasked for, so it would be taken for the next reply
        elif self._upgraded:
            self._exchange.reply(None, data, None)
        else:
            try:
                self._report(*self._layer.read(data))
            except TooLarge:
                raise head_too_large() from None
            except Unfit as unfit:
                raise unfit.of_reply() from None

    @guarded
    def eof_received(self) -> None:
        try:
            # RFC 9112 section 6.3: only a reply with no framing of its own may end like this.
            whole = self._exchange and (self._upgraded or self._layer.read(None)[2] is not None)
        except Unfit:
            whole = False
        if not whole:
            raise closed_early()
        self._finish(None, b"", (), reusable=False)

    def connection_lost(self, exc: Exception | None) -> None:
        self.fail(closed_early())

    def pause_writing(self) -> None:
        if self._exchange:
            self._exchange.upstream_blocked(True)

    def resume_writing(self) -> None:
        if self._exchange:
            self._exchange.upstream_blocked(False)

    # Writing and reading.

    def _write(self, parts: list[HttpEvent], data: bytes, end: End) -> None:
        self._sent = end is not None
        if data:  # an empty chunk would end the body
            parts.append(http.RequestData(STREAM, data))
        last = chunk(b"", end) if self._chunked else b""  # the layer has no event for trailers
        if out := self._layer.render(*parts) + last:
            self.stream.write(out)

    def _report(self, heads: list[HttpEvent], data: bytes, end: End) -> None:
        final = None
        for event in heads:
            assert isinstance(event, http.ResponseHeaders)
            reply = event.response.data
            head = ReplyHead(reply.status_code, reply.reason, checked(reply.headers.fields))
            if head.status >= 200 or head.status == 101:
                final = head
            elif self._exchange:
                self._exchange.reply(head, b"", None)
        if final and final.status == 101:
            self._upgraded, data, end = True, self._layer.take_rest(), None
        if end is not None:
            response = self._layer.response
            assert response
            reusable = self._sent and persistent(response) and not self._layer.buf
            if self._has_body and (self._closing or response.status_code >= 300):
                reusable = False  # a server may turn a request down without reading its body
            self._finish(final, data, end, reusable)
        elif self._exchange and (final or data):
            self._exchange.reply(final, data, None)

    # Endings.

    def _finish(self, head: ReplyHead | None, data: bytes, end: End, reusable: bool) -> None:
        exchange, self._exchange = self._exchange, None
        if exchange:
            exchange.reply(head, data, end)
        if self._requests == 1:
            self._pool.remember_session(self._route, self.stream)
        if reusable and not (self.stream.blocked or self.stream.is_closing()):
            self._pool.put(self._route, self)
        else:
            self.stream.close()

    def fail(self, refusal: Refusal) -> None:
        exchange, self._exchange = self._exchange, None
        self._retire()
        if exchange:
            exchange.upstream_lost(refusal, stale=self._requests > 1 and not self._heard)

    def _retire(self) -> None:
        self._pool.discard(self._route, self)
        self.stream.close()
