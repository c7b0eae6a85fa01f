"""The credentials that one worker is serving: each is admitted on first use, and ended again."""

import asyncio
import socket
import ssl
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from broker.remote.line import Denied, Unreachable
from exeat.gateway.passwords import Seal, digest
from exeat.gateway.sources import Source
from exeat.gateway.terms import MAX_SESSIONS, Admission, Proof
from exeat.identity import Identity
from exeat.launcher import launched_by
from exeat.session import Session
from exeat.station import Station
from exeat.terminal import note
from policies.errors import Code, ExeatError, Refusal
from sidecar.caller import Caller
from sidecar.edge.doorway import Doorway
from sidecar.gate.records import as_refusal
from sidecar.nobody import nobody
from tokenizer.placeholders import Placeholders

SANDBOX = "gateway"  # in the records of what no credential answers for
TICK = 0.25  # seconds between looks for revocations, expiries and idleness
ROLL_CALL = 5  # seconds; finds a revocation whose author died before it could say so
ADMITTING = 4  # at once
RETRY = 1  # second, before a credential that could not be admitted is asked about again
MAX_REFUSED = 5 * MAX_SESSIONS


@dataclass(eq=False, slots=True)
class _Guest:
    id: str
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    session: Session | None = None
    door: Doorway | None = None
    refusal: Refusal | None = None  # why it is not served, or no longer
    path: str = ""
    expires_at: float = float("inf")
    used_at: float = field(default_factory=time.monotonic)


class Guests:
    """The porch's usher. `alone` says that no other worker shares the listener."""

    def __init__(
        self, station: Station, source: Source, seal: Seal, idle: float, *, alone: bool
    ) -> None:
        self._station = station
        self._source = source
        self._seal = seal
        self._idle = idle
        self._alone = alone
        self._guests: dict[str, _Guest] = {}  # by the password's hash
        self._refused: dict[str, tuple[Refusal, float]] = {}  # and until when
        self._admitting = asyncio.Semaphore(ADMITTING)
        self._tasks: set[asyncio.Task[None]] = set()
        self._heard_at = time.monotonic()

    def __len__(self) -> int:
        return len(self._guests)

    @property
    def in_touch(self) -> bool:
        """Whether a revocation would be heard of."""
        return time.monotonic() - self._heard_at < self._source.patience(self._station.broker)

    async def listen(
        self, sock: socket.socket, context: Callable[[], ssl.SSLContext], *, plain: bool
    ) -> None:
        station = self._station
        chain, none = nobody(station.config.project), Placeholders(station.broker.secrets)
        keeper = Caller(SANDBOX, chain, none, launched_by(), SANDBOX)
        await station.sidecar.open_porch(keeper, sock, self, context, plain=plain)

    def id_of(self, password: bytes) -> str | None:
        return self._seal.id_in(password)

    async def door_for(self, password: bytes) -> Doorway:
        key = digest(password)
        guest = self._guests.get(key) or self._arrive(key, password)
        await guest.settled.wait()
        if guest.refusal:
            raise _again(guest.refusal)
        assert guest.door
        guest.used_at = time.monotonic()
        return guest.door

    async def keep(self, on_new_ca: Callable[[], None]) -> None:
        """Until cancelled."""
        async with asyncio.TaskGroup() as group:  # apart, since a call to the broker may hang
            group.create_task(self._follow_revocations(on_new_ca))
            group.create_task(self._keep_time())

    # Coming.

    def _arrive(self, key: str, password: bytes) -> _Guest:
        refusal, until = self._refused.get(key, (None, 0))
        if refusal and time.monotonic() < until:
            raise _again(refusal)
        if len(self._guests) >= MAX_SESSIONS:
            reason = f"a gateway's worker serves {MAX_SESSIONS:,} credentials at once"
            raise Refusal(Code.TOO_MANY_CONNECTIONS, reason, "add replicas", retry_after=1)
        if not self.in_touch:
            raise _out_of_touch()
        id = self.id_of(password)
        assert id
        # On the roll before it is looked up, so that no revocation falls between the two.
        guest = self._guests[key] = _Guest(id)
        self._tasks.add(task := asyncio.create_task(self._admit(key, guest, password.decode())))
        task.add_done_callback(self._tasks.discard)
        return guest

    async def _admit(self, key: str, guest: _Guest, password: str) -> None:
        try:
            async with self._admitting:
                proof = Proof(id=guest.id, sha256=key)
                admission = await asyncio.to_thread(self._source.admit, proof)
                if admission is None:
                    return self._end(key, guest, _gone(guest.id), float("inf"))
                session = guest.session = await self._open(admission)
            if guest.refusal:
                return await session.end()
            self._check_minting(session)
            session.family.at_gateway = True
            session.family.keep_apart()
            guest.door = self._station.sidecar.lodge(session.caller, password)
            guest.path, guest.expires_at = admission.path, admission.expires_at
            return guest.settled.set()
        except Exception as error:
            return self._end(key, guest, _for_the_agent(guest.id, error), RETRY)

    async def _open(self, admission: Admission) -> Session:
        config = self._station.config
        if admission.project != config.project:  # projects on one machine share their papers
            raise Refusal(Code.CHAIN_INVALID, "this credential is for another project's gateway")
        if admission.agent not in config.agents:
            raise Refusal(Code.CHAIN_INVALID, f"there is no longer an agent {admission.agent}")
        path = "/".join(filter(None, (config.agent_path(admission.agent), admission.task)))
        if path != admission.path:
            raise _moved(admission.path)
        return await self._station.admit(
            Identity.of(config, admission.agent, admission.task),
            sandbox=admission.sandbox,
            runtime=admission.runtime,
            isolation=admission.isolation,
            profile=admission.profile,
            launched_by=admission.launched_by,
            placeholders=admission.placeholders,
        )

    def _check_minting(self, session: Session) -> None:
        minting = [name for name, secret in session.secrets.items() if secret.mints]
        if minting and not self._alone:
            raise Refusal(
                Code.SECRET_UNAVAILABLE,
                f"the secret {minting[0]} mints tokens, which a gateway's workers can't share",
                "the operator can serve this agent from a gateway with --workers 1",
            )

    # Going.

    def _end(self, key: str, guest: _Guest, why: Refusal, barred: float = 0) -> None:
        """For `barred` seconds it is refused without asking, so that it can't flood the broker."""
        if self._guests.get(key) is guest:
            del self._guests[key]
            self._refused.pop(key, None)
            if barred:
                self._refused[key] = why, time.monotonic() + barred
            if len(self._refused) > MAX_REFUSED:
                del self._refused[next(iter(self._refused))]
            guest.refusal = _again(why)
            guest.settled.set()
        if session := guest.session:
            code = Code.CHAIN_REVOKED if why.code is Code.PROXY_AUTH_REQUIRED else why.code
            for exchange in list(session.caller.exchanges):
                exchange.abort(Refusal(code, why.reason, why.hint))
            if guest.door:
                guest.door.close()
            # Settling its leases may wait on the broker, and the next revocation must not.
            self._tasks.add(task := asyncio.create_task(session.end()))
            task.add_done_callback(self._tasks.discard)

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            now, ticks, in_touch = time.time(), time.monotonic(), self.in_touch
            for key, guest in list(self._guests.items()):
                if not in_touch:
                    self._end(key, guest, _out_of_touch())
                elif now >= guest.expires_at:
                    expired = Refusal(Code.CHAIN_EXPIRED, f"the credential {guest.id} has expired")
                    self._end(key, guest, expired)
                elif guest.door and guest.door.keeper.chain.path != guest.path:
                    self._end(key, guest, _moved(guest.path))
                elif _is_in_use(guest):
                    guest.used_at = ticks
                elif ticks - guest.used_at > self._idle:
                    self._end(key, guest, Refusal(Code.CHAIN_EXPIRED, "it was idle"))

    async def _follow_revocations(self, on_new_ca: Callable[[], None]) -> None:
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1, "credentials")
        known, called_at, failing = None, 0.0, False
        while True:
            asked = time.monotonic()
            try:
                epoch = await loop.run_in_executor(thread, self._source.epoch)
                if epoch != known or asked - called_at > ROLL_CALL:
                    ids = [guest.id for guest in self._guests.values()]
                    standing = await loop.run_in_executor(thread, self._source.standing, ids)
                    self._shut_out(set(standing.gone))
                    known, called_at = epoch, asked
                    if standing.ca != self._seal.id:
                        on_new_ca()
                self._heard_at, failing = asked, False
            except ExeatError as error:
                if isinstance(error, Denied) and error.status in (401, 403):
                    self._heard_at = float("-inf")  # this is no longer a gateway
                if not failing:
                    note(f"can't learn which credentials are revoked: {error}")
                failing = True
            await asyncio.sleep(TICK)

    def _shut_out(self, ids: set[str]) -> None:
        for key, guest in list(self._guests.items()):
            if guest.id in ids:
                self._end(key, guest, _gone(guest.id), float("inf"))


def _is_in_use(guest: _Guest) -> bool:
    if not (guest.door and guest.session):
        return True
    # Tokens that were minted for it live here alone.
    return bool(guest.door.streams or guest.session.placeholders.finder().minted)


def _gone(id: str) -> Refusal:
    reason = f"the credential {id} has expired or been revoked"
    return Refusal(Code.PROXY_AUTH_REQUIRED, reason, "ask the launcher for a new one")


def _moved(path: str) -> Refusal:
    """The launcher's team was checked against the path, and another team may own the new one."""
    reason = f"{path} has moved since this credential was made"
    return Refusal(Code.CHAIN_INVALID, reason, "ask the launcher for a new one")


def _out_of_touch() -> Refusal:
    reason = "the gateway can't learn which credentials are revoked"
    return Refusal(Code.BROKER_UNREACHABLE, reason, "try again shortly", retry_after=1)


def _again(refusal: Refusal) -> Refusal:
    """One that is raised many times would gather every traceback."""
    return Refusal(refusal.code, refusal.reason, refusal.hint, retry_after=refusal.retry_after)


def _for_the_agent(id: str, error: Exception) -> Refusal:
    if isinstance(error, Unreachable):  # which names the broker's address
        return _out_of_touch()
    if not isinstance(error, ExeatError) or type(error) is Refusal:
        return _again(as_refusal(error))
    note(f"can't serve the credential {id}: {error}")  # it may name a secret's source
    code = Code.CHAIN_INVALID if isinstance(error, Denied) else Code.SECRET_UNAVAILABLE
    return Refusal(code, "the gateway can't serve this credential", "its own log says why")
