"""Which chains are bound to which sidecars. All that a sidecar is given starts from here.

Every method blocks.
"""

import hashlib
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from broker import keys
from broker.chains import Chain, append_link
from broker.config import lineage
from broker.issuers import signer_of
from broker.minting import mint_for
from broker.remote.seats import GRACE, not_bound
from broker.remote.wire import Asking, Attested, Binding, Presenting, Ref, challenge
from broker.revocations import Revocation, Revoked
from exeat.config import Config
from exeat.identity import admit
from exeat.service.errors import Forbidden, TooMany
from exeat.service.principal import Principal
from exeat.service.service import Service
from policies.errors import Code, Refusal

KIND, VERSION = "binding", 1
MAX_SKEW = 300  # seconds between a proof's time and the broker's
REMEMBERED = 30  # seconds for which a binding is not read, or its issuer checked, again
MAX_REMEMBERED = 50_000  # bindings
BURST, A_SECOND = 20_000, 100  # for one identity, on one replica
MAX_EXTENSIONS = 256  # remembered for each


@dataclass(slots=True)
class _Known:
    """One binding, as of one configuration."""

    chain: Chain
    launched_by: str
    config: Config
    until: float
    fault: Refusal | None
    secrets: frozenset[str]
    extensions: dict[tuple[str, ...], Chain] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Claimed:
    """A chain that is the asker's. With a `fault` it may settle its leases, and have no more."""

    chain: Chain
    launched_by: str
    secrets: frozenset[str]
    fault: Refusal | None

    def good(self) -> "Claimed":
        if self.fault:
            raise Refusal(self.fault.code, self.fault.reason, self.fault.hint)
        return self


class Bindings:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._known: dict[str, _Known] = {}
        self._revocations: tuple[str, list[Revocation], Revoked] | None = None
        self._debts: dict[str, float] = {}  # by identity: when it will have none
        self._reading = threading.Lock()

    def bind(self, who: Principal, asking: Asking, launched_by: str | None = None) -> Binding:
        config, name = self._service.config, asking.agent
        # One that does not exist is refused alike, so that no other team's names are told.
        if name not in config.agents or not who.may_run(config.agent_path(name)):
            raise _may_not(who, name)
        self.charge(who)
        holder = Ed25519PublicKey.from_public_bytes(keys.decode(asking.holder))
        home, task = self._service.home, asking.task
        chain = mint_for(
            holder, home, config.project, config.agents, name, task, until=asking.until
        )
        earlier = asking.follows and self._find(who, asking.follows)
        if earlier and earlier.chain.path == chain.path:
            launched_by = earlier.launched_by
        return self._keep(who, chain, config, launched_by, agent=name)

    def present(self, who: Principal, presenting: Presenting) -> Binding:
        self.charge(who)
        config, now = self._service.config, time.time()
        chain = admit(list(presenting.links), config, self._service.home, now)
        try:
            signed = challenge(who.id, presenting.links, presenting.time)
            chain.links[-1].holder.verify(keys.decode(presenting.proof), signed)
        except InvalidSignature:
            reason = f"the chain for {chain.path} was made for another key"
            raise Refusal(Code.CHAIN_INVALID, reason, "give its holder's key with --key") from None
        if abs(presenting.time - now) > MAX_SKEW:
            reason = f"the proof of the key is over {MAX_SKEW} s from the broker's time"
            raise Refusal(Code.CHAIN_INVALID, reason, "set this machine's clock")
        if not who.may_run(chain.path, chain.issuer):
            raise _may_not(who, f"{chain.path} of the issuer {chain.issuer}")
        return self._keep(who, chain, config, None, agent=None)

    def charge(self, who: Principal) -> None:
        """For a binding or a writer, each of which leaves something in the stores."""
        now = time.monotonic()
        paid_until = max(now, self._debts.get(who.id, 0)) + 1 / A_SECOND
        if paid_until > now + BURST / A_SECOND:
            reason = f"after {BURST:,} bindings, an identity may ask for {A_SECOND} each second"
            raise TooMany(reason, "try again shortly")
        self._debts[who.id] = paid_until

    def unbind(self, who: Principal, binding: str) -> None:
        self._known.pop(name := _paper(who, binding), None)
        self._service.stores.papers.delete(KIND, name)

    def revocations(self) -> tuple[str, list[Revocation], Revoked]:
        """As the stores have them now: their version, the list, and the list arranged."""
        store = self._service.stores.revocations
        version = store.version()
        with self._reading:
            if self._revocations is None or self._revocations[0] != version:
                version, listed = store.current()
                self._revocations = version, listed, Revoked.of(listed)
            return self._revocations

    def claims_of(self, who: Principal, *, revocations: bool = True) -> Callable[[Ref], Claimed]:
        """For one call's worth of chains. It raises for one that is not the asker's."""
        revoked, now = self.revocations()[2] if revocations else Revoked.of(()), time.time()

        def claim(ref: Ref) -> Claimed:
            if (known := self._find(who, ref.binding)) is None:
                raise not_bound()
            chain, fault = _extended(known, ref.more), known.fault
            if not who.may_run(known.chain.path, chain.issuer):
                fault = Refusal(Code.CHAIN_REVOKED, f"this sidecar may no longer run {chain.path}")
            elif now >= chain.expires_at:
                fault = Refusal(Code.CHAIN_EXPIRED, f"{chain.path} has expired", "start it again")
            elif revoked.covers(chain):
                fault = Refusal(
                    Code.CHAIN_REVOKED, f"{chain.path} has been revoked", "stop this work"
                )
            return Claimed(chain, known.launched_by, chain.secrets & known.secrets, fault)

        return claim

    def _keep(
        self, who: Principal, chain: Chain, config: Config, by: str | None, *, agent: str | None
    ) -> Binding:
        service = self._service
        signer = signer_of(chain, config.issuers, service.home, time.time())
        attested = Attested(
            links=tuple(chain.tokens),
            issuer=chain.issuer,
            key=keys.encode(signer.public_bytes_raw()),
            verified=chain.trust == "verified",
            launched_by=by if by is not None else "" if who.gateway else who.name,
        )
        about = {"issuer": chain.issuer, "project": chain.project, "agent": chain.path}
        about |= {"chain": chain.id, "sidecar": who.name, "launched_by": attested.launched_by}
        given = {"secrets": sorted(chain.secrets), "expires_at": chain.expires_at}
        service.archive.entitle(who.id, chain.issuer, chain.project, chain.path)
        service.record(who, "bind", {**about, **given, "presented": agent is None})  # first
        binding, body = secrets.token_hex(16), attested.model_dump(mode="json")
        body |= {"version": VERSION, "agent": agent}
        service.stores.papers.put(
            KIND, _paper(who, binding), body, expires=chain.expires_at + GRACE
        )
        return Binding(id=binding, **dict(attested))

    def _find(self, who: Principal, binding: str) -> _Known | None:
        name, config = _paper(who, binding), self._service.config
        known = self._known.get(name)
        if known and known.config is config and time.monotonic() < known.until:
            return known
        paper = self._service.stores.papers.get(KIND, name)
        if paper is None or paper.body["version"] != VERSION:
            self._known.pop(name, None)
            return None
        attested = Attested.model_validate(paper.body)
        chain = known.chain if known else attested.chain(0)
        try:
            fault, granted = None, self._still_granted(chain, paper.body["agent"], config)
        except Refusal as refusal:
            fault, granted = refusal, frozenset[str]()
        until, extensions = time.monotonic() + REMEMBERED, known.extensions if known else {}
        if len(self._known) >= MAX_REMEMBERED:
            self._known.clear()
        known = _Known(chain, attested.launched_by, config, until, fault, granted, extensions)
        self._known[name] = known
        return known

    def forget_unused(self) -> None:
        self._debts = {who: at for who, at in list(self._debts.items()) if at > time.monotonic()}
        stale = time.monotonic() - 10 * REMEMBERED
        for name in [name for name, known in list(self._known.items()) if known.until < stale]:
            self._known.pop(name, None)

    def _still_granted(self, chain: Chain, agent: str | None, config: Config) -> frozenset[str]:
        """So that a sidecar gains nothing by keeping a chain from before a change."""
        if agent is None:
            now = admit(chain.tokens, config, self._service.home, time.time())
            if now.issuer != chain.issuer or (now.trust, chain.trust) == ("unverified", "verified"):
                raise Refusal(Code.CHAIN_INVALID, "its issuer is no longer trusted as it was")
            return chain.secrets
        if agent not in config.agents or config.agent_path(agent) != chain.assigned:
            raise Refusal(Code.CHAIN_INVALID, f"the broker no longer has the agent {chain.path}")
        above = (config.agents[name].secrets for name in lineage(config.agents, agent))
        return chain.secrets.intersection(*above)


def _extended(known: _Known, more: tuple[str, ...]) -> Chain:
    """Every link must allow a thing, so whatever is added can only narrow."""
    if not more:
        return known.chain
    if (chain := known.extensions.get(more)) is None:
        chain = append_link(_extended(known, more[:-1]), more[-1], 0)
        if len(known.extensions) >= MAX_EXTENSIONS:
            known.extensions.clear()
        known.extensions[more] = chain
    return chain


def _paper(who: Principal, binding: str) -> str:
    """It takes both, and neither the store nor the log holds the id."""
    return hashlib.sha256(f"{binding} {who.id}".encode()).hexdigest()


def _may_not(who: Principal, what: str) -> Forbidden:
    hint = "check the name, and `identities:` in the broker's exeat.yaml"
    return Forbidden(f"{who.name} may not run as {what}", hint)
