"""One process's blocks of a chain's budget: spent from memory, and renewed off the event loop."""

import asyncio
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from broker.blocks import Block
from broker.leases import Granted, Payer, Renewal, Shortfall, TooFast, hour_of, resets_at
from policies.budgets import format_cap, format_pace
from policies.errors import Code, Refusal

MIN_BLOCK = 256 * 1024
MAX_BLOCK = 64 * 1024 * 1024  # the most that a crash forfeits for one agent, beside one chunk
MIN_REQUESTS, MAX_REQUESTS = 16, 16 * 1024
IDLE_TICKS = 4  # unused blocks go back after this many
PATIENCE = 3.0  # seconds to wait for blocks held elsewhere: longer than they take to go idle
RETRY = 0.05
REST_TICKS = 240  # a lease that is unused for this many is closed

type _Needs = Mapping[Block, int]
type Renew = Callable[[Renewal], Awaitable[Mapping[str, Granted]]]


class Reserve(NamedTuple):
    """What is kept in hand even while idle, by a process whose ledger is far away."""

    bytes: int
    requests: int


class BlockAllowance:
    """Rates are kept by the ledger as it hands out blocks, so spending one reads no clock."""

    def __init__(
        self,
        payer: Payer,
        renew: Renew,
        clock: Callable[[], float],
        leasing: "set[BlockAllowance]",
        reserve: Reserve | None = None,
    ) -> None:
        """It is in `leasing` for as long as the ledger may have a lease of its."""
        size, count = reserve or (MIN_BLOCK, MIN_REQUESTS)
        paced = {cap.meter for cap in payer.caps if cap.pace}
        self.payer = payer
        self._bytes = Block(size, MAX_BLOCK, paced="bytes" in paced, queues=True)
        self._sent = Block(size, MAX_BLOCK, paced=False, queues=True)
        self._requests = Block(count, MAX_REQUESTS, paced="requests" in paced, queues=False)
        self._blocks = {"bytes": self._bytes, "bytes_sent": self._sent, "requests": self._requests}
        self.lease = secrets.token_hex(12)
        self._ask_ledger = renew
        self._clock = clock
        self._leasing = leasing
        self._reserve = reserve
        self._hour = ""
        self._idle = 0
        self._too_fast: tuple[float, TooFast] | None = None  # believed until then
        self._closed = asyncio.Event()
        self._turn = asyncio.Lock()
        self._refill: asyncio.Task[None] | None = None

    def spend(self, sent: int, received: int) -> bool:
        both, out = self._bytes, self._sent
        left, left_out = both.left - sent - received, out.left - sent
        if left < both.low or left_out < out.low:
            if left < 0 or left_out < 0:
                return False
            self._running_low(both if left < both.low else out)
        both.left, out.left = left, left_out
        return True

    def admit(self, size: int) -> bool:
        requests = self._requests
        if not (requests.left and size <= self._bytes.left > 0 and size <= self._sent.left > 0):
            return False
        requests.left -= 1
        if requests.left < requests.low:
            self._running_low(requests)
        return True

    async def spend_waiting(self, sent: int, received: int) -> None:
        while not self.spend(sent, received):
            await self._obtain({self._bytes: sent + received, self._sent: sent}, {})

    async def admit_waiting(self, size: int) -> None:
        size = max(size, 1)
        await self._obtain({self._requests: 1}, {self._bytes: size, self._sent: size})
        self._requests.left -= 1
        if self._requests.left < self._requests.low:
            self._running_low(self._requests)

    def tick(self) -> bool:
        """Fit the blocks to the recent rate. Returns whether there is something to `report`."""
        blocks = self._blocks.values()
        busy = [block.tick() for block in blocks]
        self._idle = 0 if any(busy) else self._idle + 1
        idle = self._idle >= IDLE_TICKS and not self._reserve
        if idle or self._hour != hour_of(self._clock()):
            self.give_back()
        return self._idle >= REST_TICKS or any(block.due for block in blocks)

    def prefetch(self) -> None:
        """So that the first request need not wait."""
        self._refill = asyncio.create_task(self._refill_ahead({self._bytes: 1}))

    async def report(self) -> None:
        """Does nothing while another renewal is under way, which may be waiting for bandwidth."""
        if self._turn.locked():
            return
        if self._idle >= REST_TICKS:
            await self.rest()
        elif any(block.due for block in self._blocks.values()):
            async with self._turn:
                await self._renew({}, {})

    async def rest(self) -> None:
        """Settle, and close the lease. Whoever spends after this opens another."""
        async with self._turn:
            if self not in self._leasing:
                return
            self.give_back()
            # Apart, since a closing report whose reply was lost could not safely be sent again.
            if any(block.due for block in self._blocks.values()):
                await self._renew({}, {})
            try:
                await self._renew({}, {}, last=True)
            finally:
                self.start_over()

    def start_over(self) -> None:
        """Forget the lease and its blocks, as when the ledger has forfeited them."""
        self.lease, self._hour, self._idle = secrets.token_hex(12), "", 0
        for block in self._blocks.values():
            block.clear()
        self._leasing.discard(self)

    async def close(self) -> None:
        """Settle exactly. Nothing can be spent afterwards."""
        self._closed.set()
        async with self._turn:
            self.give_back()
            if self._hour or any(block.due for block in self._blocks.values()):
                await self._renew({}, {}, last=True)
        if self._refill:
            await self._refill

    def give_back(self) -> None:
        for block in self._blocks.values():
            block.keep(0)

    def _running_low(self, block: Block) -> None:
        block.low = 0
        if self._refill is None or self._refill.done():
            self._refill = asyncio.create_task(self._refill_ahead({}))

    async def _refill_ahead(self, later: _Needs) -> None:
        with suppress(Refusal):  # whoever empties the block asks again, and is told
            async with self._turn:
                if not self._closed.is_set():
                    await self._renew({}, later, refill=True)

    async def _obtain(self, now: _Needs, later: _Needs) -> None:
        """Return with `now` in the blocks, once the accounts could also cover `later`."""
        give_up = None
        while True:
            async with self._turn:
                if self._closed.is_set():
                    raise Refusal(Code.SHUTTING_DOWN, "the sidecar is shutting down")
                if _covered(now) and _covered(later):
                    return
                obstacle = self._still_too_fast(now) or await self._renew(now, later, refill=True)
            if isinstance(obstacle, TooFast):
                raise _too_fast(obstacle)
            if obstacle is None:
                if _covered(now):  # other connections may have spent it meanwhile
                    return
                continue
            if obstacle.unused < obstacle.need:
                raise spent(obstacle, self._clock())
            give_up = give_up or time.monotonic() + PATIENCE
            if time.monotonic() >= give_up:
                reason = f"what is left of {obstacle.cap.path}'s budget is reserved elsewhere"
                raise Refusal(Code.BUDGET_RESERVED, reason, "try again shortly", retry_after=1)
            self.give_back()  # or those who wait hold each other up, each with too little
            await asyncio.sleep(RETRY)

    def _still_too_fast(self, now: _Needs) -> TooFast | None:
        """So that a flood of requests is not a flood of transactions."""
        if self._too_fast and now.get(self._requests, 0) > self._requests.left:
            until, answer = self._too_fast
            return answer if time.monotonic() < until else None
        return None

    async def _renew(
        self, now: _Needs, later: _Needs, *, refill: bool = False, last: bool = False
    ) -> Shortfall | TooFast | None:
        hour = hour_of(self._clock())
        if hour != self._hour:
            self.give_back()  # a block belongs to the windows in which it was reserved
        needs = {**now, **later}
        claims = {
            meter: block.claim(needs.get(block, 0), at_once=block in now, refill=refill)
            for meter, block in self._blocks.items()
        }
        lease = self.lease
        self._leasing.add(self)
        granted = await self._ask_ledger(Renewal(lease, self.payer, hour, claims, last))
        if wait := max((each.wait for each in granted.values()), default=0):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closed.wait(), wait)
                raise Refusal(Code.SHUTTING_DOWN, "the sidecar is shutting down")
        if lease != self.lease:  # it has started over meanwhile
            return None
        for meter, block in self._blocks.items():
            block.accept(claims[meter], granted[meter])
        self._hour = hour
        obstacles = [each.obstacle for each in granted.values() if each.obstacle]
        obstacle = min(obstacles, key=_lasting_first, default=None)
        if isinstance(obstacle, TooFast):
            self._too_fast = time.monotonic() + min(obstacle.retry_after, RETRY), obstacle
        elif refill and not obstacle:
            self._idle = 0
        return obstacle


def _covered(needs: _Needs) -> bool:
    return all(block.left >= need for block, need in needs.items())


def _lasting_first(obstacle: Shortfall | TooFast) -> int:
    if isinstance(obstacle, TooFast):
        return 1
    return 0 if obstacle.unused < obstacle.need else 2


def _too_fast(obstacle: TooFast) -> Refusal:
    path, meter, pace, wait = obstacle
    seconds = max(1, math.ceil(wait))
    reason = f"{path} may make {format_pace(meter, pace)}, with all below it, and is at that rate"
    return Refusal(Code.RATE_LIMITED, reason, f"try again in {seconds} s", retry_after=seconds)


def spent(shortfall: Shortfall, now: float) -> Refusal:
    cap, need, unused = shortfall
    budget = format_cap(cap.meter, cap.limit or 0, cap.per)
    state = f"had {unused:,} bytes left when {need:,} were needed" if unused else "is spent"
    resets = resets_at(cap.per, now)
    wait = f"it resets at {resets:%Y-%m-%d %H:%M} UTC" if resets else "it does not reset"
    reason = f"the budget of {cap.path}, {budget}, {state}; {wait}"
    return Refusal(Code.BUDGET_SPENT, reason, f"ask for a larger budget for {cap.path}")
