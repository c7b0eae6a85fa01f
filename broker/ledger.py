"""The ledger on SQLite: what each account has used, and the blocks that processes hold.

Every method blocks, so none may run on the event loop.
See `docs/budgets.md`.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from broker.database import open_database, transaction
from broker.leases import UNCAPPED, Cap, Granted, Lease, Payer, Renewal, paths_to, periods
from broker.reckoning import Alert, Reckoner
from broker.writers import is_alive

__all__ = ["Alert", "Ledger", "must_last"]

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
    # For a broker's remote writers. A sidecar from before this step would take them for dead.
    """
    CREATE TABLE writers (
        id TEXT PRIMARY KEY, identity TEXT NOT NULL, state TEXT NOT NULL,
        registered REAL NOT NULL, seen REAL NOT NULL, ttl REAL NOT NULL,
        settled INTEGER NOT NULL DEFAULT FALSE) WITHOUT ROWID;
    CREATE INDEX unsettled_writers ON writers (state) WHERE NOT settled;
    CREATE TABLE pulse (last REAL NOT NULL, steady_since REAL NOT NULL);
    INSERT INTO pulse VALUES (0, 0);
    CREATE TABLE tenures (
        lease TEXT PRIMARY KEY, writer TEXT NOT NULL,
        issuer TEXT NOT NULL, project TEXT NOT NULL, path TEXT NOT NULL,
        serial INTEGER NOT NULL, closed REAL NOT NULL) WITHOUT ROWID
    """,
)
_LEASE = "id, meter, writer, issuer, project, path, hour, spent, ceiling"
_METER = "(issuer, project, path, meter) = (?,?,?,?)"


class Ledger(Reckoner):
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
        with transaction(self.db, durable=must_last(renewal)):
            # The clock is read under the lock, so that buckets see time in order.
            granted, alerts = self.reckon(writer, renewal, self._clock())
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
                for lease in self.leases("writer = ?", owner):
                    self.charge(lease, lease.ceiling - lease.spent)
                    self.db.execute(
                        f"REPLACE INTO forfeits ({_LEASE}, recorder) VALUES (?,?,?,?,?,?,?,?,?,?)",
                        (*lease, writer),
                    )
                self.db.execute("DELETE FROM leases WHERE writer = ?", (owner,))
                self.db.execute("UPDATE forfeits SET recorder=? WHERE recorder=?", (writer, owner))
        return self.forfeits("recorder = ?", writer)

    def forfeits(self, where: str, *values: Any) -> list[Lease]:
        rows = self.db.execute(f"SELECT {_LEASE} FROM forfeits WHERE {where}", values)
        return [Lease(*row) for row in rows]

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
            f" DO UPDATE SET granted = min(granted + excluded.granted, {UNCAPPED})",
            (*key, window, amount),
        )

    def counts(self, cap: Cap, window: str) -> tuple[int, int]:
        query = f"SELECT used, granted FROM usage WHERE {_METER} AND period = ?"
        return self.db.execute(query, (*cap.key, window)).fetchone() or (0, 0)

    def reserved(self, cap: Cap, hour: str | None, but: str = "") -> int:
        return sum(self.held(cap, hour, but).values())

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

    def leases(self, where: str, *values: Any) -> list[Lease]:
        rows = self.db.execute(f"SELECT {_LEASE} FROM leases WHERE {where}", values)
        return [Lease(*row) for row in rows]

    def lease(self, lease_id: str, meter: str) -> Lease | None:
        return next(iter(self.leases("id = ? AND meter = ?", lease_id, meter)), None)

    def keep(self, lease: Lease) -> None:
        self.db.execute(f"REPLACE INTO leases ({_LEASE}) VALUES (?,?,?,?,?,?,?,?,?)", lease)

    def drop(self, lease: Lease) -> None:
        self.db.execute("DELETE FROM leases WHERE id = ? AND meter = ?", lease[:2])

    def level(self, cap: Cap) -> tuple[float, float] | None:
        row = self.db.execute(f"SELECT level, time FROM buckets WHERE {_METER}", cap.key).fetchone()
        return (row[0], row[1]) if row else None

    def set_level(self, cap: Cap, level: float, now: float) -> None:
        self.db.execute("REPLACE INTO buckets VALUES (?,?,?,?,?,?)", (*cap.key, level, now))

    def charge(self, lease: Lease, amount: int) -> None:
        if not amount:
            return
        self.db.executemany(
            "INSERT INTO usage (issuer, project, path, meter, period, used) VALUES (?,?,?,?,?,?)"
            " ON CONFLICT (issuer, project, path, meter, period)"
            f" DO UPDATE SET used = min(used + excluded.used, {UNCAPPED})",
            [
                (lease.issuer, lease.project, path, lease.meter, period, amount)
                for path in paths_to(lease.path)
                for period in periods(lease.hour).values()
            ],
        )

    def warn(self, cap: Cap, window: str) -> bool:
        query = f"UPDATE usage SET warned = 1 WHERE {_METER} AND period = ? AND NOT warned"
        return bool(self.db.execute(query, (*cap.key, window)).rowcount)

    def note_budgets(self, payer: Payer) -> None:
        self.db.executemany(
            "INSERT INTO accounts (issuer, project, path, budget) VALUES (?,?,?,?)"
            " ON CONFLICT (issuer, project, path)"
            " DO UPDATE SET budget = excluded.budget WHERE budget IS NOT excluded.budget",
            [
                (*payer[:2], path, budget and budget.model_dump_json(exclude_none=True))
                for path, budget in payer.budgets
            ],
        )


def must_last(renewal: Renewal) -> bool:
    """A report that is lost only makes a forfeit larger; a lost grant could be spent twice."""
    return renewal.last or any(claim.take or claim.want for claim in renewal.claims.values())
