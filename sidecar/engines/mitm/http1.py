"""mitmproxy's HTTP/1 layers, held to a strict grammar and to one message at a time."""

import re
from typing import ClassVar

from h11._receivebuffer import ReceiveBuffer
from mitmproxy.http import Message
from mitmproxy.net.http.http1 import read_response_head
from mitmproxy.net.http.http1.read import _read_headers
from mitmproxy.proxy import events
from mitmproxy.proxy.layer import CommandGenerator
from mitmproxy.proxy.layers.http import _events as http
from mitmproxy.proxy.layers.http._base import HttpEvent, ReceiveHttp
from mitmproxy.proxy.layers.http._http1 import Http1Client, Http1Connection, Http1Server

from sidecar.engines.mitm.checks import (
    REQUEST_LINE,
    STATUS_LINE,
    TooLarge,
    Unfit,
    check_fields,
    declared_length,
)
from sidecar.engines.mitm.layers import drive, new_context
from sidecar.gate.messages import End, Headers, tokens

STREAM = 1  # the layers number their messages, for HTTP/2's sake
CHUNKED = (b"Transfer-Encoding", b"chunked")

_START = re.compile(rb"((?:\r\n)*+)([^\n]*+\n)?")  # RFC 9112 section 2.2: empty lines may lead
_CHUNK_LINE = re.compile(rb"[0-9A-Fa-f]{1,16}(?:;[\t -~\x80-\xff]*)?\r\n")
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


class _StrictBuffer(ReceiveBuffer):
    """The layers take their lines from here. They set no limit, and would strip a bad byte."""

    def __init__(self, limit: int, grammar: re.Pattern[bytes]) -> None:
        super().__init__()
        self.start_line = b""
        self.in_body = self.keeps_trailers = False
        self.trailers: list[bytearray] = []
        self.peeked: list[bytearray] | None = None  # to be handed out again
        self._limit = limit
        self._grammar = grammar

    def maybe_extract_lines(self) -> list[bytearray] | None:
        if peeked := self.peeked:
            self.peeked = None
            return peeked
        if not self.in_body:
            self._check_start()
        lines = self._block()
        if lines and self.in_body and self.keeps_trailers:
            self.trailers, lines = lines, []  # the layer raises at any that it sees
        self.in_body |= bool(lines)
        return lines

    def maybe_extract_next_line(self) -> bytearray | None:
        line = super().maybe_extract_next_line()
        if len(self if line is None else line) > self._limit:
            raise Unfit("has a chunk whose first line is too long")
        if line is not None and not _CHUNK_LINE.fullmatch(line):
            raise Unfit("has a chunk whose size can't be read")
        return line

    def _block(self) -> list[bytearray] | None:
        before = len(self)
        lines = super().maybe_extract_lines()
        size = before if lines is None else before - len(self)
        if size > self._limit:
            raise TooLarge
        if lines is not None:
            text = b"".join(lines)
            if size != len(text) + 2 * len(lines) + 2 or _CONTROL.search(text):
                raise Unfit("has a control byte, or a line that does not end in CRLF")
        return lines

    def _check_start(self) -> None:
        """As soon as the line is whole: what is not HTTP may never send an empty one."""
        start = _START.match(self._data)
        assert start
        empty, line = start.end(1), start[2]
        self.maybe_extract_at_most(empty)
        if line:
            self.start_line = bytes(line[:-2])
            if not self._grammar.fullmatch(line):
                raise Unfit("is not HTTP/1.1")


class _OneAtATime(Http1Connection):
    """Stops at each message's end. Whether another may follow is not for the layer to say."""

    GRAMMAR: ClassVar[re.Pattern[bytes]]
    buf: _StrictBuffer

    def prepare(self, max_head: int) -> None:
        self.buf = _StrictBuffer(max_head, self.GRAMMAR)
        self.restart()

    def restart(self) -> None:
        self.request = self.response = None
        self.buf.start_line, self.buf.in_body = b"", False
        self.state = self.read_headers

    def mark_done(self, *, request: bool = False, response: bool = False) -> CommandGenerator[None]:
        if request == isinstance(self, Http1Server):  # the message that it reads
            self.state = self.done
        yield from ()

    def keep(self, data: bytes) -> None:
        """For a later `read`."""
        self.buf.__iadd__(data)

    def read(self, data: bytes | None) -> tuple[list[HttpEvent], bytes, End]:
        """The heads, the body and the end that have come. `data` is None at a clean close."""
        event = (
            events.ConnectionClosed(self.conn)
            if data is None
            else events.DataReceived(self.conn, data)
        )
        try:
            read = drive(self, event, [])  # all that it would write is an error page of its own
        except NotImplementedError:
            raise Unfit("has HTTP/1 trailers, which the mitmproxy engine can't read") from None
        heads: list[HttpEvent] = []
        body: list[bytes] = []
        end: End = None
        for each in read:
            if isinstance(each, http.RequestData | http.ResponseData):
                body.append(each.data)
            elif isinstance(each, http.RequestEndOfMessage | http.ResponseEndOfMessage):
                end = self._take_trailers()
            elif isinstance(each, http.RequestHeaders | http.ResponseHeaders):
                heads.append(each)
            else:
                raise Unfit("can't be parsed")
        return heads, b"".join(body), end

    def render(self, *parts: HttpEvent) -> bytes:
        out: list[bytes] = []
        for part in parts:
            drive(self, part, out)
        return b"".join(out)

    def take_rest(self) -> bytes:
        """What came behind a WebSocket's handshake."""
        return bytes(self.buf.maybe_extract_at_most(len(self.buf)) or b"")

    def _take_trailers(self) -> End:
        lines, self.buf.trailers = self.buf.trailers, []
        try:
            trailers = _read_headers(map(bytes, lines)).fields if lines else ()
        except ValueError:
            raise Unfit("can't be parsed") from None
        check_fields(trailers)
        return trailers


class ServerLayer(_OneAtATime, Http1Server):
    GRAMMAR = REQUEST_LINE

    def __init__(self, max_head: int) -> None:
        super().__init__(new_context())
        self.prepare(max_head)


class ClientLayer(_OneAtATime, Http1Client):
    GRAMMAR = STATUS_LINE

    def __init__(self, max_head: int, trailers: bool) -> None:
        super().__init__(new_context())
        self.prepare(max_head)
        self.buf.keeps_trailers = trailers

    def restart(self) -> None:
        super().restart()
        self.stream_id = None

    def read_headers(self, event: events.ConnectionEvent) -> CommandGenerator[None]:
        """mitmproxy would take a 1xx for the final reply."""
        while lines := self.buf.maybe_extract_lines():
            if lines[0][9:10] != b"1" or lines[0][9:12] == b"101":
                self.buf.peeked = lines
                break
            try:
                interim = read_response_head([bytes(line) for line in lines])
            except ValueError:
                raise Unfit("can't be parsed") from None
            self.buf.in_body = False
            yield ReceiveHttp(http.ResponseHeaders(STREAM, interim))
        yield from super().read_headers(event)


def checked(fields: tuple[tuple[bytes, bytes], ...]) -> Headers:
    headers = list(fields)
    check_fields(headers)
    declared_length(headers)
    return headers


def persistent(message: Message) -> bool:
    """RFC 9112 section 9.3, without HTTP/1.0's keep-alive."""
    return message.is_http11 and not any(
        name.lower() == b"connection" and b"close" in tokens(value)
        for name, value in message.headers.fields
    )
