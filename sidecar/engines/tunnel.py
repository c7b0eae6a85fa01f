"""Opaque tunnels: bytes are metered and passed on, unread."""

import asyncio
import contextlib
import os
from collections.abc import Callable

from policies.errors import Code, Refusal
from sidecar.engines.splice import Splice
from sidecar.entry import Entry
from sidecar.gate.ends import Route
from sidecar.gate.exchange import Exchange
from sidecar.gate.messages import End, Outgoing, ReplyHead
from sidecar.gate.phases import Gate
from sidecar.stream import Stream

type Answer = Callable[[ReplyHead, bytes], None]
"""Tells the client how its tunnel went, in the terms of the way by which it came in."""

OPENED = 200
SPLICE_AFTER = 1024 * 1024  # bytes: below this it is not worth four more descriptors


class Tunnel(asyncio.Protocol):
    """The sandbox's end."""

    def __init__(self, gate: Gate, stream: Stream, entry: Entry, answer: Answer) -> None:
        self.pause = stream.pause
        self._gate = gate
        self._stream = stream
        self._answer = answer
        self._exchange = Exchange(gate, entry, None, self, self)

    def open(self) -> None:
        self._stream.attach(self)
        self._exchange.open()

    def data_received(self, data: bytes) -> None:
        self._exchange.request(data, None)

    def eof_received(self) -> None:
        self._exchange.request(b"", ())

    def connection_lost(self, exc: Exception | None) -> None:
        self._exchange.client_closed()

    def pause_writing(self) -> None:
        self._exchange.client_blocked(True)

    def resume_writing(self) -> None:
        self._exchange.client_blocked(False)

    def send(self, head: ReplyHead | None, data: bytes, end: End) -> None:
        if head:
            self._answer(head, data)
        else:
            self._stream.write(data)
        if end is not None:
            self._stream.linger()

    def cut(self) -> None:
        self._stream.abort()

    def reuse(self, route: Route, repeatable: bool) -> None:
        return None

    async def connect(self, route: Route) -> "_FarEnd":
        return _FarEnd(self._stream, *await self._gate.dialler.dial(route))


class _FarEnd(asyncio.Protocol):
    def __init__(self, client: Stream, stream: Stream, address: str) -> None:
        self._client = client
        self._sent_all = self._heard_all = False
        self.address = address
        self._stream = stream
        self._until_splice = SPLICE_AFTER
        self._splice: Splice | None = None

    def begin(self, exchange: Exchange, request: Outgoing, data: bytes, end: End) -> None:
        self._exchange = exchange
        exchange.reply(ReplyHead(OPENED, b"OK", []), b"", None)
        self.send(data, end)
        self._stream.attach(self)

    def send(self, data: bytes, end: End) -> None:
        self._stream.write(data)
        if end is not None:
            self._sent_all = True
            self._stream.write_eof()
            if self._heard_all:
                self._end()

    def pause(self, paused: bool) -> None:
        if not (self._splice and self._splice.running):  # which keeps its own pace
            self._stream.pause(paused)

    def abort(self) -> None:
        self._stop_splicing()
        if self._client.closed:
            self._stream.close()  # its last bytes may still be on their way out
        else:
            self._stream.abort()  # a clean end would pass a cut upload off as whole

    def data_received(self, data: bytes) -> None:
        self._exchange.reply(None, data, None)
        due, self._until_splice = (
            0 < self._until_splice <= len(data),
            self._until_splice - len(data),
        )
        if due and hasattr(os, "splice") and self._stream.is_bare and self._client.is_bare:
            with contextlib.suppress(OSError):
                self._splice = Splice(self._stream, self._client, self._exchange.in_turn)

    def eof_received(self) -> None:
        self._heard_all = True
        self._exchange.in_turn(0, self._client.write_eof)
        if self._sent_all:
            self._end()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_splicing()
        if self._heard_all:  # a reset passed on now could destroy an answer that is whole
            return self._end()
        reset = Refusal(Code.UPSTREAM_CLOSED, "the upstream reset the tunnel")
        return self._exchange.upstream_lost(reset)

    def pause_writing(self) -> None:
        self._exchange.upstream_blocked(True)

    def resume_writing(self) -> None:
        self._exchange.upstream_blocked(False)

    def _stop_splicing(self) -> None:
        if self._splice:
            self._splice.stop()

    def _end(self) -> None:
        self._exchange.reply(None, b"", ())
        self._stream.attach(asyncio.Protocol())
        self._stream.close()
