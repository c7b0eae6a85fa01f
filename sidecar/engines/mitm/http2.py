"""mitmproxy's HTTP/2 layers, with what a proxy that streams needs of them.

As they come, they grant 2 GiB of window to each stream, drop every stream at a GOAWAY or at one
bad head, and swallow 1xx replies.
"""

import logging
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, ClassVar

import h2.events
import hpack
from h2.config import H2Configuration
from h2.errors import ErrorCodes
from h2.exceptions import DenialOfServiceError, ProtocolError
from h2.settings import SettingCodes
from hyperframe.frame import Frame, GoAwayFrame, SettingsFrame
from mitmproxy.proxy import events
from mitmproxy.proxy.layer import CommandGenerator
from mitmproxy.proxy.layers.http import _events as http
from mitmproxy.proxy.layers.http._http2 import (
    Http2Client,
    Http2Connection,
    Http2Server,
    StreamState,
)
from mitmproxy.proxy.layers.http._http_h2 import BufferedH2Connection

from sidecar.engines.mitm.checks import TooLarge, Unfit
from sidecar.engines.mitm.layers import drive, new_context
from sidecar.gate.messages import End, Headers

MAX_STREAMS = 256  # that a client may have open on one connection
MAX_FRAME = 64 * 1024
CLIENT_WINDOW = 256 * 1024  # what one stream may have on its way when it is paused
UPSTREAM_WINDOW = 1024 * 1024  # more, since the upstream is further off

_CONNECTION_CREDIT = 2**30
_KNOWN_SETTINGS = frozenset(SettingCodes)

# At DEBUG it logs every header block, and a program that embeds the sidecar may log at that level.
logging.getLogger("hpack").setLevel(logging.INFO)


@dataclass(slots=True)
class Part:
    """What one read brought for one stream."""

    heads: list[Headers] = field(default_factory=list)
    body: list[bytes] = field(default_factory=list)
    end: End = None
    reset: int | None = None


class _LiteralEncoder(hpack.Encoder):
    """RFC 7541 section 7.1: a table that holds a secret would tell when a guess matches it.

    Huffman coding is left out too. It saves few bytes, and is slow in Python.
    """

    def encode(self, headers: Any, huffman: bool = False) -> bytes:
        return super().encode([(name, value, True) for name, value in headers], huffman=False)


class Frames(BufferedH2Connection):
    MAX_CLOSED_STREAMS = 4096  # remembered, so that their late frames are no error

    def __init__(self, config: H2Configuration, window: int, max_head: int) -> None:
        super().__init__(config)
        self.received = 0  # whole frames
        self.resets_left: int | None = None  # a change of settings counts as one
        self._window_grew = False
        self.last_stream: int | None = None  # that the peer will serve, once it is going away
        self.encoder = _LiteralEncoder()
        # Room above the limit lets a head that is a little too large be refused on its own stream.
        self.decoder.max_header_list_size = self._max_block = 2 * max_head + MAX_FRAME
        self.max_inbound_frame_size = MAX_FRAME
        self.local_settings.update(
            {
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.INITIAL_WINDOW_SIZE: window,
                SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
                SettingCodes.MAX_FRAME_SIZE: MAX_FRAME,
                SettingCodes.MAX_HEADER_LIST_SIZE: self._max_block,
            }
        )
        self.local_settings.acknowledge()

    @property
    def unfinished(self) -> int:
        """The bytes of a frame, or of a head in several frames, whose end has not come."""
        buffer = self.incoming_buffer
        return len(buffer._data) + sum(9 + len(frame.data) for frame in buffer._headers_buffer)

    def receive_data(self, data: Any) -> Any:
        read = super().receive_data(data)
        if self.unfinished > self._max_block:  # h2 would first take in 16 MiB
            raise TooLarge
        if self._window_grew:
            self._window_grew = False
            super().connection_window_updated()
        # The connection's window is never held back: that would stall a paused stream's neighbours.
        if self.inbound_flow_control_window < _CONNECTION_CREDIT:
            self.increment_flow_control_window(_CONNECTION_CREDIT)
        return read

    def connection_window_updated(self) -> None:
        """It visits every waiting stream, so it is done once for a read, and not for each frame."""
        self._window_grew = True

    def acknowledge_received_data(self, acknowledged_size: int, stream_id: int) -> None:
        """Left to `replenish`, which is called only while the bytes have somewhere to go."""

    def replenish(self, stream_id: int) -> bool:
        window = self.local_settings.initial_window_size
        stream = self.streams.get(stream_id)
        if stream and stream.open and (used := window - stream.inbound_flow_control_window):
            if worthwhile := used >= window // 4:
                self.increment_flow_control_window(used, stream_id)
            return worthwhile
        return False

    def local_flow_control_window(self, stream_id: int) -> int:
        """RFC 9113 section 6.9.2: it can be negative, which mitmproxy would slice by."""
        return max(0, super().local_flow_control_window(stream_id))

    def end_stream(self, stream_id: int) -> None:
        """Queued as an empty frame, the end would wait for window that it does not need."""
        if queue := self.stream_buffers.get(stream_id):
            queue[-1] = queue[-1]._replace(end_stream=True)
        else:
            super().end_stream(stream_id)

    def _receive_frame(self, frame: Frame) -> list[h2.events.Event]:
        self.received += 1
        if isinstance(frame, SettingsFrame):
            self._count_reset("changes its settings too often")  # CVE-2019-9515
            # RFC 9113 section 6.5.2 says to ignore the others. h2 would keep 50 MB of them.
            frame.settings = {
                code: value for code, value in frame.settings.items() if code in _KNOWN_SETTINGS
            }
        read = super()._receive_frame(frame)
        # CVE-2023-44487: a stream that is reset at once escapes the limit on open streams.
        if read and isinstance(read[0], h2.events.StreamReset):
            self._count_reset("is one of too many that were cancelled")
        return read

    def _count_reset(self, complaint: str) -> None:
        if self.resets_left is not None:
            self.resets_left -= 1
            if self.resets_left < 0:
                raise Unfit(complaint)

    def _receive_goaway_frame(
        self, frame: GoAwayFrame
    ) -> tuple[list[Frame], list[h2.events.Event]]:
        """RFC 9113 section 6.8: streams up to the last go on. h2 would end them all."""
        self.last_stream = frame.last_stream_id
        return [], []


class Http2Layer(Http2Connection):
    HEADS: ClassVar[tuple[type[h2.events.Event], ...]]
    h2_conn: Frames

    def prepare(self, window: int, max_head: int) -> None:
        self.h2_conn = Frames(self.h2_conf, window, max_head)
        self.greeted = False  # the peer's settings have come
        self._parts: defaultdict[int, Part] = defaultdict(Part)

    def read(self, data: bytes, out: list[bytes]) -> dict[int, Part]:
        parts = self._parts = defaultdict(Part)
        for event in drive(self, events.DataReceived(self.conn, data), out):
            part = parts[event.stream_id]
            if isinstance(event, http.RequestData | http.ResponseData):
                part.body.append(event.data)
            elif isinstance(event, http.RequestTrailers | http.ResponseTrailers):
                part.end = event.trailers.fields
            elif isinstance(event, http.RequestEndOfMessage | http.ResponseEndOfMessage):
                part.end = part.end or ()
        self._parts = defaultdict(Part)
        return parts

    def forget(self, stream_id: int, code: ErrorCodes) -> None:
        """Drop what is kept of a stream. If it is still open, it is reset with `code`."""
        if not self.is_closed(stream_id):
            self.h2_conn.reset_stream(stream_id, code)
        self.streams.pop(stream_id, None)
        self.h2_conn.stream_buffers.pop(stream_id, None)
        self.h2_conn.stream_trailers.pop(stream_id, None)

    def handle_h2_event(self, event: Any) -> CommandGenerator[bool]:
        if isinstance(event, self.HEADS):
            head: Any = event
            self._parts[head.stream_id].heads.append(head.headers)
            if not isinstance(event, h2.events.InformationalResponseReceived):
                self.streams[head.stream_id] = StreamState.HEADERS_RECEIVED
        elif isinstance(event, h2.events.StreamReset):
            self._parts[event.stream_id].reset = event.error_code
        elif isinstance(event, h2.events.RemoteSettingsChanged):
            self.greeted = True
        elif isinstance(event, DenialOfServiceError):
            raise TooLarge
        elif isinstance(event, ProtocolError):
            raise Unfit(f"breaks the rules of HTTP/2 ({type(event).__name__})")
        else:
            return (yield from super().handle_h2_event(event))
        return False

    def protocol_error(self, message: str, error_code: int = 0) -> CommandGenerator[None]:
        raise Unfit("breaks the rules of HTTP/2")


class ServerLayer(Http2Layer, Http2Server):
    HEADS = (h2.events.RequestReceived,)

    def __init__(self, max_head: int) -> None:
        super().__init__(new_context())
        self.prepare(CLIENT_WINDOW, max_head)


class ClientLayer(Http2Layer, Http2Client):
    HEADS = (h2.events.ResponseReceived, h2.events.InformationalResponseReceived)

    def __init__(self, max_head: int) -> None:
        super().__init__(new_context())
        self.prepare(UPSTREAM_WINDOW, max_head)

    def _handle_event(self, event: events.Event) -> CommandGenerator[None]:
        """Skips mitmproxy's queue of streams and its map of their ids. Neither has a limit."""
        return self._handle_event2(event)
