"""The log in this machine's state folder."""

import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from broker.proof.archive import open_archive
from broker.search.log import Log, open_log
from broker.search.terms import Flaw
from exeat.terminal import counted
from policies.errors import ExeatError

_COPIED = ("*.db", "*.db-wal", "index/*.db", "index/*.db-wal")
_LINKED = ("journal", "writers", "keys")


@contextmanager
def local_log(home: Path) -> Iterator[Log]:
    with usable(home) as folder, closing(open_archive(folder)) as archive:
        try:
            yield open_log(archive, folder)
        except sqlite3.Error as error:  # the register's: the index explains its own
            hint = "check the folder's owner and free space, or restore it from a backup"
            raise ExeatError(f"cannot read the audit log in {home}: {error}", hint) from error


@contextmanager
def usable(home: Path) -> Iterator[Path]:
    """`home`; or if that is absent or read-only, a temporary folder that stands in for it.

    SQLite must write beside a database to read it, so those are copied.
    """
    with ExitStack() as stack:
        there = [home, *home.glob("*.db"), *home.glob("index"), *home.glob("index/*.db")]
        if all(os.access(path, os.W_OK) for path in there):
            yield home
            return
        if home.exists():
            os.listdir(home)  # one that can't be read must not pass for an empty one
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="exeat-state-")))
        (folder / "index").mkdir()
        for path in (path for pattern in _COPIED for path in home.glob(pattern)):
            if path.parent == home or os.access(path, os.R_OK):
                shutil.copyfile(path, folder / path.relative_to(home))
        for name in _LINKED:
            if (home / name).exists():
                (folder / name).symlink_to(home / name)
        yield folder


def flaws_error(flaws: Sequence[Flaw]) -> ExeatError:
    first, count = flaws[0], sum(flaw.count for flaw in flaws)
    reason = f"record {first.record} of {first.segment} {first.reason}"
    return ExeatError(f"{reason}; {counted(count, 'record')} left out", "run exeat audit verify")


def refuse_flaws(flaws: Sequence[Flaw]) -> None:
    if flaws:
        raise flaws_error(flaws)
