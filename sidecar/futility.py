"""A limit on requests that are allowed but send nothing, as when DNS or the address check fails.

Each is recorded in full and costs no bytes, so without a limit they could fill the disk for free.
"""

from policies.errors import Code, Refusal

BURST = 1000
A_SECOND = 5


class Futility:
    """One caller's leaky bucket."""

    __slots__ = ("_since", "debt")

    def __init__(self) -> None:
        self.debt = self._since = 0.0

    def settle(self, paid: bool) -> None:
        """A request that was paid for makes up for one that was not."""
        self.debt = max(0.0, self.debt - 1) if paid else self.debt + 1

    def check(self, now: float) -> None:
        self.debt = max(0.0, self.debt - max(0.0, now - self._since) * A_SECOND)
        self._since = now
        if self.debt >= BURST:
            raise Refusal(
                Code.RATE_LIMITED,
                "too many of this agent's requests have ended before they reached an upstream",
                "stop retrying the ones that fail",
                retry_after=1,
            )
