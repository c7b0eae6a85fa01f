"""Sidecars lease budget. Who pays, and within which caps, is read from the bound chain."""

from dataclasses import replace

from broker.interface import Balance
from broker.leases import Claim, Renewal, Shortfall
from broker.remote.wire import ROOT, Fault, Id, Lease, Leased, Leases, Ref
from broker.stores.errors import BadClaim, Lapsed
from broker.stores.interface import Renewed
from exeat.fleet.claims import Claimed, Claims
from exeat.fleet.herald import Herald
from exeat.service.errors import Conflict
from exeat.service.principal import Principal
from exeat.service.routes.joining import WRITER, require_writer
from exeat.service.routing import SIDECARS, route
from exeat.service.service import Service
from policies.errors import Refusal

BATCH_BODY = 16 * 2**20


@route("POST", f"{WRITER}/leases", to=SIDECARS, max_body=BATCH_BODY)
def renew(service: Service, who: Principal, writer: Id, body: Leases) -> list[Leased]:
    """Report what was spent, and ask for more. A 409 says that every lease is forfeited."""
    require_writer(service, who, writer)
    claim = service.part(Claims).of(who)
    answers: dict[int, Leased] = {}
    claimed: dict[int, Claimed] = {}
    for number, lease in enumerate(body.leases):
        try:
            claimed[number] = claim(lease.chain)
        except Refusal as refusal:
            answers[number] = Leased(fault=Fault.of(refusal), void=refusal.code.status != 503)
    renewals = [_renewal(writer, body.leases[number], its) for number, its in claimed.items()]
    for number, renewed in zip(claimed, service.stores.ledger.renew(writer, renewals), strict=True):
        answers[number] = _answer(service, body.leases[number], claimed[number], renewed)
    return [answers[number] for number in range(len(body.leases))]


@route("POST", f"{ROOT}/balances", to=SIDECARS, max_body=BATCH_BODY)
def balances(service: Service, who: Principal, body: Ref) -> list[Balance]:
    """Each meter of each account on a bound chain."""
    return service.stores.ledger.balances(service.part(Claims).of(who)(body).good().payer)


def _renewal(writer: str, lease: Lease, claimed: Claimed) -> Renewal:
    claims = {meter: Claim(*row) for meter, row in lease.claims.items()}
    if "requests" in claims:  # or it could take its ancestors' rates for years ahead
        claims["requests"] = replace(claims["requests"], queues=False)
    if claimed.fault:  # what it has spent is still charged
        claims = {meter: replace(claim, take=0, want=0) for meter, claim in claims.items()}
    name = f"{writer}-{lease.id[:32]}"
    return Renewal(name, claimed.payer, lease.hour, claims, lease.last, lease.serial)


def _answer(service: Service, lease: Lease, claimed: Claimed, renewed: Renewed) -> Leased:
    if isinstance(renewed.refusal, Lapsed):
        raise Conflict(renewed.refusal.reason, renewed.refusal.hint)
    if renewed.refusal:
        return Leased(fault=Fault.of(renewed.refusal), void=isinstance(renewed.refusal, BadClaim))
    for alert in renewed.alerts:
        service.archive.record("budget_warning", alert._asdict())
    if claimed.fault and any(Claim(*row).take for row in lease.claims.values()):
        return Leased(fault=Fault.of(claimed.fault))
    for granted in renewed.granted.values():
        short = granted.obstacle
        if isinstance(short, Shortfall) and short.unused >= short.need:
            service.part(Herald).recall(short.cap[:3])
    return Leased(granted=renewed.granted)
