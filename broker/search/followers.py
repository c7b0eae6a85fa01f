"""What somebody who follows the log from stored cursors has yet to be given."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from broker.proof.shelf import Entry
from broker.scope import Scope
from broker.search.conditions import Clause, every, of_acts, of_requests
from broker.search.indexer import state_of
from broker.search.schema import UNSETTLED, Session
from broker.search.terms import Filter

MAX_COUNTED = 100_000  # of each kind

_FROM = {
    "requests": "search_requests r CROSS JOIN search_contexts c WHERE c.seq = r.context",
    "acts": "search_acts r WHERE 1 = 1",
}
_IN_SEGMENT = {
    "requests": "search_contexts c CROSS JOIN search_requests r"
    " WHERE r.context = c.seq AND c.segment = ?",
    "acts": "search_acts r WHERE r.segment = ?",
}


class Follower(NamedTuple):
    scope: Scope
    cursors: Mapping[Literal["requests", "acts"], str | None]  # of the kinds that it follows
    without: Sequence[tuple[int, int]] = ()  # runs of segments that it has already

    def passes_over(self, segment: int) -> bool:
        return any(first <= segment <= last for first, last in self.without)


def outside(runs: Sequence[tuple[int, int]]) -> Clause:
    return every(Clause(f"segment NOT BETWEEN {first:d} AND {last:d}") for first, last in runs)


def waiting(db: Session, follower: Follower) -> tuple[int, float | None]:
    """How many rows are ready for it, and when the first of them ended."""
    count, times = 0, []
    for kind, seq, scope in _positions(db, follower):
        ended = [Clause("r.outcome <> 'open'")] if kind == "requests" else []
        sql, values = every([scope, outside(follower.without), *ended])
        rows = f"FROM {_FROM[kind]} AND r.seq > {seq} AND {sql} ORDER BY r.seq"
        time = "coalesce(r.ended, r.time)" if kind == "requests" else "r.time"
        times += [each / 1e6 for (each,) in db.run(f"SELECT {time} {rows} LIMIT 1", values)]
        count += db.run(f"SELECT count(*) FROM (SELECT 1 {rows} LIMIT {MAX_COUNTED}) n", values)[0][
            0
        ]
    return count, min(times, default=None)


def has_taken(db: Session, follower: Follower, entry: Entry, for_good: bool = False) -> bool:
    """Whether it has had all of a segment. `for_good`: and no outcome in it can still change."""
    if not follower.cursors:
        return True
    mark = db.run("SELECT writer, size FROM search_segments WHERE number = ?", (entry.number,))
    if not mark or mark[0][0] != entry.writer or mark[0][1] < entry.size:
        return False
    unsettled = f"r.{UNSETTLED}" if for_good else "r.outcome = 'open'"
    for kind, seq, (sql, values) in _positions(db, follower):
        due = f"+r.seq > {seq} OR {unsettled}" if kind == "requests" else f"+r.seq > {seq}"
        query = f"SELECT 1 FROM {_IN_SEGMENT[kind]} AND ({due}) AND {sql} LIMIT 1"
        if db.run(query, (entry.number, *values)):
            return False
    return True


def _positions(db: Session, follower: Follower) -> Iterator[tuple[str, int, Clause]]:
    """A cursor of an earlier index stands at this one's start."""
    state = state_of(db)
    for kind, cursor in follower.cursors.items():
        epoch, _, seq = (cursor or ".").partition(".")
        at = int(seq) if epoch == state.epoch and int(seq) <= state.seq else 0
        yield kind, at, (of_requests if kind == "requests" else of_acts)(follower.scope, Filter())
