"""The sandbox's end over HTTP/1: requests are judged and answered one at a time."""

import asyncio

from mitmproxy.proxy.layers.http import _events as http
from mitmproxy.proxy.layers.http._base import HttpEvent

from policies.errors import Refusal
from sidecar.engines.mitm.checks import TooLarge, Unfit
from sidecar.engines.mitm.http1 import CHUNKED, STREAM, ServerLayer, checked, persistent
from sidecar.engines.mitm.layers import guarded, new_response
from sidecar.entry import Entry
from sidecar.gate.ends import Upstreams
from sidecar.gate.exchange import Exchange
from sidecar.gate.messages import End, ReplyHead, RequestHead, refusal_reply
from sidecar.gate.parse import headers_too_large
from sidecar.gate.phases import Gate
from sidecar.stream import Stream

HALF_CLOSE_SECONDS = 5  # a client that has stopped sending may be waiting, or may be gone


class Http1ClientConnection(asyncio.Protocol):
    def __init__(self, gate: Gate, upstreams: Upstreams, stream: Stream, entry: Entry) -> None:
        self.closed = False
        self._gate = gate
        self._upstreams = upstreams
        self._stream = stream
        self._entry = entry
        self._layer = ServerLayer(gate.limits.header_bytes)
        self._blocked = self._ended = False
        self._await_request()

    def _await_request(self) -> None:
        self._layer.restart()
        self._exchange: Exchange | None = None
        self._read_whole = self._keep_alive = self._held = False
        self._replying = self._chunked = self._upgraded = False
        self._seconds = 0  # spent on half a head, or since the client stopped sending

    # The stream's calls.

    @guarded
    def data_received(self, data: bytes) -> None:
        if self._upgraded and self._exchange:
            self._exchange.request(data, None)
        elif not self.closed:
            self._layer.keep(data)
            self._advance()

    def eof_received(self) -> None:
        self._ended = True
        if self._replying or not (self._read_whole if self._exchange else self._layer.buf):
            self._close()
        else:
            self._advance()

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
            self._advance()

    # The exchange's calls.

    def send(self, head: ReplyHead | None, data: bytes, end: End) -> None:
        if not self.closed:
            self._reply(head, data, end)

    def cut(self) -> None:
        self._stream.abort()
        self._abandon()

    def pause(self, paused: bool) -> None:
        self._held = paused
        self._regulate()

    # The engine's calls.

    @guarded
    def tick(self) -> None:
        if self._ended and self._exchange and not self._replying:
            self._seconds += 1
            if self._seconds > HALF_CLOSE_SECONDS:
                self._close()
        elif self._layer.buf and not (self._exchange or self._blocked):
            self._seconds += 1
            if self._seconds > self._gate.limits.header_timeout:
                raise Unfit("did not finish its head in time").of_request()

    def fail(self, refusal: Refusal) -> None:
        """Nothing after this point can be trusted to be a request."""
        self._keep_alive = False
        if self._exchange:
            self._exchange.abort(refusal)
        elif not (self.closed or self._replying):
            self._reply(*refusal_reply(self._gate.refuse(self._entry, refusal, self._head())), ())
        if not self.closed:
            self.cut()

    # Reading.

    @guarded
    def _advance(self) -> None:
        # A client that does not read its replies may not pile up more.
        if not (self.closed or self._read_whole or (self._blocked and not self._exchange)):
            try:
                self._read()
            except TooLarge:
                raise headers_too_large(self._gate.limits.header_bytes) from None
            except Unfit as unfit:
                raise unfit.of_request() from None
        self._regulate()

    def _read(self) -> None:
        heads, data, end = self._layer.read(b"")
        self._read_whole = end is not None
        if self._ended and not self._read_whole:
            self._close()
        elif heads:
            request, head = self._layer.request, self._head()
            assert request and head
            head.headers = checked(request.headers.fields)
            self._keep_alive = persistent(request)
            self._seconds = 0
            self._exchange = Exchange(self._gate, self._entry, head, self, self._upstreams)
            self._exchange.open(data, end)
        elif self._exchange and (data or self._read_whole):
            self._exchange.request(data, end)

    def _head(self) -> RequestHead | None:
        """From the line as it was sent: mitmproxy takes a full URL apart."""
        words = self._layer.buf.start_line.split(b" ")
        return RequestHead(words[0], words[1], []) if len(words) > 1 else None

    def _modern(self) -> bool:
        return not self._layer.buf.start_line.endswith(b"HTTP/1.0")

    def _regulate(self) -> None:
        if not self.closed:
            waiting = self._read_whole if self._exchange else self._blocked
            self._stream.pause(self._held or (waiting and bool(self._layer.buf)))

    # Answering.

    def _reply(self, head: ReplyHead | None, data: bytes, end: End) -> None:
        try:
            self._stream.write(data if self._upgraded else self._render(head, data, end))
        except Exception as error:
            self._gate.refuse(self._entry, error, self._head())
            return self.cut()
        if end is not None:
            self._replied()
        elif head and head.status == 101 and self._exchange:
            self._upgraded, self._keep_alive = True, False
            self._exchange.request(self._layer.take_rest(), None)
            self._regulate()
        return None

    def _render(self, head: ReplyHead | None, data: bytes, end: End) -> bytes:
        parts: list[HttpEvent] = []
        if head and (head.status >= 200 or head.status == 101 or self._modern()):
            fields = head.headers + (self._framing(head) if head.status >= 200 else [])
            response = new_response(b"HTTP/1.1", head.status, head.reason, fields)
            parts.append(http.ResponseHeaders(STREAM, response))
            self._replying = head.status >= 200 or head.status == 101
        # A refusal always brings its body.
        if data and not self._layer.buf.start_line.startswith(b"HEAD "):
            parts.append(http.ResponseData(STREAM, data))
        if end is not None and self._chunked:
            parts.append(http.ResponseEndOfMessage(STREAM))
        return self._layer.render(*parts)

    def _framing(self, head: ReplyHead) -> list[tuple[bytes, bytes]]:
        self._chunked = self._modern() and not head.sized
        # Where a body was left unread or a request was malformed, the next one's start is unsure.
        if not self._read_whole or head.closes or self._gate.draining:
            self._keep_alive = False
        closing = [] if self._keep_alive else [(b"Connection", b"close")]
        return [CHUNKED, *closing] if self._chunked else closing

    def _replied(self) -> None:
        if not self._keep_alive:
            self.closed, self._exchange = True, None
            self._stream.linger()
            return
        self._await_request()
        if self._layer.buf or self._ended:
            asyncio.get_running_loop().call_soon(self._advance)  # others get a turn in between
        else:
            self._regulate()

    def _close(self) -> None:
        self._stream.close()
        self._abandon()

    def _abandon(self) -> None:
        exchange, self._exchange, self.closed = self._exchange, None, True
        if exchange:
            exchange.client_closed()
