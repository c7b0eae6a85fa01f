"""Many agents through one gateway: on a broker with Redis and PostgreSQL, and on the embedded one.

Each agent has its own credential, account and connection, with TLS inside TLS. Every reply is
checked, and so is the number of records. It exits 1 if a check fails, but not for a miss.
"""

import argparse
import os
import signal
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from statistics import median

from bench import report
from bench.crowd import Crowd
from bench.errors import BenchError
from bench.gateways import Served, embedded, joined
from bench.lab import Lab
from bench.results import HEADINGS, Figure, Row

TARGET = 0.9
CATCH_UP = 120  # seconds for the log to hold every record


@dataclass(frozen=True, slots=True)
class Round:
    rate: float
    lag: float
    """Seconds from the last reply until the log held every record."""
    cpu: dict[str, float]
    """Each server's, in seconds for each request, that wait included."""


def measure(lab: Lab, stack: ExitStack, agents: int, requests: int, workers: int) -> None:
    both = [start(lab, stack, workers) for start in (joined, embedded)]
    crowds, memory = [], []
    for served in both:
        crowd = stack.enter_context(closing(Crowd(lab.origin, served.port)))
        # The first few bear what a worker loads once.
        crowd.enter([served.issue(f"first-{number}") for number in range(4 * workers)])
        _round(served, crowd, 20)
        crowd.leave()
        issued = [served.issue(f"agent-{number}") for number in range(agents)]
        before = served.gateway.resident_bytes()
        crowd.enter(issued)
        _round(served, crowd, 20)
        memory.append((served.gateway.resident_bytes() - before) / agents / 1000)
        crowds.append(crowd)

    each = max(1, requests // agents)
    runs = lab.interleave([partial(_round, *pair, each) for pair in zip(both, crowds, strict=True)])
    rates = [
        Figure(served.name, median(r.rate for r in its), median(r.cpu["gateway"] for r in its))
        for served, its in zip(both, runs, strict=True)
    ]
    sizes = [Figure(served.name, size) for served, size in zip(both, memory, strict=True)]
    totals = [Figure(served.name, served.gateway.resident_bytes() / 1e6) for served in both]
    for row in (
        Row(f"{agents} agents, remote broker", "req/s", rates[0], rates[1], "≥", TARGET),
        Row("Memory for each agent", "kB", sizes[0], sizes[1], "≤", None),
        Row("Memory of the whole gateway", "MB", totals[0], totals[1], "≤", None),
    ):
        print(report.line(row.cells()))
    print(f"\nCPU in a round of {each * agents:,} requests on the remote broker:")
    for name in both[0].servers:
        cpu = median(run.cpu[name] for run in runs[0])
        print(f"  {name:12}{cpu * each * agents:7.2f} s{cpu * 1e6:7.0f} µs a request")
    print(f"Its log was whole {median(run.lag for run in runs[0]):.1f} s after the last reply.")


def _round(served: Served, crowd: Crowd, each: int) -> Round:
    count = each * len(crowd)
    wanted = served.records() + 2 * count  # a decision and an outcome
    before = {name: server.cpu_seconds() for name, server in served.servers.items()}
    try:
        seconds = crowd.ask(each)
    except BenchError as error:
        raise BenchError(f"{served.name}: {error}\n{served.gateway.log()}") from None
    ended = time.perf_counter()
    while (missing := wanted - served.records()) > 0:
        if time.perf_counter() - ended > CATCH_UP:
            raise BenchError(f"{served.name}: {missing} records never reached the log")
        time.sleep(0.1)
    lag = time.perf_counter() - ended
    cpu = {name: (it.cpu_seconds() - before[name]) / count for name, it in served.servers.items()}
    return Round(count / seconds, lag, cpu)


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.gateway", description=__doc__)
    for name, default, meaning in (
        ("agents", 200, "each with one connection"),
        ("requests", 100_000, "in a round, among them all"),
        ("rounds", 3, "for each median"),
        ("workers", len(os.sched_getaffinity(0)), "of each gateway"),
    ):
        parser.add_argument(
            f"--{name}", type=int, default=default, metavar="N", help=f"{meaning} ({default})"
        )
    args = parser.parse_args()
    if min(vars(args).values()) < 1:
        parser.error("each number must be 1 or more")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # clean up as for Ctrl-C
    print(f"Rounds: {args.rounds}. Workers: {args.workers}. On {report.machine()}.\n")
    print(report.line(HEADINGS), flush=True)
    try:
        with ExitStack() as stack:
            lab = Lab(stack, args.rounds, quick=False)
            measure(lab, stack, args.agents, args.requests, args.workers)
    except BenchError as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
