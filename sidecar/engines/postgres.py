"""PostgreSQL: the client logs in to the sidecar with a placeholder, and the sidecar to the server.

After that the conversation is a tunnel, except that what the server says is scrubbed.
"""

import asyncio
from dataclasses import replace

import orjson

from policies.errors import Code, Refusal
from policies.hosts import Endpoint
from sidecar.caller import Caller
from sidecar.edge.tls import Terminator
from sidecar.engines import postgres_wire as wire
from sidecar.engines.tunnel import OPENED
from sidecar.entry import Entry
from sidecar.gate.ends import Route
from sidecar.gate.exchange import MAX_EARLY, Exchange
from sidecar.gate.frames import FramedScrubber
from sidecar.gate.messages import End, Outgoing, ReplyHead, refusal_reply
from sidecar.gate.phases import Gate
from sidecar.stream import Stream

# SQLSTATEs, by which drivers tell a wrong password from a fault that may pass.
_STATES = {Code.FOREIGN_CREDENTIAL: "28P01", Code.PLACEHOLDER_MISUSE: "28P01"}
_REFUSED, _FAILED = "28000", "08006"


class Postgres:
    """For one listener."""

    def __init__(self, gate: Gate, terminator: Terminator) -> None:
        self.gate = gate
        self.logins: dict[tuple[Caller, Endpoint, bytes], bytes] = {}
        """Each open session's placeholder, by the key that cancels its queries."""
        self._terminator = terminator

    def brokers(self, target: Endpoint) -> bool:
        configs = self.gate.broker.secrets.configs.values()
        return any(each.kind == "postgres" and each.is_bound_to(target) for each in configs)

    async def serve(self, stream: Stream, entry: Entry) -> None:
        """Any client may come here to be refused in words that it will show."""
        assert entry.target
        target = entry.target
        entry = replace(entry, tunnel="tcp")
        try:
            packet = await self._first_packet(stream, target)
            if packet.startswith(wire.CANCEL):
                login = self.logins.get((entry.caller, target, packet[4:]))
                if login is None:
                    raise Refusal(Code.NOT_ALLOWED, "that is no open session of this agent's")
                return _Session(self, stream, entry, login, packet).open()
            if not packet.startswith(wire.VERSION_3):
                raise Refusal(Code.MALFORMED_REQUEST, "this is not version 3 of the protocol")
            wire.read_parameters(packet[4:])
            login = b""
            if self.brokers(target):
                login = await _ask_password(stream)
                if not entry.caller.placeholders.find_login(target, login).secrets:
                    raise _wrong_password(target)
            return _Session(self, stream, entry, login, packet).open()
        except Refusal as refusal:
            stream.write(_error(*refusal_reply(self.gate.refuse(entry, refusal))))
            return stream.linger()

    async def _first_packet(self, stream: Stream, target: Endpoint) -> bytes:
        packet = await wire.read_packet(stream, Code.MALFORMED_REQUEST)
        if packet == wire.WANTS_GSS:
            stream.write(b"N")
            packet = await wire.read_packet(stream, Code.MALFORMED_REQUEST)
        if packet == wire.WANTS_TLS:
            stream.write(b"S")
            await self._terminator.terminate(stream, target.host, http2=False)
            packet = await wire.read_packet(stream, Code.MALFORMED_REQUEST)
        return packet


class _Session(asyncio.Protocol):
    """The sandbox's end."""

    def __init__(
        self, engine: Postgres, stream: Stream, entry: Entry, login: bytes, packet: bytes
    ) -> None:
        assert entry.target
        self.pause = stream.pause
        self.gate = engine.gate
        self.packet = packet
        self.scrubber = entry.caller.placeholders.scrubber
        self._logins = engine.logins
        self._stream = stream
        self._login = login
        self._place = (entry.caller, entry.target)
        self._key: bytes | None = None
        self._early: bytes | None = b""  # None once the server has accepted the login
        self._exchange = Exchange(engine.gate, entry, None, self, self, login)

    def open(self) -> None:
        self._exchange.open()
        self._stream.attach(self)

    def accepted(self, key: bytes) -> None:
        self._key, self._logins[*self._place, key] = key, self._login
        early, self._early = self._early, None
        if early:
            self._exchange.request(early, None)

    def data_received(self, data: bytes) -> None:
        if self._early is None:
            self._exchange.request(data, None)
        elif len(self._early) + len(data) <= MAX_EARLY:
            self._early += data  # the server would take it for a step of the sidecar's login
        else:
            self._exchange.abort(Refusal(Code.MALFORMED_REQUEST, "too much came before the login"))

    def eof_received(self) -> None:
        if self._early is None:
            self._exchange.request(b"", ())
        elif not self.packet.startswith(wire.CANCEL):
            self._stream.close()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._key is not None:
            self._logins.pop((*self._place, self._key), None)
        self._exchange.client_closed()

    def pause_writing(self) -> None:
        self._exchange.client_blocked(True)

    def resume_writing(self) -> None:
        self._exchange.client_blocked(False)

    def send(self, head: ReplyHead | None, data: bytes, end: End) -> None:
        self._stream.write(_error(head, data) if head and head.status != OPENED else data)
        if end is not None:
            self.connection_lost(None)  # once it lingers, it is not told
            self._stream.linger()

    def cut(self) -> None:
        self._stream.abort()

    def reuse(self, route: Route, repeatable: bool) -> None:
        return None

    async def connect(self, route: Route) -> "_Server":
        if len(self._exchange.leave.secrets) != 1:
            raise _wrong_password(route.endpoint)
        stream, address = await self.gate.dialler.dial(route)
        try:
            async with asyncio.timeout(self.gate.limits.connect_timeout):
                stream.write(wire.message(b"", wire.WANTS_TLS))
                if await stream.read(1) != b"S":
                    raise Refusal(
                        Code.UPSTREAM_TLS_FAILED,
                        f"{route.endpoint} does not offer TLS, and a login never goes without it",
                        "the operator should set ssl = on in postgresql.conf",
                    )
            await self.gate.dialler.secure(stream, route, ["postgresql"])
        except BaseException as error:
            stream.abort()
            if isinstance(error, OSError):
                raise _gone(error) from None
            raise
        return _Server(self, stream, address)


class _Server(asyncio.Protocol):
    """The far end. Every byte, those of the login too, goes by way of the exchange's meter."""

    def __init__(self, session: _Session, stream: Stream, address: str) -> None:
        self.address = address
        self.pause = stream.pause
        self._session = session
        self._stream = stream
        self._scrubber = FramedScrubber(session.scrubber, wire.server_frame)
        self._task: asyncio.Task[None] | None = None

    def begin(self, exchange: Exchange, request: Outgoing, data: bytes, end: End) -> None:
        self._exchange = exchange
        self._task = asyncio.create_task(self._start())

    def send(self, data: bytes, end: End) -> None:
        self._stream.write(data)
        if end is not None:
            self._stream.write_eof()

    def abort(self) -> None:
        if self._task:
            self._task.cancel()
        self._stream.close()

    def data_received(self, data: bytes) -> None:
        try:
            clean = self._scrubber.feed(data)
        except Exception as error:
            return self._exchange.abort(error)
        self._exchange.scrubbed = self._scrubber.matched
        return self._exchange.reply(None, clean, None)

    def eof_received(self) -> None:
        self._exchange.reply(None, b"", ())
        self._stream.attach(asyncio.Protocol())
        self._stream.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._exchange.upstream_lost(_gone(exc))

    def pause_writing(self) -> None:
        self._exchange.upstream_blocked(True)

    def resume_writing(self) -> None:
        self._exchange.upstream_blocked(False)

    async def _start(self) -> None:
        try:
            async with asyncio.timeout(self._session.gate.limits.connect_timeout):
                if self._session.packet.startswith(wire.CANCEL):
                    self._say(wire.message(b"", self._session.packet))
                    self._exchange.reply(ReplyHead(OPENED, b"OK", []), b"", None)
                else:
                    await self._log_in()
            self._stream.attach(self)
        except Exception as error:
            self._exchange.abort(_gone(error) if isinstance(error, OSError) else error)

    async def _log_in(self) -> None:
        from sidecar.engines.postgres_login import MAX_MESSAGES, Login

        (secret,), packet = self._exchange.leave.secrets.values(), self._session.packet
        parameters = {**wire.read_parameters(packet[4:]), b"user": secret.reveal("user")}
        self._say(wire.startup(packet[:4], parameters))
        assert self._stream.tls
        login = Login(self._say, self._hear)
        await login.prove(secret, self._stream.tls)

        # The client's own queries wait until the server is ready, or has said why it is not.
        said, key, kind = [*login.notices, wire.message(b"R", wire.OK)], b"", b""
        while kind not in (b"Z", b"E"):
            if len(said) > MAX_MESSAGES:
                raise Refusal(Code.UPSTREAM_PROTOCOL, "the upstream never says that it is ready")
            kind, body = await self._hear(charge=False)
            key = body if kind == b"K" else key
            said.append(wire.message(kind, body))
        self._exchange.reply(ReplyHead(OPENED, b"OK", []), b"", None)
        self.data_received(b"".join(said))
        self._session.accepted(key)

    def _say(self, data: bytes) -> None:
        self._exchange.request(data, None)

    async def _hear(self, charge: bool = True) -> tuple[bytes, bytes]:
        """A message that is to be passed on is charged then."""
        kind = await self._stream.read(1)
        body = await wire.read_packet(self._stream, Code.UPSTREAM_PROTOCOL)
        if charge:
            self._exchange.in_turn(len(body) + 5, lambda: None)
        return kind, body


async def _ask_password(stream: Stream) -> bytes:
    """In the clear, since it is only a placeholder."""
    stream.write(wire.message(b"R", wire.CLEARTEXT))
    if await stream.read(1) != b"p":
        raise Refusal(Code.MALFORMED_REQUEST, "the client did not answer with a password")
    return (await wire.read_packet(stream, Code.MALFORMED_REQUEST)).removesuffix(b"\0")


def _error(head: ReplyHead, body: bytes) -> bytes:
    """A refusal, from its HTTP form."""
    refusal = orjson.loads(body)
    state = _STATES.get(refusal["code"], _REFUSED if head.status < 500 else _FAILED)
    detail = f"{refusal['code']}, decision {refusal['decision_id']}"
    return wire.fatal(state, f"exeat: {refusal['reason']}", detail, refusal["hint"])


def _wrong_password(target: Endpoint) -> Refusal:
    return Refusal(
        Code.FOREIGN_CREDENTIAL,
        f"that is not this agent's password for {target}",
        "use the placeholder in PGPASSWORD; an agent has one if its `secrets:` list the login",
    )


def _gone(error: Exception | None) -> Refusal:
    if isinstance(error, TimeoutError):
        return Refusal(Code.UPSTREAM_TIMEOUT, "the server did not finish the login in time")
    return Refusal(Code.UPSTREAM_CLOSED, "the server closed the connection")
