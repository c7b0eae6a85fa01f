"""One sandbox's ways in. Each ends in a stream and an `Entry`, handed to an engine or a tunnel."""

import asyncio
import re
import socket
import ssl
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from functools import partial

from policies.errors import Code, Refusal
from policies.grants import AllowRule
from policies.hosts import WEB_PORTS, Endpoint
from sidecar.caller import Caller
from sidecar.edge import connect, socks
from sidecar.edge.names import Names
from sidecar.edge.tls import HANDSHAKE, Terminator, peek_server_name
from sidecar.engines.choice import Engines
from sidecar.engines.postgres import Postgres
from sidecar.engines.postgres_wire import is_opening as is_postgres
from sidecar.engines.tunnel import OPENED, Answer, Tunnel
from sidecar.entry import Entry, Keyring
from sidecar.gate.messages import ReplyHead, refusal_reply
from sidecar.gate.phases import Gate, too_many
from sidecar.listeners import Listeners
from sidecar.stream import Stream

BACKLOG = 1024
SILENCE_SECONDS = 10  # after which a client is taken to be waiting for the server to speak first

_SO_ORIGINAL_DST = 80  # linux/netfilter_ipv4.h
_HTTP2_PREFACE = b"PRI * HTTP/2"
_UNDECIDED = re.compile(rb"[A-Z_-]{0,32}|PRI[ *HTP/]{0,8}")
_HTTP = re.compile(rb"[A-Z_-]+ ")

type Way = Callable[[Stream], Awaitable[None]]


class Doorway:
    """It lasts as long as its `keeper`, which is the sandbox's agent or else nobody."""

    address: Endpoint  # of the proxy, once it listens

    def __init__(
        self,
        gate: Gate,
        terminator: Terminator,
        engines: Engines,
        keeper: Caller,
        password: str | None,
    ) -> None:
        self.streams: set[Stream] = set()
        self._gate = gate
        self._terminator = terminator
        self.engines = engines
        self.keyring = Keyring(keeper, password)
        self.keeper = keeper
        self._entry = Entry(keeper, self.keyring)
        self._whose: dict[Stream, Caller] = {}  # those on which every request is one caller's
        self._names = Names()
        self._postgres = Postgres(gate, terminator)
        self._listening: list[asyncio.Server | asyncio.BaseTransport] = []
        self._tasks: set[asyncio.Task[None]] = set()

    async def listen(self, listeners: Listeners) -> None:
        loop = asyncio.get_running_loop()
        self.address = Endpoint(*listeners.proxy.getsockname()[:2])
        ways: list[tuple[socket.socket | None, Way]] = [
            (listeners.proxy, self._by_proxy),
            (listeners.transparent, self._by_capture),
            (listeners.dns_tcp, self._by_dns),
        ]
        for sock, way in ways:
            if sock:
                accept = partial(Stream, partial(self._accept, way), self._forget)
                self._listening.append(await loop.create_server(accept, sock=sock, backlog=BACKLOG))
        if sock := listeners.dns_udp:
            transport, _ = await loop.create_datagram_endpoint(lambda: self._names, sock=sock)
            self._listening.append(transport)

    def take_in(self, stream: Stream) -> None:
        """Serve a connection that came to another listener, as if it had come to our proxy."""
        if not stream.closed:
            stream.on_close = self._forget
            self._accept(self._by_proxy, stream)

    def give_to(self, caller: Caller) -> None:
        """From now on, what names no other caller is this one's."""
        self.keyring.default = self._entry.caller = caller
        if caller is not self.keeper:
            self.hang_up_on([self.keeper])  # or a client would go on being refused on them

    def hang_up_on(self, callers: Collection[Caller]) -> None:
        for stream in [each for each, caller in self._whose.items() if caller in callers]:
            stream.close()

    def stop_listening(self) -> None:
        for listener in self._listening:
            listener.close()

    def close(self) -> None:
        self.stop_listening()
        for stream in list(self.streams):
            stream.close()
        self.engines.reset()

    def _accept(self, way: Way, stream: Stream) -> None:
        if len(self.streams) >= (limit := self._gate.limits.connections):
            refusal = self._gate.refuse(self._entry, too_many(limit))
            connect.answer(stream, *refusal_reply(refusal))
            stream.close()
            return
        self.streams.add(stream)
        task = asyncio.create_task(self._guard(way, stream))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _forget(self, stream: Stream) -> None:
        self.streams.discard(stream)
        self._whose.pop(stream, None)

    async def _guard(self, way: Way, stream: Stream) -> None:
        try:
            async with asyncio.timeout(self._gate.limits.header_timeout):
                await way(stream)
        except OSError:  # gone, or too slow, before it had asked for anything
            stream.close()
        except Exception as error:
            self._gate.refuse(self._entry, error)
            stream.linger()

    # The ways in.

    async def _by_proxy(self, stream: Stream) -> None:
        if not stream.unread:
            await stream.fill()
        by_socks = stream.unread[0] == socks.VERSION
        known = await socks.log_in(stream, self._entry) if by_socks else self._entry
        answer = partial(socks.answer if by_socks else connect.answer, stream)
        try:
            if by_socks:
                entry: Entry | None = replace(known, target=await socks.read_target(stream))
            else:
                entry = await connect.read_target(self._gate, stream, known)
        except Refusal as refusal:
            answer(*refusal_reply(self._gate.refuse(known, refusal)))
            return stream.linger()
        if entry is None:
            return self.engines.serve(stream, known, http2=False)
        return await self._toward(entry, stream, answer)

    async def _by_capture(self, stream: Stream) -> None:
        original = stream.get_extra_info("socket").getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)
        target = Endpoint(socket.inet_ntoa(original[4:8]), int.from_bytes(original[2:4]))
        await self._toward(Entry(self._entry.caller, target=target), stream, _say_nothing)

    async def _by_dns(self, stream: Stream) -> None:
        await self._names.serve_tcp(stream)
        stream.close()

    # Once the target is known.

    async def _toward(self, entry: Entry, stream: Stream, answer: Answer) -> None:
        assert entry.target
        target = Endpoint(self._names.behind(entry.target.host), entry.target.port)
        entry = replace(entry, target=target)
        if stream in self.streams:
            self._whose[stream] = entry.caller
        tunnel = await self._gate.tunnel_for(entry.caller, target)
        brokered = self._postgres.brokers(target)
        if tunnel == "tcp" and not brokered:
            return Tunnel(self._gate, stream, replace(entry, tunnel="tcp"), answer).open()

        # Clients hide the body of a refused CONNECT. So say yes, and refuse the request inside.
        answer(ReplyHead(OPENED, b"Connection established", []), b"")
        opening = await _opening(stream)
        if brokered or is_postgres(opening):
            return await self._postgres.serve(stream, entry)
        if opening and opening[0] == HANDSHAKE:
            try:
                return await (self._pass_tls if tunnel else self._end_tls)(stream, entry)
            except OSError as error:
                self._gate.refuse(replace(entry, tls=True), _tls_refusal(error))
        elif _HTTP.match(opening):
            return self.engines.serve(stream, entry, http2=opening.startswith(_HTTP2_PREFACE))
        elif opening or target.port not in WEB_PORTS or not _rules(entry):
            # Not HTTP, so it would need a tunnel. The gate has the last word, and records it.
            return Tunnel(self._gate, stream, replace(entry, tunnel="tcp"), _say_nothing).open()
        return stream.close()

    async def _end_tls(self, stream: Stream, entry: Entry) -> None:
        assert entry.target
        wants_http2 = any(rule.http2 for rule in _rules(entry))
        name, http2 = await self._terminator.terminate(stream, entry.target.host, wants_http2)
        self.engines.serve(stream, replace(entry, tls=True, server_name=name), http2=http2)

    async def _pass_tls(self, stream: Stream, entry: Entry) -> None:
        entry = replace(entry, tunnel="tls", server_name=await peek_server_name(stream))
        Tunnel(self._gate, stream, entry, _say_nothing).open()


async def _opening(stream: Stream) -> bytes:
    """Enough of what the client sends first to tell TLS and HTTP from all else. It stays unread."""
    try:
        async with asyncio.timeout(SILENCE_SECONDS):
            while _UNDECIDED.fullmatch(stream.unread):
                await stream.fill()
    except OSError:
        pass
    return bytes(stream.unread[:64])


def _rules(entry: Entry) -> list[AllowRule]:
    """The chain's rules for this target. They choose how to listen, and never what is allowed."""
    assert entry.target
    return entry.caller.standing.rules_for(entry.target)


def _say_nothing(head: ReplyHead, body: bytes) -> None:
    """The client believes that it is already connected, so all it can be shown is a close."""


def _tls_refusal(error: OSError) -> Refusal:
    why = error.reason if isinstance(error, ssl.SSLError) else error
    return Refusal(
        Code.CLIENT_TLS_FAILED,
        f"the client's TLS handshake failed: {why}",
        "have it trust the CA in SSL_CERT_FILE; one that pins certificates needs `protocol: tls`",
    )
