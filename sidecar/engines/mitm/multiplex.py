"""What both ends of HTTP/2 share: many streams on one connection, each with its own back-pressure.

A paused stream is granted no more window. The socket is still read, so its neighbours go on.
"""

import asyncio
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from h2.connection import ConnectionState
from h2.errors import ErrorCodes
from mitmproxy.http import Headers
from mitmproxy.proxy import events
from mitmproxy.proxy.layers.http._base import HttpEvent

from policies.errors import Refusal
from sidecar.engines.mitm.checks import Unfit
from sidecar.engines.mitm.http2 import Http2Layer, Part
from sidecar.engines.mitm.layers import Fields, drive, guarded
from sidecar.gate.messages import End
from sidecar.stream import Stream

MAX_UNANSWERED = 4096  # frames taken from a peer that is not reading; each may call for an answer


class Channel(ABC):
    """One HTTP/2 stream."""

    def __init__(self, connection: "Multiplexer[Any]", number: int) -> None:
        self.number = number
        self.paused = self.blocked = False
        self._multiplexer = connection

    def pause(self, paused: bool) -> None:
        resumed, self.paused = self.paused and not paused, paused
        if resumed:
            self._multiplexer.replenish(self)

    @abstractmethod
    def on_blocked(self) -> None:
        """`blocked` has changed."""


class Multiplexer[C: Channel](asyncio.Protocol, ABC):
    BODY_EVENTS: ClassVar[tuple[Any, Any, Any]]  # mitmproxy's, to send data, trailers and the end

    def __init__(self, stream: Stream, layer: Http2Layer) -> None:
        self.stream = stream
        self.closed = False
        self.channels: dict[int, C] = {}
        self._layer = layer
        self._frames = layer.h2_conn
        self._out: list[bytes] = []
        self._flush_due = False
        self._blocked_at: int | None = None  # the count of frames read when the socket filled
        self._backed_up: set[C] = set()
        drive(layer, events.Start(), self._out)
        self.flush()

    @abstractmethod
    def dispatch(self, parts: dict[int, Part]) -> None: ...

    @abstractmethod
    def refusal_for(self, unfit: Unfit) -> Refusal: ...

    @abstractmethod
    def fail(self, refusal: Refusal) -> None:
        """End the connection, and every stream on it."""

    # The stream's calls.

    @guarded
    def data_received(self, data: bytes) -> None:
        if self.closed:
            return
        try:
            parts = self._layer.read(data, self._out)
        except Unfit as unfit:
            raise self.refusal_for(unfit) from None
        self.dispatch(parts)
        for number, part in parts.items():
            if part.body and (channel := self.channels.get(number)):
                self.replenish(channel)
        for channel in list(self._backed_up):
            self._regulate(channel)
        if self._out or self.stream.owing:
            self._flush_soon()
        if self._blocked_at is not None:
            self.stream.pause(self._frames.received - self._blocked_at > MAX_UNANSWERED)

    @guarded
    def pause_writing(self) -> None:
        self._blocked_at = self._frames.received
        for channel in list(self.channels.values()):
            self._regulate(channel)

    @guarded
    def resume_writing(self) -> None:
        self._blocked_at = None
        self.stream.pause(False)
        for channel in list(self._backed_up):
            self._regulate(channel)

    # The channels' calls.

    @guarded
    def write(self, channel: C, head: HttpEvent | None, data: bytes, end: End) -> None:
        """With no body and no trailers, a `head` ends its stream by itself."""
        if self.closed:
            return
        layer, number = self._layer, channel.number
        as_data, as_trailers, as_end = self.BODY_EVENTS
        if head:
            drive(layer, head, self._out)
        if data:
            drive(layer, as_data(number, data), self._out)
        if end:
            drive(layer, as_trailers(number, Headers(lowered(end))), self._out)
        elif end is not None and (data or not head):
            drive(layer, as_end(number), self._out)
        self._flush_soon()
        self._regulate(channel)

    @guarded
    def replenish(self, channel: C) -> None:
        if not (channel.paused or self.closed) and self._frames.replenish(channel.number):
            self._flush_soon()

    @guarded
    def release(self, channel: C, code: ErrorCodes) -> None:
        """Be done with a stream. One that has not ended both ways is reset with `code`."""
        self._backed_up.discard(channel)
        if self.channels.pop(channel.number, None) and not self.closed:
            self._layer.forget(channel.number, code)
            self._flush_soon()

    def unsent(self, channel: C) -> int:
        """Bytes that wait for the peer to open its window."""
        return sum(len(each.data) for each in self._frames.stream_buffers.get(channel.number, ()))

    def flush(self) -> None:
        self._flush_due = False
        data, self._out = b"".join([*self._out, self._frames.data_to_send()]), []
        self.stream.owing = bool(self._frames.stream_buffers) and not self.closed
        if data and not self.closed:
            self.stream.write(data)

    def shut(self, code: ErrorCodes) -> list[C]:
        """Write no more after a GOAWAY. Returns the streams that were open."""
        if not self.closed:
            if self._frames.state_machine.state is not ConnectionState.CLOSED:  # else h2 sent one
                self._frames.close_connection(code)
            self.flush()
        channels, self.channels, self.closed = list(self.channels.values()), {}, True
        self._backed_up.clear()
        self.stream.owing = False
        return channels

    def _flush_soon(self) -> None:
        """One write carries all that the streams had to send in this turn of the loop."""
        if not self._flush_due:
            self._flush_due = self.stream.owing = True
            asyncio.get_running_loop().call_soon(self.flush)

    def _regulate(self, channel: C) -> None:
        blocked = self._blocked_at is not None or channel.number in self._frames.stream_buffers
        if blocked != channel.blocked and channel.number in self.channels:
            channel.blocked = blocked
            (self._backed_up.add if blocked else self._backed_up.discard)(channel)
            channel.on_blocked()


def lowered(fields: Fields) -> Fields:
    return [(name.lower(), value) for name, value in fields]
