"""One connection, with or without TLS, first read by a coroutine and then handed to a protocol.

asyncio's own TLS can't start on bytes already read or resume a session, and costs more for each
record, so this drives the `ssl` module's memory buffers directly.
"""

import asyncio
import contextlib
import socket
import ssl
import struct
from collections.abc import Callable
from typing import Any

MAX_UNREAD = 256 * 1024  # before a protocol is attached
LINGER_SECONDS = 2  # of quiet, after which a refused upload is taken to be over
MAX_LINGERS = 30
CLOSE_SECONDS = 60  # for the peer to take the last bytes, each time that it takes some

_RECORD = 16384  # RFC 8446 section 5.1: one read of this size takes a whole record

type Hook = Callable[[Stream], None]


class Stream(asyncio.Protocol):
    """A protocol to the transport below it, and a transport to the protocol above."""

    def __init__(self, on_open: Hook | None = None, on_close: Hook | None = None) -> None:
        self.unread = bytearray()
        self.tls: ssl.SSLObject | None = None
        self.closed = False
        self.owing = False  # the protocol above holds bytes that it has yet to write
        self._transport: Any = None
        self._protocol: asyncio.Protocol | None = None
        self._on_open = on_open
        self.on_close = on_close
        self._waiter: asyncio.Future[None] | None = None
        self._ended = self._shut = self.paused = False
        self.blocked = False  # the peer is not taking what is written

    # Before a protocol is attached.

    async def fill(self) -> None:
        """Wait until `unread` has grown."""
        size = len(self.unread)
        while len(self.unread) == size:
            if self._ended:
                raise ConnectionResetError("the connection closed")
            if size >= MAX_UNREAD:
                raise ConnectionAbortedError("the peer sent too much before it was understood")
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter

    async def read(self, size: int) -> bytes:
        while len(self.unread) < size:
            await self.fill()
        return self.take(size)

    def take(self, size: int | None = None) -> bytes:
        data = bytes(self.unread[:size])
        del self.unread[:size]
        return data

    async def start_tls(self, context: ssl.SSLContext, **options: Any) -> ssl.SSLObject:
        """Shake hands. `options` are those of `SSLContext.wrap_bio`."""
        assert self.tls is None, "for TLS inside TLS, use `nested`"
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        tls = context.wrap_bio(self._incoming, self._outgoing, **options)
        while True:
            self._incoming.write(self.take())
            try:
                tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                pass
            finally:
                self._flush_tls()
            await self.fill()
        self.tls = tls
        if self._incoming.pending:
            self.data_received(b"")
        return tls

    def nested(self) -> "Stream":
        """A stream that runs inside this one."""
        inner = Stream()
        inner._transport = self
        self.attach(inner)
        return inner

    def attach(self, protocol: asyncio.Protocol) -> None:
        """From now on `protocol` hears everything, beginning with what it has missed."""
        self._protocol = protocol
        self.pause(False)
        if self.blocked:
            protocol.pause_writing()
        ended, closed = self._ended, self.closed
        if self.unread:
            protocol.data_received(self.take())
        if closed:
            protocol.connection_lost(None)
        elif ended:
            protocol.eof_received()

    # As a transport.

    def write(self, data: bytes) -> None:
        if self._shut or self._transport.is_closing():
            return
        if self.tls:
            self.tls.write(data)
            data = self._outgoing.read()
        self._transport.write(data)

    def write_eof(self) -> None:
        if not (self._shut or self.is_closing()):
            self._send_close_notify()
            self._shut = True
            with contextlib.suppress(OSError):  # the peer has gone, and we are about to hear so
                self._transport.write_eof()

    def pause(self, paused: bool) -> None:
        """Stop or resume reading. Bytes already read are still delivered."""
        if paused != self.paused and not self.is_closing():
            self.paused = paused
            if paused:
                self._transport.pause_reading()
            elif not self._ended:
                self._transport.resume_reading()

    def pause_reading(self) -> None:
        self.pause(True)

    def resume_reading(self) -> None:
        self.pause(False)

    def is_closing(self) -> bool:
        return self.closed or self._transport.is_closing()

    def close(self) -> None:
        """Close once what was written has gone."""
        if not self.is_closing():
            self._send_close_notify()
            self._transport.close()
            self._close_if_stuck(None)

    def linger(self) -> None:
        """Close while the peer may still be sending, without a reset that destroys our reply."""
        if self._ended:
            return self.close()
        self.write_eof()
        self.tls = None
        self._protocol = _Discard(self)
        self.pause(False)
        return None

    def abort(self) -> None:
        """Reset the connection, so that the peer can't mistake this for a clean end."""
        if self.closed:
            return
        with contextlib.suppress(OSError, AttributeError, ValueError):
            self.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            )
        self._transport.abort()

    @property
    def is_bare(self) -> bool:
        """Whether its bytes are its socket's, with no TLS here or below."""
        return (
            self.tls is None and not isinstance(self._transport, Stream) and not self.is_closing()
        )

    def get_extra_info(self, name: str) -> Any:
        return self._transport.get_extra_info(name)

    def get_write_buffer_size(self) -> int:
        return int(self._transport.get_write_buffer_size())

    # As a protocol.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        if self._on_open:
            self._on_open(self)

    def data_received(self, data: bytes) -> None:
        notified = False
        if tls := self.tls:
            incoming = self._incoming
            incoming.write(data)
            records = []
            try:
                while incoming.pending and not notified:
                    records.append(record := tls.read(_RECORD))
                    notified = not record
            except ssl.SSLWantReadError:
                self._flush_tls()
            except ssl.SSLZeroReturnError:
                notified = True
            except ssl.SSLError:
                return self.abort()
            data = b"".join(records)
        if data and self._protocol:
            self._protocol.data_received(data)
        elif data:
            self.unread += data
            self.pause(len(self.unread) >= MAX_UNREAD)
            self._wake()
        if notified:
            self.eof_received()
        return None

    def eof_received(self) -> bool:
        if not self._ended:
            self._ended = True
            self._wake()
            if self._protocol:
                self._protocol.eof_received()
        return True  # closing is the protocol's decision

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = self._ended = self._shut = True
        self._wake()
        protocol, self._protocol, self.tls = self._protocol, None, None
        if protocol:
            protocol.connection_lost(exc)
        if self.on_close:
            self.on_close(self)

    def pause_writing(self) -> None:
        self.blocked = True
        if self._protocol:
            self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self.blocked = False
        if self._protocol:
            self._protocol.resume_writing()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _flush_tls(self) -> None:
        if self._outgoing.pending and not (self._shut or self.is_closing()):
            self._transport.write(self._outgoing.read())

    def _send_close_notify(self) -> None:
        if self.tls:
            with contextlib.suppress(ssl.SSLError):  # it would go on to wait for the peer's
                self.tls.unwrap()
            self._flush_tls()

    def _close_if_stuck(self, before: int | None) -> None:
        if not self.closed and (waiting := self.get_write_buffer_size()):
            if waiting == before:
                self.abort()
            else:
                asyncio.get_running_loop().call_later(CLOSE_SECONDS, self._close_if_stuck, waiting)


class _Discard(asyncio.Protocol):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._heard = True
        self._check(MAX_LINGERS)

    def data_received(self, data: bytes) -> None:
        self._heard = True

    def eof_received(self) -> None:
        self._stream.close()

    def _check(self, lingers: int) -> None:
        if self._heard and lingers and not self._stream.closed:
            self._heard = False
            asyncio.get_running_loop().call_later(LINGER_SECONDS, self._check, lingers - 1)
        else:
            self._stream.close()
