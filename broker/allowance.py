"""One process's block of a chain's budget: spent from memory, and renewed off the event loop."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from broker.ledger import UNCAPPED, Granted, Payer, Renewal, Shortfall, hour_of, resets_at
from policies.errors import Code, Refusal
from policies.units import format_size

MIN_BLOCK = 256 * 1024
MAX_BLOCK = 64 * 1024 * 1024  # the most that a crash forfeits for one agent, beside one chunk
IDLE_TICKS = 4  # an unused block goes back after this many
PATIENCE = 3.0  # seconds to wait for blocks held elsewhere: longer than they take to go idle
RETRY = 0.05


class BlockAllowance:
    """The ledger's ceiling is never below the one here, so a lost reply can't overdraw."""

    def __init__(
        self,
        payer: Payer,
        renew: Callable[[Renewal], Awaitable[Granted]],
        clock: Callable[[], float],
    ) -> None:
        self._left = 0
        self._low = 0  # with less than this left, refill ahead
        self._ceiling = 0
        self._lease = secrets.token_hex(12)
        self._payer = payer
        self._ask_ledger = renew
        self._clock = clock
        self._hour = ""
        self._want = MIN_BLOCK
        self._share = UNCAPPED
        self._agreed: tuple[int, int] | None = (0, 0)  # the ledger's spent and ceiling, if known
        self._reported = self._spent_at_tick = self._idle = 0
        self._closed = False
        self._turn = asyncio.Lock()
        self._refill: asyncio.Task[None] | None = None

    def spend(self, sent: int, received: int) -> bool:
        left = self._left - sent - received
        if left < self._low:
            if left < 0:
                return False
            self._low = 0
            if self._refill is None or self._refill.done():
                self._refill = asyncio.create_task(self._refill_ahead())
        self._left = left
        return True

    def has(self, size: int) -> bool:
        return size <= self._left > 0

    async def spend_waiting(self, sent: int, received: int) -> None:
        while not self.spend(sent, received):
            await self._obtain(need=sent + received, take=sent + received)

    async def require(self, size: int) -> None:
        await self._obtain(need=max(size, 1), take=min(max(size, 1), MIN_BLOCK))

    def tick(self) -> bool:
        """Fit the block to the recent rate. Returns whether there is something to `report`."""
        if not self._left and self._agreed == (self._ceiling, self._ceiling):
            return False
        recent, self._spent_at_tick = self._spent - self._spent_at_tick, self._spent
        self._idle = 0 if recent else self._idle + 1
        self._want = min(max(4 * recent, self._want // 2, MIN_BLOCK), MAX_BLOCK)
        over = self._idle >= IDLE_TICKS or self._hour != hour_of(self._clock())
        self._keep(0 if over else min(self._want, self._share))
        return self._agreed != (self._spent, self._ceiling)

    async def report(self) -> None:
        async with self._turn:
            await self._renew()

    async def close(self) -> None:
        """Settle exactly. Nothing can be spent afterwards."""
        self._closed = True
        async with self._turn:
            self._keep(0)
            if self._hour or self._agreed is None:
                await self._renew(last=True)
        if self._refill:
            await self._refill

    @property
    def _spent(self) -> int:
        return self._ceiling - self._left

    def _keep(self, size: int) -> None:
        if self._left > size:
            self._ceiling -= self._left - size
            self._left = size
            self._low = min(self._low, size // 2)

    async def _obtain(self, need: int, take: int) -> None:
        give_up = time.monotonic() + PATIENCE
        while True:
            async with self._turn:
                if self._closed:
                    raise Refusal(Code.SHUTTING_DOWN, "the sidecar is shutting down")
                if self._left >= need:
                    return
                shortfall = await self._renew(need=need, take=take, want=self._grow())
            if shortfall is None:
                return
            if shortfall.unused < need:
                raise _spent(shortfall, need, self._clock())
            if time.monotonic() >= give_up:
                reason = f"what is left of {shortfall.cap.path}'s budget is reserved elsewhere"
                raise Refusal(Code.BUDGET_RESERVED, reason, "try again shortly", retry_after=1)
            await asyncio.sleep(RETRY)

    async def _refill_ahead(self) -> None:
        with suppress(Refusal):  # whoever empties the block asks again, and is told
            async with self._turn:
                if not self._closed:
                    await self._renew(want=self._grow())

    def _grow(self) -> int:
        if self._left or self._spent > self._reported:
            self._want = min(2 * self._want, MAX_BLOCK)
        return self._want

    async def _renew(
        self, *, need: int = 0, take: int = 0, want: int = 0, last: bool = False
    ) -> Shortfall | None:
        hour = hour_of(self._clock())
        if hour != self._hour:
            self._keep(0)  # a block belongs to the windows in which it was reserved
        spent, self._agreed = self._spent, None
        renewal = Renewal(
            *(self._lease, self._payer, hour, spent, self._ceiling, self._reported),
            need=need,
            take=take,
            want=want,
            last=last,
        )
        granted = await self._ask_ledger(renewal)
        self._left += granted.ceiling - self._ceiling
        self._ceiling, self._share, self._hour = granted.ceiling, granted.share, hour
        self._agreed, self._reported = (spent, granted.ceiling), spent
        if want and not granted.shortfall:
            self._low, self._idle = self._left // 2, 0
        return granted.shortfall


def _spent(shortfall: Shortfall, need: int, now: float) -> Refusal:
    (path, limit, per), unused = shortfall
    budget = f"{format_size(limit or 0)} {'in total' if per == 'total' else f'per {per}'}"
    state = f"has {unused:,} bytes left, and this needs {need:,}" if unused else "is spent"
    resets = resets_at(per, now)
    wait = f"it resets at {resets:%Y-%m-%d %H:%M} UTC" if resets else "it does not reset"
    reason = f"the budget of {path}, {budget}, {state}; {wait}"
    return Refusal(Code.BUDGET_SPENT, reason, f"ask for a larger budget for {path}")
