"""One face for SQLite and PostgreSQL, for the stores whose SQL is the same on both."""

import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from broker.database import STORE_ERRORS, store_refusal, transaction
from policies.errors import Code

type Run = Callable[..., list[tuple[Any, ...]]]
"""Takes a query with `?` for each value, then the values. Returns the rows."""


class Sql(Protocol):
    for_update: str  # what makes a SELECT lock its rows

    def run(self, query: str, *values: object) -> list[tuple[Any, ...]]: ...

    def atomically(self, *, durable: bool = True) -> AbstractContextManager[Run]:
        """A transaction. One that isn't durable may be lost to power."""


class SqliteFile:
    """One connection, on which threads take turns."""

    for_update = ""  # a transaction locks the whole file

    def __init__(self, db: sqlite3.Connection, name: str) -> None:
        self._db = db
        self._name = name
        self._turn = threading.RLock()

    def close(self) -> None:
        with self._turn:
            self._db.close()

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._turn, refusing(self._name):
            yield

    def run(self, query: str, *values: object) -> list[tuple[Any, ...]]:
        with self.held():
            return self._db.execute(query, values).fetchall()

    @contextmanager
    def atomically(self, *, durable: bool = True) -> Iterator[Run]:
        with self.held(), transaction(self._db, durable=durable):
            yield self.run

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        with self.held(), self._db:
            self._db.execute("BEGIN")
            yield


@contextmanager
def refusing(store: str, code: Code = Code.LEDGER_FAILED) -> Iterator[None]:
    try:
        yield
    except STORE_ERRORS as error:
        raise store_refusal(code, store, error) from error


def is_storable(text: str) -> bool:
    """PostgreSQL takes no NUL, and neither store a lone surrogate."""
    return "\0" not in text and text.encode(errors="replace").decode() == text
