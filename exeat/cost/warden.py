"""Watches one sandbox: charges what it uses, and stops it when its budget or its time is up."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

from broker.chains import Chain
from exeat.cost.cgroups import Cgroup
from exeat.cost.processes import ProcessGauge, ProcessTable, has_proc
from exeat.profiles import Prices
from exeat.runtimes.base import Limits, Sandbox
from policies.budgets import SCALE, caps_compute
from policies.errors import Code, ExeatError, Refusal
from policies.units import format_duration

if TYPE_CHECKING:
    from broker.interface import Broker, Tab
    from sidecar.caller import Caller

INTERVAL = 0.5  # seconds between readings
PATIENCE = 5.0  # seconds for which a sandbox under a cap may run without being charged
OUT_OF_BUDGET, OUT_OF_TIME = 123, 124  # exit codes; the second is timeout(1)'s


class Stop(NamedTuple):
    cause: str  # for the journal
    message: str
    exit_code: int


class Warden:
    """Make it before the sandbox, and close it after."""

    def __init__(
        self,
        chain: Chain,
        limits: Limits,
        ttl: int | None,
        prices: Prices | None,
        parent: "Warden | None" = None,
    ) -> None:
        self._capped = is_capped(chain, prices)
        self._ttl = ttl
        self._prices = prices
        self._parent = parent
        self._table: ProcessTable = parent._table if parent else ProcessTable()
        self._gauge: Cgroup | ProcessGauge
        self._cpu = self._byte_seconds = 0.0
        self._memory = 0
        self.stop: Stop | None = None
        self.last_words: list[str] = []  # for the sandbox's user, once it has ended
        self.cgroup: Cgroup | None = None
        above = parent.cgroup if parent else None
        # Joining a cgroup takes the kernel about 10 ms, so it waits until something depends on it.
        if self._capped or prices or above or limits != Limits():
            self.cgroup = Cgroup.make(limits, above)

    def close(self) -> None:
        if self.cgroup:
            self.cgroup.close()

    def exit_code(self, commands: int) -> int:
        return self.stop.exit_code if self.stop else commands

    def _explain(self) -> list[str]:
        lines = [f"the sandbox was stopped: {self.stop.message}"] if self.stop else []
        if self.cgroup and self.cgroup.killed_for_memory():
            lines.append("a process was killed for want of memory; see the profile's `memory`")
        if self.cgroup and self.cgroup.ran_out_of_processes():
            lines.append("a process or thread could not start; see the profile's `processes`")
        return lines

    @asynccontextmanager
    async def watching(
        self, sandbox: Sandbox, caller: "Caller", broker: "Broker"
    ) -> AsyncIterator[None]:
        """Around the command's life. Raises `Refusal` before it if the budget is spent."""
        tab = broker.tab(caller.chain)
        if self.cgroup and self._parent:  # a sibling starts in the first sandbox's cgroup
            await asyncio.to_thread(self._adopt, self.cgroup, sandbox.pid)
        exact = self.cgroup if self.cgroup and self.cgroup.measures else None
        self._gauge = exact or ProcessGauge(sandbox.pid, self._table)
        started = self._read_at = time.monotonic()
        chores: list[asyncio.Task[None]] = []
        try:
            if self._capped:
                await tab.charge(self._totals())
            chores.append(asyncio.create_task(self._keep_charging(sandbox, tab)))
            if self._ttl:
                chores.append(asyncio.create_task(self._expire(sandbox, self._ttl)))
            yield
        except BaseException:
            # Cut short, its processes still run, so none has been waited for and counted yet.
            if chores and not exact:
                self._table.tree(sandbox.pid, fresh=0)
                self._count(*self._gauge.read())
            raise
        finally:
            for chore in chores:
                chore.cancel()
            if chores:
                with suppress(OSError):
                    self._count(self._gauge.final_cpu(), self._memory)
            self.last_words = self._explain()
            ending = {
                "seconds": round(time.monotonic() - started, 3),
                "measured_by": self._gauge.method,
                "stopped": self.stop and self.stop.cause,
            }
            context = caller.standing.context
            await asyncio.shield(tab.close(self._totals(), context, ending))

    def _adopt(self, cgroup: Cgroup, root: int) -> None:
        cgroup.adopt([root])
        cgroup.adopt(process.pid for process in self._table.tree(root, fresh=0)[1:])

    async def _expire(self, sandbox: Sandbox, ttl: int) -> None:
        await asyncio.sleep(ttl)
        message = f"its ttl of {format_duration(ttl)} has ended; a profile can set a longer one"
        self._halt(sandbox, Stop("ttl", message, OUT_OF_TIME))

    async def _keep_charging(self, sandbox: Sandbox, tab: "Tab") -> None:
        charged_at = time.monotonic()
        while not self.stop:
            await asyncio.sleep(INTERVAL)
            try:
                async with asyncio.timeout(PATIENCE):
                    self._count(*await asyncio.to_thread(self._gauge.read))
                    await tab.charge(self._totals())
                charged_at = time.monotonic()
            except Exception as error:  # whatever it was, a cap is no longer being kept
                if isinstance(error, Refusal) and error.code is Code.BUDGET_SPENT:
                    message = f"{error.reason}; {error.hint}"
                    self._halt(sandbox, Stop(error.code.value, message, OUT_OF_BUDGET))
                elif self._capped and time.monotonic() - charged_at >= PATIENCE:
                    message = f"its use can't be charged: {str(error) or 'the ledger hangs'}"
                    self._halt(sandbox, Stop(Code.LEDGER_FAILED.value, message, OUT_OF_BUDGET))

    def _halt(self, sandbox: Sandbox, stop: Stop) -> None:
        self.stop = self.stop or stop
        sandbox.stop()

    def _count(self, cpu: float, memory: int) -> None:
        now = time.monotonic()
        self._byte_seconds += memory * (now - self._read_at)
        self._cpu, self._memory, self._read_at = max(self._cpu, cpu), memory, now

    def _totals(self) -> dict[str, int]:
        return totals(self._cpu, self._byte_seconds, self._prices)


def is_capped(chain: Chain, prices: Prices | None) -> bool:
    """Whether it has a cap on CPU time, memory or cost. Raises if that can't be kept."""
    budgets = [link.grant.budget for link in chain.links if link.grant.budget]
    if prices is None and any(budget.cost is not None for budget in budgets):
        raise ExeatError(
            f"{chain.path} has a budget for cost, and the configuration has no prices",
            "add prices: {cpu_second: 0.00002, memory_hour: 0.005}, with your own figures",
        )
    capped = caps_compute(budgets)
    if capped and not has_proc():
        reason = f"{chain.path} has a budget for CPU or memory, which only Linux can measure"
        raise ExeatError(reason, "run it on Linux, or take that cap out")
    return capped


def totals(cpu: float, byte_seconds: float, prices: Prices | None) -> dict[str, int]:
    hours = byte_seconds / 1e9 / 3600
    cost = cpu * prices.cpu_second + hours * prices.memory_hour if prices else 0
    amounts = {"cpu_seconds": cpu, "memory_hours": hours, "cost": cost}
    return {meter: math.ceil(amount * SCALE) for meter, amount in amounts.items()}
