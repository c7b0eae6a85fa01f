"""The log as auditors ask it. Every method blocks, and may be called from any thread."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from broker.proof.archive import Archive
from broker.scope import Scope
from broker.search import indexer
from broker.search.conditions import Clause, every, of_acts, of_requests
from broker.search.findings import Past, findings
from broker.search.followers import outside
from broker.search.indexer import Progress, state_of
from broker.search.rows import ACTS, REQUESTS, act_row, request_row
from broker.search.schema import Damaged, Database, Session
from broker.search.sql import SECONDS, run_sql
from broker.search.sqlite import SqliteIndex
from broker.search.terms import MAX_PAGE, Behind, Filter, Finding, Flaw, Page, Row, Table, Whole
from broker.search.totals import totals
from broker.search.whole import whole
from policies.errors import ExeatError

if TYPE_CHECKING:
    from broker.stores.postgres import Postgres

ALL = Filter()
_PAGE_BYTES = 16 * 2**20  # a page of large rows ends early

type _Maker = Callable[[Sequence[Any]], Row]


class Log:
    """It answers from the index as it stands: call `refresh` first."""

    def __init__(self, archive: Archive, index: Database) -> None:
        self.archive = archive
        self.index = index

    def close(self) -> None:
        """The archive is its owner's to close."""
        self.index.close()

    def refresh(self, progress: Progress | None = None, patience: float | None = None) -> None:
        """Take in what is new. Raises `Behind` after about `patience` seconds, keeping its work."""
        indexer.refresh(self.index, self.archive, progress, patience)

    def discard(self) -> None:
        """Empty the index. The next `refresh` reads the whole log again."""
        indexer.discard(self.index)

    def rows(self, scope: Scope, where: Filter = ALL) -> Iterator[Row]:
        """All that match, oldest first, in flat memory."""
        sql, values = of_requests(scope, where)
        # To sort the few that a filter keeps is faster than to look each row up by its time.
        time = "r.time" if replace(where, since=None, until=None) == ALL else "+r.time"
        query, begun = f"{REQUESTS} AND {sql} ORDER BY {time}, r.seq", False
        for _ in range(2):
            try:
                with self._snapshot() as db:
                    for each in db.stream(query, values):
                        begun = True
                        yield request_row(each)
                return
            except Damaged:
                if begun:
                    break
                self.refresh()
        raise Behind

    def page(
        self,
        scope: Scope,
        where: Filter = ALL,
        *,
        limit: int = 100,
        cursor: str | None = None,
        newest_first: bool = True,
    ) -> Page:
        clause = of_requests(scope, where)
        return self._page(REQUESTS, request_row, clause, limit, cursor, newest_first)

    def acts(
        self,
        scope: Scope,
        where: Filter = ALL,
        kinds: Sequence[str] = (),
        *,
        limit: int = 100,
        cursor: str | None = None,
        newest_first: bool = True,
    ) -> Page:
        """All records but requests: revocations, approvals, top-ups, pushes, prunes and so on."""
        clause = of_acts(scope, where, kinds)
        return self._page(ACTS, act_row, clause, limit, cursor, newest_first)

    def end(self) -> str:
        """The cursor from which `follow` and `follow_acts` give only what comes after now."""
        state = self.read(state_of)
        return f"{state.epoch}.{state.seq}"

    def follow(
        self,
        scope: Scope,
        where: Filter = ALL,
        *,
        cursor: str | None = None,
        limit: int = 1000,
        unfinished: bool = False,
        without: Sequence[tuple[int, int]] = (),
    ) -> Page:
        """Requests as they end, from `cursor` or the very start. It never waits, and skips none.

        With `unfinished`, a long request also comes as it begins. One that came with the outcome
        `unknown` comes again if its outcome is shipped after all. A cursor may be stored.
        `without` is runs of segments to pass over.
        """
        clause = every([of_requests(scope, where), outside(without)])
        if not unfinished:
            clause = every([clause, Clause("r.outcome <> 'open'")])
        return self._follow(REQUESTS, request_row, clause, limit, cursor)

    def follow_acts(
        self,
        scope: Scope,
        where: Filter = ALL,
        kinds: Sequence[str] = (),
        *,
        cursor: str | None = None,
        limit: int = 1000,
        without: Sequence[tuple[int, int]] = (),
    ) -> Page:
        clause = every([of_acts(scope, where, kinds), outside(without)])
        return self._follow(ACTS, act_row, clause, limit, cursor)

    def totals(
        self,
        scope: Scope,
        where: Filter = ALL,
        by: Sequence[str] = (),
        *,
        sort: str | None = None,
        limit: int | None = None,
    ) -> list[Row]:
        """Each has its keys, of `totals.KEYS` or a span such as `5m`, and `TOTAL_FIELDS`.

        They come by time if a key is a span, and then with the most bytes sent first; or with
        the most of `sort` first. A span with no request has no row. No keys give one row.
        """
        clause = of_requests(scope, where)
        return self.read(lambda db: totals(db, clause, by, sort, limit))

    def show(self, scope: Scope, decision_id: str) -> Whole | None:
        """None alike for one that does not exist and for one outside the scope."""
        sql, values = of_requests(scope, ALL)
        found = self.read(
            lambda db: db.run(
                REQUESTS.replace(" FROM", ", c.segment, c.at, r.at FROM", 1)
                + f" AND r.id = ? AND {sql} ORDER BY c.segment, r.at LIMIT 1",
                (decision_id.encode(errors="replace").decode(), *values),
            )
        )
        return whole(self.archive, request_row(found[0][:-3]), *found[0][-3:]) if found else None

    def findings(
        self,
        scope: Scope,
        since: float | None = None,
        until: float | None = None,
        past: Past | None = None,
    ) -> list[Finding]:
        """Newest first. It reads the scope's whole history, but for what `past` sums up."""
        return self.read(lambda db: findings(db, scope, since, until, past))

    def sql(
        self,
        scope: Scope,
        query: str,
        since: float | None = None,
        until: float | None = None,
        seconds: float = SECONDS,
    ) -> Table:
        self.read(state_of)
        return run_sql(self.index, scope, query, Filter(since=since, until=until), seconds)

    def flaws(self, scope: Scope) -> list[Flaw]:
        """Of the first hundred segments with any. Whose they were is unknown, so no team's."""
        query = (
            "SELECT number, writer, first_flaw, flaws, reason FROM search_segments"
            " WHERE flaws > 0 ORDER BY number LIMIT 100"
        )
        rows = self.read(lambda db: db.run(query)) if scope.roots is None else []
        return [Flaw(f"{number:08d}-{writer}.jsonl", *rest) for number, writer, *rest in rows]

    def read[T](self, work: Callable[[Session], T]) -> T:
        """On one snapshot. If the index proves to be damaged, it is built anew first."""
        for _ in range(2):
            try:
                with self._snapshot() as db:
                    return work(db)
            except Damaged:
                self.refresh()
        raise Behind

    @contextmanager
    def _snapshot(self) -> Iterator[Session]:
        with self.index.reading() as db:
            if state_of(db).changes is None:
                raise Behind  # it is being built anew
            yield db

    def _page(
        self, query: str, make: _Maker, where: Clause, limit: int, cursor: str | None, back: bool
    ) -> Page:
        sign, way = ("<", "DESC") if back else (">", "ASC")
        if cursor:
            time, seq = map(int, _parts(cursor, r"([0-9]{1,18})\.([0-9]{1,18})"))
            after = f"r.time {sign}= {time} AND (r.time {sign} {time} OR r.seq {sign} {seq})"
            where = every([where, Clause(after)])
        query = f"{query} AND {where.sql} ORDER BY r.time {way}, r.seq {way}"
        found, more = self.read(lambda db: _some(db, query, where, limit))
        return Page(list(map(make, found)), f"{found[-1][1]}.{found[-1][0]}" if more else None)

    def _follow(
        self, query: str, make: _Maker, where: Clause, limit: int, cursor: str | None
    ) -> Page:
        epoch, seq = _parts(cursor, r"([0-9a-f]{12})\.([0-9]{1,18})") if cursor else ("", "0")

        def since(db: Session) -> Page:
            state = state_of(db)
            restarted = bool(cursor) and (epoch != state.epoch or int(seq) > state.seq)
            after = f"r.seq > {0 if restarted else int(seq)} ORDER BY r.seq"
            found, more = _some(db, f"{query} AND {where.sql} AND {after}", where, limit)
            end = found[-1][0] if more else state.seq
            return Page(list(map(make, found)), f"{state.epoch}.{end}", restarted)

        return self.read(since)


def open_log(archive: Archive, home: Path, postgres: "Postgres | None" = None) -> Log:
    """Its index is in PostgreSQL if there is one, else in `home`, which must exist."""
    if postgres is None:
        return Log(archive, SqliteIndex(home / "index"))
    from broker.search.postgres import PostgresIndex

    return Log(archive, PostgresIndex(postgres))


def _some(db: Session, query: str, where: Clause, limit: int) -> tuple[list[Any], bool]:
    """A page's rows, and whether there are more."""
    if not 0 < limit <= MAX_PAGE:
        raise ExeatError(f"a page holds from 1 to {MAX_PAGE:,} rows")
    found: list[Any] = []
    room = _PAGE_BYTES
    for values in db.stream(f"{query} LIMIT {limit + 1}", where.values):
        if len(found) == limit or room < 0:
            return found, True
        found.append(values)
        room -= sum(len(each) for each in values if type(each) is str)
    return found, False


def _parts(cursor: str, pattern: str) -> tuple[str, ...]:
    if not (match := re.fullmatch(pattern, cursor)):
        raise ExeatError(f"{cursor[:50]!r} is not a cursor of this listing", "start without one")
    return match.groups()
