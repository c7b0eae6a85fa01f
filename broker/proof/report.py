"""What a check of the log found."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_FINDINGS = 1000  # problems, and as many notes
NOTES = frozenset({"torn", "crashed", "abandoned", "pruned"})

type Progress = Callable[[int, int], object]
"""Told how many bytes are done, and of how many. The second is 0 when it is not known."""


class Finding(NamedTuple):
    kind: str  # see docs/proof.md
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
    pruned: int = 0  # segments, which are not counted above
    abandoned: int = 0  # journals
    unlisted: int = 0  # findings beyond MAX_FINDINGS

    @property
    def ok(self) -> bool:
        return not self.problems

    def add(self, finding: Finding) -> None:
        self.abandoned += finding.kind == "abandoned"
        listed = self.notes if finding.kind in NOTES else self.problems
        if len(listed) < MAX_FINDINGS:
            listed.append(finding)
        else:
            self.unlisted += 1


def unwatched(done: int, total: int) -> None:
    """The `Progress` of work that nobody watches."""
