"""Measures what `docs/stores.md` reports. Run it as `python -m tests.broker.stores.costs`."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from broker.leases import Claim, Renewal, hour_of
from broker.stores.config import StoresConfig
from broker.stores.opening import open_stores
from tests.support.claims import join, payer
from tests.support.stores import StoreServers

BLOCKS = {"bytes": 2**18, "bytes_sent": 2**18, "requests": 16}


class Sandboxes:
    """Each has an account below one root, and a lease on three meters."""

    def __init__(self, stores):
        self.stores, self.writer, self.payers, self.spent = stores, join(stores), [], []

    def grow(self, count):
        for start in range(len(self.payers), count, 200):
            self.payers += [payer(f"lead/TASK-{n}", bytes="1TB") for n in range(start, start + 200)]
            self.spent += [0] * 200
            self.renew(range(start, start + 200))

    def renew(self, numbers):
        batch, hour = [], hour_of(time.time())
        for n in numbers:
            spent, self.spent[n] = self.spent[n], self.spent[n] + 1
            claims = {m: Claim(spent, spent, need=1, want=block) for m, block in BLOCKS.items()}
            batch.append(Renewal(f"{n:024x}", self.payers[n], hour, claims))
        assert not any(each.refusal for each in self.stores.ledger.renew(self.writer, batch))


def median_ms(work, times):
    taken = []
    for _ in range(times):
        start = time.perf_counter()
        work()
        taken.append(time.perf_counter() - start)
    return f"{1000 * statistics.median(taken):.1f} ms"


def speeds(name, boxes, count):
    boxes.grow(count)
    one = median_ms(lambda: boxes.renew([0]), 100)
    batch = median_ms(lambda: boxes.renew(range(200)), 9)
    with ThreadPoolExecutor(32) as pool:
        start = time.perf_counter()
        list(pool.map(lambda n: [boxes.renew([n]) for _ in range(30)], range(32)))
        rate = 32 * 30 / (time.perf_counter() - start)
    print(f"{name}, {count} leases: one {one}, 200 at once {batch}, 32 threads {rate:.0f}/s")


def main():
    with StoreServers(fsync=True) as servers:
        with open_stores(StoresConfig(), servers.folder / "home") as stores:
            boxes = Sandboxes(stores)
            for count in (200, 1000):
                speeds("embedded", boxes, count)
        with open_stores(servers.config, servers.folder / "keys") as stores:
            boxes, redis = Sandboxes(stores), servers.redis.client
            for count in (200, 10_000):
                speeds("fleet", boxes, count)
            held = sum(redis.memory_usage(key, samples=0) for key in redis.scan_iter())
            stored = int(servers.sql("select pg_total_relation_size('ledger_cells')"))
            print(f"a sandbox: Redis {held // count} B, PostgreSQL {stored // count} B")
            sizes = "select kind, avg(pg_column_size(c))::int from ledger_cells c group by 1"
            print("bytes in a row:", *servers.sql(sizes).split())
            before = servers.sql("select pg_current_wal_lsn()")
            for n in range(200):
                boxes.renew([n])
            written = servers.sql(f"select (pg_current_wal_lsn() - '{before}')::int / 200")
            print(f"write-ahead log for a lone renewal: {written} B")
            cold = median_ms(lambda: (redis.flushall(True), boxes.renew([0])), 20)
            print("a renewal after Redis was emptied:", cold)
            beat = median_ms(lambda: stores.writers.heartbeat(boxes.writer, "node"), 100)
            print("a heartbeat:", beat, "a sweep:", median_ms(stores.sweep, 20))
            print("listing all accounts:", median_ms(stores.ledger.accounts, 3))


if __name__ == "__main__":
    main()
