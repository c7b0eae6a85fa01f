"""Scrubs streams of framed messages, leaving the frames as they are.

A plain body holds back its last characters until more arrive. A conversation would stall on that,
so here the end of each message flushes.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from policies.errors import Code, Refusal
from tokenizer.scrub import Scrubber

MAX_WAITING_FRAMES = 4096


class Frame(NamedTuple):
    header: int  # bytes
    payload: int
    ends_message: bool
    control: bool = False  # stands apart from the message that it may interrupt


def websocket_frame(data: bytearray) -> Frame | None:
    """RFC 6455 section 5.2, from a server. None until the header is whole."""
    if len(data) < 2:
        return None
    if data[0] & 0x70 or data[1] & 0x80:
        raise Refusal(Code.UNSCANNABLE_REPLY, "a WebSocket frame is compressed or masked")
    header = {126: 4, 127: 10}.get(data[1], 2)
    if len(data) < header:
        return None
    control = bool(data[0] & 0x08)
    if control and header > 2:
        raise Refusal(Code.UPSTREAM_PROTOCOL, "a WebSocket control frame is too long")
    return Frame(header, int.from_bytes(data[2:header] or data[1:2]), data[0] > 0x7F, control)


def grpc_frame(data: bytearray) -> Frame | None:
    """A flag and a four-byte length. gRPC-Web sets the flag's top bit on its trailers."""
    if len(data) < 5:
        return None
    if data[0] & 0x7F:
        raise Refusal(
            Code.UNSCANNABLE_REPLY, "a gRPC message is compressed", "turn gRPC compression off"
        )
    return Frame(5, int.from_bytes(data[1:5]), True)


class FramedScrubber:
    def __init__(self, scrubber: Scrubber, read_frame: Callable[[bytearray], Frame | None]) -> None:
        self.matched = False
        self._scrubber = scrubber
        self._read_frame = read_frame
        self._unread = bytearray()
        self._frame: Frame | None = None  # the one being read, with the payload still to come
        self._message = scrubber.body()
        self._clear = bytearray()  # scrubbed payload, not yet put back into its frames
        self._waiting: deque[tuple[bytes, int]] = deque()  # headers, and the payload each is owed
        self._out: list[bytes] = []

    def feed(self, chunk: bytes, last: bool = False) -> bytes:
        self._unread += chunk
        while self._advance():
            self._release()
        if len(self._waiting) > MAX_WAITING_FRAMES:
            raise Refusal(Code.UNSCANNABLE_REPLY, "a message comes in too many empty frames")
        if last and (self._unread or self._waiting):
            raise Refusal(Code.UPSTREAM_CLOSED, "the upstream stopped in the middle of a message")
        out, self._out = self._out, []
        return b"".join(out)

    def _advance(self) -> bool:
        frame = self._frame
        if frame is None:
            frame = self._read_frame(self._unread)
            if frame is None or (frame.control and len(self._unread) < 2 + frame.payload):
                return False
            header = self._take(frame.header)
            if frame.control:
                payload = self._take(frame.payload)
                clean = self._scrubber.scrub(payload)
                self.matched |= clean != payload
                self._waiting.append((header + clean, 0))
                return True
            self._waiting.append((header, frame.payload))
        elif not self._unread:
            return False

        piece = self._take(frame.payload)
        left = frame.payload - len(piece)
        self._frame = frame._replace(payload=left) if left else None
        ended = frame.ends_message and not left
        self._clear += self._message.feed(piece, ended)
        self.matched |= self._message.matched
        if ended:
            self._message = self._scrubber.body()
        return True

    def _release(self) -> None:
        while self._waiting:
            header, owed = self._waiting.popleft()
            payload = self._clear[:owed]
            del self._clear[:owed]
            self._out.append(header + payload)
            if len(payload) < owed:
                self._waiting.appendleft((b"", owed - len(payload)))
                return

    def _take(self, size: int) -> bytes:
        data = bytes(self._unread[:size])
        del self._unread[:size]
        return data
