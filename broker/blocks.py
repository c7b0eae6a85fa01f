"""What one process holds of one meter for one chain, and how much it should ask for next."""

from broker.leases import UNCAPPED, Claim, Granted


class Block:
    """The ledger's ceiling is never below the one here, so a lost reply can't overdraw."""

    __slots__ = (
        *("_agreed", "_ceiling", "_largest", "_paced", "_queues", "_recent", "_reported"),
        *("_share", "_smallest", "_spent_at_tick", "_want", "left", "low"),
    )

    def __init__(self, smallest: int, largest: int, *, paced: bool, queues: bool) -> None:
        self._smallest, self._largest = smallest, largest
        self._paced, self._queues = paced, queues
        self.clear()

    def clear(self) -> None:
        """As at the start of a lease."""
        self.left = 0
        self.low = 0  # with less than this left, refill ahead
        self._ceiling = 0
        self._want = self._smallest
        self._share = UNCAPPED
        self._agreed: tuple[int, int] | None = (0, 0)  # the ledger's spent and ceiling, if known
        self._reported = self._spent_at_tick = self._recent = 0

    @property
    def due(self) -> bool:
        """Whether the ledger has something to learn."""
        return self._agreed != (self._spent, self._ceiling)

    def tick(self) -> bool:
        """Shrink to fit the recent rate. Returns whether any was spent since the last tick."""
        self._recent, self._spent_at_tick = self._spent - self._spent_at_tick, self._spent
        self._want = min(max(4 * self._recent, self._want // 2, self._smallest), self._largest)
        self.keep(min(self._recent if self._paced else self._want, self._share))
        return self._recent > 0

    def keep(self, size: int) -> None:
        if self.left > size:
            self._ceiling -= self.left - size
            self.left = size
            self.low = min(self.low, size // 2)

    def claim(self, need: int, *, at_once: bool, refill: bool) -> Claim:
        """`need` is about to be spent whole if `at_once`, and otherwise only has to be there."""
        self._agreed = None
        take = need if at_once else 0 if self._paced else min(need, self._smallest)
        want = self._wish() if refill else 0
        return Claim(self._spent, self._ceiling, self._reported, need, take, want, self._queues)

    def accept(self, claim: Claim, granted: Granted) -> None:
        self.left += granted.ceiling - self._ceiling
        self._ceiling, self._share = granted.ceiling, granted.share
        self._agreed, self._reported = (claim.spent, granted.ceiling), claim.spent
        if granted.ceiling > claim.ceiling:
            self.low = (self.left + 1) // 2

    @property
    def _spent(self) -> int:
        return self._ceiling - self.left

    def _wish(self) -> int:
        if self._paced:  # what lies idle here slows others down, so ask only for the next moment
            return min((self._recent + self._spent - self._spent_at_tick) // 4, self._largest)
        if self._spent > self._reported and self.left <= self._want // 2:
            self._want = min(2 * self._want, self._largest)
        return self._want
