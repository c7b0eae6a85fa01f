"""The index of a fleet: tables in PostgreSQL, which every replica reads and any may extend."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psycopg

from broker.search.schema import TABLES, definitions
from broker.search.terms import Behind
from broker.stores.postgres import Connection, Postgres
from policies.errors import Code

QUERY_SECONDS = 120
_TURN = 0x65786561_74696478  # the advisory lock: "exeatidx"
_MIGRATIONS = (";".join(definitions("BIGINT PRIMARY KEY")),)
_DIALECT = {"?": "%s", "instr(": "strpos(", "total(": "sum("}
_ELEMENTS = "json_each(g.secret)", "json_array_elements_text(g.secret::json)"
_PATIENCE = (
    f"SET LOCAL statement_timeout = '{QUERY_SECONDS}s';"
    f" SET LOCAL idle_in_transaction_session_timeout = '{QUERY_SECONDS}s'; SET LOCAL jit = off"
)


class PostgresSession:
    def __init__(self, db: Connection) -> None:
        self._db = db
        self._streams = 0

    def run(self, statement: str, values: Sequence[Any] = ()) -> list[Any]:
        cursor = self._db.execute(_translated(statement), _storable(values), prepare=False)
        return cursor.fetchall() if cursor.description else []

    def stream(self, query: str, values: Sequence[Any] = ()) -> Iterator[Any]:
        self._streams += 1
        with self._db.cursor(f"search_{self._streams}") as cursor:
            cursor.itersize = 2000
            yield from cursor.execute(_translated(query), _storable(values))

    def insert(self, table: str, rows: Iterable[Sequence[Any]]) -> None:
        with self._db.cursor().copy(f"COPY {table} FROM STDIN".encode()) as copy:
            for row in rows:
                copy.write_row(_storable(row))

    def clear(self) -> None:
        # Not TRUNCATE, after which a reader's older snapshot would see empty tables.
        self._db.execute("SET LOCAL statement_timeout = 0")
        self._db.patience = math.inf
        for table in TABLES:
            self.run(f"DELETE FROM {table}")


class PostgresIndex:
    file: Path | None = None

    def __init__(self, postgres: Postgres) -> None:
        postgres.migrate("search", _MIGRATIONS)
        self._postgres = postgres

    def close(self) -> None:
        """The pool is its owner's to close."""

    @contextmanager
    def reading(self) -> Iterator[PostgresSession]:
        with self._postgres.transaction(Code.JOURNAL_FAILED) as db:
            db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            yield _patient(db)

    @contextmanager
    def writing(self, deadline: float | None) -> Iterator[PostgresSession]:
        """It waits with no connection, since whoever has the turn needs more from the pool."""
        while True:
            with self._postgres.transaction(Code.JOURNAL_FAILED) as db:
                if _has_turn(db):
                    yield _patient(db)
                    return
            if deadline and time.monotonic() > deadline:
                raise Behind
            time.sleep(0.05)


def _patient(db: Connection) -> PostgresSession:
    db.execute(_PATIENCE.encode())
    db.patience = QUERY_SECONDS + 5
    return PostgresSession(db)


def _has_turn(db: psycopg.Connection[tuple[Any, ...]]) -> bool:
    return db.execute("SELECT pg_try_advisory_xact_lock(%s)", (_TURN,)).fetchone() == (True,)


def _translated(statement: str) -> bytes:
    for ours, its in (*_DIALECT.items(), _ELEMENTS):
        statement = statement.replace(ours, its)
    return statement.encode()


def _storable(values: Sequence[Any]) -> list[Any]:
    """PostgreSQL's text can't hold a NUL."""
    return [each.replace("\0", r"\x00") if type(each) is str else each for each in values]
