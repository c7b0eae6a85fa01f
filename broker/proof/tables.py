"""The archive of a fleet: heads and segments in PostgreSQL, which replicas share."""

import io
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from itertools import batched
from typing import Any, LiteralString

import zstandard

from broker.heads import Head
from broker.proof.shelf import PAGE, Account, Changes, Entry, Overtaken
from broker.records import lines
from broker.stores.postgres import Connection, Postgres
from policies.errors import Code

MIGRATIONS = (
    """
    CREATE TABLE journal_count (segments bigint NOT NULL);
    INSERT INTO journal_count VALUES (0);
    CREATE TABLE journal_heads (
        number bigint PRIMARY KEY, writer text NOT NULL, token text NOT NULL,
        changed xid8 NOT NULL DEFAULT pg_current_xact_id());
    CREATE INDEX ON journal_heads (writer, number);
    CREATE INDEX ON journal_heads (changed);
    CREATE TABLE journal_chunks (
        number bigint, start bigint NOT NULL, stop bigint, zstd boolean NOT NULL,
        data bytea NOT NULL, PRIMARY KEY (number, stop));
    CREATE TABLE journal_entitlements (
        sidecar text, issuer text, project text, path text,
        PRIMARY KEY (sidecar, issuer, project, path))
    """,
)
CHUNK = 1024 * 1024  # of a segment in one row at most. A row may end inside a line
_EDITING = 0x6A726E6C  # the class of advisory locks: "jrnl"
_ENTRIES = "SELECT number, writer, token FROM journal_heads"
_PUT = "INSERT INTO journal_chunks VALUES (%s, %s, %s, %s, %b)"


class TableShelf:
    def __init__(self, postgres: Postgres) -> None:
        self._postgres = postgres
        postgres.migrate("journal", MIGRATIONS)

    def close(self) -> None:
        """The pool is its owner's to close."""

    def count(self) -> int:
        return int(self._rows("SELECT coalesce(max(segments), 0) FROM journal_count")[0][0])

    def entries(self, after: int = 0, writer: str | None = None) -> Iterator[Entry]:
        return self._paged(after, "writer = %s", writer) if writer else self._paged(after, "true")

    def entry(self, number: int) -> Entry | None:
        rows = self._rows(f"{_ENTRIES} WHERE number = %s", number)
        return Entry.of(*rows[0]) if rows else None

    def latest(self, writer: str) -> Entry | None:
        with self._postgres.connection(Code.JOURNAL_FAILED) as db:
            return _Edit(db).latest(writer)

    def changes(self, cursor: int) -> Changes:
        """The cursor is the oldest running transaction, as they don't commit in their order."""
        following = int(self._rows("SELECT pg_snapshot_xmin(pg_current_snapshot())::text")[0][0])
        if not 0 < cursor <= following:  # the second, once a dump has been restored
            return Changes(self.entries(), following)
        return Changes(self._paged(0, "changed >= %s::xid8", str(cursor)), following)

    def read(self, entry: Entry, offset: int = 0) -> Generator[bytes]:
        yield from lines(io.BufferedReader(_Stream(self._pieces(entry, offset)), 1 << 16))

    def is_alive(self, writer: str) -> bool:
        return False

    def holdings(self) -> Iterator[tuple[int, bool]]:
        """It steps through the index, and so reads one row for each segment: its last."""
        last = "SELECT number, NOT zstd FROM journal_chunks c"
        order = "ORDER BY c.number DESC, c.stop DESC LIMIT 1"
        query = (
            f"WITH RECURSIVE held (number, plain) AS (({last} WHERE c.number < %s {order})"
            " UNION ALL"
            f" SELECT n.* FROM held h, LATERAL ({last} WHERE c.number < h.number {order}) n)"
            " SELECT * FROM held LIMIT %s"
        )
        before = 2**62
        while page := self._rows(query, before, PAGE):
            yield from page
            before = page[-1][0]

    def strays(self) -> list[str]:
        query = (
            "SELECT unnest(%s::bigint[])"
            " EXCEPT SELECT number FROM journal_heads WHERE number = ANY(%s::bigint[])"
        )
        pages = (list(page) for page in batched((number for number, _ in self.holdings()), PAGE))
        return [f"segment {n}" for page in pages for (n,) in self._rows(query, page, page)]

    @contextmanager
    def editing(self, writer: str) -> Iterator["_Edit"]:
        with self._postgres.transaction(Code.JOURNAL_FAILED) as db:
            db.execute("SELECT pg_advisory_xact_lock(%s, hashtext(%s))", (_EDITING, writer))
            yield _Edit(db)

    def compress(self, entry: Entry) -> int | None:
        """A chunk a transaction. Readers go by offset, so each sees the same bytes throughout."""
        changed = False
        while self._compress_some(entry):
            changed = True
        query = "SELECT sum(length(data)) FROM journal_chunks WHERE number = %s"
        return int(self._rows(query, entry.number)[0][0] or 0) if changed else None

    def discard(self, entry: Entry) -> None:
        self._rows("DELETE FROM journal_chunks WHERE number = %s", entry.number)

    def entitle(self, sidecar: str, account: Account) -> None:
        insert = "INSERT INTO journal_entitlements VALUES (%s, %s, %s, %s) ON CONFLICT DO NOTHING"
        self._rows(insert, sidecar, *account)

    def is_entitled(self, sidecar: str, account: Account) -> bool:
        query = (
            "SELECT 1 FROM journal_entitlements"
            " WHERE (sidecar, issuer, project, path) = (%s, %s, %s, %s)"
        )
        return bool(self._rows(query, sidecar, *account))

    def _compress_some(self, entry: Entry) -> bool:
        take = (
            "WITH taken AS (DELETE FROM journal_chunks WHERE number = %(n)s AND NOT zstd"
            " AND stop <= (SELECT start + %(size)s FROM journal_chunks"
            " WHERE number = %(n)s AND NOT zstd ORDER BY stop LIMIT 1)"
            " RETURNING start, stop, data) SELECT * FROM taken ORDER BY stop"
        )
        with self.editing(f"compress {entry.number}") as edit:
            rows = edit.db.execute(take, {"n": entry.number, "size": CHUNK}, binary=True).fetchall()
            if rows:
                packer = zstandard.ZstdCompressor(write_checksum=True)
                data = packer.compress(b"".join(row[2] for row in rows))
                edit.db.execute(_PUT, (entry.number, rows[0][0], rows[-1][1], True, data))
        return bool(rows)

    def _pieces(self, entry: Entry, offset: int) -> Iterator[bytes]:
        query = (
            "SELECT start, zstd, data FROM journal_chunks"
            " WHERE number = %s AND stop > %s AND stop <= %s ORDER BY stop"
        )
        while rows := self._rows(query, entry.number, offset, offset + 4 * CHUNK):
            for start, zstd, data in rows:
                try:
                    piece = _unpacked(data) if zstd else data
                except zstandard.ZstdError:
                    return
                if not start <= offset < start + len(piece):  # a row was removed or changed
                    return
                yield piece[offset - start :]
                offset = start + len(piece)

    def _paged(self, after: int, condition: LiteralString, *values: object) -> Iterator[Entry]:
        query = f"{_ENTRIES} WHERE number > %s AND {condition} ORDER BY number LIMIT %s"
        while True:
            page = self._rows(query, after, *values, PAGE)
            yield from (Entry.of(*row) for row in page)
            if len(page) < PAGE:
                return
            after = page[-1][0]

    def _rows(self, query: LiteralString, *values: object) -> list[Any]:
        with self._postgres.connection(Code.JOURNAL_FAILED) as db:
            cursor = db.execute(query, values, binary=True)
            return cursor.fetchall() if cursor.description else []


class _Edit:
    def __init__(self, db: Connection) -> None:
        self.db = db

    def latest(self, writer: str) -> Entry | None:
        query = f"{_ENTRIES} WHERE writer = %s ORDER BY number DESC LIMIT 1"
        row = self.db.execute(query, (writer,)).fetchone()
        return Entry.of(*row) if row else None

    def register(self, writer: str, sign: Callable[[int], str]) -> Entry:
        """A sequence would leave gaps, and a gap means that a segment was removed."""
        count = "UPDATE journal_count SET segments = segments + 1 RETURNING segments"
        [(number,)] = self.db.execute(count).fetchall()
        token = sign(number)
        self.db.execute("INSERT INTO journal_heads VALUES (%s, %s, %s)", (number, writer, token))
        return Entry.of(number, writer, token)

    def advance(self, entry: Entry, head: Head, token: str, data: bytes = b"") -> Entry:
        update = (
            "UPDATE journal_heads SET token = %s, changed = pg_current_xact_id()"
            " WHERE number = %s AND token = %s"
        )
        if not self.db.execute(update, (token, entry.number, entry.token)).rowcount:
            raise Overtaken
        for at in range(0, len(data), CHUNK):
            piece, start = data[at : at + CHUNK], entry.size + at
            self.db.execute(_PUT, (entry.number, start, start + len(piece), False, piece))
        return Entry.of(entry.number, entry.writer, token)


class _Stream(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def _unpacked(data: bytes) -> bytes:
    return zstandard.ZstdDecompressor().stream_reader(data).read(CHUNK + 1)
