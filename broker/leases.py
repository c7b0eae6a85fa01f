"""What a process and the ledger say to each other about budget, and the windows it is kept in."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, Self

from broker.chains import Chain
from policies.budgets import METERS, Budget, Pace

UNCAPPED = 2**62


def hour_of(now: float) -> str:
    return f"{datetime.fromtimestamp(now, UTC):%Y-%m-%dT%H}"


def periods(hour: str) -> dict[str, str]:
    """The window of each kind that holds `hour`. Usage goes to all four, so `per` can change."""
    return {"hour": hour, "day": hour[:10], "month": hour[:7], "total": "total"}


def paths_to(path: str) -> list[str]:
    """Its ancestors' paths, root first, and its own."""
    names = path.split("/")
    return ["/".join(names[:depth]) for depth in range(1, len(names) + 1)]


def resets_at(per: str, now: float) -> datetime | None:
    start = datetime.fromtimestamp(now, UTC).replace(minute=0, second=0, microsecond=0)
    return {
        "hour": start + timedelta(hours=1),
        "day": start.replace(hour=0) + timedelta(days=1),
        "month": (start.replace(day=1, hour=0) + timedelta(days=32)).replace(day=1),
    }.get(per)


class Cap(NamedTuple):
    """One meter of one account, and what its link allows of it."""

    issuer: str
    project: str
    path: str
    meter: str
    limit: int | None = None
    per: str = "day"
    pace: Pace | None = None

    @classmethod
    def of(cls, issuer: str, project: str, path: str, meter: str, budget: Budget | None) -> Self:
        if budget is None:
            return cls(issuer, project, path, meter)
        return cls(issuer, project, path, meter, budget.cap(meter), budget.per, budget.pace(meter))

    @property
    def key(self) -> tuple[str, str, str, str]:
        return self[:4]


class Payer(NamedTuple):
    """The accounts of a chain, root first. Chains minted from one configuration have the same."""

    issuer: str
    project: str
    path: str
    budgets: tuple[tuple[str, Budget | None], ...]  # by path
    caps: tuple[Cap, ...]

    @classmethod
    def of(cls, chain: Chain) -> Self:
        budgets = (link.grant.budget for link in chain.links)
        return cls.under(chain.issuer, chain.project, dict(zip(chain.paths, budgets, strict=True)))

    @classmethod
    def under(cls, issuer: str, project: str, budgets: Mapping[str, Budget | None]) -> Self:
        caps = (
            Cap.of(issuer, project, path, meter, budget)
            for path, budget in budgets.items()
            for meter in METERS
        )
        return cls(issuer, project, list(budgets)[-1], tuple(budgets.items()), tuple(caps))


class Lease(NamedTuple):
    """`spent` and `ceiling` are totals over the lease's life. Between them is the open block."""

    id: str
    meter: str
    writer: str
    issuer: str
    project: str
    path: str
    hour: str
    spent: int
    ceiling: int

    def as_forfeit(self) -> dict[str, object]:
        """The members of its `forfeit` record."""
        whose = {"issuer": self.issuer, "project": self.project, "agent": self.path}
        amounts = {"reported": self.spent, "forfeited": self.ceiling - self.spent}
        lease = {"lease": self.id, "writer": self.writer}
        return {**lease, **whose, "meter": self.meter, "hour": self.hour, **amounts}


@dataclass(frozen=True, slots=True)
class Claim:
    """A report and a request for one meter. It states totals, so it can be applied twice."""

    spent: int
    ceiling: int  # how far the process may go whatever the answer: never above what it was given
    reported: int = 0  # the `spent` of the last claim known to have been applied
    need: int = 0  # grant nothing unless the accounts could cover this much
    take: int = 0  # then grant this much at least,
    want: int = 0  # and this much more if there is plenty
    queues: bool = False  # when too fast, be given a time to wait in place of a refusal


@dataclass(frozen=True, slots=True)
class Renewal:
    """If one claim falls short, none is granted."""

    lease: str
    payer: Payer
    hour: str
    claims: Mapping[str, Claim]  # by meter
    last: bool = False
    serial: int = 0  # rises with each one sent over a network, where one can overtake another


class Shortfall(NamedTuple):
    cap: Cap  # with its top-ups
    need: int
    unused: int  # the limit less what is used; other blocks may hold some of it


class TooFast(NamedTuple):
    path: str
    meter: str
    pace: Pace
    retry_after: float


class Granted(NamedTuple):
    ceiling: int
    share: int  # the largest block that is fair to others
    wait: float  # seconds before the new ceiling may be used
    obstacle: Shortfall | TooFast | None
