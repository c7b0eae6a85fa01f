"""Approvals, revocations and events, in the state folder."""

import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from broker import approvals, revocations
from broker.approvals import Answer, Case, RecordAct
from broker.revocations import Revocation
from broker.stores.answering import Answering
from broker.stores.interface import Events
from broker.stores.revoking import Revoking
from broker.stores.sql import SqliteFile, refusing
from broker.stores.topics import Topics
from policies.errors import Code

POLL = 0.05  # seconds between looks for events
KEEP_EVENTS = 60

MIGRATIONS = (
    """
    CREATE TABLE papers (
        kind TEXT, id TEXT, body TEXT NOT NULL, version INTEGER NOT NULL, expires REAL,
        PRIMARY KEY (kind, id));
    CREATE INDEX expiring_papers ON papers (expires) WHERE expires IS NOT NULL;
    CREATE TABLE events (
        number INTEGER PRIMARY KEY AUTOINCREMENT, time REAL NOT NULL, event BLOB NOT NULL)
    """,
)
_in_approvals = partial(refusing, "store of approvals", Code.APPROVALS_FAILED)
_in_revocations = partial(refusing, "list of revoked agents")


class EmbeddedApprovals(Answering):
    def __init__(
        self, home: Path, events: Events, record: RecordAct, clock: Callable[[], float]
    ) -> None:
        super().__init__(events, record, clock)
        self._home = home

    def unanswered(self, writer: str) -> set[str]:
        with _in_approvals():
            return approvals.unanswered(self._home, writer)

    def close(self, writer: str, case_id: str) -> Answer | None:
        with _in_approvals():
            return approvals.close_case(self._home, case_id, writer)

    def tidy(self, writer: str = "", holding: Sequence[str] = ()) -> None:
        with _in_approvals():
            approvals.tidy(self._home, self._clock(), writer, holding)

    def end(self, issuer: str, project: str, *, path: str = "", link: str = "") -> None:
        approvals.end_approvals(self._home, issuer, project, path=path, link=link)

    def _file(self, case: Case, max_pending: int) -> Answer | None:
        with _in_approvals():
            return approvals.file_case(self._home, case, max_pending)

    def _listed(self) -> list[Case]:
        return approvals.list_cases(self._home, now=self._clock())

    def _approve(self, case_id: str, by: str, seconds: int) -> None:
        now, record = self._clock(), self._record
        approvals.approve(self._home, case_id, by=by, seconds=seconds, now=now, record=record)

    def _deny(self, case_id: str, by: str, reason: str) -> None:
        now, record = self._clock(), self._record
        approvals.deny(self._home, case_id, by=by, reason=reason, now=now, record=record)


class EmbeddedRevocations(Revoking):
    """The version is a digest of the list, so it also shows what a local command changed."""

    def __init__(
        self,
        home: Path,
        approvals: Answering,
        events: Events,
        record: RecordAct,
        clock: Callable[[], float],
    ) -> None:
        super().__init__(approvals, events, record, clock)
        self._home = home
        revocations.open_revocations(home).close()

    def version(self) -> str:
        return self._read()[0]

    def _read(self) -> tuple[str, list[Revocation]]:
        with _in_revocations():
            listed = revocations.list_revocations(self._home)
        return hashlib.sha256(repr(listed).encode()).hexdigest()[:32], listed

    def _add(self, new: Revocation) -> bool:
        with _in_revocations():
            return revocations.add_revocation(self._home, new)

    def _remove(self, old: Revocation) -> None:
        with _in_revocations(), closing(revocations.open_revocations(self._home)) as db:
            db.execute(
                "DELETE FROM revocations WHERE (issuer, project, kind, subject) = (?,?,?,?)",
                (old.issuer, old.project, old.kind, old.subject),
            )


class EmbeddedEvents(Topics):
    """A table that every process on the folder watches."""

    def __init__(self, file: SqliteFile) -> None:
        self._file = file
        [(self._seen,)] = file.run("SELECT coalesce(max(number), 0) FROM events")
        super().__init__()

    def _send(self, event: bytes) -> None:
        now = time.time()
        self._file.run("INSERT INTO events (time, event) VALUES (?,?)", now, event)
        self._file.run("DELETE FROM events WHERE time < ?", now - KEEP_EVENTS)

    def _receive(self) -> list[bytes]:
        self._closed.wait(POLL)
        query = "SELECT number, event FROM events WHERE number > ? ORDER BY number"
        if rows := self._file.run(query, self._seen):
            self._seen = rows[-1][0]
        return [event for _, event in rows]
