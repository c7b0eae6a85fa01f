"""A figure of exeat's beside another, and whether it meets its target."""

from dataclasses import dataclass
from typing import Literal

type Sense = Literal["≥", "≤"]


@dataclass(frozen=True, slots=True)
class Figure:
    name: str
    value: float
    cpu: float | None = None
    """The proxy's, in seconds, for each request."""


@dataclass(frozen=True, slots=True)
class Row:
    label: str
    unit: str
    ours: Figure
    theirs: Figure
    sense: Sense
    """≥ where more is better."""
    factor: float | None
    """The target, as a multiple of `theirs`. A row without one is there for context."""
    plotted: bool = True

    @property
    def ratio(self) -> float | None:
        """A difference, such as added latency, can be lost in noise and then has no ratio."""
        positive = self.ours.value >= 0 and self.theirs.value > 0
        return self.ours.value / self.theirs.value if positive else None

    @property
    def verdict(self) -> str:
        if self.factor is None:
            return ""
        bound, value = self.factor * self.theirs.value, self.ours.value
        return "met" if (value >= bound if self.sense == "≥" else value <= bound) else "missed"

    def cells(self) -> tuple[str, ...]:
        return (
            self.label,
            self._show(self.ours),
            f"{self.theirs.name}: {self._show(self.theirs)}",
            "" if self.ratio is None else times(self.ratio, 2),
            "" if self.factor is None else f"{self.sense} {times(self.factor)}",
            self.verdict,
        )

    def _show(self, figure: Figure) -> str:
        text = f"{figure.value:,.{0 if figure.value >= 100 else 1}f} {self.unit}"
        if not figure.cpu:
            return text
        cpu = f"{figure.cpu * 1e6:,.0f} µs" if figure.cpu < 0.1 else f"{figure.cpu:.2f} s"
        return f"{text} ({cpu})"


HEADINGS = ("Measure", "exeat (CPU a request)", "Beside", "Ratio", "Target", "Result")


def times(ratio: float, places: int | None = None) -> str:
    number = f"{ratio:g}" if places is None else f"{ratio:.{places}f}"
    return f"{number}\N{MULTIPLICATION SIGN}"
