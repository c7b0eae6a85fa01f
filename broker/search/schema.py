"""The index's tables, in SQL that SQLite and PostgreSQL both read. Times are in microseconds."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from broker.audit import CONTEXT

VERSION = 1  # of the tables, and of how records become rows. Any other is built anew

# `seq` rises with each change, so that a follower can ask what is new. `at` is a line's offset.
TABLES = {
    "search_state": "version INTEGER, epoch TEXT, seq BIGINT, changes BIGINT",
    "search_segments": (
        "number BIGINT PRIMARY KEY, writer TEXT, sidecar TEXT, size BIGINT, records BIGINT,"
        " last_at BIGINT, last_digest TEXT, flaws BIGINT, first_flaw BIGINT, reason TEXT"
    ),
    "search_contexts": (
        "seq SEQUENCE, segment BIGINT, number BIGINT, at BIGINT, writer TEXT, "
        + ", ".join(f"{name} TEXT" for name in CONTEXT)
    ),
    "search_requests": (
        "seq SEQUENCE, time BIGINT, context BIGINT, host TEXT, secrets TEXT, count BIGINT,"
        " outcome TEXT, code TEXT, status INTEGER, sent BIGINT, received BIGINT, scrubbed INTEGER,"
        " address TEXT, ended BIGINT, id TEXT, at BIGINT, protocol TEXT, method TEXT,"
        " port INTEGER, path TEXT, rest TEXT"
    ),
    # Outcomes whose decisions have not been met, or have been pruned.
    "search_endings": (
        "seq SEQUENCE, segment BIGINT, id TEXT, outcome TEXT, code TEXT,"
        " status INTEGER, sent BIGINT, received BIGINT, scrubbed INTEGER,"
        " address TEXT, ended BIGINT"
    ),
    "search_acts": (
        "seq SEQUENCE, time BIGINT, segment BIGINT, number BIGINT, act TEXT, actor TEXT,"
        " agent TEXT, project TEXT, issuer TEXT, sidecar TEXT, detail TEXT"
    ),
}
UNSETTLED = "outcome IN ('open', 'unknown')"
_INDEXES = {
    "segments_by_writer": "search_segments (writer, number)",
    "segments_flawed": "search_segments (number) WHERE flaws > 0",
    "contexts_by_segment": "search_contexts (segment)",
    "requests_by_time": "search_requests (time)",
    "requests_by_id": "search_requests (id)",
    "requests_by_context": "search_requests (context)",
    "requests_open": "search_requests (context) WHERE outcome = 'open'",
    "endings_by_id": "search_endings (id)",
    "acts_by_time": "search_acts (time)",
    "acts_by_segment": "search_acts (segment)",
}


def definitions(sequence: str) -> list[str]:
    """`sequence` is the dialect's type for a 64-bit primary key."""
    return [
        *(f"CREATE TABLE {n} ({c.replace('SEQUENCE', sequence)})" for n, c in TABLES.items()),
        *(f"CREATE INDEX search_{name} ON {what}" for name, what in _INDEXES.items()),
    ]


class Damaged(Exception):
    """The index can't be used, and has been thrown away."""


class Session(Protocol):
    """One transaction. Statements are in SQLite's dialect, with `?` for values."""

    def run(self, statement: str, values: Sequence[Any] = ()) -> list[Any]: ...

    def stream(self, query: str, values: Sequence[Any] = ()) -> Iterator[Any]:
        """For an answer that may not fit in memory."""

    def insert(self, table: str, rows: Iterable[Sequence[Any]]) -> None: ...

    def clear(self) -> None:
        """Empty every table."""


class Database(Protocol):
    """May be used from any thread, and by several processes."""

    file: Path | None  # if it is SQLite's

    def close(self) -> None: ...

    def reading(self) -> AbstractContextManager[Session]:
        """One snapshot. It neither waits for a writer nor holds one up."""

    def writing(self, deadline: float | None) -> AbstractContextManager[Session]:
        """Writers take turns. Raises `Behind` if its turn has not come by `time.monotonic()`."""
