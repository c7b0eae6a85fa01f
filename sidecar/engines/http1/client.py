"""The sandbox's end: one connection, whose requests are judged and answered one at a time."""

import asyncio
from collections import deque

import httptools

from policies.errors import Code, Refusal
from sidecar.engines.http1.wire import CHUNKED, CLOSE, chunk
from sidecar.entry import Entry
from sidecar.gate.ends import Upstreams
from sidecar.gate.exchange import Exchange
from sidecar.gate.messages import (
    End,
    Headers,
    ReplyHead,
    RequestHead,
    header_block,
    refusal_reply,
    tokens,
)
from sidecar.gate.parse import headers_too_large
from sidecar.gate.phases import Gate
from sidecar.stream import Stream

HALF_CLOSE_SECONDS = 5  # a client that has stopped sending may be waiting, or may be gone


class _Parsed:
    """A request, and what has been read of its body but not yet handed on."""

    __slots__ = ("body", "end", "head", "keep_alive", "version")

    def __init__(self, head: RequestHead, version: str, keep_alive: bool) -> None:
        self.head = head
        self.version = version
        self.keep_alive = keep_alive and version == "1.1"
        self.body: list[bytes] = []
        self.end: End = None


class ClientConnection(asyncio.Protocol):
    def __init__(self, gate: Gate, upstreams: Upstreams, stream: Stream, entry: Entry) -> None:
        self._gate = gate
        self._upstreams = upstreams
        self._stream = stream
        self._entry = entry
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)

        self._target = b""
        self._fields: Headers = []
        self._reading: _Parsed | None = None  # the one whose body the parser is in
        self._queue: deque[_Parsed] = deque()  # waiting their turn
        self._fault: Refusal | None = None  # what the parser met after those
        self._in_head = False
        self._unexplained = 0  # bytes since the parser last reported any
        self._head_timer: asyncio.TimerHandle | None = None
        self._after_handshake = b""  # a WebSocket's first frames, until the 101 has come

        self._current: _Parsed | None = None
        self._exchange: Exchange | None = None
        self._handed_whole = self._replying = self._chunked = self._upgraded = False
        self._held = self._blocked = self._ended = False

    # The stream's calls.

    def data_received(self, data: bytes) -> None:
        if self._parser:
            self._parse(data)
        elif self._upgraded and self._exchange:
            return self._exchange.request(data, None)
        else:
            self._after_handshake += data

        current, exchange = self._current, self._exchange
        if not (current and exchange):
            return self._next()
        if self._fault and self._reading is current:
            return exchange.abort(self._fault)
        if current.body or (current.end is not None and not self._handed_whole):
            exchange.request(*self._take_body(current))
        return self._regulate()

    def eof_received(self) -> None:
        self._ended = True
        if self._replying or self._reading or not (self._exchange or self._queue):
            self._stream.close()
            self._abandon()
        else:
            asyncio.get_running_loop().call_later(HALF_CLOSE_SECONDS, self._close_if_unanswered)

    def connection_lost(self, exc: Exception | None) -> None:
        self._abandon()

    def pause_writing(self) -> None:
        self._blocked = True
        if self._exchange:
            self._exchange.client_blocked(True)

    def resume_writing(self) -> None:
        self._blocked = False
        if self._exchange:
            self._exchange.client_blocked(False)
        else:
            self._next()

    # The parser's calls.

    def on_message_begin(self) -> None:
        self._in_head = True

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name, value.rstrip()))  # RFC 9110 section 5.5

    def on_headers_complete(self) -> None:
        parser = self._parser
        assert parser
        head = RequestHead(parser.get_method(), self._target, self._fields)
        self._target, self._fields = b"", []  # what comes next is trailers
        self._in_head, self._unexplained = False, 0
        self._reading = _Parsed(head, parser.get_http_version(), parser.should_keep_alive())
        self._queue.append(self._reading)

    def on_body(self, data: bytes) -> None:
        assert self._reading
        self._reading.body.append(data)
        self._unexplained = 0

    def on_message_complete(self) -> None:
        assert self._reading
        self._reading.end, self._reading, self._fields = self._fields, None, []

    # The exchange's calls.

    def send(self, head: ReplyHead | None, data: bytes, end: End) -> None:
        current = self._current
        if current is None:
            return
        out = self._render(current, head) if head else b""
        if current.head.method != b"HEAD":  # a refusal always brings its body
            out += chunk(data, end) if self._chunked else data
        self._stream.write(out)
        if end is not None:
            self._replied(current)
        elif head and head.status == 101 and self._exchange:
            self._upgraded = True
            early, self._after_handshake = self._after_handshake, b""
            self._exchange.request(early, None)
            self._regulate()

    def cut(self) -> None:
        self._exchange = None
        self._stream.abort()
        self._abandon()

    def pause(self, paused: bool) -> None:
        self._held = paused
        self._regulate()

    # Reading.

    def _parse(self, data: bytes) -> None:
        self._unexplained += len(data)
        while data and self._parser:
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._after_upgrade(data[upgrade.args[0] :])
            except httptools.HttpParserError as error:
                self._fail(Refusal(Code.MALFORMED_REQUEST, f"the request is not HTTP/1.1: {error}"))
        if self._unexplained > self._gate.limits.header_bytes:
            self._fail(headers_too_large(self._gate.limits.header_bytes))
        if self._head_timer and not self._in_head:
            self._head_timer.cancel()
            self._head_timer = None
        elif self._in_head and not self._head_timer:
            seconds = self._gate.limits.header_timeout
            self._head_timer = asyncio.get_running_loop().call_later(seconds, self._too_slow)

    def _after_upgrade(self, rest: bytes) -> bytes:
        """The parser stops at any Upgrade, and skips the body. Returns what it should read next."""
        request = self._queue[-1]
        head = request.head
        offers = [tokens(value) for name, value in head.headers if name.lower() == b"upgrade"]
        if offers == [[b"websocket"]] or head.method == b"CONNECT":
            request.keep_alive, self._parser, self._after_handshake = False, None, rest
            return b""
        # Any other offer, such as Java's h2c, is declined: read the request again without it.
        self._queue.pop()
        self._parser = httptools.HttpRequestParser(self)
        fields = b"".join(b"%b: %b\r\n" % f for f in head.headers if f[0].lower() != b"upgrade")
        line = b"%b %b HTTP/%b\r\n" % (head.method, head.target, request.version.encode())
        return line + fields + b"\r\n" + rest

    def _fail(self, refusal: Refusal) -> None:
        """Nothing after this point can be trusted to be a request."""
        self._fault, self._parser, self._in_head = self._fault or refusal, None, False

    def _too_slow(self) -> None:
        self._head_timer = None
        if self._in_head and not self._exchange:
            self._fail(Refusal(Code.MALFORMED_REQUEST, "the request's head did not arrive in time"))
            self._next()

    def _take_body(self, request: _Parsed) -> tuple[bytes, End]:
        data, request.body = b"".join(request.body), []
        self._handed_whole = request.end is not None
        return data, request.end

    def _regulate(self) -> None:
        self._stream.pause(self._held or bool(self._queue or self._fault or self._after_handshake))

    # Answering.

    def _next(self) -> None:
        if self._current or self._stream.is_closing():
            return
        if self._blocked:  # a client that does not read its replies may not pile up more
            self._regulate()
        elif self._queue:
            self._open(self._queue.popleft())
        elif self._fault:
            self._current = _Parsed(RequestHead(b"?", self._target, []), "1.1", False)
            self._refuse(self._current, self._fault)
        elif self._ended:
            self._stream.close()
        else:
            self._stream.pause(False)

    def _open(self, request: _Parsed) -> None:
        self._current = request
        if self._fault and self._reading is request:
            return self._refuse(request, self._fault)
        if request.version not in ("1.1", "1.0"):
            return self._refuse(request, Refusal(Code.MALFORMED_REQUEST, "this is not HTTP/1.1"))
        if self._queue or self._fault or self._after_handshake or self._stream.paused:
            self._regulate()
        self._exchange = Exchange(self._gate, self._entry, request.head, self, self._upstreams)
        return self._exchange.open(*self._take_body(request))

    def _refuse(self, request: _Parsed, refusal: Refusal) -> None:
        self.send(*refusal_reply(self._gate.refuse(self._entry, refusal, request.head)), ())

    def _render(self, request: _Parsed, head: ReplyHead) -> bytes:
        modern, ours = request.version == "1.1", b""
        if head.status >= 200:
            self._replying, self._chunked = True, modern and not head.sized
            # After an unread body or a malformed request, the next one's start is unsure.
            if request.end is None or head.closes or self._gate.draining:
                request.keep_alive = False
            ours = CHUNKED if self._chunked else b""
            ours += b"" if request.keep_alive else CLOSE
        elif head.status == 101:
            self._replying = True
        elif not modern:
            return b""
        fields = (head.block or header_block(head.headers)) + b"\r\n" if head.headers else b""
        return b"HTTP/1.1 %d %b\r\n%b%b\r\n" % (head.status, head.reason, fields, ours)

    def _replied(self, request: _Parsed) -> None:
        self._current = self._exchange = None
        self._replying = self._chunked = self._held = False
        if not request.keep_alive:
            self._stream.linger()
            self._abandon()
        elif self._queue or self._fault or self._ended:
            asyncio.get_running_loop().call_soon(self._next)  # others get a turn in between
        elif self._stream.paused:
            self._stream.pause(False)

    def _close_if_unanswered(self) -> None:
        if not self._replying:
            self._stream.close()

    def _abandon(self) -> None:
        exchange = self._exchange
        self._parser = self._exchange = self._current = self._fault = None
        self._queue.clear()
        if self._head_timer:
            self._head_timer.cancel()
        if exchange:
            exchange.client_closed()
