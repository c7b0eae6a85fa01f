"""The index of one machine: an SQLite file that no sidecar opens, so that none waits for it."""

import fcntl
import os
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from broker.database import explained
from broker.search.schema import TABLES, VERSION, Damaged, definitions
from broker.search.terms import Behind

FILE = "log.db"
_CACHE_KIB = 32 * 1024
_RUINED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class SqliteSession:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def run(self, statement: str, values: Sequence[Any] = ()) -> list[Any]:
        return self._db.execute(statement, values).fetchall()

    def stream(self, query: str, values: Sequence[Any] = ()) -> Iterator[Any]:
        return self._db.execute(query, values)

    def insert(self, table: str, rows: Iterable[Sequence[Any]]) -> None:
        marks = "?," * TABLES[table].count(",")
        self._db.executemany(f"INSERT INTO {table} VALUES ({marks}?)", rows)

    def clear(self) -> None:
        for table in TABLES:  # dropped, so that nothing that was added by hand remains
            self._db.execute(f"DROP TABLE IF EXISTS {table}")
        for statement in definitions("INTEGER PRIMARY KEY"):
            self._db.execute(statement)
        self._db.execute(f"PRAGMA user_version = {VERSION}")


class SqliteIndex:
    def __init__(self, folder: Path | None = None) -> None:
        """With no folder, it lasts until it is closed."""
        self._temporary = folder is None
        self._folder = folder or Path(tempfile.mkdtemp(prefix="exeat-index-"))
        self._path = self._folder.absolute() / FILE
        self.file: Path | None = self._path

    def close(self) -> None:
        if self._temporary:
            shutil.rmtree(self._folder, ignore_errors=True)

    @contextmanager
    def reading(self) -> Iterator[SqliteSession]:
        if not self._path.exists():
            raise Damaged
        with self._connected() as db:
            db.execute("BEGIN")
            if db.execute("PRAGMA user_version").fetchone() != (VERSION,):
                raise Damaged
            yield SqliteSession(db)

    @contextmanager
    def writing(self, deadline: float | None) -> Iterator[SqliteSession]:
        with self._turn(deadline), self._connected() as db:
            session = SqliteSession(db)
            usable = db.execute("PRAGMA user_version").fetchone() == (VERSION,)
            if not usable:
                db.execute("PRAGMA page_size = 16384")
                db.execute("PRAGMA journal_mode = WAL")
            # Rows that a power cut lost would be numbered anew, behind a collector's cursor.
            db.execute("PRAGMA synchronous = FULL")
            db.execute("BEGIN IMMEDIATE")
            with db:
                if not usable:
                    session.clear()
                yield session

    @contextmanager
    def _turn(self, deadline: float | None) -> Iterator[None]:
        with explained(f"use the index in {self._folder}"):
            self._folder.mkdir(mode=0o700, exist_ok=True)
            lock = os.open(self._folder, os.O_RDONLY)
        try:
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | (0 if deadline is None else fcntl.LOCK_NB))
                    break
                if deadline and time.monotonic() > deadline:
                    raise Behind
                time.sleep(0.02)
            yield
        finally:
            os.close(lock)

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        """A connection for each use, as another process may replace the file between two."""
        with explained(f"use the index in {self._folder}"):
            try:
                db = sqlite3.connect(
                    self._path, timeout=30, isolation_level=None, check_same_thread=False
                )
                with closing(db):
                    db.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
                    yield db
            except sqlite3.DatabaseError as error:
                ruined = getattr(error, "sqlite_errorcode", 0) & 0xFF in _RUINED
                if not (ruined or str(error).startswith(("no such", "Could not decode"))):
                    raise
                for suffix in ("-wal", "-shm", ""):
                    self._path.with_name(FILE + suffix).unlink(missing_ok=True)
                raise Damaged from error
