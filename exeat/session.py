"""One agent, with its sub-agents, behind one sidecar: where the packages are wired together."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Coroutine, Mapping
from contextlib import asynccontextmanager, closing
from functools import partial
from pathlib import Path
from typing import Any, Self

from broker.chains import Chain
from broker.config import AgentConfig
from broker.local import LocalBroker
from broker.minting import Held, mint_held
from exeat.config import Config
from exeat.desk.api import answer
from exeat.desk.family import Family, Member
from exeat.desk.variables import secrets_of
from exeat.home import state_home
from exeat.identity import Identity
from exeat.launcher import launched_by
from exeat.placement import Placement, default_profile, require_floor
from exeat.summary import summarise
from exeat.terminal import note
from exeat.trust import guarded_disk, require_trusted
from policies.budgets import caps_compute
from policies.errors import ExeatError, Refusal
from policies.following import follow
from policies.hosts import Endpoint
from policies.policy import Policy
from sidecar.authority import Authority
from sidecar.caller import Caller
from sidecar.engines.choice import EngineName
from sidecar.listeners import Listeners
from sidecar.server import Sidecar
from tokenizer.config import SecretConfig
from tokenizer.placeholders import Placeholders
from tokenizer.store import SecretStore

RENEWAL_CHECK = 0.25  # seconds; a timer would not count the time that a laptop slept
ISSUER_CHECK = 1  # seconds between looks at whether a chain file is still trusted
_SANDBOX = "a sandbox that exeat did not make"


class Session:
    """Made by `open`. `config` and `chain` are always the ones in force."""

    def __init__(
        self,
        config: Config,
        home: Path,
        identity: Identity,
        held: Held,
        policy: Policy,
        broker: LocalBroker,
        caller: Caller,
        engine: EngineName,
    ) -> None:
        authority = Authority.open(home / "keys")
        self.config = config
        self.home = home
        self.ca_pem = authority.certificate_pem
        self.placeholders = caller.placeholders
        self.chain: Chain = caller.chain
        self.sidecar = Sidecar(broker, policy, authority, config.upstream, config.limits, engine)
        root = Member(caller, held, configured=identity.name if identity.renewable else None)
        self.family = Family(root, config, self.sidecar, broker)
        self.sidecar.set_desk(partial(answer, self.family))
        self._identity = identity
        self._policy = policy
        self._broker = broker
        self._caller = caller
        self._minted_at = time.time()
        self._barred: Held | None = None  # the chain, ended, while it is under its floor

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        config: Config,
        *,
        identity: Identity | None = None,
        agent: str | None = None,
        task: str | None = None,
        engine: EngineName = "auto",
        runtime: str = "none",
        placement: Placement | None = None,
        renew: bool = False,
    ) -> AsyncIterator[Self]:
        """On the way out, open requests are cut off, and the ledger and journal are settled."""
        home, identity = state_home(), identity or Identity.of(config, agent, task)
        policy = _admit(config, home)
        for warning in config.warnings:
            note(f"warning: {warning}")
        held = identity.hold(config, home)
        chain = held.chain
        isolation, profile = (placement.isolation, placement.label) if placement else ("none", "")
        require_floor(config, chain, isolation, _SANDBOX)
        if placement is None:
            _warn_of_no_sandbox(config, chain)
        store = SecretStore(config.secrets, os.environ, home=home, sections=config.sections)
        with closing(store):
            caller = Caller(os.urandom(6).hex(), chain, Placeholders(store), launched_by(), runtime)
            caller.isolation, caller.profile = isolation, profile
            async with LocalBroker(home, store, approvals=config.approvals) as broker:
                session = cls(config, home, identity, held, policy, broker, caller, engine)
                if broker.revoked(chain):
                    note(f"warning: {chain.path} is revoked, so every request will be refused")
                chores = [follow(lambda: session._policy, session._adopt, note)]
                if not identity.renewable:
                    chores.append(session._keep_verified())
                elif renew:
                    chores.append(session._keep_renewed())
                tasks = [asyncio.create_task(chore) for chore in chores]
                try:
                    # Only now, since a minted token is fetched through the sidecar's dialler.
                    for warning in await caller.placeholders.issue(sorted(chain.secrets)):
                        note(f"warning: {warning}")
                    yield session
                finally:
                    for each in tasks:
                        each.cancel()
                    await session.sidecar.drain(0)
                    await store.settle()

    @property
    def secrets(self) -> dict[str, SecretConfig]:
        """Those that the sandbox has a placeholder for."""
        return secrets_of(self._caller, self.config)

    async def attach(
        self, listeners: Listeners, credential: str | None = None, address: str | None = None
    ) -> None:
        """Start serving the sandbox. `credential` is a proxy password that it must present.

        `address` is the HOST:PORT by which it reaches the proxy, if not the listener's own.
        """
        self.family.root.address = address or str(Endpoint(*listeners.proxy.getsockname()[:2]))
        await self.sidecar.attach(self._caller, listeners, credential)

    async def reload(self, config: Config) -> None:
        """Switch to `config` all at once, or raise and change nothing."""
        policy = await asyncio.to_thread(_admit, config, self.home)
        self._switch(config, policy, await asyncio.to_thread(self._hold, config))
        for warning in config.warnings:
            note(f"warning: {warning}")
        # Only now, so that a secret that can't be read never keeps a wider policy in force.
        for name in sorted(self.chain.secrets):
            try:
                warnings = await self.placeholders.issue([name])
            except ExeatError as error:
                warnings = [str(error)]
            for warning in warnings:
                note(f"warning: {warning}")

    def standing(self) -> str:
        if self._is_gone(self.config):
            return f"it no longer has the agent {self._identity.name}, so every request is refused"
        return f"serving {self.chain.path} under policy {self._policy.revision}"

    def refusal_summary(self) -> str:
        """What was refused and the rule that would allow it; empty if nothing was."""
        caller = self._caller
        return summarise(caller.refusals, caller.refused, ad_hoc=self.config.path is None)

    def _is_gone(self, config: Config) -> bool:
        return self._identity.renewable and self._identity.name not in config.agents

    def _hold(self, config: Config) -> Held:
        if not self._is_gone(config):
            return self._above_floor(self._identity.hold(config, self.home), config)
        agents = self._with_no_rights()
        return mint_held(self.home, config.project, agents, self._identity.name, self.chain.task)

    def _above_floor(self, held: Held, config: Config) -> Held:
        """Cut off, with no error: a reload that failed would leave the old rights in force."""
        try:
            require_floor(config, held.chain, self._caller.isolation, _SANDBOX)
        except Refusal as refusal:
            if self._barred is None:
                note(f"every request is refused: {refusal.reason}")
                self._barred = Held(held.chain.ended(time.time()), held.key)
            return self._barred
        self._barred = None
        return held

    def _switch(self, config: Config, policy: Policy, held: Held) -> None:
        chain, now = held.chain, time.time()
        signed = self.family.follow(held, config)
        chains = {member.caller: its.chain for member, its in signed.items()}
        self.sidecar.reconfigure(policy, config.upstream, config.limits, chains)
        self._broker.secrets.reconfigure(config.secrets, config.sections)
        self._broker.reconfigure(config.approvals)
        self.family.switch(signed, config)
        self.config, self._policy, self.chain, self._minted_at = config, policy, chain, now

    def _adopt(self, policy: Policy) -> None:
        self.sidecar.reconfigure(policy, self.config.upstream, self.config.limits, {})
        self._policy = policy

    def _with_no_rights(self) -> Mapping[str, AgentConfig]:
        """The same path with empty grants, so that refusals are still recorded under its name."""
        names = self.chain.path.split("/")[: -1 if self.chain.task else None]
        parents = [None, *names]
        return {name: AgentConfig(parent=parents[depth]) for depth, name in enumerate(names)}

    async def _keep_renewed(self) -> None:
        failing = False
        while True:
            await asyncio.sleep(RENEWAL_CHECK)
            if self._barred or time.time() < (self._minted_at + self.chain.expires_at) / 2:
                continue
            try:
                config = self.config
                held = await asyncio.to_thread(self._hold, config)  # signing may call Vault
                if config is self.config:
                    self._switch(config, self._policy, held)
                failing = False
            except ExeatError as error:
                if not failing:
                    note(f"can't renew the chain, and will keep trying: {error}")
                failing = True

    async def _keep_verified(self) -> None:
        """A chain file stops working when its issuer's key is withdrawn."""
        while True:
            await asyncio.sleep(ISSUER_CHECK)
            config = self.config
            held = await asyncio.to_thread(self._hold, config)
            if held is not self.family.root.held and config is self.config:
                self._switch(config, self._policy, held)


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


def _admit(config: Config, home: Path) -> Policy:
    disk = guarded_disk(home, require_trusted(config, home, config.named))
    policy = Policy.load(config.policy, home / "cache", disk)
    for warning in policy.warnings:
        note(f"warning: {warning}")
    return policy
