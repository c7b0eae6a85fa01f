"""Compressing old segments, and removing older ones on the record.

A segment is pruned in one transaction, which writes the `prune` record and signs its head as
pruned. Its records go afterwards, so a crash leaves at worst a file that the next run removes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import batched

from broker.heads import Head
from broker.proof.archive import Archive
from broker.proof.report import NOTES, Finding, Progress, unwatched
from broker.proof.shelf import BROKER, Entry, Overtaken
from broker.proof.totals import Totals
from broker.verify import examine

AT_ONCE = 200  # segments in one transaction, during which the broker's other acts wait

type Awaited = Callable[[Entry], Sequence[str]]
"""Names the collectors that have yet to take something in a segment."""


def by_nobody(entry: Entry) -> Sequence[str]:
    return ()


@dataclass(slots=True)
class Tidied:
    pruned: int = 0  # segments
    records: int = 0  # in them
    held: int = 0  # old enough, but they or earlier ones have an open request, or are awaited
    compressed: int = 0
    saved: int = 0  # bytes, by compressing
    problems: list[Finding] = field(default_factory=list)  # such a segment is kept, as evidence
    awaited_by: list[str] = field(default_factory=list)


def tidy(
    archive: Archive,
    *,
    keep: int | None,
    compress_after: int | None,
    by: str,
    dry_run: bool = False,
    progress: Progress = unwatched,
    awaited: Awaited = by_nobody,
) -> Tidied:
    """Ages are in seconds, from when a head was last signed. Replicas may run this at once."""
    done, now = Tidied(), archive.clock()
    if keep is not None:
        expired = _expired(archive, now - keep, done, progress, awaited)
        with suppress(Overtaken):  # by another replica, which will do the rest too
            for batch in batched(expired, AT_ONCE):
                if not dry_run:
                    _prune(archive, batch, {"by": by, "before": now - keep})
                done.pruned += len(batch)
                done.records += sum(head.position.records for _, head, _ in batch)
    if not dry_run:
        _make_room(
            archive, None if compress_after is None else now - compress_after, done, progress
        )
    return done


def _expired(
    archive: Archive, before: float, done: Tidied, progress: Progress, awaited: Awaited
) -> Iterator[tuple[Entry, Head, Totals]]:
    """A writer's segments go in order, as a later one may hold an earlier one's outcomes."""

    def is_old(entry: Entry) -> bool:
        return entry.state != "pruned" and entry.signed_at <= before

    registered, stopped = archive.shelf.count(), set[str]()
    read, total = 0, sum(entry.size for entry in archive.segments() if is_old(entry))
    for entry in archive.segments():
        if entry.number > registered:  # this run's own records
            return
        if not is_old(entry) or archive.is_running(entry):
            if entry.state not in ("pruned", "open") and entry.writer != BROKER:
                stopped.add(entry.writer)  # a clock may have stepped back before its next
            continue
        progress(read := read + entry.size, total)
        if entry.writer in stopped:
            done.held += 1
            continue
        if collectors := awaited(entry):
            done.awaited_by = sorted({*done.awaited_by, *collectors})
        match None if collectors else _summed(archive, entry):
            case Finding() as problem:
                done.problems.append(problem)
            case (head, totals):
                yield entry, head, totals
                continue
            case None:
                done.held += 1
        if entry.writer != BROKER:  # whose records stand alone
            stopped.add(entry.writer)


def _summed(archive: Archive, entry: Entry) -> tuple[Head, Totals] | Finding | None:
    head = archive.keys.head(entry.token, entry.number)
    if head is None or head.writer != entry.writer:
        return Finding("bad_head", entry.name, None, "its head was not signed by the log's key")
    _, finding = examine(archive, entry, head)
    if finding and finding.kind not in NOTES:
        if archive.segment(entry.number) != entry:
            raise Overtaken
        return finding
    totals, running = Totals(), False
    try:
        totals.read(archive.lines(entry))
        later = archive.shelf.entries(entry.number, entry.writer)
        while totals.awaited and (following := next(later, None)):
            running = archive.is_running(following)
            totals.read_outcomes(archive.lines(following))
    except (ValueError, KeyError, TypeError):
        return Finding("edited", entry.name, None, "it, or a later one of its writer, is damaged")
    return None if totals.awaited and running else (head, totals)


def _prune(
    archive: Archive, batch: tuple[tuple[Entry, Head, Totals], ...], about: dict[str, object]
) -> None:
    totals = Totals()
    for entry, _, its in batch:
        totals.segments.add(entry.number, entry.number)
        totals.absorb(its)
    with archive.recording("prune", [about | members for members in totals.records()]) as edit:
        for entry, head, _ in batch:
            archive.advance(edit, entry, head._replace(state="pruned"))


def _make_room(archive: Archive, before: float | None, done: Tidied, progress: Progress) -> None:
    due = []
    for number, plain in list(archive.shelf.holdings()):
        if (entry := archive.segment(number)) is None:
            continue
        if entry.state == "pruned":
            head = archive.keys.head(entry.token, number)  # or a forged head would have it removed
            if head and head.state == "pruned":
                archive.shelf.discard(entry)
        elif plain and entry.state != "open" and before is not None and entry.signed_at <= before:
            due.append(entry)
    read, total = 0, sum(entry.size for entry in due)
    for entry in due:
        if (size := archive.shelf.compress(entry)) is not None:
            done.compressed += 1
            done.saved += max(0, entry.size - size)
        progress(read := read + entry.size, total)
