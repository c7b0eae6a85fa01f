"""Reads the one HTTP head that comes before a tunnel: a CONNECT, or a proxy's answer to ours."""

import contextlib
import re

import httptools

from sidecar.gate.messages import Headers, ReplyHead, RequestHead
from sidecar.stream import Stream

MAX_HEAD = 64 * 1024

_BLANK_LINE = re.compile(rb"\n\r?\n")


class _Collector:
    def __init__(self) -> None:
        self.target = b""
        self.headers: Headers = []
        self.whole = False

    def on_url(self, part: bytes) -> None:
        self.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        self.whole = True


async def read_request_head(stream: Stream) -> RequestHead:
    """Raises `ConnectionError` at a head that is malformed or too long."""
    head = _Collector()
    parser = httptools.HttpRequestParser(head)
    await _read(stream, parser, head)
    return RequestHead(parser.get_method(), head.target, head.headers)


async def peek_request_head(stream: Stream) -> tuple[RequestHead, int]:
    """The same, left unread, and its size."""
    seen = 0
    while not (end := _BLANK_LINE.search(stream.unread, seen, MAX_HEAD)):
        if len(stream.unread) >= MAX_HEAD:
            raise ConnectionAbortedError(f"the head is longer than {MAX_HEAD} bytes")
        seen = max(0, len(stream.unread) - 2)
        await stream.fill()
    head = _Collector()
    parser = httptools.HttpRequestParser(head)
    _feed(parser, bytes(stream.unread[: end.end()]))
    if not head.whole:
        raise ConnectionAbortedError("the head is empty")
    return RequestHead(parser.get_method(), head.target, head.headers), end.end()


async def read_reply_head(stream: Stream) -> ReplyHead:
    head = _Collector()
    parser = httptools.HttpResponseParser(head)
    await _read(stream, parser, head)
    return ReplyHead(parser.get_status_code(), b"", head.headers)


async def _read(
    stream: Stream,
    parser: httptools.HttpRequestParser | httptools.HttpResponseParser,
    head: _Collector,
) -> None:
    """A line at a time, so that what follows the head stays unread."""
    room = MAX_HEAD
    while not head.whole:
        if not stream.unread:
            await stream.fill()
        line = stream.take(stream.unread.find(b"\n") + 1 or None)
        room -= len(line)
        if room < 0:
            raise ConnectionAbortedError(f"the head is longer than {MAX_HEAD} bytes")
        _feed(parser, line)


def _feed(parser: httptools.HttpRequestParser | httptools.HttpResponseParser, data: bytes) -> None:
    try:
        with contextlib.suppress(httptools.HttpParserUpgrade):  # which a CONNECT always is
            parser.feed_data(data)
    except httptools.HttpParserError as error:
        raise ConnectionAbortedError(f"the head is not valid HTTP: {error}") from None
