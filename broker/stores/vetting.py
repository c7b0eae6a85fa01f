"""What a remote writer may claim. Its renewals can be lost, repeated, late or made up."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import orjson

from broker.credit import Credit
from broker.leases import UNCAPPED, Claim, Granted, Lease, Renewal, hour_of
from broker.reckoning import Reckoner
from broker.stores.errors import BadClaim
from broker.stores.interface import Renewed
from broker.stores.sql import is_storable
from policies.budgets import COMPUTE_METERS, METERS
from policies.errors import ExeatError

MAX_BATCH = 1000
MAX_BLOCK = 2**40
MAX_NAMES = 2000  # PostgreSQL indexes no key much longer
MAX_SKEW = 300  # seconds by which a writer's clock may be off, around the turn of an hour
KEEP_CLOSED = 7200  # seconds for which a closed lease is known; by then a copy's hour is refused
MAX_OPEN = 50_000  # leases of one writer; a gateway's worker has up to 10,000 sandboxes
OPEN_BURST, OPENS_A_SECOND = 50_000, 100


class Tenure(NamedTuple):
    """Whose a lease is, and how far it has got."""

    writer: str
    issuer: str
    project: str
    path: str
    serial: int
    closed: float  # when, or 0


class Openings:
    """Each new lease leaves rows behind, and new accounts come only with a new lease."""

    def __init__(self) -> None:
        self._credit = Credit(OPEN_BURST, OPENS_A_SECOND)

    def check(self, writer: str, held: int, now: float) -> None:
        """Before a writer that holds so many opens another. Raises `BadClaim`."""
        if held >= MAX_OPEN:
            raise BadClaim(f"a sidecar may hold {MAX_OPEN:,} leases at once")
        if not self._credit.take(writer, now):
            rate = f"{OPENS_A_SECOND} each second"
            raise BadClaim(f"after {OPEN_BURST:,} leases, a sidecar may open {rate}")


def check_batch(renewals: Sequence[Renewal]) -> None:
    if len(renewals) > MAX_BATCH:
        raise ExeatError(f"{len(renewals):,} renewals came at once", f"send up to {MAX_BATCH:,}")


def check_form(renewal: Renewal, now: float) -> None:
    """All that can be told without the ledger. Raises `BadClaim`."""
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", renewal.lease):
        raise BadClaim("the lease's id is malformed")
    names = "".join(renewal.payer[:3])
    if not is_storable(names) or len(orjson.dumps(names)) > MAX_NAMES:
        raise BadClaim(f"its issuer, project and path are not text of up to {MAX_NAMES} bytes")
    if renewal.hour not in (hour_of(now - MAX_SKEW), hour_of(now + MAX_SKEW)):
        # Another window's budget would be a fresh one.
        raise BadClaim(f"it is {hour_of(now)} by the broker's clock, and not by the sidecar's")
    if not _within(UNCAPPED, renewal.serial):
        raise BadClaim("its serial number is out of range")
    for meter, claim in renewal.claims.items():
        if meter not in METERS:
            raise BadClaim(f"{meter[:40]!r} is not a meter")
        if not (
            _within(UNCAPPED, claim.reported, claim.spent, claim.ceiling)
            and _within(MAX_BLOCK, claim.take, claim.want)
            and _within(10**30, claim.need)  # an agent may declare any length
            and claim.reported <= claim.spent <= claim.ceiling
        ):
            raise BadClaim(f"its amounts of {meter} are out of range")


def renew_vetted(
    ledger: Reckoner, writer: str, renewal: Renewal, known: Tenure | None, now: float
) -> tuple[Renewed, Tenure]:
    """Raises `BadClaim` before it changes anything."""
    tenure = Tenure(writer, *renewal.payer[:3], renewal.serial, now if renewal.last else 0)
    if known and known[:4] != tenure[:4]:
        raise BadClaim("the lease is another's")
    if known and known.closed:
        if not renewal.last:
            raise BadClaim("the lease is closed")
        settled = {meter: Granted(c.spent, 0, 0.0, None) for meter, c in renewal.claims.items()}
        return Renewed(settled), known
    if known and renewal.serial < known.serial:
        # It would lower the ceiling beneath the one that the writer was given since.
        raise BadClaim("a later renewal has overtaken it")
    repeated = known is not None and 0 < renewal.serial == known.serial
    claims = {
        meter: _vetted(meter, claim, ledger.lease(renewal.lease, meter), renewal.hour, repeated)
        for meter, claim in renewal.claims.items()
    }
    granted, alerts = ledger.reckon(writer, replace(renewal, claims=claims), now)
    return Renewed(granted, tuple(alerts)), tenure


def _vetted(meter: str, claim: Claim, old: Lease | None, hour: str, repeated: bool) -> Claim:
    given = old.ceiling if old else claim.reported
    if meter in COMPUTE_METERS:  # charged once used, with no block
        given = max(given, claim.spent)
    if claim.ceiling > given:
        raise BadClaim(f"it claims more {meter} than it was given")
    if old and old.hour != hour and claim.ceiling > max(claim.spent, old.spent):
        raise BadClaim("it carries a block into another hour")
    if repeated and old and old.hour == hour:  # the first answer may be in use
        return replace(claim, ceiling=given)
    return claim


def _within(most: int, *numbers: object) -> bool:
    return all(type(number) is int and 0 <= number <= most for number in numbers)
