"""A listener that anybody may reach, shared by many sandboxes.

It ends the proxy's own TLS, reads the first request's password, and hands the connection, still
unread, to the doorway that the password opens. Each doorway has its own engines, pools and limits.
"""

import asyncio
import socket
import ssl
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Protocol

from broker.credit import Credit
from policies.errors import Code, Refusal
from sidecar.caller import Caller
from sidecar.edge import connect, socks
from sidecar.edge.doorway import BACKLOG, Doorway
from sidecar.edge.tls import HANDSHAKE
from sidecar.entry import Entry, passwords_in, unidentified
from sidecar.gate.messages import RequestHead, refusal_reply
from sidecar.gate.phases import Gate, too_many
from sidecar.handshakes import peek_request_head
from sidecar.stream import Stream

MAX_STRANGERS = 2048  # connections that have shown no password of ours
STRANGER_SECONDS = 10
GUESS_BURST, GUESS_SECONDS = 20, 10  # made-up passwords that are recorded: so many, then one each
HANDSHAKE_BURST, HANDSHAKES_A_SECOND = 512, 50  # from one source, that lead to no doorway
HANDSHAKE_PAUSE = 0.25  # seconds before one that is over that rate looks again

_FRAMING = (b"content-length", b"transfer-encoding")


class Usher(Protocol):
    def id_of(self, password: bytes) -> str | None:
        """That of its credential, if it was ever issued. Asks nobody."""

    async def door_for(self, password: bytes) -> Doorway:
        """Raises `Refusal`."""


class Porch:
    def __init__(
        self,
        gate: Gate,
        keeper: Caller,
        usher: Usher,
        context: Callable[[], ssl.SSLContext],
        plain: bool,
    ) -> None:
        """What no doorway takes is recorded as `keeper`'s. `plain` serves clients with no TLS."""
        self._gate = gate
        self._entry = Entry(keeper)
        self._usher = usher
        self._context = context
        self._plain = plain
        self._strangers = _Strangers()
        self._waiting: Counter[bytes] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()
        self._guesses = Credit(GUESS_BURST, 1 / GUESS_SECONDS)
        self._handshakes = Credit(HANDSHAKE_BURST, HANDSHAKES_A_SECOND)

    async def listen(self, sock: socket.socket) -> None:
        accept = partial(Stream, self._accept, self._strangers.discard)
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(accept, sock=sock, backlog=BACKLOG)

    def stop_listening(self) -> None:
        self._server.close()

    def close(self) -> None:
        self.stop_listening()
        self._strangers.clear()
        for task in self._tasks:
            task.cancel()

    def _accept(self, stream: Stream) -> None:
        self._strangers.add(stream)
        self._tasks.add(task := asyncio.create_task(self._greet(stream)))
        task.add_done_callback(self._tasks.discard)

    async def _greet(self, outer: Stream) -> None:
        stream, source = outer, _source(_peer(outer))
        try:
            async with asyncio.timeout(STRANGER_SECONDS):
                stream = await self._secured(outer, source)
                password, head = await self._password(stream)
            self._strangers.discard(outer)
            await self._show_in(stream, password, head)
            if stream is not outer:
                self._handshakes.give_back(source)
        except Refusal as refusal:
            if not outer.closed:
                self._strangers.add(outer)  # for as long as it lingers
            connect.answer(stream, *refusal_reply(refusal))
            stream.linger()
        except OSError:  # gone, too slow, or speaking something else
            outer.close()
        except Exception as error:
            self._gate.refuse(self._entry, error)
            outer.abort()

    async def _secured(self, stream: Stream, source: bytes) -> Stream:
        if not stream.unread:
            await stream.fill()
        if stream.unread[0] == HANDSHAKE:
            # It waits and is not refused, since a crowd of sandboxes may share its address.
            while not (stream.closed or self._handshakes.take(source, time.monotonic())):
                await asyncio.sleep(HANDSHAKE_PAUSE)
            if stream.closed:
                raise ConnectionResetError("the connection closed")
            await stream.start_tls(self._context(), server_side=True)
            return stream.nested()
        if stream.unread[0] == socks.VERSION:
            stream.write(socks.NO_WAY_IN)
            raise ConnectionAbortedError("SOCKS5 is not served here")
        if not self._plain:
            raise self._in_the_clear((await peek_request_head(stream))[0])
        return stream

    async def _password(self, stream: Stream) -> tuple[bytes, RequestHead]:
        for _ in range(connect.MAX_CHALLENGES):
            head, size = await peek_request_head(stream)
            shown = passwords_in(head.headers)
            if password := next(filter(self._usher.id_of, shown), None):
                return password, head
            if any(shown):
                raise self._guessed(stream, head)
            if any(name.lower() in _FRAMING and value != b"0" for name, value in head.headers):
                break  # where its body ends is not worked out for a stranger
            # Many clients send their credential only when asked, and on the same connection.
            stream.take(size)
            reply, body = refusal_reply(self._counted(unidentified()))
            connect.answer(stream, reply, b"" if head.method == b"HEAD" else body)
        raise self._counted(unidentified())

    async def _show_in(self, stream: Stream, password: bytes, head: RequestHead) -> None:
        self._waiting[password] += 1
        try:
            if self._waiting[password] > (limit := self._gate.limits.connections):
                raise too_many(limit)
            door = await self._usher.door_for(password)
        except Refusal as refusal:
            raise self._gate.refuse(self._entry, refusal, head) from None
        finally:
            self._waiting[password] -= 1
            if not self._waiting[password]:
                del self._waiting[password]
        door.take_in(stream)

    def _in_the_clear(self, head: RequestHead) -> Refusal:
        """Some clients ignore `https://`. The operator should learn whose password showed."""
        reason = "this proxy takes only TLS"
        hint = "use a client that can speak TLS to a proxy, or ask the operator for --plain"
        if id := next(filter(None, map(self._usher.id_of, passwords_in(head.headers))), None):
            reason += f", and the credential {id} was sent without it"
            return self._gate.refuse(
                self._entry, Refusal(Code.MALFORMED_REQUEST, reason, hint), head
            )
        return self._counted(Refusal(Code.MALFORMED_REQUEST, reason, hint))

    def _guessed(self, stream: Stream, head: RequestHead) -> Refusal:
        refusal = unidentified()
        if not self._guesses.take(None, time.monotonic()):
            return self._counted(refusal)
        reason = f"the proxy credential from {_peer(stream)} is not one of this gateway's"
        return self._gate.refuse(self._entry, Refusal(refusal.code, reason, refusal.hint), head)

    def _counted(self, refusal: Refusal) -> Refusal:
        """In the metrics alone, or anybody could fill the log."""
        self._gate.records.metrics.refused[refusal.code] += 1
        return refusal


class _Strangers:
    """When it is full, the oldest from the busiest source makes way, so a newcomer always fits."""

    def __init__(self) -> None:
        self._sources: dict[Stream, bytes] = {}
        self._streams: dict[bytes, dict[Stream, None]] = {}

    def add(self, stream: Stream) -> None:
        if stream in self._sources:
            return
        if len(self._sources) >= MAX_STRANGERS:
            busiest = max(self._streams.values(), key=len)
            self._evict(next(iter(busiest)))
        source = self._sources[stream] = _source(_peer(stream))
        self._streams.setdefault(source, {})[stream] = None

    def discard(self, stream: Stream) -> None:
        if (source := self._sources.pop(stream, None)) is not None:
            del self._streams[source][stream]
            if not self._streams[source]:
                del self._streams[source]

    def clear(self) -> None:
        for stream in list(self._sources):
            self._evict(stream)

    def _evict(self, stream: Stream) -> None:
        self.discard(stream)
        stream.abort()


def _peer(stream: Stream) -> str:
    return str((stream.get_extra_info("peername") or ("",))[0])


def _source(address: str) -> bytes:
    """One machine commonly has a whole /64."""
    if ":" in address:
        return socket.inet_pton(socket.AF_INET6, address.partition("%")[0])[:8]
    return address.encode()
