"""How often each of many askers may do something: a burst, and then a steady rate."""

from collections.abc import Hashable

MAX_ASKERS = 65536  # remembered; the one that has asked least lately is then forgiven


class Credit:
    """One thread at a time may use it."""

    def __init__(self, burst: int, a_second: float) -> None:
        self._burst, self._a_second = burst, a_second
        self._left: dict[Hashable, tuple[float, float]] = {}  # and when

    def take(self, asker: Hashable, now: float) -> bool:
        left, then = self._left.pop(asker, (self._burst, now))
        left = min(self._burst, left + max(0.0, now - then) * self._a_second)
        self._left[asker] = left - (left >= 1), now
        if len(self._left) > MAX_ASKERS:
            del self._left[next(iter(self._left))]
        return left >= 1

    def give_back(self, asker: Hashable) -> None:
        if known := self._left.get(asker):
            self._left[asker] = known[0] + 1, known[1]
