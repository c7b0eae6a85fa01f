"""What a sidecar's bound chain comes to now. All that a sidecar is given starts from here.

Every method blocks.
"""

import hashlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from broker.chains import LOCAL_ISSUER, Chain, append_link
from broker.config import delegations
from broker.leases import Payer
from broker.remote.seats import not_bound
from broker.remote.wire import Attested, Ref
from broker.revocations import Revocation, Revoked
from exeat.config import Config
from exeat.identity import admit
from exeat.service.principal import Principal
from exeat.service.service import Service
from policies.budgets import Budget
from policies.errors import Code, Refusal
from policies.grants import Grant

KIND, VERSION = "binding", 1
REMEMBERED = 30  # seconds for which a binding is not read, or its issuer checked, again
MAX_REMEMBERED = 64 * 2**20  # bytes of links


@dataclass(frozen=True, slots=True)
class _Since:
    """What the configuration says now, so that a chain from before a change gains nothing."""

    grants: tuple[Grant, ...] = ()  # those that have changed
    budgets: dict[str, Budget | None] = field(default_factory=dict)  # by path


@dataclass(slots=True)
class Known:
    """One binding, as of one configuration."""

    chain: Chain
    launched_by: str
    config: Config
    until: float
    fault: Refusal | None
    since: _Since
    extensions: dict[tuple[str, ...], Chain]


@dataclass(frozen=True, slots=True)
class Claimed:
    """A chain that is the asker's. With a `fault` it may settle its leases, and have no more."""

    chain: Chain
    launched_by: str
    since: _Since
    fault: Refusal | None

    def good(self) -> "Claimed":
        if self.fault:
            raise Refusal(self.fault.code, self.fault.reason, self.fault.hint)
        return self

    @property
    def grants(self) -> tuple[Grant, ...]:
        """Each must allow a thing."""
        return *(link.grant for link in self.chain.links), *self.since.grants

    @property
    def secrets(self) -> frozenset[str]:
        return self.chain.secrets.intersection(*(grant.secrets for grant in self.since.grants))

    @property
    def payer(self) -> Payer:
        chain = self.chain
        signed = dict(Payer.of(chain).budgets)
        return Payer.under(chain.issuer, chain.project, signed | self.since.budgets)


class Claims:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._known: dict[str, Known] = {}
        self._size = 0  # of the links in `_known`, or more
        self._revocations: tuple[str, list[Revocation], Revoked] | None = None
        self._reading = threading.Lock()

    def revocations(self) -> tuple[str, list[Revocation], Revoked]:
        """As the stores have them now: their version, the list, and the list arranged."""
        store = self._service.stores.revocations
        version = store.version()
        with self._reading:
            if self._revocations is None or self._revocations[0] != version:
                version, listed = store.current()
                self._revocations = version, listed, Revoked.of(listed)
            return self._revocations

    def of(self, who: Principal, *, revocations: bool = True) -> Callable[[Ref], Claimed]:
        """For one call's worth of chains. It raises for one that is not the asker's."""
        revoked, now = self.revocations()[2] if revocations else Revoked.of(()), time.time()

        def claim(ref: Ref) -> Claimed:
            if (known := self.find(who, ref.binding)) is None:
                raise not_bound()
            chain, fault = self._extended(known, ref.more), known.fault
            if not may_hold(who, chain):
                fault = Refusal(Code.CHAIN_REVOKED, f"this sidecar may no longer run {chain.path}")
            elif now >= chain.expires_at:
                fault = Refusal(Code.CHAIN_EXPIRED, f"{chain.path} has expired", "start it again")
            elif revoked.covers(chain):
                fault = Refusal(
                    Code.CHAIN_REVOKED, f"{chain.path} has been revoked", "stop this work"
                )
            return Claimed(chain, known.launched_by, known.since, fault)

        return claim

    def find(self, who: Principal, binding: str) -> Known | None:
        name, config = paper_of(who, binding), self._service.config
        known = self._known.get(name)
        if known and known.config is config and time.monotonic() < known.until:
            return known
        paper = self._service.stores.papers.get(KIND, name)
        if paper is None or paper.body["version"] != VERSION:
            self._known.pop(name, None)
            return None
        attested, presented = Attested.model_validate(paper.body), paper.body["presented"]
        chain = known.chain if known else attested.chain(0)
        try:
            if presented:
                self._check_issuer(chain, config)
            fault, since = None, _since(chain, config, presented)
        except Refusal as refusal:
            fault, since = refusal, _Since()
        if not known:
            self._make_room(attested.links)
        until, extensions = time.monotonic() + REMEMBERED, known.extensions if known else {}
        known = Known(chain, attested.launched_by, config, until, fault, since, extensions)
        self._known[name] = known
        return known

    def forget(self, who: Principal, binding: str) -> None:
        self._known.pop(paper_of(who, binding), None)

    def forget_unused(self) -> None:
        stale = time.monotonic() - 10 * REMEMBERED
        for name in [name for name, known in list(self._known.items()) if known.until < stale]:
            self._known.pop(name, None)

    def _check_issuer(self, chain: Chain, config: Config) -> None:
        now = admit(chain.tokens, config, self._service.home, time.time())
        if now.issuer != chain.issuer or (now.trust, chain.trust) == ("unverified", "verified"):
            raise Refusal(Code.CHAIN_INVALID, "its issuer is no longer trusted as it was")

    def _extended(self, known: Known, more: tuple[str, ...]) -> Chain:
        """Every link must allow a thing, so whatever is added can only narrow."""
        if not more:
            return known.chain
        if (chain := known.extensions.get(more)) is None:
            chain = append_link(self._extended(known, more[:-1]), more[-1], 0)
            self._make_room(more)
            known.extensions[more] = chain
        return chain

    def _make_room(self, links: tuple[str, ...]) -> None:
        self._size += (size := sum(map(len, links)))
        if self._size > MAX_REMEMBERED:
            self._known, self._size = {}, size


def may_hold(who: Principal, chain: Chain) -> bool:
    """Never by its path: whoever holds a parent's key can name a link after any of its children."""
    return who.may_run(chain.assigned, chain.issuer)


def paper_of(who: Principal, binding: str) -> str:
    """It takes both, and neither the store nor the log holds the id."""
    return hashlib.sha256(f"{binding} {who.id}".encode()).hexdigest()


def _since(chain: Chain, config: Config, presented: bool) -> _Since:
    """Of a presented chain too, since a sidecar holds the key of each that it was ever bound to."""
    if chain.issuer != LOCAL_ISSUER:
        return _Since()
    agent = chain.assigned.rpartition("/")[2]
    if agent not in config.agents or config.agent_path(agent) != chain.assigned:
        raise Refusal(Code.CHAIN_INVALID, f"the broker no longer has the agent {chain.assigned}")
    grants = [grant for _, grant, _ in delegations(config.agents, agent)]
    budgets = {path: grant.budget for path, grant in zip(chain.paths, grants, strict=False)}
    if chain.task and not presented:
        cap = config.agents[agent].task_budget
        budgets[chain.path] = Budget(**cap.model_dump()) if cap else None
    changed = (new for new, link in zip(grants, chain.links, strict=False) if new != link.grant)
    return _Since(tuple(changed), budgets)
