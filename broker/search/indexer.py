"""Bringing the index up to the archive. Any number of processes may do so at once.

Each step is one transaction, which reads where the index stands and takes in the rest of one
segment. So a step that is cut off, or that another process has already taken, does no harm.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from itertools import batched
from typing import NamedTuple

from broker.proof.archive import ABANDONED_SECONDS, Archive
from broker.proof.shelf import Entry
from broker.search.intake import Intake
from broker.search.schema import UNSETTLED, VERSION, Damaged, Database, Session
from broker.search.terms import Behind
from policies.errors import ExeatError

type Progress = Callable[[int, int], object]
"""Told how many records are done, and of how many."""

_ATTEMPTS = 4
_STEP_RECORDS = 20_000  # small segments share a transaction, up to this many


class State(NamedTuple):
    version: int
    epoch: str  # new with each rebuild
    seq: int
    changes: int | None  # the archive's cursor, once the whole log has been read


class Mark(NamedTuple):
    """How much of a segment the index holds."""

    number: int
    writer: str
    sidecar: str
    size: int = 0
    records: int = 0
    last_at: int = 0
    last_digest: str = ""
    flaws: int = 0
    first_flaw: int = 0
    reason: str = ""


class _Diverged(Exception):
    """The journal no longer holds what was read from it, as after a backup is restored."""


class _Rebuilt(Exception):
    """By another process, meanwhile."""


def state_of(db: Session) -> State:
    rows = db.run("SELECT * FROM search_state")
    if not rows or rows[0][0] != VERSION:
        raise Damaged
    return State(*rows[0])


def refresh(
    index: Database,
    archive: Archive,
    progress: Progress | None = None,
    patience: float | None = None,
) -> None:
    deadline = None if patience is None else time.monotonic() + patience
    for _ in range(_ATTEMPTS):
        try:
            return _Pass(index, archive, deadline).run(progress)
        except _Diverged:
            discard(index, deadline)
        except (Damaged, _Rebuilt):
            pass
    raise ExeatError("the index can't be built, as it or the log keeps changing", "try again")


def discard(index: Database, deadline: float | None = None) -> None:
    with suppress(Damaged), index.writing(deadline) as db:
        _begin(db)


def _begin(db: Session) -> State:
    db.clear()
    db.insert("search_state", [state := State(VERSION, os.urandom(6).hex(), 0, None)])
    return state


class _Pass:
    def __init__(self, index: Database, archive: Archive, deadline: float | None) -> None:
        self._index, self._archive, self._deadline = index, archive, deadline
        with suppress(Damaged), index.reading() as db:
            self._state = state_of(db)
            return
        with index.writing(deadline) as db:
            try:
                self._state = state_of(db)  # another process may have been first
            except Damaged:
                self._state = _begin(db)

    def run(self, progress: Progress | None) -> None:
        self._check_identity()
        total = sum(left for _, left in self._due(self._changes()[0])) if progress else 0
        entries, cursor = self._changes()
        done, step, pending = 0, [], 0
        for entry, left in self._due(entries):
            step.append(entry)
            if (pending := pending + left + 20) > _STEP_RECORDS:
                self._take(step)
                step, pending = [], 0
                if self._deadline and time.monotonic() > self._deadline:
                    raise Behind
            done += left
            if progress:
                progress(min(done, total), total)
        if step or cursor != self._state.changes:
            self._take(step, cursor)
        self._close_abandoned()

    def _changes(self) -> tuple[Iterator[Entry], int]:
        return self._archive.changes(self._state.changes or 0)

    def _check_identity(self) -> None:
        with self._index.reading() as db:
            last = db.run("SELECT number, writer FROM search_segments ORDER BY number DESC LIMIT 1")
        for number, writer in last:
            if (entry := self._archive.segment(number)) is None or entry.writer != writer:
                raise _Diverged

    def _due(self, entries: Iterator[Entry]) -> Iterator[tuple[Entry, int]]:
        """Those with work to do, and about how many records each has left."""
        for page in batched(entries, 500):
            numbers = ",".join(str(entry.number) for entry in page)
            with self._index.reading() as db:
                rows = db.run(f"SELECT * FROM search_segments WHERE number IN ({numbers})")
            marks = {row[0]: Mark(*row) for row in rows}
            for entry in page:
                mark = marks.get(entry.number)
                if entry.state == "pruned":
                    if mark:
                        yield entry, 0
                elif mark is None or self._has_more(entry, mark):
                    yield entry, max(0, entry.records - (mark.records if mark else 0))

    def _has_more(self, entry: Entry, mark: Mark) -> bool:
        if entry.is_local and entry.state == "open":  # it runs ahead of its head
            return next(self._unread(entry, mark), None) is not None
        return entry.size != mark.size or entry.writer != mark.writer

    def _unread(self, entry: Entry, mark: Mark) -> Iterator[bytes]:
        lines = self._archive.lines(entry, mark.last_at)
        last = next(lines, None) if mark.size else None
        if entry.writer != mark.writer or (last and _digest(last) != mark.last_digest):
            raise _Diverged
        return lines

    @contextmanager
    def _step(self) -> Iterator[Session]:
        with self._index.writing(self._deadline) as db:
            state = state_of(db)
            if state.epoch != self._state.epoch:
                raise _Rebuilt
            self._seq = state.seq
            yield db
            db.run("UPDATE search_state SET seq = ?", (self._seq,))

    def _take(self, entries: list[Entry], cursor: int | None = None) -> None:
        with self._step() as db:
            for listed in entries:
                # Another process may have gone further since it was listed.
                entry = self._archive.segment(listed.number) or listed
                if entry.state == "pruned":
                    _forget(db, entry.number)
                else:
                    self._take_segment(db, entry)
            if cursor is not None:
                db.run("UPDATE search_state SET changes = ?", (cursor,))

    def _take_segment(self, db: Session, entry: Entry) -> None:
        rows = db.run("SELECT * FROM search_segments WHERE number = ?", (entry.number,))
        mark = Mark(*rows[0]) if rows else Mark(entry.number, entry.writer, entry.sidecar)
        if entry.size < mark.size and not entry.is_local:
            raise _Diverged
        intake = Intake(db, entry.number, entry.writer, entry.sidecar, self._seq)
        size, records, last = intake.take(self._unread(entry, mark), mark.size, mark.records)
        before, self._seq = self._seq, intake.seq
        if last:
            end = {"size": size, "records": records, "last_at": size - len(last)}
            mark = mark._replace(**end, last_digest=_digest(last))  # type: ignore[arg-type]
        if not mark.flaws:
            mark = mark._replace(first_flaw=intake.first_flaw, reason=intake.reason)
        db.run("DELETE FROM search_segments WHERE number = ?", (entry.number,))
        db.insert("search_segments", [mark._replace(flaws=mark.flaws + intake.flaws)])
        if intake.unjoined:
            self._join(db, before)

    def _join(self, db: Session, after: int) -> None:
        """Pair requests with outcomes that came apart from them, where either is new.

        Each id is looked at once, so that a writer who repeats one can't make the work square.
        """
        pairs = db.run(
            "SELECT (SELECT min(+e.seq) FROM search_endings e WHERE e.id = n.id),"
            f" (SELECT min(+r.seq) FROM search_requests r WHERE r.id = n.id AND r.{UNSETTLED})"
            f" FROM (SELECT id FROM search_endings WHERE seq > {after}"
            f" UNION SELECT id FROM search_requests WHERE seq > {after} AND {UNSETTLED}) n"
        )
        ending = "outcome, code, status, sent, received, scrubbed, address, ended"
        for late, request in sorted(filter(all, pairs)):
            self._seq += 1
            db.run(
                f"UPDATE search_requests SET seq = ?, ({ending}) ="
                f" (SELECT {ending} FROM search_endings WHERE seq = ?) WHERE seq = ?",
                (self._seq, late, request),
            )
            db.run("DELETE FROM search_endings WHERE seq = ?", (late,))

    def _close_abandoned(self) -> None:
        """Open requests whose writer has gone get the outcome `unknown`."""
        with self._index.reading() as db:
            waiting = db.run(
                "SELECT writer, max(number) FROM search_segments WHERE writer IN"
                " (SELECT writer FROM search_contexts WHERE seq IN"
                " (SELECT context FROM search_requests WHERE outcome = 'open')) GROUP BY writer"
            )
        for writer, number in waiting:
            if not self._has_gone(writer, number):
                continue
            with self._step() as db:
                for entry in list(self._archive.shelf.entries(0, writer))[-2:]:
                    if entry.state != "pruned":
                        self._take_segment(db, entry)  # its last words
                for (request,) in db.run(
                    "SELECT r.seq FROM search_requests r CROSS JOIN search_contexts c"
                    " WHERE outcome = 'open' AND c.seq = r.context AND c.writer = ?",
                    (writer,),
                ):
                    self._seq += 1
                    update = "UPDATE search_requests SET seq = ?, outcome = 'unknown' WHERE seq = ?"
                    db.run(update, (self._seq, request))

    def _has_gone(self, writer: str, number: int) -> bool:
        archive = self._archive
        return not any(
            archive.is_running(entry)
            # A sidecar's next segment may not have been shipped yet.
            or (
                entry.sidecar
                and entry.state == "closed"
                and archive.clock() - entry.signed_at < ABANDONED_SECONDS
            )
            for entry in archive.shelf.entries(number - 1, writer)
        )


def _forget(db: Session, segment: int) -> None:
    contexts = "SELECT seq FROM search_contexts WHERE segment = ?"
    db.run(f"DELETE FROM search_requests WHERE context IN ({contexts})", (segment,))
    for table in ("contexts", "endings", "acts"):
        db.run(f"DELETE FROM search_{table} WHERE segment = ?", (segment,))
    db.run("DELETE FROM search_segments WHERE number = ?", (segment,))


def _digest(line: bytes) -> str:
    return sha256(line).hexdigest()[:32]
