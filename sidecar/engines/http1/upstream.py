"""The upstream's end: one connection, carrying one request at a time."""

import asyncio

import httptools

from policies.errors import Code, Refusal
from sidecar.engines.http1.wire import CHUNKED, CLOSE, USUALLY_BODILESS, chunk
from sidecar.engines.pool import Pool
from sidecar.gate.ends import Route
from sidecar.gate.exchange import Exchange
from sidecar.gate.messages import End, Headers, Outgoing, ReplyHead
from sidecar.gate.replies import MAX_REPLY_HEAD, head_too_large
from sidecar.stream import Stream


class _Surplus(Exception):
    """More came than the one reply, or a body where there can be none."""


class UpstreamConnection(asyncio.Protocol):
    def __init__(
        self, pool: "Pool[UpstreamConnection]", route: Route, stream: Stream, address: str
    ) -> None:
        self.stream = stream
        self.address = address
        self.pause = stream.pause
        self._pool = pool
        self._route = route
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._exchange: Exchange | None = None
        self._requests = 0
        self._reason = b""
        self._fields: Headers = []
        self._head: ReplyHead | None = None  # parsed, and not yet reported
        self._body: list[bytes] = []
        self._complete = True
        stream.attach(self)

    # The exchange's calls.

    def begin(self, exchange: Exchange, request: Outgoing, data: bytes, end: End) -> None:
        self._requests += 1
        self._exchange = exchange
        self._to_head = request.method == b"HEAD"
        self._chunked = request.length is None
        self._has_body = request.length != 0
        self._closing = self._has_body and request.method in USUALLY_BODILESS
        self._sent = end is not None
        self._heard = self._complete = self._reusable = False
        self._final_fields: Headers | None = None
        self._unexplained = 0  # bytes since the parser last reported any
        if self.stream.is_closing():
            return self._lose()
        return self.stream.write(
            b"%b %b HTTP/1.1\r\n%b\r\n%b%b\r\n%b"
            % (
                request.method,
                request.target,
                request.block,
                CHUNKED if self._chunked else b"",
                CLOSE if self._closing else b"",
                chunk(data, end) if self._chunked else data,
            )
        )

    def send(self, data: bytes, end: End) -> None:
        self._sent = end is not None
        if out := chunk(data, end) if self._chunked else data:
            self.stream.write(out)

    def abort(self) -> None:
        upgraded, self._exchange = self._parser is None, None
        if upgraded:
            self.stream.close()  # a WebSocket's last frames may still be on their way out
        else:
            self.stream.abort()

    # The stream's calls.

    def data_received(self, data: bytes) -> None:
        exchange = self._exchange
        if exchange is None:
            return self._retire()  # unasked for, so it would be taken for the next reply
        if self._parser is None:
            return exchange.reply(None, data, None)
        self._heard = True
        self._unexplained += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._parser, self._reusable = None, False
            self._body.append(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            if not self._complete:
                return self._lose(
                    Refusal(Code.UPSTREAM_PROTOCOL, f"the reply is not HTTP: {error}")
                )
            self._reusable = False
        if self._head or self._body or self._complete:
            self._report(exchange)
        elif self._unexplained > MAX_REPLY_HEAD:
            self._lose(head_too_large())
        return None

    def eof_received(self) -> None:
        if self._exchange and (self._parser is None or self._ends_at_close()):
            self._complete, self._reusable = True, False
            self._report(self._exchange)
        else:
            self._lose()

    def connection_lost(self, exc: Exception | None) -> None:
        self._lose()
        self._parser = None  # it refers back to this object

    def pause_writing(self) -> None:
        if self._exchange:
            self._exchange.upstream_blocked(True)

    def resume_writing(self) -> None:
        if self._exchange:
            self._exchange.upstream_blocked(False)

    # The parser's calls.

    def on_message_begin(self) -> None:
        if self._complete:
            raise _Surplus

    def on_status(self, part: bytes) -> None:
        self._reason += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name, value))

    def on_headers_complete(self) -> None:
        assert self._parser
        head = ReplyHead(self._parser.get_status_code(), self._reason, self._fields)
        self._reason, self._fields = b"", []  # what comes next is trailers
        if head.status < 200 and head.status != 101:
            if self._exchange:
                self._exchange.reply(head, b"", None)
            self._unexplained = 0
            return
        self._head, self._final_fields = head, head.headers
        self._reusable = self._parser.should_keep_alive()
        if self._has_body and (self._closing or head.status >= 300):
            self._reusable = False  # a server may turn a request down without reading its body
        if self._to_head:  # the parser can't be told, and would wait for a body
            self._complete = True
            self._parser = httptools.HttpResponseParser(self)

    def on_body(self, data: bytes) -> None:
        if self._complete or self._final_fields is None:
            raise _Surplus
        self._body.append(data)

    def on_message_complete(self) -> None:
        if self._final_fields is not None and not (self._head and self._head.status == 101):
            self._complete = True

    # Endings.

    def _report(self, exchange: Exchange) -> None:
        head, data = self._head, b"".join(self._body)
        self._head, self._body, self._unexplained = None, [], 0
        if not self._complete:
            return exchange.reply(head, data, None)
        trailers, self._fields, self._exchange = self._fields, [], None
        exchange.reply(head, data, trailers)
        if self._requests == 1:
            self._pool.remember_session(self._route, self.stream)
        # A transport says only once that it is full, so the next upload would not be held back.
        if self._reusable and self._sent and not (self.stream.blocked or self.stream.is_closing()):
            return self._pool.put(self._route, self)
        return self.stream.close()

    def _ends_at_close(self) -> bool:
        """RFC 9112 section 6.3: a reply with no framing of its own."""
        return self._final_fields is not None and not any(
            name.lower() in (b"content-length", b"transfer-encoding")
            for name, _ in self._final_fields
        )

    def _lose(self, refusal: Refusal | None = None) -> None:
        exchange, self._exchange = self._exchange, None
        self._retire()
        if exchange:
            closed = Refusal(Code.UPSTREAM_CLOSED, "the upstream closed before its reply was whole")
            exchange.upstream_lost(refusal or closed, stale=self._requests > 1 and not self._heard)

    def _retire(self) -> None:
        self._pool.discard(self._route, self)
        self.stream.close()
