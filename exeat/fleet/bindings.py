"""Binding chains to sidecars, and saying under whose authority. Every method blocks."""

import secrets
import time

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from broker import keys
from broker.chains import Chain
from broker.issuers import signer_of
from broker.minting import mint_for
from broker.remote.seats import GRACE
from broker.remote.wire import Asking, Attested, Binding, Presenting, challenge
from exeat.config import Config
from exeat.fleet.claims import KIND, VERSION, Claims, may_hold, paper_of
from exeat.fleet.drafting import stamp_of
from exeat.fleet.launchers import entitle
from exeat.identity import admit
from exeat.service.errors import Forbidden, TooMany, Unavailable
from exeat.service.principal import Principal
from exeat.service.service import Service
from policies.errors import Code, Refusal

MAX_SKEW = 300  # seconds between a proof's time and the broker's
BURST, A_SECOND = 20_000, 100  # for one identity, on one replica
UNIT = 8192  # a presented chain counts once more for each so many bytes


class Bindings:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._debts: dict[str, float] = {}  # by identity: when it will have none

    def bind(self, who: Principal, asking: Asking, launched_by: str | None = None) -> Binding:
        config, name = self._service.config, asking.agent
        # One that does not exist is refused alike, so that no other team's names are told.
        if name not in config.agents or not who.may_run(config.agent_path(name)):
            raise _may_not(who, name)
        # A replica that has yet to reload would sign old rights, to last until the next renewal.
        if asking.stamp not in (None, stamp_of(config, name)):
            raise Unavailable(f"a change to {name} has not reached both it and this sidecar yet")
        self.charge(who)
        holder = Ed25519PublicKey.from_public_bytes(keys.decode(asking.holder))
        home, task = self._service.home, asking.task
        chain = mint_for(
            holder, home, config.project, config.agents, name, task, until=asking.until
        )
        earlier = asking.follows and self._service.part(Claims).find(who, asking.follows)
        if earlier and earlier.chain.path == chain.path:
            launched_by = earlier.launched_by
        return self._keep(who, chain, config, launched_by, presented=False)

    def present(self, who: Principal, presenting: Presenting) -> Binding:
        self.charge(who, 1 + sum(map(len, presenting.links)) // UNIT)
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
        if not may_hold(who, chain):
            raise _may_not(who, f"{chain.assigned} of the issuer {chain.issuer}")
        return self._keep(who, chain, config, None, presented=True)

    def charge(self, who: Principal, count: int = 1) -> None:
        """For a binding or a writer, each of which leaves something in the stores."""
        now = time.monotonic()
        paid_until = max(now, self._debts.get(who.id, 0)) + count / A_SECOND
        if paid_until > now + BURST / A_SECOND:
            reason = f"after {BURST:,} bindings, an identity may ask for {A_SECOND} each second"
            raise TooMany(reason, "try again shortly")
        self._debts[who.id] = paid_until

    def unbind(self, who: Principal, binding: str) -> None:
        self._service.stores.papers.delete(KIND, paper_of(who, binding))
        self._service.part(Claims).forget(who, binding)

    def forget_paid(self) -> None:
        self._debts = {who: at for who, at in list(self._debts.items()) if at > time.monotonic()}

    def _keep(
        self, who: Principal, chain: Chain, config: Config, by: str | None, *, presented: bool
    ) -> Binding:
        service = self._service
        signer = signer_of(chain, config.issuers, service.home, time.time())
        attested = Attested(
            links=tuple(chain.tokens),
            issuer=chain.issuer,
            key=keys.encode(signer.public_bytes_raw()),
            verified=chain.trust == "verified",
            launched_by=by or ("" if who.gateway else who.name),
        )
        about = {"issuer": chain.issuer, "project": chain.project, "agent": chain.path}
        about |= {"chain": chain.id, "sidecar": who.name, "launched_by": attested.launched_by}
        given = {"secrets": sorted(chain.secrets), "expires_at": chain.expires_at}
        entitle(service.archive, who, chain, attested.launched_by)
        service.record(who, "bind", {**about, **given, "presented": presented})  # first
        binding, body = secrets.token_hex(16), attested.model_dump(mode="json")
        body |= {"version": VERSION, "presented": presented}
        service.stores.papers.put(
            KIND, paper_of(who, binding), body, expires=chain.expires_at + GRACE
        )
        return Binding(id=binding, **dict(attested))


def _may_not(who: Principal, what: str) -> Forbidden:
    hint = "check the name, and `identities:` in the broker's exeat.yaml"
    return Forbidden(f"{who.name} may not run as {what}", hint)
