"""Holding the index against the journal, since an auditor reads the one and proves the other.

A second index is built in a temporary file, from just as much of each segment as the first claims
to hold. So sidecars may go on writing, and questions are answered meanwhile.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing
from hashlib import sha256
from typing import Any, NamedTuple

from broker.audit import CONTEXT
from broker.proof.archive import Archive
from broker.proof.report import Finding as Problem
from broker.proof.report import Progress, Report, unwatched
from broker.proof.shelf import Entry
from broker.search.log import Log
from broker.search.schema import Session
from broker.search.sqlite import SqliteIndex

# Every column but `seq`, which depends on the order of arrival. So does `open` or `unknown`.
_ROWS = {
    "segments": "SELECT * FROM search_segments WHERE number = ?",
    "contexts": f"SELECT number, at, writer, {', '.join(CONTEXT)} FROM search_contexts"
    " WHERE segment = ? ORDER BY at",
    "requests": "SELECT c.number, time, host, secrets, count, replace(outcome, 'unknown', 'open'),"
    " code, status, sent, received, scrubbed, address, ended, id, r.at, protocol, method, port,"
    " path, rest FROM search_contexts c CROSS JOIN search_requests r"
    " WHERE r.context = c.seq AND c.segment = ? ORDER BY r.at",
    "acts": "SELECT time, number, act, actor, agent, project, issuer, sidecar, detail"
    " FROM search_acts WHERE segment = ? ORDER BY number",
}
_MEND = "keep a copy as evidence, and run exeat audit reindex"


class _Contents(NamedTuple):
    sizes: dict[int, int]  # how much of each segment it claims to hold
    digests: dict[int, bytes]
    strays: int  # rows of no segment


def compare(log: Log, report: Report, progress: Progress = unwatched) -> None:
    """Adds a problem to `report` for each segment whose rows are not what its records give."""
    archive = log.archive
    due = {each.number: each.size for each in archive.segments() if each.state != "pruned"}
    registered = archive.shelf.count()
    log.refresh()
    held = log.read(_contents)
    sizes = {n: max(due.get(n, 0), held.sizes.get(n, 0)) for n in {*due, *held.sizes}}
    with closing(Log(_Prefixes(archive, sizes, progress), SqliteIndex())) as fresh:
        fresh.refresh()
        right = fresh.read(_contents)
    for number in sorted(sizes):
        entry = archive.segment(number)
        if entry and entry.state == "pruned" and (number in due or number > registered):
            continue  # meanwhile
        if held.digests.get(number) != right.digests.get(number):
            why = f"the index does not say what its records do; {_MEND}"
            report.add(Problem("bad_index", entry.name if entry else str(number), None, why))
    if held.strays:
        why = f"{held.strays:,} of its rows come from no segment; {_MEND}"
        report.add(Problem("bad_index", "the index", None, why))


def _contents(db: Session) -> _Contents:
    sizes = dict(db.run("SELECT number, CAST(coalesce(size, 0) AS BIGINT) FROM search_segments"))
    strays = sum(db.run(f"SELECT count(*) FROM search_{table}")[0][0] for table in _ROWS)
    digests = {}
    for number in sizes:
        digest = sha256()
        for query in _ROWS.values():
            for row in db.stream(query, (number,)):
                digest.update(_spelt(row))
                strays -= 1
        digests[number] = digest.digest()
    return _Contents(sizes, digests, strays)


def _spelt(row: Iterable[Any]) -> bytes:
    """With a NUL as PostgreSQL holds it."""
    return ascii([x.replace("\0", r"\x00") if type(x) is str else x for x in row]).encode()


class _Prefixes(Archive):
    """The same log, with each segment ending where `sizes` says."""

    def __init__(self, archive: Archive, sizes: dict[int, int], progress: Progress) -> None:
        super().__init__(archive.shelf, archive.keys, archive.clock)
        self._sizes, self._progress = sizes, progress
        self._done, self._total = 0, sum(sizes.values())

    def lines(self, entry: Entry, offset: int = 0) -> Iterator[bytes]:
        size = self._sizes.get(entry.number, 0)
        if not offset:
            self._progress(self._done, self._total)
            self._done += size
        for line in super().lines(entry, offset):
            if (offset := offset + len(line)) > size:
                return
            yield line
