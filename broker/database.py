"""SQLite files that several processes share, and the refusal that a failed store becomes."""

import errno
import fcntl
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from policies.errors import Code, ExeatError, Refusal

BUSY_SECONDS = 5
STORE_ERRORS = (OSError, sqlite3.Error)


def open_database(
    path: Path, migrations: Sequence[str], *, journal_mode: str = "WAL"
) -> sqlite3.Connection:
    """Create or upgrade `path`. Its `user_version` counts the migrations that it has had."""
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        # SQLite does not wait its turn to change the journal mode, so first users take turns here.
        fcntl.flock(folder, fcntl.LOCK_EX)
        db = connect(path, len(migrations), mode="rwc")
        try:
            db.execute(f"PRAGMA journal_mode = {journal_mode}")
            done = version(db)
            for number, script in enumerate(migrations[done:], start=done + 1):
                db.executescript(f"BEGIN IMMEDIATE; {script}; PRAGMA user_version={number}; COMMIT")
        except BaseException:
            db.close()
            raise
        return db
    finally:
        os.close(folder)


def connect(path: Path, newest: int, mode: str = "rw") -> sqlite3.Connection:
    """For one thread at a time. Refuses a file whose version is above `newest`."""
    db = sqlite3.connect(
        f"{path.absolute().as_uri()}?mode={mode}",
        uri=True,
        timeout=BUSY_SECONDS,
        isolation_level=None,
        check_same_thread=False,
    )
    try:
        if (found := version(db)) > newest:
            raise NewerFormat(str(path), found, newest)
    except BaseException:
        db.close()
        raise
    return db


def version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


@contextmanager
def transaction(db: sqlite3.Connection, *, durable: bool = True) -> Iterator[None]:
    """Holds the write lock from the first read. One that isn't durable may be lost to power."""
    db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
    db.execute("BEGIN IMMEDIATE")
    with db:
        yield


class NewerFormat(ExeatError):
    def __init__(self, what: str, found: int, newest: int) -> None:
        reason = f"{what} has format version {found}, and this exeat reads up to {newest}"
        super().__init__(reason, "upgrade exeat")


def store_refusal(code: Code, store: str, error: BaseException) -> Refusal:
    """For the agent, so it names no path on the host."""
    if (
        getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        or getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
    ):
        reason = f"the disk that holds the {store} is full"
        return Refusal(Code.DISK_FULL, reason, "free some space there, then try again")
    return Refusal(code, f"the {store} failed: {_cause(error)}", "try again shortly")


@contextmanager
def explained(doing: str) -> Iterator[None]:
    """For the command line: turns a store's failure into an error that names what was tried."""
    try:
        yield
    except STORE_ERRORS as error:
        hint = "check the folder's owner and free space, or restore it from a backup"
        raise ExeatError(f"cannot {doing}: {_cause(error)}", hint) from error


def _cause(error: BaseException) -> str:
    return getattr(error, "strerror", None) or str(error)
