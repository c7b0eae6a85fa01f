"""Charges a lasting sandbox to the agents that come and go in it.

Each interval's use is divided among those that had a process in it or, if none had, among all. What
is used while no agent is attached is charged to nobody.
"""

import asyncio
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field

from broker.interface import Broker, Tab
from broker.leases import Payer
from exeat.cost.cgroups import Cgroup
from exeat.cost.processes import ProcessGauge, ProcessTable
from exeat.cost.warden import INTERVAL, PATIENCE, is_capped, totals
from exeat.profiles import Prices
from policies.errors import Code, Refusal
from sidecar.caller import Caller

IDLE_INTERVAL = 30  # seconds between readings, while no command has a process


@dataclass(slots=True)
class _Share:
    caller: Caller
    payer: Payer
    tab: Tab
    capped: bool
    cpu: float = 0.0
    byte_seconds: float = 0.0
    opened_at: float = field(default_factory=time.monotonic)
    charged_at: float | None = None
    refusal: Refusal | None = None


class SharedWarden:
    def __init__(
        self,
        broker: Broker,
        prices: Prices | None,
        pid: int,
        cgroup: Cgroup | None,
        table: ProcessTable,
        running: Callable[[], Collection[str | None]],
    ) -> None:
        """`running` gives the agents that have a process now."""
        self._broker, self._prices, self._running = broker, prices, running
        self._pid, self._table = pid, table
        self._gauge = cgroup if cgroup and cgroup.measures else ProcessGauge(pid, table)
        self._shares: dict[str, _Share] = {}
        self._users: set[str | None] = set()  # of the present interval
        self._cpu, self._memory, self._read_at = 0.0, 0, time.monotonic()
        self._turn = asyncio.Lock()

    @property
    def is_exhausted(self) -> bool:
        """Whether there are agents, and none of them can pay."""
        return bool(self._shares) and all(share.refusal for share in self._shares.values())

    async def catch_up(self) -> None:
        """Take an exact reading, so that what follows is told apart from what went before."""
        async with self._turn:
            with suppress(OSError):
                self._count(*await asyncio.to_thread(self._read_afresh))

    async def open(self, agent: str, caller: Caller) -> None:
        if self._users:
            await self.catch_up()
        self._count(self._cpu, self._memory)
        self._shares[agent] = self._new_share(caller)

    def forget(self, agent: str) -> None:
        """For one that could not be attached after all."""
        self._shares.pop(agent, None)

    async def close(self, agent: str, cause: str | None) -> None:
        """Call `catch_up` first."""
        async with self._turn:
            if share := self._shares.pop(agent, None):
                await self._settle(share, cause)

    async def clear(self, agent: str | None) -> None:
        """Before a command. Raises `Refusal` if the agent's budget is spent."""
        share = self._shares.get(agent or "")
        if agent and share and share.capped and (share.refusal or share.charged_at is None):
            async with self._turn:
                share = await self._charge(agent)
            if share.refusal:
                raise share.refusal.with_traceback(None)
        self._users.add(agent)

    async def keep_charging(self, on_refusal: Callable[[str, Refusal], None]) -> None:
        while True:
            await asyncio.sleep(INTERVAL)
            # By the clock, so that all the idle sandboxes share one listing of the processes.
            is_due = time.monotonic() // IDLE_INTERVAL > self._read_at // IDLE_INTERVAL
            if not self._shares or not (self._users or is_due):
                continue
            async with self._turn:
                with suppress(OSError):
                    self._count(*await asyncio.to_thread(self._gauge.read))
                for agent in list(self._shares):
                    if refusal := (await self._charge(agent)).refusal:
                        on_refusal(agent, refusal)

    def _read_afresh(self) -> tuple[float, int]:
        if isinstance(self._gauge, ProcessGauge):
            self._table.tree(self._pid, fresh=0)
        return self._gauge.read()

    def _count(self, cpu: float, memory: int) -> None:
        now, shares = time.monotonic(), self._shares
        payers = (
            [share for agent, share in shares.items() if agent in self._users]
            or [share for share in shares.values() if not share.refusal]
            or list(shares.values())
        )
        for share in payers:
            share.cpu += max(0.0, cpu - self._cpu) / len(payers)
            share.byte_seconds += memory * (now - self._read_at) / len(payers)
        self._cpu, self._memory, self._read_at = max(self._cpu, cpu), memory, now
        self._users = set(self._running())

    def _new_share(self, caller: Caller) -> _Share:
        chain = caller.chain
        capped = is_capped(chain, self._prices)
        return _Share(caller, Payer.of(chain), self._broker.tab(chain), capped)

    async def _charge(self, agent: str) -> _Share:
        share = self._shares[agent]
        try:
            if Payer.of(share.caller.chain) != share.payer:  # a reload has changed its budget
                old, share.capped = share, True  # should the new cap be one that can't be kept
                share = self._shares[agent] = self._new_share(old.caller)
                await self._settle(old, None)
            async with asyncio.timeout(PATIENCE):
                await share.tab.charge(totals(share.cpu, share.byte_seconds, self._prices))
            share.charged_at, share.refusal = time.monotonic(), None
        except Exception as error:  # whatever it was, a cap is no longer being kept
            if isinstance(error, Refusal) and error.code is Code.BUDGET_SPENT:
                share.refusal = error
            elif share.capped and time.monotonic() - (share.charged_at or -PATIENCE) >= PATIENCE:
                reason = f"the sandbox's use can't be charged: {str(error) or 'the ledger hangs'}"
                share.refusal = Refusal(Code.LEDGER_FAILED, reason, "try again shortly")
        return share

    async def _settle(self, share: _Share, cause: str | None) -> None:
        ending = {
            "seconds": round(time.monotonic() - share.opened_at, 3),
            "measured_by": self._gauge.method,
            "stopped": share.refusal.code.value if share.refusal else cause,
        }
        used = totals(share.cpu, share.byte_seconds, self._prices)
        await asyncio.shield(share.tab.close(used, share.caller.standing.context, ending))
