"""The ledger on SQLite: what each account has used, and the blocks that processes hold.

Every method blocks, so none may run on the event loop. See `docs/budgets.md`.
"""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple, Self

from broker.chains import Chain
from broker.database import open_database, transaction
from broker.writers import is_alive
from policies.budgets import Budget

METER = "bytes"
SHARE = 8  # a block is at most an eighth of what is left, so that others can still have some
UNCAPPED = 2**62

MIGRATIONS = (
    """
    CREATE TABLE accounts (
        issuer TEXT, project TEXT, path TEXT, meter TEXT, cap INTEGER, per TEXT NOT NULL,
        PRIMARY KEY (issuer, project, path, meter)) WITHOUT ROWID;
    CREATE TABLE usage (
        issuer TEXT, project TEXT, path TEXT, meter TEXT, period TEXT, used INTEGER NOT NULL,
        PRIMARY KEY (issuer, project, path, meter, period)) WITHOUT ROWID;
    CREATE TABLE leases (
        id TEXT, meter TEXT, writer TEXT NOT NULL,
        issuer TEXT NOT NULL, project TEXT NOT NULL, path TEXT NOT NULL,
        hour TEXT NOT NULL, spent INTEGER NOT NULL, ceiling INTEGER NOT NULL,
        PRIMARY KEY (id, meter)) WITHOUT ROWID;
    CREATE TABLE forfeits (
        id TEXT, meter TEXT, writer TEXT NOT NULL,
        issuer TEXT NOT NULL, project TEXT NOT NULL, path TEXT NOT NULL,
        hour TEXT NOT NULL, spent INTEGER NOT NULL, ceiling INTEGER NOT NULL,
        recorder TEXT NOT NULL,
        PRIMARY KEY (id, meter)) WITHOUT ROWID
    """,
)
_LEASE = "id, meter, writer, issuer, project, path, hour, spent, ceiling"


def hour_of(now: float) -> str:
    return f"{datetime.fromtimestamp(now, UTC):%Y-%m-%dT%H}"


def periods(hour: str) -> dict[str, str]:
    """The window of each kind that holds `hour`. Usage goes to all four, so `per` can change."""
    return {"hour": hour, "day": hour[:10], "month": hour[:7], "total": "total"}


def resets_at(per: str, now: float) -> datetime | None:
    start = datetime.fromtimestamp(now, UTC).replace(minute=0, second=0, microsecond=0)
    return {
        "hour": start + timedelta(hours=1),
        "day": start.replace(hour=0) + timedelta(days=1),
        "month": (start.replace(day=1, hour=0) + timedelta(days=32)).replace(day=1),
    }.get(per)


class Cap(NamedTuple):
    path: str
    limit: int | None
    per: str

    @classmethod
    def of(cls, path: str, budget: Budget | None) -> Self:
        return cls(path, budget.bytes, budget.per) if budget else cls(path, None, "day")


class Payer(NamedTuple):
    """The accounts of a chain, root first. Chains minted from one configuration have the same."""

    issuer: str
    project: str
    caps: tuple[Cap, ...]

    @classmethod
    def of(cls, chain: Chain) -> Self:
        budgets = (link.grant.budget for link in chain.links)
        return cls(chain.issuer, chain.project, tuple(map(Cap.of, chain.paths, budgets)))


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

    def held_from(self, cap: Cap, hour: str) -> int:
        """How much of this block counts against `cap` in the window that holds `hour`."""
        below = f"{self.path}/".startswith(f"{cap.path}/")
        same_window = periods(self.hour)[cap.per] == periods(hour)[cap.per]
        return self.ceiling - self.spent if below and same_window else 0


@dataclass(frozen=True, slots=True)
class Renewal:
    """A report and a request. It states totals, so applying it twice changes nothing."""

    lease: str
    payer: Payer
    hour: str
    spent: int
    ceiling: int  # how far the process may go whatever the answer: never above what it was given
    reported: int = 0  # the `spent` of the last renewal known to have been applied
    need: int = 0  # grant nothing unless the accounts could cover this much
    take: int = 0  # then grant this much at least,
    want: int = 0  # and this much more if there is plenty
    last: bool = False


class Shortfall(NamedTuple):
    cap: Cap
    unused: int  # the limit less what is used; other blocks may hold some of it


class Granted(NamedTuple):
    ceiling: int
    share: int  # the largest block that is fair to others
    shortfall: Shortfall | None


class Ledger:
    def __init__(self, home: Path) -> None:
        self._home = home
        self.db = open_database(home / "ledger.db", MIGRATIONS)

    def close(self) -> None:
        self.db.close()

    def renew(self, writer: str, renewal: Renewal) -> Granted:
        """Charge what was spent since the last renewal, and move the ceiling."""
        issuer, project, caps = renewal.payer
        fresh = Lease(
            *(renewal.lease, METER, writer, issuer, project, caps[-1].path, renewal.hour),
            spent=renewal.reported,
            ceiling=renewal.reported,
        )
        # A report that is lost only makes a forfeit larger; a lost grant could be spent twice.
        with transaction(self.db, durable=bool(renewal.want or renewal.last)):
            old = next(iter(self.leases("id = ? AND meter = ?", fresh.id, METER)), fresh)
            spent = max(old.spent, renewal.spent)
            self._charge(old, spent - old.spent)
            room, shortfall = self._room(renewal)
            block = min(room, renewal.take + min(renewal.want, room // SHARE))
            ceiling = max(renewal.ceiling, spent + (0 if shortfall else block))
            new = fresh._replace(spent=spent, ceiling=ceiling)
            if renewal.last:
                self.db.execute("DELETE FROM leases WHERE id = ?", (fresh.id,))
            elif new != old:
                self.db.execute(f"REPLACE INTO leases ({_LEASE}) VALUES (?,?,?,?,?,?,?,?,?)", new)
            if renewal.need:
                self._note_caps(renewal.payer)
        return Granted(ceiling, room // SHARE, shortfall)

    def forfeit(self, writer: str) -> list[Lease]:
        """Charge dead writers' blocks in full. Returns those that `writer` must now record."""
        owners = self.db.execute("SELECT writer FROM leases UNION SELECT recorder FROM forfeits")
        for (owner,) in owners.fetchall():
            if owner == writer or is_alive(self._home, owner):
                continue
            with transaction(self.db):
                for lease in self.leases("writer = ?", owner):
                    self._charge(lease, lease.ceiling - lease.spent)
                    self.db.execute(
                        f"REPLACE INTO forfeits ({_LEASE}, recorder) VALUES (?,?,?,?,?,?,?,?,?,?)",
                        (*lease, writer),
                    )
                self.db.execute("DELETE FROM leases WHERE writer = ?", (owner,))
                self.db.execute("UPDATE forfeits SET recorder=? WHERE recorder=?", (writer, owner))
        mine = self.db.execute(f"SELECT {_LEASE} FROM forfeits WHERE recorder = ?", (writer,))
        return [Lease(*row) for row in mine]

    def recorded(self, forfeits: list[Lease]) -> None:
        """These are in the journal now. Until this is said, a crash hands them to another."""
        with transaction(self.db):
            keys = [(lease.id, lease.meter) for lease in forfeits]
            self.db.executemany("DELETE FROM forfeits WHERE id = ? AND meter = ?", keys)

    def leases(self, where: str, *values: Any) -> list[Lease]:
        rows = self.db.execute(f"SELECT {_LEASE} FROM leases WHERE {where}", values)
        return [Lease(*row) for row in rows]

    def open_blocks(self, issuer: str, project: str) -> list[Lease]:
        where = "issuer = ? AND project = ? AND meter = ? AND ceiling > spent"
        return self.leases(where, issuer, project, METER)

    def used(self, issuer: str, project: str, cap: Cap, hour: str) -> int:
        row = self.db.execute(
            "SELECT used FROM usage WHERE (issuer, project, path, meter, period) = (?,?,?,?,?)",
            (issuer, project, cap.path, METER, periods(hour)[cap.per]),
        ).fetchone()
        return int(row[0]) if row else 0

    def _room(self, renewal: Renewal) -> tuple[int, Shortfall | None]:
        """What the tightest account has for this lease, and which can't cover the need."""
        issuer, project, caps = renewal.payer
        others = [lease for lease in self.open_blocks(issuer, project) if lease.id != renewal.lease]
        room, short = UNCAPPED, []
        for cap in caps:
            if cap.limit is not None:
                unused = max(0, cap.limit - self.used(issuer, project, cap, renewal.hour))
                free = max(0, unused - sum(lease.held_from(cap, renewal.hour) for lease in others))
                room = min(room, free)
                if free < renewal.need:
                    short.append(Shortfall(cap, unused))
        return room, min(short, key=lambda shortfall: shortfall.unused, default=None)

    def _charge(self, lease: Lease, amount: int) -> None:
        if not amount:
            return
        names = lease.path.split("/")
        self.db.executemany(
            "INSERT INTO usage (issuer, project, path, meter, period, used) VALUES (?,?,?,?,?,?)"
            " ON CONFLICT (issuer, project, path, meter, period)"
            " DO UPDATE SET used = used + excluded.used",
            [
                (lease.issuer, lease.project, "/".join(names[:depth]), lease.meter, period, amount)
                for depth in range(1, len(names) + 1)
                for period in periods(lease.hour).values()
            ],
        )

    def _note_caps(self, payer: Payer) -> None:
        """For `exeat budget` to show. The caps that bind are those on the chain."""
        self.db.executemany(
            "INSERT INTO accounts (issuer, project, meter, path, cap, per) VALUES (?,?,?,?,?,?)"
            " ON CONFLICT (issuer, project, path, meter)"
            " DO UPDATE SET cap = excluded.cap, per = excluded.per"
            " WHERE cap IS NOT excluded.cap OR per != excluded.per",
            [(payer.issuer, payer.project, METER, *cap) for cap in payer.caps],
        )
