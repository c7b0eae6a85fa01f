"""Sets of segment numbers, kept as runs so that they stay small."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator


class Ranges:
    def __init__(self) -> None:
        self._firsts: list[int] = []
        self._lasts: list[int] = []

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self._firsts, self._lasts, strict=True)

    def add(self, first: int, last: int) -> None:
        start, stop = bisect_left(self._lasts, first - 1), bisect_right(self._firsts, last + 1)
        self._firsts[start:stop] = [min([first, *self._firsts[start:stop]])]
        self._lasts[start:stop] = [max([last, *self._lasts[start:stop]])]

    def update(self, runs: Iterable[tuple[int, int]]) -> None:
        for first, last in runs:
            self.add(int(first), int(last))

    def without(self, other: "Ranges") -> Iterator[tuple[int, int]]:
        for first, last in self:
            start, stop = bisect_left(other._lasts, first), bisect_right(other._firsts, last)
            for at in range(start, stop):
                if first < other._firsts[at]:
                    yield first, other._firsts[at] - 1
                first = other._lasts[at] + 1
            if first <= last:
                yield first, last


def named(first: int, last: int) -> str:
    return f"segment {first}" + (f" to {last}" if last > first else "")
