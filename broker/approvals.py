"""Held requests and people's answers, in SQLite. See `docs/approvals.md`.

Everything here blocks, so none of it may run on the event loop.
"""

import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import orjson

from broker.acts import checked_reason, record_act
from broker.database import explained, open_database, transaction
from broker.interface import Approval, Petition
from broker.writers import is_alive
from policies.errors import Code, ExeatError, Refusal

type RecordAct = Callable[[str, Mapping[str, object]], object]

MAX_HELD = 1000  # by one process, whatever it calls its sandboxes
MAX_PERIOD = 7 * 86400  # beyond that, change the rule

MIGRATIONS = (
    """
    CREATE TABLE petitions (
        id TEXT PRIMARY KEY, writer TEXT NOT NULL, time REAL NOT NULL, expires REAL NOT NULL,
        issuer TEXT NOT NULL, project TEXT NOT NULL, agent TEXT NOT NULL, links TEXT NOT NULL,
        sandbox TEXT NOT NULL, launched_by TEXT NOT NULL, likeness TEXT NOT NULL,
        summary TEXT NOT NULL, method TEXT NOT NULL, url TEXT NOT NULL,
        secrets TEXT NOT NULL, asks TEXT NOT NULL,
        query TEXT NOT NULL, body BLOB NOT NULL, body_is_whole INTEGER NOT NULL,
        state TEXT NOT NULL, answered_by TEXT NOT NULL, reason TEXT NOT NULL,
        answer TEXT NOT NULL, until REAL NOT NULL)
    """,
)
_ALIKE = "(issuer, project, agent, likeness) = (?,?,?,?)"
_LISTS = ("links", "secrets", "asks")


@dataclass(frozen=True, slots=True, kw_only=True)
class Case:
    """A petition as it is stored. The agent chose most of this text: escape it to show it."""

    id: str
    writer: str  # the process that holds the request; empty once none does
    time: float
    expires: float
    issuer: str
    project: str
    agent: str
    links: tuple[str, ...]
    sandbox: str
    launched_by: str
    likeness: str
    summary: str
    method: str
    url: str  # without its query
    secrets: tuple[str, ...]
    asks: tuple[str, ...]
    query: str  # this and the body are erased with the answer
    body: bytes
    body_is_whole: bool
    state: str = "pending"  # approved or denied
    answered_by: str = ""
    reason: str = ""
    answer: str = ""  # the id of the case that the person answered: this one, or one like it
    until: float = 0  # an approval for a time covers the like of this until then

    @classmethod
    def of(cls, petition: Petition, case_id: str, writer: str, now: float, timeout: int) -> Self:
        context, chain = petition.context, petition.context.chain
        url, _, query = storable(petition.url).partition("?")
        return cls(
            id=case_id,
            writer=writer,
            time=now,
            expires=now + timeout,
            issuer=chain.issuer,
            project=chain.project,
            agent=chain.path,
            links=tuple(link.id for link in chain.links),
            sandbox=context.sandbox,
            launched_by=storable(context.launched_by),
            likeness=petition.likeness,
            summary=storable(petition.summary),
            method=petition.method,
            url=url,
            secrets=petition.secrets,
            asks=tuple(map(storable, petition.asks)),
            query=query,
            body=petition.body,
            body_is_whole=petition.body_is_whole,
        )

    @property
    def kind(self) -> tuple[str, str, str, str]:
        """What an approval for a time covers."""
        return self.issuer, self.project, self.agent, self.likeness

    def outline(self) -> dict[str, Any]:
        """What may be kept, or told to others: no query and no body."""
        names = ("id", "issuer", "project", "agent", "sandbox", "launched_by", "summary", "method")
        return {name: getattr(self, name) for name in (*names, "url", "secrets", "asks")}

    def answered(self) -> "Answer | None":
        if self.state == "pending":
            return None
        return Answer(
            self.state == "approved", Approval(self.answer, self.answered_by), self.reason
        )

    def is_under(self, issuer: str, project: str, path: str, link: str) -> bool:
        here = bool(path) and (self.issuer, self.project) == (issuer, project)
        return link in self.links or (here and f"{self.agent}/".startswith(f"{path}/"))


class Answer(NamedTuple):
    approved: bool
    given: Approval
    reason: str = ""


_COLUMNS = tuple(field.name for field in fields(Case))


# The sidecar's side.


def file_case(home: Path, case: Case, max_pending: int) -> Answer | None:
    """Store `case`, unless an approval for a time already answers it."""
    with _opened(home) as db, transaction(db):
        if known := _cases(db, "id = ?", case.id):
            check_same(known[0], case)
            return None
        if standing := _cases(db, f"{_ALIKE} AND until > ?", *case.kind, case.time):
            return Answer(True, Approval(standing[0].id, standing[0].answered_by))
        held = db.execute("SELECT state, sandbox FROM petitions WHERE writer = ?", (case.writer,))
        check_room(held.fetchall(), case, max_pending)
        row = asdict(case) | {name: orjson.dumps(getattr(case, name)).decode() for name in _LISTS}
        places = ",".join(f":{name}" for name in _COLUMNS)
        db.execute(f"INSERT INTO petitions ({','.join(_COLUMNS)}) VALUES ({places})", row)
    return None


def unanswered(home: Path, writer: str) -> set[str]:
    with _opened(home) as db:
        query = "SELECT id FROM petitions WHERE writer = ? AND state = 'pending'"
        return {case_id for (case_id,) in db.execute(query, (writer,))}


def close_case(home: Path, case_id: str, writer: str | None = None) -> Answer | None:
    """Take its answer, if it has one. None can be given afterwards."""
    with _opened(home) as db, transaction(db):
        found = _cases(db, "id = ?", case_id)
        if not found or writer not in (None, found[0].writer):
            return None
        db.execute("DELETE FROM petitions WHERE id = ? AND NOT until", (case_id,))
        db.execute("UPDATE petitions SET writer = '' WHERE id = ?", (case_id,))
    return found[0].answered()


def tidy(home: Path, now: float, writer: str = "", holding: Sequence[str] = ()) -> None:
    """Remove cases that no process holds: `writer` holds only these, and a dead one none."""
    if not (home / "approvals.db").exists():
        return
    with _opened(home) as db:
        rows = db.execute("SELECT id, writer FROM petitions WHERE until <= ?", (now,)).fetchall()
        for case_id, holder in rows:
            if not holder or not (
                case_id in holding if holder == writer else is_alive(home, holder)
            ):
                db.execute("DELETE FROM petitions WHERE id = ? AND until <= ?", (case_id, now))


# A person's side.


def list_cases(home: Path, project: str | None = None, now: float | None = None) -> list[Case]:
    """Requests that wait, and approvals for a time that still hold, oldest first."""
    now = time.time() if now is None else now
    with explained(f"read the approvals in {home}"):
        if not (home / "approvals.db").exists():
            return []
        tidy(home, now)
        with _opened(home) as db:
            cases = _cases(db, "state = 'pending' AND expires > ? OR until > ?", now, now)
    return [case for case in cases if project in (None, case.project)]


def find_case(home: Path, case_id: str, now: float | None = None) -> Case:
    """By its whole id alone: a prefix could come to name a request that was never shown."""
    for case in list_cases(home, now=now):
        if case.id == case_id.strip().lower():
            return case
    raise gone(case_id)


def approve(
    home: Path,
    case_id: str,
    *,
    by: str,
    seconds: int = 0,
    now: float | None = None,
    record: RecordAct | None = None,
) -> Case:
    """Let one request go; with `seconds`, also its like, waiting now or sent within that time."""
    check_period(seconds)
    record = record or partial(record_act, home)
    now = time.time() if now is None else now
    case = find_case(home, case_id, now)
    with explained(f"approve {case.id} in {home}"), _opened(home) as db, transaction(db):
        if not _cases(db, "id = ? AND state = 'pending'", case.id):
            raise gone(case.id)
        until = now + seconds if seconds else 0
        record("approve", case.outline() | {"by": by, "until": until or None})
        _answer(db, case, "approved", by, "", "id = ?", case.id)
        if until:
            db.execute("UPDATE petitions SET until = ? WHERE id = ?", (until, case.id))
            _answer(db, case, "approved", by, "", f"state = 'pending' AND {_ALIKE}", *case.kind)
    return case


def deny(
    home: Path,
    case_id: str,
    *,
    by: str,
    reason: str = "",
    now: float | None = None,
    record: RecordAct | None = None,
) -> Case:
    """Refuse a request that waits, or end an approval for a time."""
    record = record or partial(record_act, home)
    reason, case = checked_reason(reason), find_case(home, case_id, now)
    with explained(f"deny {case.id} in {home}"), _opened(home) as db, transaction(db):
        if not _cases(db, "id = ? AND (state = 'pending' OR until)", case.id):
            raise gone(case.id)
        _answer(db, case, "denied", by, reason, "id = ?", case.id)
    with explained(f"record that {case.id} is now denied"):  # a broken journal can't prevent a no
        record("deny", case.outline() | {"by": by, "reason": reason})
    return case


def end_approvals(home: Path, issuer: str, project: str, *, path: str = "", link: str = "") -> None:
    """End the approvals for a time that were given to `path` or below it, or under `link`."""
    if not (home / "approvals.db").exists():
        return
    with explained(f"end the approvals in {home}"), _opened(home) as db, transaction(db):
        for case in _cases(db, "until"):
            if case.is_under(issuer, project, path, link):
                db.execute("DELETE FROM petitions WHERE id = ?", (case.id,))


@contextmanager
def _opened(home: Path) -> Iterator[sqlite3.Connection]:
    # A write-ahead log, or a free page, would keep a body after its row had gone.
    with closing(open_database(home / "approvals.db", MIGRATIONS, journal_mode="DELETE")) as db:
        db.execute("PRAGMA secure_delete = ON")
        yield db


def _cases(db: sqlite3.Connection, where: str, *values: Any) -> list[Case]:
    cases = []
    query = f"SELECT {','.join(_COLUMNS)} FROM petitions WHERE {where} ORDER BY time"
    for row in db.execute(query, values):
        stored = dict(zip(_COLUMNS, row, strict=True))
        stored |= {name: tuple(orjson.loads(stored[name])) for name in _LISTS}
        stored["body_is_whole"] = bool(stored["body_is_whole"])
        cases.append(Case(**stored))
    return cases


def _answer(
    db: sqlite3.Connection, case: Case, state: str, by: str, reason: str, where: str, *values: Any
) -> None:
    db.execute(
        "UPDATE petitions SET state = ?, answered_by = ?, reason = ?, answer = ?, until = 0,"
        f" query = '', body = x'', body_is_whole = 0 WHERE {where}",
        (state, storable(by), reason, case.id, *values),
    )


def storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()  # SQLite takes no lone surrogates


def gone(case_id: str) -> ExeatError:
    reason = f"no request {case_id[:40]!r} is waiting; it may have been answered or given up"
    return ExeatError(reason, "`exeat approvals --all-projects` lists those that wait")


def check_room(held: list[tuple[str, str]], case: Case, max_pending: int) -> None:
    """`held` has the state and the sandbox of each case that its writer holds already."""
    pending = held.count(("pending", case.sandbox))
    for who, count, most in (("sandbox", pending, max_pending), ("sidecar", len(held), MAX_HELD)):
        if count >= most:
            reason = f"this {who} has {count} requests waiting for approval, and may have no more"
            raise Refusal(Code.RATE_LIMITED, reason, "wait for their answers", retry_after=10)


def check_same(known: Case, case: Case) -> None:
    """A case is filed again after a lost reply. What is stored, and may have been shown, stands."""
    if (known.writer, known.kind) != (case.writer, case.kind):
        raise Refusal(Code.APPROVALS_FAILED, "another request has this id", "send it again")


def check_period(seconds: int) -> None:
    if seconds > MAX_PERIOD:
        raise ExeatError("an approval lasts 7 days at most", "for longer, change the ask rule")
    if seconds < 0:
        raise ExeatError("an approval cannot last less than no time")
