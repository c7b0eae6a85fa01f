"""One sidecar process and the agents that it serves: where the packages are wired together."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Self

from broker.interface import Broker
from broker.minting import Held
from exeat.backing import Backing, backing_for
from exeat.config import Config
from exeat.desk.api import answer
from exeat.home import state_home
from exeat.identity import Identity
from exeat.launcher import launched_by as this_user
from exeat.placement import Placement, require_floor
from exeat.session import SANDBOX, Session
from exeat.terminal import note
from policies.errors import Code, ExeatError, Refusal
from policies.policy import Policy
from sidecar.authority import Authority
from sidecar.caller import Caller
from sidecar.edge.doorway import Doorway
from sidecar.engines.choice import EngineName
from sidecar.gate.bodies import Prefix
from sidecar.gate.parse import Request
from sidecar.gate.phases import Answer
from sidecar.listeners import Listeners
from sidecar.nobody import nobody
from sidecar.server import Sidecar
from tokenizer.placeholders import Placeholders

RENEWAL_CHECK = 0.25  # seconds; a timer would not count the time that a laptop slept


class Station:
    """Made by `open`. `config` and `policy` are always the ones in force."""

    def __init__(
        self,
        config: Config,
        policy: Policy,
        home: Path,
        backing: Backing,
        broker: Broker,
        engine: EngineName,
        authority: Authority,
    ) -> None:
        self.config = config
        self.policy = policy
        self.home = home
        self.backing = backing
        self.broker = broker
        self.ca_pem = authority.certificate_pem
        self.sessions: dict[Caller, Session] = {}
        self.on_switch: list[Callable[[], None]] = []
        """Called after each reload, whether a file or a broker brought it."""
        self.sidecar = Sidecar(broker, policy, authority, config.upstream, config.limits, engine)
        self.sidecar.set_desk(self._answer)
        self._switching = asyncio.Lock()

    @classmethod
    @asynccontextmanager
    async def open(
        cls, config: Config, *, engine: EngineName = "auto", authority: Authority | None = None
    ) -> AsyncIterator[Self]:
        """On the way out, open requests are cut off, and the ledger and journal are settled."""
        home = state_home()
        backing = backing_for(config, home)
        config, policy = backing.admit(config)
        _warn(*policy.warnings, *config.warnings)
        async with backing.broker(config) as broker:
            authority = authority or Authority.open(home / "keys")
            station = cls(config, policy, home, backing, broker, engine, authority)
            chores = [*map(asyncio.create_task, (backing.follow(station), station._keep_renewed()))]
            try:
                yield station
            finally:
                for chore in chores:
                    chore.cancel()
                await station.sidecar.drain(0)
                await broker.secrets.settle()

    async def open_door(
        self,
        listeners: Listeners,
        *,
        sandbox: str,
        runtime: str = "none",
        launched_by: str | None = None,
        credential: str | None = None,
    ) -> Doorway:
        """Listen for a sandbox that has no agent yet. All is refused until a session enters."""
        chain, placeholders = nobody(self.config.project), Placeholders(self.broker.secrets)
        vacant = Caller(sandbox, chain, placeholders, launched_by or this_user(), runtime)
        return await self.sidecar.attach(vacant, listeners, credential)

    def close_door(self, door: Doorway) -> None:
        """End the sessions that have entered it first."""
        self.sidecar.detach(door.keeper)

    async def admit(
        self,
        identity: Identity,
        *,
        sandbox: str | None = None,
        runtime: str = "none",
        placement: Placement | None = None,
        isolation: str = "none",
        profile: str = "",
        launched_by: str | None = None,
        renew: bool = True,
        placeholders: Mapping[str, str] | None = None,
        held: Held | None = None,
    ) -> Session:
        """`held` is what `identity.hold` gave under the configuration in force, if it is at hand.

        `placeholders`, by the secret's name, are any that the sandbox was given beforehand.
        `isolation` and `profile` describe a sandbox that has no `placement`, such as a pod.
        """
        while held is None:
            config = self.config
            try:
                held = await asyncio.to_thread(identity.hold, config, self.home)
            except ExeatError:
                if config is self.config:
                    raise
            held = held if config is self.config else None  # or it would keep the old rights
        chain = held.chain
        if placement:
            isolation, profile = placement.isolation, placement.label
        stand_ins = Placeholders(self.broker.secrets)
        who = identity.launched_by or launched_by or this_user()
        caller = Caller(sandbox or os.urandom(6).hex(), chain, stand_ins, who, runtime)
        caller.isolation, caller.profile = isolation, profile
        session = self.sessions[caller] = Session(self, identity, held, caller, renew)
        try:
            require_floor(self.config, chain, isolation, SANDBOX)
            self.broker.allowance(chain)  # a broker that is far away is asked for a block now
            _warn(*await stand_ins.issue(sorted(chain.secrets), placeholders))
        except BaseException:
            await session.end()
            raise
        return session

    async def reload(self, config: Config, *, whole: bool = False) -> None:
        """Switch to `config` all at once, or raise and change nothing.

        An agent that can't be given its new chain is cut off, so that it keeps the others from no
        reload. With `whole`, the reload fails instead.
        """
        async with self._switching:
            config, policy = await asyncio.to_thread(self.backing.admit, config)
            held: dict[Session, Held] = {}
            while late := [each for each in self.sessions.values() if each not in held]:
                held |= await asyncio.to_thread(_hold_all, late, config, whole)
            signed = {each: each.follow(held[each], config) for each in self.sessions.values()}
            chains = {
                who.caller: its.chain for each in signed.values() for who, its in each.items()
            }
            self.sidecar.reconfigure(policy, config.upstream, config.limits, chains)
            self.backing.reconfigure(config)
            self.config, self.policy = config, policy
            for session, members in signed.items():
                session.switch(members)
        _warn(*policy.warnings, *config.warnings)
        # Only now, so that a secret that can't be read never keeps a wider policy in force.
        for session in signed:
            for name in sorted(session.chain.secrets):
                try:
                    _warn(*await session.placeholders.issue([name]))
                except ExeatError as error:
                    _warn(str(error))
        for callback in self.on_switch:
            callback()

    def record(self, act: str, members: Mapping[str, object]) -> None:
        """Put what this process did in its journal. `broker.flushed` waits for it."""
        self.broker.record(act, members)

    def adopt(self, policy: Policy) -> None:
        self.sidecar.reconfigure(policy, self.config.upstream, self.config.limits, {})
        self.policy = policy

    async def _keep_renewed(self) -> None:
        while True:
            await asyncio.sleep(RENEWAL_CHECK)
            now = time.time()
            for session in [each for each in self.sessions.values() if each.is_due(now)]:
                async with self._switching:
                    if session.caller in self.sessions:  # or it would be bound again, for nobody
                        await session.renew()

    async def _answer(self, caller: Caller, request: Request, prefix: Prefix) -> Answer:
        own = self.sessions.get(caller)
        for session in (own,) if own else self.sessions.values():
            if caller in session.family:
                return await answer(session.family, caller, request, prefix)
        raise Refusal(Code.CHAIN_EXPIRED, f"{caller.chain.path} has been ended")


def _hold_all(sessions: list[Session], config: Config, whole: bool) -> dict[Session, Held]:
    def hold(session: Session) -> Held:
        return session.hold(config, or_end=not whole)

    # A narrower grant is in force only once all have their chains, and a broker is far away.
    with ThreadPoolExecutor(8 if config.broker else 1, "chains") as threads:
        return dict(zip(sessions, threads.map(hold, sessions), strict=True))


def _warn(*warnings: str) -> None:
    for warning in warnings:
        note(f"warning: {warning}")
