"""The log as one file, which anybody can check with nothing but the public key."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice

import orjson

from broker.heads import Head
from broker.proof.archive import Archive
from broker.proof.envelope import Envelope, Sealer, Unproven, line_of
from broker.proof.extracts import Extract
from broker.proof.inspection import Inspection, fault, scan
from broker.proof.report import Progress, Report, unwatched
from broker.proof.shelf import Entry
from broker.scope import Scope

_HEAD = b'{"head":'  # a record starts with its type
_PIECE = 256 * 1024
_GZIP = 31  # zlib's number for it


def write_bundle(
    archive: Archive, scope: Scope | None = None, progress: Progress = unwatched
) -> Iterator[bytes]:
    """Pieces of a gzip file. With a `scope`, an extract: only those agents' records."""
    archive.require_log()
    packer, lines, size = zlib.compressobj(1, wbits=_GZIP), [], 0
    for line in _sealed_lines(archive, scope, progress):
        lines.append(line)
        if (size := size + len(line)) >= _PIECE:
            yield packer.compress(b"".join(lines))
            lines, size = [], 0
    yield packer.compress(b"".join(lines)) + packer.flush()


def verify_bundle(bundle: Envelope, pins: Iterable[Head] = ()) -> Report:
    inspection, lines = Inspection(pins), _Sections(iter(bundle))
    try:
        if is_extract(bundle):
            inspection.report.records = sum(1 for _ in bundle)
            if broken := bundle.sealed["broken"]:
                why = f"{broken:,} of its segments failed their check when this was taken from it"
                inspection.add("bad_source", "the log", why)
            return inspection.report
        if any(lines.records()):
            raise Unproven("it has records before its first head")
        while lines.head:
            _check_section(bundle, lines, inspection)
    except Unproven as error:
        inspection.add("bad_bundle", "the bundle", error.reason)
        return inspection.report
    return inspection.finish(bundle.opening["segments"])


def is_extract(bundle: Envelope) -> bool:
    return "extract" in bundle.opening


def _sealed_lines(archive: Archive, scope: Scope | None, progress: Progress) -> Iterator[bytes]:
    sealer, done, total = Sealer(archive, "bundle"), 0, archive.size()
    registered = archive.shelf.count()
    extract = Extract(scope, archive.keys) if scope else None
    yield sealer.opening({"extract": extract.about()} if extract else {"segments": registered})
    for listed in archive.segments():
        entry = archive.segment(listed.number) or listed  # as it is by now
        if extract:
            yield from map(sealer.add, extract.lines(entry, _signed_lines(archive, entry)))
        else:
            about = {"number": entry.number, "running": archive.is_running(entry)}
            yield sealer.add(line_of({"head": entry.token, **about}))
            yield from map(sealer.add, _signed_lines(archive, entry))
        done += 0 if entry.state == "pruned" else entry.size
        progress(done, total)
    yield sealer.seal({"broken": extract.broken(registered)} if extract else {})


def _signed_lines(archive: Archive, entry: Entry) -> Iterator[bytes]:
    """As they are stored, sound or not, so that a bundle shows what was done to them."""
    if entry.state != "pruned":
        with suppress(FileNotFoundError), closing(archive.shelf.read(entry)) as lines:
            for line in islice(lines, max(0, entry.records)):
                if line.endswith(b"\n"):
                    yield line


class _Sections:
    def __init__(self, lines: Iterator[bytes]) -> None:
        self._lines = lines
        self.head = b""  # the line that starts the next section, once `records` has reached it

    def records(self) -> Iterator[bytes]:
        self.head = b""
        for line in self._lines:
            if line.startswith(_HEAD):
                self.head = line
                return
            yield line


def _check_section(bundle: Envelope, lines: _Sections, inspection: Inspection) -> None:
    token, number, running = _section(lines.head, after=inspection.reached)
    pin, head, records = inspection.reach(number), bundle.keys.head(token, number), lines.records()
    if head is None:
        inspection.bad_head()
    elif head.state == "pruned":
        inspection.pruned(head, pin)
    else:
        found = scan(records, head, pin)
        signed_at = Entry.of(number, head.writer, token).signed_at
        inspection.examined(head, pin, found, fault(head, found, running, signed_at))
        if found.end.records > head.position.records and head.state == "open":
            raise Unproven(f"it has records that the head of segment {number} does not cover")
    for _ in records:  # after a bad one
        if head and head.state == "pruned":
            raise Unproven(f"it has records in segment {number}, which is pruned")


def _section(line: bytes, after: int) -> tuple[str, int, bool]:
    with suppress(ValueError):
        match orjson.loads(line):
            case {"head": str(token), "number": int(n), "running": bool(running)} if n > after:
                return token, n, running
    raise Unproven(f"the line that follows segment {after} is damaged or out of order")
