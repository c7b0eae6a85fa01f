"""The rules by which budget is charged and granted, whatever keeps the figures.

They treat every meter alike. See `docs/budgets.md`.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from broker.leases import (
    UNCAPPED,
    Cap,
    Claim,
    Granted,
    Lease,
    Payer,
    Renewal,
    Shortfall,
    TooFast,
    periods,
)
from policies.budgets import WARN_AT, Pace

SHARE = 8  # a block is at most an eighth of what is left, so that others can still have some


class Alert(NamedTuple):
    """An account has come near a cap, for the first time in this window."""

    issuer: str
    project: str
    agent: str
    meter: str
    per: str
    window: str
    used: int
    limit: int


class _Bucket(NamedTuple):
    cap: Cap
    pace: Pace
    level: float  # below zero while streams wait their turn


class _Offer(NamedTuple):
    """What the accounts can do for one claim."""

    lease: Lease  # with the claim's report applied
    buckets: list[_Bucket]
    block: int
    share: int
    obstacle: Shortfall | TooFast | None


class Reckoner(ABC):
    """Whoever calls `reckon` must hold the only right to change the root account's figures."""

    @abstractmethod
    def counts(self, cap: Cap, window: str) -> tuple[int, int]:
        """What is used in a window, and its top-ups."""

    @abstractmethod
    def reserved(self, cap: Cap, hour: str | None, but: str = "") -> int:
        """The open blocks that count against `cap`: in the window of `hour`, or all."""

    @abstractmethod
    def charge(self, lease: Lease, amount: int) -> None:
        """To its account and each ancestor, in every window that holds its hour."""

    @abstractmethod
    def warn(self, cap: Cap, window: str) -> bool:
        """Note that a warning was given, and return whether it is the window's first."""

    @abstractmethod
    def lease(self, lease_id: str, meter: str) -> Lease | None: ...

    @abstractmethod
    def keep(self, lease: Lease) -> None: ...

    @abstractmethod
    def drop(self, lease: Lease) -> None: ...

    @abstractmethod
    def level(self, cap: Cap) -> tuple[float, float] | None:
        """What was in the rate's bucket, and when."""

    @abstractmethod
    def set_level(self, cap: Cap, level: float, now: float) -> None: ...

    @abstractmethod
    def note_budgets(self, payer: Payer) -> None:
        """For `exeat budget` to show. The caps that bind are those on the chain."""

    def reckon(
        self, writer: str, renewal: Renewal, now: float
    ) -> tuple[dict[str, Granted], list[Alert]]:
        """For each meter, charge what was spent since the last renewal, and move the ceiling."""
        alerts: list[Alert] = []
        offers = [self._offer(writer, renewal, meter, now, alerts) for meter in renewal.claims]
        refused = any(offer.obstacle for offer in offers)
        granted = {
            offer.lease.meter: self._grant(renewal, offer, 0 if refused else offer.block, now)
            for offer in offers
        }
        if any(claim.need for claim in renewal.claims.values()):
            self.note_budgets(renewal.payer)
        return granted, alerts

    def usage(self, cap: Cap, hour: str) -> tuple[int, int | None]:
        """What is used in the window that holds `hour`, and the limit with its top-ups."""
        used, granted = self.counts(cap, periods(hour)[cap.per])
        return used, None if cap.limit is None else min(cap.limit + granted, UNCAPPED)

    def _offer(
        self, writer: str, renewal: Renewal, meter: str, now: float, alerts: list[Alert]
    ) -> _Offer:
        payer, claim = renewal.payer, renewal.claims[meter]
        caps = [cap for cap in payer.caps if cap.meter == meter]
        buckets = [self._bucket(cap, cap.pace, now) for cap in caps if cap.pace]
        fresh = Lease(
            *(renewal.lease, meter, writer, payer.issuer, payer.project, payer.path, renewal.hour),
            spent=claim.reported,
            ceiling=claim.reported,
        )
        old = self.lease(fresh.id, meter) or fresh
        if claim.spent > old.spent:
            self.charge(old, claim.spent - old.spent)
            alerts += filter(None, (self._alert(cap, old.hour) for cap in caps))
        lease = fresh._replace(spent=max(old.spent, claim.spent), ceiling=old.ceiling)

        room, shortfall = self._room(caps, renewal, claim.need)
        share = min([room, *(bucket.pace.amount for bucket in buckets)]) // SHARE
        spare, too_fast = _keep_pace(buckets, claim, lease.ceiling - lease.spent)
        block = min(room, claim.take + min(claim.want, share, spare))
        return _Offer(lease, buckets, block, share, shortfall or too_fast)

    def _grant(self, renewal: Renewal, offer: _Offer, block: int, now: float) -> Granted:
        lease, claim = offer.lease, renewal.claims[offer.lease.meter]
        ceiling = max(claim.ceiling, lease.spent + block)
        if renewal.last:
            self.drop(lease)
        else:
            self.keep(lease._replace(ceiling=ceiling))
        wait = 0.0
        for cap, pace, level in offer.buckets:
            after = level - (ceiling - lease.ceiling)
            self.set_level(cap, after, now)
            if ceiling > claim.ceiling:
                wait = max(wait, -after / pace.per_second)
        return Granted(ceiling, offer.share, wait, offer.obstacle)

    def _room(self, caps: list[Cap], renewal: Renewal, need: int) -> tuple[int, Shortfall | None]:
        """What the tightest account has for this lease, and which can't cover the need."""
        room, short = UNCAPPED, []
        for cap in caps:
            used, limit = (0, None) if cap.limit is None else self.usage(cap, renewal.hour)
            if limit is not None:
                unused = max(0, limit - used)
                free = max(0, unused - self.reserved(cap, renewal.hour, renewal.lease))
                room = min(room, free)
                if free < need:
                    short.append(Shortfall(cap._replace(limit=limit), need, unused))
        return room, min(short, key=lambda shortfall: shortfall.unused, default=None)

    def _bucket(self, cap: Cap, pace: Pace, now: float) -> _Bucket:
        level, since = self.level(cap) or (pace.amount, now)
        # Open blocks take up room in it, or many agents could each save one up for a burst.
        brim = max(0, pace.amount - self.reserved(cap, None))
        return _Bucket(cap, pace, min(brim, level + max(0.0, now - since) * pace.per_second))

    def _alert(self, cap: Cap, hour: str) -> Alert | None:
        used, limit = (0, None) if cap.limit is None else self.usage(cap, hour)
        if limit is None or not is_near(used, limit):
            return None
        window = periods(hour)[cap.per]
        return Alert(*cap.key, cap.per, window, used, limit) if self.warn(cap, window) else None


def is_near(used: int, limit: int) -> bool:
    return 100 * used >= WARN_AT * limit


def _keep_pace(buckets: list[_Bucket], claim: Claim, held: int) -> tuple[int, TooFast | None]:
    """How much a claim may have beyond what it takes, and the bucket that is too low for that."""
    if not buckets or (claim.queues and claim.take):
        return UNCAPPED, None
    spare = int(min(bucket.level for bucket in buckets)) + held - claim.take
    waits = [
        TooFast(cap.path, cap.meter, pace, (claim.take - level - held) / pace.per_second)
        for cap, pace, level in buckets
        if claim.take and level + held < claim.take
    ]
    return max(0, spare) // SHARE, max(waits, key=lambda each: each.retry_after, default=None)
