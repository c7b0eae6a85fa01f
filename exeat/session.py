"""One agent, with its sub-agents, at a station."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Coroutine, Mapping
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

from broker.chains import Chain
from broker.config import AgentConfig
from broker.minting import Held, mint_held
from exeat.config import Config
from exeat.desk.family import Family, Member
from exeat.desk.variables import secrets_of
from exeat.identity import Identity
from exeat.placement import Placement, default_profile, require_floor
from exeat.summary import summarise
from exeat.terminal import note
from policies.budgets import caps_compute
from policies.errors import ExeatError, Refusal
from policies.hosts import Endpoint
from sidecar.caller import Caller
from sidecar.edge.doorway import Doorway
from sidecar.engines.choice import EngineName
from sidecar.listeners import Listeners
from tokenizer.config import SecretConfig

if TYPE_CHECKING:
    from exeat.station import Station

ISSUER_CHECK = 1  # seconds between looks at whether a chain file is still trusted
RETRY = 1  # seconds between tries at a chain that could not be had
SANDBOX = "a sandbox that exeat did not make"


class Session:
    """Made by `Station.admit`, or by `open`. `config` and `chain` are always the ones in force."""

    def __init__(
        self, station: "Station", identity: Identity, held: Held, caller: Caller, renew: bool
    ) -> None:
        self.station = station
        self.caller = caller
        self.home = station.home
        self.ca_pem = station.ca_pem
        self.sidecar = station.sidecar
        self.placeholders = caller.placeholders
        root = Member(caller, held, configured=identity.name if identity.renewable else None)
        self.family = Family(root, station.config, station.sidecar, station.broker)
        self.identity = identity
        self._renews = renew
        self._held_at = time.time()
        self._failing = False
        self._retry_at: float | None = None  # after it could not be given its chain
        self._barred: Held | None = None  # the chain, ended, while it is under its floor

    @staticmethod
    @asynccontextmanager
    async def open(
        config: Config,
        *,
        identity: Identity | None = None,
        agent: str | None = None,
        task: str | None = None,
        engine: EngineName = "auto",
        runtime: str = "none",
        placement: Placement | None = None,
        renew: bool = False,
    ) -> "AsyncIterator[Session]":
        """With a station to itself."""
        from exeat.station import Station

        async with Station.open(config, engine=engine) as station:
            identity = identity or Identity.of(station.config, agent, task)
            session = await station.admit(
                identity, runtime=runtime, placement=placement, renew=renew
            )
            if placement is None:
                _warn_of_no_sandbox(station.config, session.chain)
            if station.broker.revoked(session.chain):
                note(f"warning: {session.chain.path} is revoked, so every request will be refused")
            yield session

    @property
    def config(self) -> Config:
        return self.station.config

    @property
    def chain(self) -> Chain:
        return self.caller.chain

    @property
    def secrets(self) -> dict[str, SecretConfig]:
        """Those that the sandbox has a placeholder for."""
        return secrets_of(self.caller, self.config)

    async def attach(
        self, listeners: Listeners, credential: str | None = None, address: str | None = None
    ) -> None:
        """Start serving the sandbox. `credential` is a proxy password that it must present.

        `address` is the HOST:PORT by which it reaches the proxy, if not the listener's own.
        """
        self.family.root.address = address or str(Endpoint(*listeners.proxy.getsockname()[:2]))
        await self.sidecar.attach(self.caller, listeners, credential)

    def enter(self, door: Doorway, *, default: bool = False, address: str | None = None) -> str:
        """Be served at a door that is open already. Returns the proxy password that names us.

        The `default` one also gets what names nobody, and what is captured.
        """
        root = self.family.root
        root.address = address or str(door.address)
        root.password = self.sidecar.delegate(door.keeper, self.caller)
        if default:
            door.give_to(self.caller)
        return root.password

    async def end(self) -> None:
        """With its sub-agents, connections and placeholders, and what was leased for it."""
        if self.station.sessions.pop(self.caller, None) is None:
            return
        root = self.family.root
        callers = [member.caller for member in (root, *root.descendants())]
        for child in list(root.children):
            self.family.end(child)
        root.ended.set()
        self.sidecar.dismiss(callers)
        if not any(each.identity is self.identity for each in self.station.sessions.values()):
            release = self.station.broker.release
            await asyncio.gather(*(release(caller.chain) for caller in callers))

    def standing(self) -> str:
        if self._is_gone(self.config):
            return f"it no longer has the agent {self.identity.name}, so every request is refused"
        return f"serving {self.chain.path} under policy {self.station.policy.revision}"

    def refusal_summary(self) -> str:
        """What was refused and the rule that would allow it; empty if nothing was."""
        caller, ad_hoc = self.caller, not (self.config.path or self.config.broker)
        return summarise(caller.refusals, caller.refused, ad_hoc=ad_hoc)

    # What the station calls, to keep the chain in step with the clock and the configuration.

    def is_due(self, now: float) -> bool:
        if self._retry_at is not None:
            return now >= self._retry_at
        if self.config.broker and self._is_gone(self.config):
            return False
        if not self.identity.renewable:  # it stops working when its issuer's key is withdrawn
            return now >= self._held_at + ISSUER_CHECK
        halfway = (self._held_at + self.chain.expires_at) / 2
        return self._renews and not self._barred and now >= halfway

    async def renew(self) -> None:
        try:
            held = await asyncio.to_thread(self.hold, self.config)  # signing may call Vault
            if held is self.family.root.held:
                self._held_at = time.time()
            elif self.caller in self.station.sessions:
                signed = self.follow(held, self.config)
                chains = {member.caller: its.chain for member, its in signed.items()}
                self.sidecar.renew(chains)
                self.switch(signed)
            self._failing = False
        except Exception as error:  # whatever went wrong, other sessions must still be renewed
            if not self._failing:
                note(f"can't renew the chain, and will keep trying: {error}")
            self._failing, self._retry_at = True, time.time() + RETRY

    def hold(self, config: Config, *, or_end: bool = False) -> Held:
        """The chain under `config`. It blocks."""
        self._retry_at = None
        try:
            if not self._is_gone(config):
                return self._above_floor(self.identity.hold(config, self.home), config)
            if config.broker:  # which alone can sign
                return Held(self.chain.ended(time.time()), self.family.root.held.key)
            agents = self._with_no_rights()
            name, task = self.identity.name, self.chain.task
            return mint_held(self.home, config.project, agents, name, task)
        except ExeatError as error:
            if not or_end:
                raise
            note(f"{self.chain.path} is cut off: {error}")
            self._retry_at = time.time() + RETRY
            return Held(self.chain.ended(time.time()), self.family.root.held.key)

    def follow(self, held: Held, config: Config) -> dict[Member, Held]:
        """Each member's chain below `held`."""
        root = self.family.root
        # A broker takes records only under the launcher that it named, which a move can change.
        for member in (root, *root.descendants()):
            member.caller.launched_by = self.identity.launched_by or member.caller.launched_by
        return self.family.follow(held, config)

    def switch(self, signed: Mapping[Member, Held]) -> None:
        self.family.switch(signed, self.config)
        self._held_at = time.time()

    def _is_gone(self, config: Config) -> bool:
        return self.identity.renewable and self.identity.name not in config.agents

    def _above_floor(self, held: Held, config: Config) -> Held:
        """Cut off, with no error: a reload that failed would leave the old rights in force."""
        try:
            require_floor(config, held.chain, self.caller.isolation, SANDBOX)
        except Refusal as refusal:
            if self._barred is None:
                note(f"every request is refused: {refusal.reason}")
                self._barred = Held(held.chain.ended(time.time()), held.key)
            return self._barred
        self._barred = None
        return held

    def _with_no_rights(self) -> Mapping[str, AgentConfig]:
        """The same path with empty grants, so that refusals are still recorded under its name."""
        names = self.chain.path.split("/")[: -1 if self.chain.task else None]
        parents = [None, *names]
        return {name: AgentConfig(parent=parents[depth]) for depth, name in enumerate(names)}


def run_loop[T](main: Coroutine[Any, Any, T]) -> T:
    import uvloop

    logging.basicConfig(format="exeat: %(message)s")
    logging.raiseExceptions = False  # or a full disk would have it dump the exception in hand
    return uvloop.run(main)


def _warn_of_no_sandbox(config: Config, chain: Chain) -> None:
    if profile := default_profile(config, chain):
        note(f"warning: the profile {profile} applies only under `exeat run`")
    if caps_compute(link.grant.budget for link in chain.links):
        note("warning: CPU time and memory are charged only under `exeat run`")
