"""The archive of one machine: segments in `journal/`, and their heads in `heads.db`."""

import fcntl
import io
import os
import sqlite3
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any, BinaryIO

import zstandard

from broker.database import open_database, transaction
from broker.heads import MIGRATIONS, Head
from broker.home import private_folder, sync
from broker.proof.shelf import PAGE, Account, Changes, Entry, Overtaken
from broker.records import lines
from broker.writers import is_alive

# Beside the register and not a migration of it, so that an older exeat can share the folder.
_ADDITIONS = """
    BEGIN IMMEDIATE;
    CREATE INDEX IF NOT EXISTS heads_by_writer ON heads (writer, number);
    CREATE TABLE IF NOT EXISTS changes_v1 (
        sequence INTEGER PRIMARY KEY AUTOINCREMENT, number INTEGER NOT NULL UNIQUE);
    CREATE TRIGGER IF NOT EXISTS head_added AFTER INSERT ON heads WHEN new.state != 'open'
        BEGIN REPLACE INTO changes_v1 (number) VALUES (new.number); END;
    CREATE TRIGGER IF NOT EXISTS head_moved AFTER UPDATE ON heads WHEN new.state != 'open'
        BEGIN REPLACE INTO changes_v1 (number) VALUES (new.number); END;
    CREATE TABLE IF NOT EXISTS entitlements_v1 (
        sidecar TEXT, issuer TEXT, project TEXT, path TEXT,
        PRIMARY KEY (sidecar, issuer, project, path)) WITHOUT ROWID;
    COMMIT
"""
# In place of `open`, which local writers take for a dead writer's segment, and seal.
_RECEIVING = "receiving"
_ENTRIES = "SELECT number, writer, token FROM heads"


class FileShelf:
    """Reading creates nothing where there is no log."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._folder = home / "journal"
        self._lock = threading.RLock()
        self._db: sqlite3.Connection | None = None
        self._extended = False

    def close(self) -> None:
        with self._lock:
            if self._db:
                self._db.close()
            self._db, self._extended = None, False

    def count(self) -> int:
        return self._sequence("heads")

    def entries(self, after: int = 0, writer: str | None = None) -> Iterator[Entry]:
        return self._paged(after, "writer = ?", writer) if writer else self._paged(after, "1")

    def entry(self, number: int) -> Entry | None:
        rows = self._rows(f"{_ENTRIES} WHERE number = ?", number)
        return Entry.of(*rows[0]) if rows else None

    def changes(self, cursor: int) -> Changes:
        if not self.count():
            return Changes(iter(()), 0)
        with self._lock:
            self._writable()
        following = self._sequence("changes_v1") + 1
        if not 0 < cursor <= following:  # the second, once a backup has been restored
            return Changes(self.entries(), following)
        moved = (
            "number IN (SELECT number FROM changes_v1 WHERE sequence >= ?"
            " UNION SELECT number FROM heads WHERE state = 'open')"
        )
        return Changes(self._paged(0, moved, cursor), following)

    def read(self, entry: Entry, offset: int = 0) -> Generator[bytes]:
        with self._opened(entry, offset) as file, suppress(zstandard.ZstdError):  # reads as cut
            yield from lines(file)

    def is_alive(self, writer: str) -> bool:
        return is_alive(self._home, writer)

    def strays(self) -> list[str]:
        """Safe while writers run, as a segment is registered before its file exists."""
        return sorted(
            name
            for number, name in self._files()
            if not ((entry := self.entry(number)) and entry.name == name.removesuffix(".zst"))
            or (name != entry.name and self._twins_differ(entry))
        )

    def holdings(self) -> Iterator[tuple[int, bool]]:
        return ((number, name.endswith(".jsonl")) for number, name in self._files())

    @contextmanager
    def editing(self, writer: str) -> Iterator["FileShelf"]:
        with self._lock, transaction(self._writable()):
            yield self

    def latest(self, writer: str) -> Entry | None:
        rows = self._rows(f"{_ENTRIES} WHERE writer = ? ORDER BY number DESC LIMIT 1", writer)
        return Entry.of(*rows[0]) if rows else None

    def register(self, writer: str, sign: Callable[[int], str]) -> Entry:
        number = self.count() + 1
        token = sign(number)
        self._rows("INSERT INTO heads VALUES (?,?,?,?)", number, writer, _RECEIVING, token)
        return Entry.of(number, writer, token)

    def advance(self, entry: Entry, head: Head, token: str, data: bytes = b"") -> Entry:
        state = _RECEIVING if head.state == "open" else head.state
        update = "UPDATE heads SET state = ?, token = ? WHERE number = ? AND token = ?"
        values = state, token, entry.number, entry.token
        if not self._writable().execute(update, values).rowcount:
            raise Overtaken
        if data or head.state in ("closed", "recovered"):
            self._put(entry, data)
        return Entry.of(entry.number, entry.writer, token)

    def compress(self, entry: Entry) -> int | None:
        plain, packed, draft = self._paths(entry)
        with suppress(FileNotFoundError), plain.open("rb") as source:
            fcntl.flock(source, fcntl.LOCK_EX)
            if not plain.exists():  # another process was first
                return None
            with open(draft, "wb", opener=_private) as target:
                zstandard.ZstdCompressor(write_checksum=True).copy_stream(source, target)
                target.flush()
                os.fsync(target.fileno())
                size = target.tell()
            draft.replace(packed)
            sync(self._folder)
            plain.unlink()
            return size
        return None

    def discard(self, entry: Entry) -> None:
        for path in self._paths(entry):
            path.unlink(missing_ok=True)

    def entitle(self, sidecar: str, account: Account) -> None:
        with self.editing(""):
            self._rows("INSERT OR IGNORE INTO entitlements_v1 VALUES (?,?,?,?)", sidecar, *account)

    def is_entitled(self, sidecar: str, account: Account) -> bool:
        query = "SELECT 1 FROM entitlements_v1 WHERE (sidecar, issuer, project, path) = (?,?,?,?)"
        with self._lock:
            return bool(self._writable().execute(query, (sidecar, *account)).fetchone())

    def _files(self) -> Iterator[tuple[int, str]]:
        with suppress(FileNotFoundError), os.scandir(self._folder) as files:
            for file in files:
                if file.name.endswith((".jsonl", ".jsonl.zst")):
                    number = file.name.partition("-")[0][:18]
                    yield int(number) if number.isdecimal() else 0, file.name

    def _twins_differ(self, entry: Entry) -> bool:
        """Only the plain file is read while there are both, as a crash can leave them."""
        plain, packed, _ = self._paths(entry)
        try:
            with plain.open("rb") as one, _unpacked(packed) as other:
                return any(
                    a != b for a, b in zip_longest(lines(one), lines(io.BufferedReader(other)))
                )
        except FileNotFoundError:
            return False
        except zstandard.ZstdError:
            return True

    def _put(self, entry: Entry, data: bytes) -> None:
        """Over whatever a transaction that failed left after the signed end."""
        private_folder(self._folder)
        with open(self._paths(entry)[0], "ab", opener=_private) as file:
            file.truncate(entry.size)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if not entry.size:
            sync(self._folder)

    @contextmanager
    def _opened(self, entry: Entry, offset: int) -> Iterator[BinaryIO]:
        plain, packed, _ = self._paths(entry)
        try:
            file = plain.open("rb")
        except FileNotFoundError:  # it is removed only once the other is whole
            with _unpacked(packed) as stream:
                with suppress(zstandard.ZstdError):
                    stream.seek(offset)
                yield io.BufferedReader(stream, 1 << 16)
            return
        with file:
            file.seek(offset)
            yield file

    def _paths(self, entry: Entry) -> tuple[Path, Path, Path]:
        name = Path(entry.name).name
        return self._folder / name, self._folder / f"{name}.zst", self._folder / f".{name}.new"

    def _paged(self, after: int, condition: str, *values: object) -> Iterator[Entry]:
        query = f"{_ENTRIES} WHERE number > ? AND {condition} ORDER BY number LIMIT {PAGE}"
        while page := self._rows(query, after, *values):
            yield from (Entry.of(*row) for row in page)
            after = page[-1][0]

    def _sequence(self, table: str) -> int:
        rows = self._rows("SELECT seq FROM sqlite_sequence WHERE name = ?", table)
        return int(rows[0][0]) if rows else 0

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            if self._db is None and not (self._home / "heads.db").exists():
                return []
            return self._connection().execute(query, values).fetchall()

    def _connection(self) -> sqlite3.Connection:
        self._db = self._db or open_database(self._home / "heads.db", MIGRATIONS)
        return self._db

    def _writable(self) -> sqlite3.Connection:
        if not self._extended:
            private_folder(self._home)
            with self._connection() as db:
                db.executescript(_ADDITIONS)
            self._extended = True
        return self._connection()


def _unpacked(path: Path) -> zstandard.ZstdDecompressionReader:
    return zstandard.ZstdDecompressor().stream_reader(path.open("rb"), read_across_frames=True)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
