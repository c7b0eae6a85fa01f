"""`exeat audit verify`: holds each segment against its own hashes and its signed head."""

from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from broker.audit import segment_files
from broker.database import explained
from broker.heads import Head, Heads, verify_head
from broker.keys import local_key
from broker.records import MAX_LINE, Position, follow
from broker.writers import is_alive


class Finding(NamedTuple):
    kind: str  # see docs/audit.md
    segment: str
    record: int | None  # its line number
    message: str

    def __str__(self) -> str:
        where = f"{self.segment}, record {self.record}" if self.record else self.segment
        return f"{where}: {self.message}"


@dataclass(slots=True)
class Report:
    segments: int = 0
    records: int = 0
    problems: list[Finding] = field(default_factory=list)  # signs of tampering or loss
    notes: list[Finding] = field(default_factory=list)  # what a crash leaves

    @property
    def ok(self) -> bool:
        return not self.problems


def verify(home: Path) -> Report:
    """Safe while writers run: a file is registered before it exists, and written before signed."""
    report = Report()
    with explained(f"verify the audit log in {home}"):
        unregistered = {path.name for path in segment_files(home)}
        if (home / "heads.db").exists():
            with closing(Heads(home)) as heads:
                _check_register(home, heads, unregistered, report)
    for name in sorted(unregistered):
        report.problems.append(Finding("unregistered", name, None, "no signed head vouches for it"))
    return report


def _check_register(home: Path, heads: Heads, unregistered: set[str], report: Report) -> None:
    registered, last = heads.count(), 0
    if registered and not (home / "keys" / "journal.pem").exists():
        why = "the key is gone, so no head can be checked"
        report.problems.append(Finding("bad_head", "keys/journal.pem", None, why))
        return
    key = None
    for number in heads.numbers():
        _check_none_between(last, number, report)
        last, key = number, key or local_key(home, "journal").public_key()
        if name := _check_segment(home, heads, number, key, report):
            unregistered.discard(name)
    _check_none_between(last, registered + 1, report)


def _check_none_between(before: int, after: int, report: Report) -> None:
    if after > before + 1:
        name = f"segment {before + 1}" + (f" to {after - 1}" if after > before + 2 else "")
        report.problems.append(Finding("missing", name, None, "removed from the register"))


def _check_segment(
    home: Path, heads: Heads, number: int, key: Ed25519PublicKey, report: Report
) -> str | None:
    head = verify_head(heads.token(number), number, key)
    running = head is not None and head.state == "open" and is_alive(home, head.writer)
    if head and head.state == "open" and not running:  # it may have just closed and left
        head = verify_head(heads.token(number), number, key)
    if head is None:
        why = "its head was not signed by this machine's journal key"
        report.problems.append(Finding("bad_head", f"segment {number}", None, why))
        return None

    path = home / "journal" / head.segment
    records, finding = _examine(path, head, running)
    if finding and running:  # a writer takes back a failed write, perhaps under our eyes
        records, finding = _examine(path, head, running)
    report.segments += 1
    report.records += records
    if finding:
        (report.notes if finding.kind in ("torn", "crashed") else report.problems).append(finding)
    return head.segment


def _examine(path: Path, head: Head, running: bool) -> tuple[int, Finding | None]:
    """How many records are sound, and the first thing wrong."""
    signed = head.position
    try:
        with path.open("rb") as file:
            end, at_head, rest = _scan(file, signed, running)
    except FileNotFoundError:
        if signed.records:
            return 0, Finding("missing", path.name, None, f"gone, with {signed.records} records")
        end, at_head, rest = Position(), signed, b""  # registered, and not yet created

    def found(kind: str, record: int | None, message: str) -> tuple[int, Finding]:
        return end.records, Finding(kind, path.name, record, message)

    torn = not rest.endswith(b"\n") or b"\0" in rest  # a power cut can leave zeros
    if at_head and at_head != signed:
        why = f"one of its first {signed.records} records was changed, and the hashes made anew"
        return found("rewritten", None, why)
    if rest and not torn:
        why = "it was edited, or records were removed or reordered here"
        return found("edited", end.records + 1, why)
    if at_head is None:
        why = f"the segment breaks off here, but {signed.records} records were signed"
        return found("cut", end.records + 1, why)
    if head.state != "open" and (end != signed or (rest and head.state == "closed")):
        return found("appended", signed.records + 1, "it was added after the segment was sealed")
    if running or head.state == "closed":
        return end.records, None
    if rest:
        return found("torn", end.records + 1, "its writer died while writing it")
    return found("crashed", None, "its writer died without closing it")


def _scan(
    file: BinaryIO, signed: Position, running: bool
) -> tuple[Position, Position | None, bytes]:
    """Where the sound records end, the position at the signed head, and the line after the end."""
    end = Position()
    at_head = None if signed.records else end
    while True:
        for position in follow(file, end):
            end = position
            if end.records == signed.records:
                at_head = end
        file.seek(end.size)
        rest = file.readline(MAX_LINE)
        # A running writer may have added a sound record between those two reads.
        if not (running and rest.endswith(b"\n") and any(follow(file, end))):
            return end, at_head, rest
