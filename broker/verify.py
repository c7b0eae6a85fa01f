"""`exeat audit verify`: holds each segment against its own hashes and its signed head."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from broker.database import explained
from broker.heads import Head
from broker.proof.archive import Archive, open_archive
from broker.proof.inspection import Inspection, Scan, fault, scan
from broker.proof.report import NOTES, Finding, Progress, Report, unwatched
from broker.proof.shelf import BROKER, Entry

__all__ = ["Finding", "Report", "examine", "verify", "verify_archive"]


def verify(home: Path) -> Report:
    with explained(f"verify the audit log in {home}"), closing(open_archive(home)) as archive:
        return verify_archive(archive)


def verify_archive(
    archive: Archive, pins: Iterable[Head] = (), progress: Progress = unwatched
) -> Report:
    """Safe while writers run: a segment is registered before it exists, and written before signed.

    `pins` are a checkpoint's heads, in order.
    """
    registered = archive.shelf.count()
    if registered and not archive.keys.public():
        why = "the key is gone, so no head can be checked"
        return Report(problems=[Finding("bad_head", "keys/journal.pem", None, why)])
    inspection, done, total = Inspection(pins), 0, archive.size()
    for entry in archive.segments():
        _check(archive, entry, inspection)
        done += 0 if entry.state == "pruned" else entry.size
        progress(done, total)
    if inspection.unrecorded():  # perhaps pruned just now, in a segment that had been read
        for entry in archive.shelf.entries(writer=BROKER):
            if (head := archive.keys.head(entry.token, entry.number)) and head.state != "pruned":
                found, _ = examine(archive, entry, head)
                inspection.recorded.update(found.pruned if found.at_head == head.position else ())
    for name in (*archive.shelf.strays(), *_planted(archive)):
        inspection.add("unregistered", name, "no signed head vouches for it")
    return inspection.finish(registered)


def examine(
    archive: Archive, entry: Entry, head: Head, pin: Head | None = None
) -> tuple[Scan, Finding | None]:
    running = archive.is_running(entry)
    try:
        with closing(archive.shelf.read(entry)) as lines:
            # Past an open head that the broker signs, there is only what it has not yet accepted.
            unfinished = head.state == "open" and not entry.is_local
            found = scan(_first(lines, head.position.size) if unfinished else lines, head, pin)
    except FileNotFoundError:
        found = scan((), head, pin)
        if records := head.position.records:  # or else it is registered, and not yet created
            return found, Finding("missing", head.segment, None, f"gone, with {records} records")
    return found, fault(head, found, running, entry.signed_at)


def _check(archive: Archive, entry: Entry, inspection: Inspection) -> None:
    pin = inspection.reach(entry.number)
    for last_try in (False, True):
        head = archive.keys.head(entry.token, entry.number)
        if head is None or head.writer != entry.writer:
            return inspection.bad_head()
        if head.state == "pruned":
            return inspection.pruned(head, pin)
        found, finding = examine(archive, entry, head, pin)
        if finding and not last_try:
            # It may have been closed or pruned meanwhile, or a failed write taken back.
            listed, entry = entry, archive.segment(entry.number) or entry
            if entry != listed or (head.state == "open" and finding.kind not in NOTES):
                continue
        return inspection.examined(head, pin, found, finding)
    return None


def _planted(archive: Archive) -> Iterator[str]:
    """What is stored under a pruned head, but is not what a crash while pruning would leave."""
    for number in sorted({number for number, _ in archive.shelf.holdings()}):
        entry = archive.segment(number)
        if entry and entry.state == "pruned" and (head := archive.keys.head(entry.token, number)):
            sound = examine(archive, entry, head)[0].at_head == head.position
            if not sound and number in dict(archive.shelf.holdings()):  # or it has just gone
                yield entry.name


def _first(lines: Iterator[bytes], size: int) -> Iterator[bytes]:
    while size > 0 and (line := next(lines, b"")):
        size -= len(line)
        yield line
