"""The stores as one thing: opened from the configuration, swept, checked and closed."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

from broker.database import explained, open_database
from broker.home import private_folder
from broker.proof.archive import Archive, open_archive
from broker.stores.config import PostgresConfig, RedisConfig, StoresConfig
from broker.stores.embedded import files
from broker.stores.embedded.ledger import EmbeddedLedger
from broker.stores.interface import Approvals, Events, Ledger, Papers, Revocations, Writers
from broker.stores.papers import SqlPapers
from broker.stores.sql import SqliteFile
from policies.errors import ExeatError

if TYPE_CHECKING:
    from broker.stores.postgres import Postgres

PRUNE_EVERY = 60  # seconds
RECORD_FOR = 1.0  # seconds that one sweep spends on forfeits' records; the next goes on


@dataclass(kw_only=True, eq=False)
class Stores:
    """Blocking and thread-safe. `interface.py` describes the parts."""

    ledger: Ledger
    writers: Writers
    revocations: Revocations
    approvals: Approvals
    papers: Papers
    events: Events
    postgres: "Postgres | None"
    archive: Archive
    _checks: Sequence[Callable[[], object]]
    _prunings: Sequence[Callable[[], object]]
    _clock: Callable[[], float]
    _opened: ExitStack
    _pruned: float = 0.0
    _sweeping: threading.Lock = field(default_factory=threading.Lock)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._opened.close()

    def healthy(self) -> bool:
        """Asks each store now."""
        try:
            self._check()
        except ExeatError:
            return False
        return True

    def sweep(self) -> list[str]:
        """Every replica calls it about once a second. Returns the writers that it gave up."""
        with self._sweeping:
            self._check()  # silence counts against a writer only while the stores work
            lapsed = self.writers.lapse()
            self._record_forfeits()
            self.approvals.tidy()
            if abs(self._clock() - self._pruned) >= PRUNE_EVERY:
                self._pruned = self._clock()
                for prune in self._prunings:
                    prune()
            return lapsed

    def _check(self) -> None:
        for check in self._checks:
            check()

    def _record_forfeits(self) -> None:
        until = time.monotonic() + RECORD_FOR
        for lease in self.ledger.forfeit():
            with explained("record a forfeit"):
                self.archive.record("forfeit", lease.as_forfeit())
            self.ledger.recorded([lease])
            if time.monotonic() > until:
                return


def open_stores(config: StoresConfig, home: Path, clock: Callable[[], float] = time.time) -> Stores:
    with ExitStack() as stack:
        if config.redis and config.postgres:
            return _fleet(config.redis, config.postgres, home, clock, stack)
        with explained(f"use the state in {home}"):
            return _embedded(private_folder(home.absolute()), clock, stack)


def _embedded(home: Path, clock: Callable[[], float], stack: ExitStack) -> Stores:
    archive = stack.enter_context(closing(open_archive(home, None, clock)))
    ledger = stack.enter_context(closing(EmbeddedLedger(home, archive.record, clock)))
    db = open_database(home / "papers.db", files.MIGRATIONS)
    file = stack.enter_context(closing(SqliteFile(db, "store of documents")))
    file.run("PRAGMA synchronous = FULL")
    papers = SqlPapers(file, clock)
    events = stack.enter_context(closing(files.EmbeddedEvents(file)))
    approvals = files.EmbeddedApprovals(home, events, archive.record, clock)
    revocations = files.EmbeddedRevocations(home, approvals, events, archive.record, clock)
    return Stores(
        ledger=ledger,
        writers=ledger.writers,
        revocations=revocations,
        approvals=approvals,
        papers=papers,
        events=events,
        postgres=None,
        archive=archive,
        _checks=(ledger.check, revocations.version),
        _prunings=(ledger.prune, papers.prune),
        _clock=clock,
        _opened=stack.pop_all(),
    )


def _fleet(
    redis_config: RedisConfig,
    postgres_config: PostgresConfig,
    home: Path,
    clock: Callable[[], float],
    stack: ExitStack,
) -> Stores:
    try:
        from broker.stores.fleet.approvals import FleetApprovals
        from broker.stores.fleet.ledger import FleetLedger
        from broker.stores.fleet.redis import Redis, RedisEvents
        from broker.stores.fleet.revocations import FleetRevocations
        from broker.stores.fleet.tables import MIGRATIONS, Tables
        from broker.stores.postgres import Postgres
    except ImportError as error:
        reason = f"stores on Redis and PostgreSQL need a library that is missing: {error}"
        raise ExeatError(reason, "pip install 'exeat[fleet]'") from None
    redis = stack.enter_context(closing(Redis(redis_config)))
    postgres = stack.enter_context(closing(Postgres(postgres_config)))
    postgres.migrate("stores", MIGRATIONS)
    archive = stack.enter_context(closing(open_archive(home, postgres, clock)))
    events = stack.enter_context(closing(RedisEvents(redis)))
    ledger = FleetLedger(postgres, redis, archive.record, clock)
    papers = SqlPapers(Tables(postgres), clock)
    approvals = FleetApprovals(postgres, redis, events, archive.record, clock)
    revocations = FleetRevocations(postgres, redis, approvals, events, archive.record, clock)
    return Stores(
        ledger=ledger,
        writers=ledger.writers,
        revocations=revocations,
        approvals=approvals,
        papers=papers,
        events=events,
        postgres=postgres,
        archive=archive,
        _checks=(redis.check, revocations.version),
        _prunings=(ledger.prune, papers.prune),
        _clock=clock,
        _opened=stack.pop_all(),
    )
