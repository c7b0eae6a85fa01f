"""Revoked paths: kept in SQLite, changed from the command line, and read by every sidecar."""

import sqlite3
import time
from contextlib import ExitStack, closing
from pathlib import Path
from re import fullmatch

from broker.database import connect, explained, open_database, transaction
from broker.home import private_folder
from broker.minting import LOCAL_ISSUER
from broker.records import encode
from broker.segments import Segments
from broker.writers import Writer
from policies.errors import ExeatError
from policies.model import NAME_PATTERN

MIGRATIONS = (
    """
    CREATE TABLE revocations (
        issuer TEXT, project TEXT, kind TEXT, subject TEXT, time REAL NOT NULL,
        PRIMARY KEY (issuer, project, kind, subject)) WITHOUT ROWID
    """,
)
_ROW = "(issuer, project, kind, subject) = (?, ?, 'path', ?)"

type Revoked = dict[tuple[str, str], tuple[str, ...]]
"""By issuer and project, each revoked path with a final slash."""


def open_revocations(home: Path) -> sqlite3.Connection:
    # Without a write-ahead log a reader creates no file, so a full disk can't hide a revocation.
    return open_database(private_folder(home) / "revocations.db", MIGRATIONS, journal_mode="DELETE")


def read_revocations(home: Path) -> Revoked:
    """Opens the file anew, so that one that has gone is an error and never an empty list."""
    paths: dict[tuple[str, str], list[str]] = {}
    with closing(connect(home / "revocations.db", len(MIGRATIONS))) as db:
        query = "SELECT issuer, project, subject FROM revocations WHERE kind = 'path'"
        for issuer, project, path in db.execute(query):
            paths.setdefault((issuer, project), []).append(f"{path}/")
    return {key: tuple(prefixes) for key, prefixes in paths.items()}


def revoke(home: Path, project: str, path: str, *, by: str, issuer: str = LOCAL_ISSUER) -> bool:
    """Cut off `path` and all below it. Returns False if it was revoked already."""
    if not all(fullmatch(NAME_PATTERN, name) for name in path.split("/")):
        raise ExeatError(f"{path[:80]!r} is not an agent's path", "write it like lead/reviewer")
    with (
        explained(f"revoke {path} in {home}"),
        closing(open_revocations(home)) as db,
        transaction(db),
    ):
        added = db.execute(
            "INSERT OR IGNORE INTO revocations (issuer, project, kind, subject, time)"
            " VALUES (?, ?, 'path', ?, ?)",
            (issuer, project, path, time.time()),
        ).rowcount
    if added:  # recorded afterwards, since a broken journal must not keep an agent running
        with explained(f"record that {path} is now revoked"):
            _record(home, "revoke", issuer, project, path, by)
    return bool(added)


def unrevoke(home: Path, project: str, path: str, *, by: str, issuer: str = LOCAL_ISSUER) -> bool:
    """Undo `revoke` of exactly this path. Returns False if there was nothing to undo."""
    row = issuer, project, path
    with explained(f"restore {path} in {home}"), closing(open_revocations(home)) as db:
        if not db.execute(f"SELECT 1 FROM revocations WHERE {_ROW}", row).fetchall():
            return False
        _record(home, "unrevoke", issuer, project, path, by)  # first: no access goes unrecorded
        db.execute(f"DELETE FROM revocations WHERE {_ROW}", row)
    return True


def _record(home: Path, act: str, issuer: str, project: str, path: str, by: str) -> None:
    record = {"type": act, "time": time.time(), "issuer": issuer, "project": project}
    with ExitStack() as stack:
        writer = stack.enter_context(closing(Writer(home)))
        segments = stack.enter_context(closing(Segments(home, writer.id, time.time)))
        segment = segments.start()
        stack.callback(segments.finish, segment)
        segment.append([encode(record | {"agent": path, "by": by})])
