"""What sandboxes cost a broker, Redis and PostgreSQL, and what 10,000 would. Prints Markdown.

The sidecars are real, and share this process. Every reply is checked.
"""

import argparse
import asyncio
import os
import signal
import sys
from collections.abc import Awaitable, Iterable, Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from statistics import median

import uvloop

from bench import report
from bench.errors import BenchError
from bench.lab import Lab
from bench.metered import Agent, Metered, Reading

SERVERS = ("broker", "Redis", "PostgreSQL")
IDLE = 30  # seconds: the longest interval at which an idle sidecar calls
SANDBOXES = 10_000
BUSY = 2_000  # of them, at one request a second
LIFE = 3600  # seconds
DAY = 86_400


@dataclass(frozen=True, slots=True)
class Costs:
    """All but `replica` are net of it. A rate is for one second."""

    replica: Reading
    bind: Reading
    request: Reading
    start: Reading
    idle: Reading
    busy: Reading
    busy_sharing: Reading
    replica_memory: float
    revocations: list[float]


async def measure(fleet: Metered, count: int, requests: int, idle: int) -> Costs:
    replica: Reading = {}

    async def cost(work: Awaitable[object], of: int, rate: bool = False) -> Reading:
        before = fleet.read()
        await work
        spent = {name: value - before[name] for name, value in fleet.read().items()}
        seconds = spent["time"]
        net = spent | {name: spent[name] - seconds * replica.get(name, 0) for name in SERVERS}
        return {name: max(0, value) / of / (seconds if rate else 1) for name, value in net.items()}

    async def working(agents: Sequence[Agent]) -> Reading:
        """Out of step with each other, and measured once all are under way."""
        seconds = max(1, idle // 6)
        each = (agent.ask(seconds + 1, 1, n / len(agents)) for n, agent in enumerate(agents))
        asking = asyncio.gather(*each)
        await asyncio.sleep(1)
        spent = await cost(asyncio.sleep(seconds), len(agents), rate=True)
        await asking
        return spent

    async def flood(agents: Sequence[Agent]) -> None:
        await asyncio.gather(*(agent.ask(requests // count) for agent in agents))
        await fleet.settled()

    async def bind_all(name: str, shared: bool) -> None:
        for number in range(count):
            its = station if shared else await fleet.station(stack)
            agents.append(await fleet.bind(its, f"{name}-{number}"))

    async with AsyncExitStack() as stack:
        station = await fleet.station(stack)
        await (await fleet.bind(station, "first")).ask(10)  # bears what the broker loads once
        await fleet.settled()
        replica = await cost(asyncio.sleep(idle / 6), 1, rate=True)
        memory, agents = fleet.read()["broker memory"], list[Agent]()
        bind = await cost(bind_all("sharing", shared=True), count)
        busy_sharing = await working(agents)
        await fleet.settled()
        request = await cost(flood(agents), requests // count * count)
        revocations = [await fleet.revoke(agent) for agent in agents[:20]]
    async with AsyncExitStack() as stack:
        agents.clear()
        start = await cost(bind_all("alone", shared=False), count)
        resting = await cost(asyncio.sleep(idle), count, rate=True)
        busy = await working(agents)
    return Costs(replica, bind, request, start, resting, busy, busy_sharing, memory, revocations)


def show(costs: Costs) -> None:
    def cpu(reading: Reading) -> list[str]:
        return [f"{1000 * reading[name]:.3f}" for name in SERVERS]

    _table(
        ("CPU, in ms", "Broker", "Redis", "PostgreSQL"),
        ("A replica with one idle sidecar, each second", *cpu(costs.replica)),
        ("Starting a sidecar, with its bind", *cpu(costs.start)),
        ("An idle sidecar, each second", *cpu(costs.idle)),
        ("A sidecar at one request a second, each second", *cpu(costs.busy)),
        ("A bind in a shared process", *cpu(costs.bind)),
        ("An agent there at one request a second, each second", *cpu(costs.busy_sharing)),
        ("A request at full speed: shipped, signed and indexed", *cpu(costs.request)),
    )
    _table(
        ("Bytes", "Broker's memory", "Redis's memory", "PostgreSQL's tables", "Write-ahead log"),
        ("A sidecar, with its bind", *_sizes(costs.start, "broker memory", "Redis memory")),
        ("A bind in a shared process", *_sizes(costs.bind, "broker memory", "Redis memory")),
        ("A request, before compression", "", "", *_sizes(costs.request)),
    )
    times = [1000 * each for each in costs.revocations]
    print(
        f"An idle replica takes {_size(costs.replica_memory)}. From a revocation's call to the end",
        f"of an open stream: {median(times):.0f} ms at the median of {len(times)},",
        f"and {max(times):.0f} ms at most.\n",
    )
    alone = _fleet(costs, costs.start, costs.idle, costs.busy)
    # An idle agent of a shared process is taken to cost as much as a busy one: an upper bound.
    shared = _fleet(costs, costs.bind, costs.busy_sharing, costs.busy_sharing)
    _table(
        (f"{SANDBOXES:,} sandboxes", "A sidecar each", "Shared processes, at most"),
        *((name, alone[name], shared[name]) for name in alone),
    )


def _fleet(costs: Costs, start: Reading, idle: Reading, busy: Reading) -> dict[str, str]:
    starts = SANDBOXES / LIFE

    def each_second(name: str) -> float:
        return (SANDBOXES - BUSY) * idle[name] + BUSY * busy[name] + starts * start[name]

    stored = BUSY * costs.request["stored"] + starts * start["stored"]
    return {f"Cores, {name}": f"{each_second(name):.2f}" for name in SERVERS} | {
        "Memory over all replicas, beyond their own": _size(SANDBOXES * start["broker memory"]),
        "Redis's memory": _size(SANDBOXES * start["Redis memory"]),
        "PostgreSQL's growth in a day": _size(DAY * stored),
        "Write-ahead log in a second": _size(each_second("WAL")),
    }


def _sizes(reading: Reading, *memories: str) -> Iterable[str]:
    return (_size(reading[name]) for name in (*memories, "stored", "WAL"))


def _size(amount: float) -> str:
    power = min(4, (len(f"{amount:.0f}") - 1) // 3)
    return f"{amount / 1000**power:.1f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _table(heading: Sequence[str], *rows: Sequence[str]) -> None:
    lines = [f"| {' | '.join(row)} |" for row in (heading, *rows)]
    print(lines[0], "|---" * len(heading) + "|", *lines[1:], "", sep="\n")


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.sizing", description=__doc__)
    for name, default, meaning in (
        ("sidecars", 50, "and as many agents in one shared process"),
        ("requests", 20_000, "at full speed"),
        ("idle", IDLE, "seconds for which idle sidecars are watched"),
    ):
        parser.add_argument(
            f"--{name}", type=int, default=default, metavar="N", help=f"{meaning} ({default})"
        )
    args = parser.parse_args()
    if min(vars(args).values()) < 1 or args.requests < args.sidecars:
        parser.error("each number must be 1 or more, with a request for each sidecar")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # clean up as for Ctrl-C
    try:
        with ExitStack() as stack:
            lab = Lab(stack, 1, quick=False)
            os.environ["EXEAT_HOME"] = str(lab.folder())
            costs = uvloop.run(
                measure(Metered(lab, stack), args.sidecars, args.requests, args.idle)
            )
    except BenchError as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    print(f"With {args.sidecars} sidecars, on {report.machine().partition(', Squid')[0]}.\n")
    show(costs)
    return 0


if __name__ == "__main__":
    sys.exit(main())
