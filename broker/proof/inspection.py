"""Holding segments against their hashes, their signed heads and a checkpoint. It does no I/O."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import orjson

from broker.heads import Head
from broker.proof.ranges import Ranges, named
from broker.proof.report import Finding, Report
from broker.proof.shelf import BROKER
from broker.records import Position, extend

PRUNE = b'{"type":"prune",'


class Scan(NamedTuple):
    end: Position  # of the sound records
    at_head: Position | None  # None if they end before it
    at_pin: Position | None
    rest: bytes  # the line after the end
    pruned: Ranges  # what its signed `prune` records name


def scan(lines: Iterable[bytes], head: Head, pin: Head | None = None) -> Scan:
    signed, pinned = head.position.records, pin.position.records if pin else 0
    end, rest, pruned, acts = Position(), b"", Ranges(), head.writer == BROKER
    marks = {0: end}
    for line in lines:
        if (after := extend(end, line)) is None:
            rest = line
            break
        end = after
        if end.records in (signed, pinned):
            marks[end.records] = end
        if acts and line.startswith(PRUNE) and end.size <= head.position.size:
            with suppress(ValueError, KeyError, TypeError):  # forged, as its head will show
                pruned.update(orjson.loads(line)["segments"])
    return Scan(end, marks.get(signed), marks.get(pinned), rest, pruned)


def fault(head: Head, found: Scan, running: bool, signed_at: int = 0) -> Finding | None:
    """The first thing wrong with a segment."""
    signed, (end, at_head, _, rest, _) = head.position, found

    def finding(kind: str, record: int | None, message: str) -> Finding:
        return Finding(kind, head.segment, record, message)

    torn = not rest.endswith(b"\n") or b"\0" in rest  # a power cut can leave zeros
    if at_head and at_head != signed:
        why = f"one of its first {signed.records} records was changed, and the hashes made anew"
        return finding("rewritten", None, why)
    if rest and not torn:
        why = "it was edited, or records were removed or reordered here"
        return finding("edited", end.records + 1, why)
    if at_head is None:
        why = f"the segment breaks off here, but {signed.records} records were signed"
        return finding("cut", end.records + 1, why)
    if head.state != "open" and (end != signed or (rest and head.state == "closed")):
        return finding("appended", signed.records + 1, "it was added after the segment was sealed")
    if running or head.state == "closed":
        return None
    if head.sidecar and head.state == "open":
        when = f"{datetime.fromtimestamp(signed_at, UTC):%Y-%m-%d %H:%M:%S} UTC"
        why = f"its sidecar was last heard at {when}, and what it wrote after that is not here"
        return finding("abandoned", None, why)
    if rest:
        return finding("torn", end.records + 1, "its writer died while writing it")
    return finding("crashed", None, "its writer died without closing it")


class Inspection:
    """Give it each segment in order: `reach` its number, and then say what was found."""

    def __init__(self, pins: Iterable[Head] = ()) -> None:
        self.report = Report()
        self.recorded = Ranges()  # as pruned, by sound records
        self._pruned = Ranges()
        self._pins = iter(pins)
        self._pin = next(self._pins, None)
        self._pruned_since = 0
        self.reached = 0

    def reach(self, number: int) -> Head | None:
        """Returns what the checkpoint says of this segment."""
        if number > self.reached + 1:
            self.add("missing", named(self.reached + 1, number - 1), "removed from the register")
        self.reached = number
        while self._pin and self._pin.number < number:
            self._pin = next(self._pins, None)
        return self._pin if self._pin and self._pin.number == number else None

    def bad_head(self) -> None:
        self.add("bad_head", f"segment {self.reached}", "its head was not signed by the log's key")

    def pruned(self, head: Head, pin: Head | None) -> None:
        self.report.pruned += 1
        self._pruned.add(head.number, head.number)
        if pin:
            self._pruned_since += pin.state != "pruned"
            same_end = pin.position.records == head.position.records
            self._hold(head, pin, head.position if same_end else pin.position)

    def examined(self, head: Head, pin: Head | None, found: Scan, finding: Finding | None) -> None:
        self.report.segments += 1
        self.report.records += found.end.records
        if finding:
            self.report.add(finding)
        if found.at_head == head.position:
            self.recorded.update(found.pruned)
            if pin:
                self._hold(head, pin, found.at_pin)

    def unrecorded(self) -> list[tuple[int, int]]:
        return list(self._pruned.without(self.recorded))

    def finish(self, registered: int) -> Report:
        last = max(registered, self.reached)
        if self.reach(last + 1) or self._pin:
            newest = max([last + 1, *(pin.number for pin in deque(self._pins, maxlen=1))])
            why = "the checkpoint has it, and the log ends before it"
            self.add("rolled_back", named(last + 1, newest), why)
        for first, final in self.unrecorded():
            self.add("unrecorded", named(first, final), "pruned, but no record of the log says so")
        if self._pruned_since:
            why = f"{self._pruned_since:,} of its segments have been pruned since"
            self.add("pruned", "the checkpoint", why)
        return self.report

    def add(self, kind: str, segment: str, message: str, record: int | None = None) -> None:
        self.report.add(Finding(kind, segment, record, message))

    def _hold(self, head: Head, pin: Head, at_pin: Position | None) -> None:
        had, has = pin.position.records, head.position.records
        order = {"open": 0, "closed": 1, "recovered": 1, "pruned": 2}
        if pin.writer != head.writer:
            self.add("diverged", head.segment, f"the checkpoint has {pin.segment} in its place")
        elif has < had:
            self.add("rolled_back", head.segment, f"the checkpoint has {had} records", has + 1)
        elif at_pin != pin.position:
            why = f"its first {had} records are not those of the checkpoint"
            self.add("diverged", head.segment, why)
        elif pin.state != "open" and has > had:
            self.add("diverged", head.segment, "the checkpoint has it sealed before this", had + 1)
        elif order[head.state] < order[pin.state]:
            self.add("rolled_back", head.segment, f"the checkpoint has it {pin.state}")
