"""The ledger on SQLite: what each account has used, and the blocks that processes hold.

It treats every meter alike. Every method blocks, so none may run on the event loop.
See `docs/budgets.md`.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from broker.database import open_database, transaction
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
from broker.writers import is_alive
from policies.budgets import WARN_AT, Pace

SHARE = 8  # a block is at most an eighth of what is left, so that others can still have some

MIGRATIONS = (
    """
    CREATE TABLE accounts (
        issuer TEXT, project TEXT, path TEXT, budget TEXT,
        PRIMARY KEY (issuer, project, path)) WITHOUT ROWID;
    CREATE TABLE usage (
        issuer TEXT, project TEXT, path TEXT, meter TEXT, period TEXT,
        used INTEGER NOT NULL DEFAULT 0, granted INTEGER NOT NULL DEFAULT 0,
        warned INTEGER NOT NULL DEFAULT 0,
        PRIMARY KEY (issuer, project, path, meter, period)) WITHOUT ROWID;
    CREATE TABLE buckets (
        issuer TEXT, project TEXT, path TEXT, meter TEXT, level REAL NOT NULL, time REAL NOT NULL,
        PRIMARY KEY (issuer, project, path, meter)) WITHOUT ROWID;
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
_METER = "(issuer, project, path, meter) = (?,?,?,?)"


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


class Ledger:
    def __init__(
        self,
        home: Path,
        clock: Callable[[], float] = time.time,
        on_alert: Callable[[Alert], object] = lambda alert: None,
    ) -> None:
        self.home = home
        self._clock = clock
        self._on_alert = on_alert
        self.db = open_database(home / "ledger.db", MIGRATIONS)

    def close(self) -> None:
        self.db.close()

    def renew(self, writer: str, renewal: Renewal) -> dict[str, Granted]:
        """For each meter, charge what was spent since the last renewal, and move the ceiling."""
        claims = renewal.claims
        alerts: list[Alert] = []
        # A report that is lost only makes a forfeit larger; a lost grant could be spent twice.
        durable = renewal.last or any(claim.take or claim.want for claim in claims.values())
        with transaction(self.db, durable=durable):
            now = self._clock()  # under the lock, so that buckets see time in order
            offers = [self._offer(writer, renewal, meter, now, alerts) for meter in claims]
            refused = any(offer.obstacle for offer in offers)
            granted = {
                offer.lease.meter: self._grant(renewal, offer, 0 if refused else offer.block, now)
                for offer in offers
            }
            if any(claim.need for claim in claims.values()):
                self._note_budgets(renewal.payer)
        for alert in alerts:
            self._on_alert(alert)
        return granted

    def forfeit(self, writer: str) -> list[Lease]:
        """Charge dead writers' blocks in full. Returns those that `writer` must now record."""
        owners = self.db.execute("SELECT writer FROM leases UNION SELECT recorder FROM forfeits")
        for (owner,) in owners.fetchall():
            if owner == writer or is_alive(self.home, owner):
                continue
            with transaction(self.db):
                for lease in self._leases("writer = ?", owner):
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

    def top_up(self, key: tuple[str, str, str, str], window: str, amount: int) -> None:
        """Raise the cap of the meter that `key` names, for one window."""
        self.db.execute(
            "INSERT INTO usage (issuer, project, path, meter, period, granted) VALUES (?,?,?,?,?,?)"
            " ON CONFLICT (issuer, project, path, meter, period)"
            " DO UPDATE SET granted = granted + excluded.granted",
            (*key, window, amount),
        )

    def usage(self, cap: Cap, hour: str) -> tuple[int, int | None]:
        """What is used in the window that holds `hour`, and the limit with its top-ups."""
        used, granted = self.db.execute(
            f"SELECT used, granted FROM usage WHERE {_METER} AND period = ?",
            (*cap.key, periods(hour)[cap.per]),
        ).fetchone() or (0, 0)
        return used, None if cap.limit is None else min(cap.limit + granted, UNCAPPED)

    def held(self, cap: Cap, hour: str | None, but: str = "") -> dict[str, int]:
        """By writer, the open blocks that count against `cap`: in the window of `hour`, or all."""
        window = "" if hour is None or cap.per == "total" else periods(hour)[cap.per]
        return dict(
            self.db.execute(
                "SELECT writer, sum(ceiling - spent) FROM leases"
                " WHERE issuer = ? AND project = ? AND instr(path || '/', ? || '/') = 1"
                " AND meter = ? AND instr(hour, ?) = 1 AND id != ? GROUP BY writer",
                (*cap.key, window, but),
            )
        )

    def _leases(self, where: str, *values: Any) -> list[Lease]:
        rows = self.db.execute(f"SELECT {_LEASE} FROM leases WHERE {where}", values)
        return [Lease(*row) for row in rows]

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
        old = next(iter(self._leases("id = ? AND meter = ?", fresh.id, meter)), fresh)
        if claim.spent > old.spent:
            self._charge(old, claim.spent - old.spent)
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
            self.db.execute("DELETE FROM leases WHERE id = ? AND meter = ?", lease[:2])
        else:
            new = lease._replace(ceiling=ceiling)
            self.db.execute(f"REPLACE INTO leases ({_LEASE}) VALUES (?,?,?,?,?,?,?,?,?)", new)
        wait = 0.0
        for cap, pace, level in offer.buckets:
            after = level - (ceiling - lease.ceiling)
            self.db.execute("REPLACE INTO buckets VALUES (?,?,?,?,?,?)", (*cap.key, after, now))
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
                free = max(0, unused - sum(self.held(cap, renewal.hour, renewal.lease).values()))
                room = min(room, free)
                if free < need:
                    short.append(Shortfall(cap._replace(limit=limit), need, unused))
        return room, min(short, key=lambda shortfall: shortfall.unused, default=None)

    def _bucket(self, cap: Cap, pace: Pace, now: float) -> _Bucket:
        query = f"SELECT level, time FROM buckets WHERE {_METER}"
        level, since = self.db.execute(query, cap.key).fetchone() or (pace.amount, now)
        # Open blocks take up room in it, or many agents could each save one up for a burst.
        brim = max(0, pace.amount - sum(self.held(cap, None).values()))
        return _Bucket(cap, pace, min(brim, level + max(0.0, now - since) * pace.per_second))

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

    def _alert(self, cap: Cap, hour: str) -> Alert | None:
        used, limit = (0, None) if cap.limit is None else self.usage(cap, hour)
        if limit is None or not is_near(used, limit):
            return None
        window = periods(hour)[cap.per]
        first = self.db.execute(
            f"UPDATE usage SET warned = 1 WHERE {_METER} AND period = ? AND NOT warned",
            (*cap.key, window),
        ).rowcount
        return Alert(*cap.key, cap.per, window, used, limit) if first else None

    def _note_budgets(self, payer: Payer) -> None:
        """For `exeat budget` to show. The caps that bind are those on the chain."""
        self.db.executemany(
            "INSERT INTO accounts (issuer, project, path, budget) VALUES (?,?,?,?)"
            " ON CONFLICT (issuer, project, path)"
            " DO UPDATE SET budget = excluded.budget WHERE budget IS NOT excluded.budget",
            [
                (*payer[:2], path, budget and budget.model_dump_json(exclude_none=True))
                for path, budget in payer.budgets
            ],
        )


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
