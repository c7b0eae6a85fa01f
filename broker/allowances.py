"""One process's allowances. Each is kept only while somebody holds it, or it holds a lease."""

import asyncio
import logging
from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

from broker.allowance import BlockAllowance, Renew, Reserve
from broker.leases import Payer
from policies.errors import Refusal

log = logging.getLogger(__name__)


class Allowances:
    def __init__(self, clock: Callable[[], float], reserve: Reserve | None = None) -> None:
        self.leasing: set[BlockAllowance] = set()
        self._known = WeakValueDictionary[Hashable, BlockAllowance]()
        self._clock = clock
        self._reserve = reserve

    def get(self, key: Hashable) -> BlockAllowance | None:
        return self._known.get(key)

    def add(self, key: Hashable, payer: Payer, renew: Renew) -> BlockAllowance:
        allowance = BlockAllowance(payer, renew, self._clock, self.leasing, self._reserve)
        self._known[key] = allowance
        return allowance

    def tick(self) -> list[BlockAllowance]:
        """Those that have something to report."""
        return [allowance for allowance in self.leasing if allowance.tick()]

    async def close(self) -> None:
        await asyncio.gather(*map(_close, list(self._known.values())))


async def _close(allowance: BlockAllowance) -> None:
    try:
        await allowance.close()
    except Refusal as refusal:
        log.error("a block of budget is forfeited, because %s", refusal.reason)
