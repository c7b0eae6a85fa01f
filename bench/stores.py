"""What a renewal costs in the stores alone, with no service: see `docs/fleet-operations.md`."""

import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

import psycopg
from redis import Redis

from bench.errors import BenchError
from bench.gateways import _stores
from bench.lab import Lab
from broker.leases import Claim, Payer, Renewal, hour_of
from broker.stores.config import StoresConfig
from broker.stores.opening import Stores, open_stores
from policies.budgets import Budget

BLOCKS = {"bytes": 2**18, "bytes_sent": 2**18, "requests": 16}
ROOT = {"lead": Budget.model_validate({"bytes": "1TB"})}


class Sandboxes:
    """Each has an account below one root, and a lease on three meters."""

    def __init__(self, stores: Stores) -> None:
        self.writer = stores.writers.register("node", 3600).id
        self._stores = stores
        self._payers: list[Payer] = []
        self._spent: list[int] = []

    def grow(self, count: int) -> None:
        for start in range(len(self._payers), count, 200):
            numbers = range(start, start + 200)
            self._payers += [
                Payer.under("local", "acme", ROOT | {f"lead/TASK-{n}": None}) for n in numbers
            ]
            self._spent += [0] * 200
            self.renew(numbers)

    def renew(self, numbers: Iterable[int]) -> None:
        batch, hour = [], hour_of(time.time())
        for n in numbers:
            spent, self._spent[n] = self._spent[n], self._spent[n] + 1
            claims = {m: Claim(spent, spent, need=1, want=block) for m, block in BLOCKS.items()}
            batch.append(Renewal(f"{n:024x}", self._payers[n], hour, claims))
        for answer in self._stores.ledger.renew(self.writer, batch):
            if answer.refusal:
                raise BenchError(f"a renewal was refused: {answer.refusal.reason}")


def median_ms(work: Callable[[], object], times: int) -> str:
    taken = []
    for _ in range(times):
        start = time.perf_counter()
        work()
        taken.append(time.perf_counter() - start)
    return f"{1000 * median(taken):.1f} ms"


def speeds(name: str, boxes: Sandboxes, count: int) -> None:
    def alone(number: int) -> None:
        for _ in range(30):
            boxes.renew([number])

    boxes.grow(count)
    one = median_ms(lambda: boxes.renew([0]), 100)
    batch = median_ms(lambda: boxes.renew(range(200)), 9)
    with ThreadPoolExecutor(32) as pool:
        start = time.perf_counter()
        list(pool.map(alone, range(32)))
        rate = 32 * 30 / (time.perf_counter() - start)
    print(f"| {name} | {count:,} | {one} | {batch} | {rate:,.0f} |", flush=True)


def measure(lab: Lab, stack: ExitStack) -> None:
    boxes = Sandboxes(stack.enter_context(open_stores(StoresConfig(), lab.folder())))
    for count in (200, 1000):
        speeds("Embedded", boxes, count)
    section, _ = _stores(lab, stack)
    stores = stack.enter_context(open_stores(StoresConfig.model_validate(section), lab.folder()))
    boxes = Sandboxes(stores)
    for count in (200, 10_000):
        speeds("Fleet", boxes, count)
    redis = stack.enter_context(Redis.from_url(section["redis"], socket_timeout=10))
    postgres = stack.enter_context(psycopg.connect(section["postgres"], connect_timeout=10))
    [(stored,)] = postgres.execute("SELECT pg_total_relation_size('ledger_cells')").fetchall()
    held = sum(redis.memory_usage(key, samples=0) or 0 for key in redis.scan_iter())
    print(f"A sandbox: Redis {held // count} B, PostgreSQL {stored // count} B")

    def cold() -> None:
        redis.flushall(asynchronous=True)
        boxes.renew([0])

    print("A renewal after Redis was emptied:", median_ms(cold, 20))
    print("A heartbeat:", median_ms(lambda: stores.writers.heartbeat(boxes.writer, "node"), 100))
    print("Listing every account:", median_ms(stores.ledger.accounts, 3))


if __name__ == "__main__":
    try:
        with ExitStack() as stack:
            measure(Lab(stack, 1, quick=False), stack)
    except BenchError as error:
        sys.exit(f"bench: {error}")
