"""A fleet's stores while real servers die, forget and go back in time."""

import itertools
import os
import queue
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest

from broker.leases import Claim, Payer, Renewal, hour_of
from broker.ledger import Ledger
from broker.stores import postgres
from broker.stores.config import StoresConfig
from broker.stores.errors import Unavailable
from broker.stores.fleet import redis as redis_module
from broker.stores.fleet.cells import Cells
from broker.stores.fleet.stamps import Hashes
from policies.budgets import Budget
from policies.errors import ExeatError
from tests.support.ca import Ca
from tests.support.claims import ask, case, join, pass_time, payer, standing
from tests.support.programs import wait_until
from tests.support.redis import PASSWORD, RedisServer

pytestmark = pytest.mark.slow


def lose(redis, how):
    if how != "rolled back":
        redis.flush()
    if how != "flushed":
        redis.kill()
        redis.start()


@pytest.mark.parametrize("how", ["flushed", "restarted empty", "rolled back"])
def test_a_redis_that_lost_data_opens_nothing(fleet, servers, how):
    writer = join(fleet)
    ask(fleet, writer)
    fleet.approvals.file(case(writer), 5)
    fleet.approvals.approve(case(writer).id, by="ops", seconds=600)
    assert fleet.revocations.current()[1] == []
    servers.redis.save()
    fleet.approvals.deny(case(writer).id, by="ops")
    fleet.revocations.revoke("acme", "other", by="ops")
    fleet.ledger.top_up(fleet.ledger.accounts()[0], {"bytes": 1000}, by="ops")
    ask(fleet, writer, spent=1000, take=7000, want=0)
    lose(servers.redis, how)
    wait_until(fleet.healthy, "the stores")
    assert fleet.ledger.balances(payer(bytes=8000))[0].left == 8000
    assert ask(fleet, writer, "two", take=9000).ceiling == 1000
    assert ask(fleet, writer, spent=8000).ceiling == 8000  # no old cell hides under the new stamp
    assert [each.subject for each in fleet.revocations.current()[1]] == ["other"]
    assert fleet.approvals.file(case(writer, 2), 5) is None


def test_redis_serves_the_figures_while_its_stamp_is_good(fleet, servers):
    writer = join(fleet)
    ask(fleet, writer)
    servers.sql("delete from ledger_cells")
    assert ask(fleet, writer, "two").ceiling == 875


def test_a_grant_whose_commit_failed_is_not_given_or_kept(fleet, servers, monkeypatch):
    def save_and_die(cells, turns, save=Cells.save):
        save(cells, turns)
        servers.sql(f"select pg_terminate_backend({cells._db.info.backend_pid}, 10000)")

    writer = join(fleet)
    ask(fleet, writer)
    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(Cells, "save", save_and_die)
        ask(fleet, writer, "two", take=7000)
    assert ask(fleet, writer, "three").ceiling == 875


def test_a_replica_that_wakes_after_losing_its_turn_undoes_nothing(servers, opened, monkeypatch):
    def write_late(hashes, changes):
        monkeypatch.undo()
        servers.sql(
            "select pg_terminate_backend(pid, 10000) from pg_stat_activity"
            " where state = 'idle in transaction' and backend_xid is not null"
        )
        assert ask(other, writer, "two", take=8000).ceiling == 7000
        hashes.write(changes)

    sleeper, other = opened(servers.config), opened(servers.config)
    writer = join(other)
    ask(other, writer)
    monkeypatch.setattr(Hashes, "write", write_late)
    with pytest.raises(Unavailable):
        ask(sleeper, writer, want=0, last=True)
    assert ask(sleeper, writer, "three", take=1).ceiling == 0
    assert standing(other) == (0, 8000)


def test_a_lease_granted_as_its_writer_ends_is_still_forfeited(servers, opened, monkeypatch):
    def end():
        other.writers.leave(writer, "node")
        other.sweep()

    def save_late(cells, turns, save=Cells.save):
        monkeypatch.undo()
        ending.append(pool.submit(end))
        waits = "select 1 from pg_stat_activity where wait_event_type = 'Lock'"
        wait_until(lambda: ending[0].done() or servers.sql(waits), "the other replica")
        save(cells, turns)

    fleet, other, ending = opened(servers.config), opened(servers.config), []
    writer = join(fleet)
    with ThreadPoolExecutor() as pool:
        monkeypatch.setattr(Cells, "save", save_late)
        ask(fleet, writer)
    ending[0].result()
    assert standing(fleet) == (1000, 0)


@pytest.mark.parametrize("name", ["redis", "postgres"])
def test_an_outage_refuses_forfeits_nobody_and_heals(fleet, servers, clock, name, monkeypatch):
    monkeypatch.setattr(fleet.postgres._pool, "timeout", 0.1)
    server, writer, heard = getattr(servers, name), join(fleet, ttl=3), queue.Queue()
    fleet.events.subscribe("news", heard.put)
    ask(fleet, writer)
    fleet.sweep()
    server.kill()
    assert not fleet.healthy()
    for work in (lambda: ask(fleet, writer), fleet.approvals.cases, fleet.sweep, fleet.sweep):
        clock.now += 4
        with pytest.raises(Unavailable) as refused:
            work()
        assert refused.value.code.status == 503
        assert "127.0.0.1" not in str(refused.value)
    if name == "redis":
        assert fleet.revocations.revoke("acme", "other", by="ops")
        assert len(fleet.revocations.current()[1]) == 1
    monkeypatch.undo()
    server.start()
    wait_until(fleet.healthy, "the stores")
    assert pass_time(fleet, clock, 2) == []
    assert ask(fleet, writer, "two").ceiling == 875
    wait_until(lambda: fleet.events.publish("news", {}) or heard.qsize(), "events")


@contextmanager
def frozen(*pids):
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def test_a_postgres_that_freezes_at_the_commit_lets_its_callers_go(fleet, monkeypatch):
    def save_and_freeze(cells, turns, save=Cells.save):
        save(cells, turns)
        cells._db.patience = 0.1
        thaw.enter_context(frozen(cells._db.info.backend_pid))

    writer = join(fleet)
    with ThreadPoolExecutor() as pool, ExitStack() as thaw, monkeypatch.context() as patch:
        patch.setattr(Cells, "save", save_and_freeze)
        with pytest.raises(Unavailable, match="no answer within"):
            pool.submit(ask, fleet, writer, take=7000, want=0).result(30)
    # Once thawed it may commit what nobody was told of. That is held, and never given twice.
    granted = ask(fleet, writer, "two", take=8000).ceiling
    assert (granted in (1000, 8000), standing(fleet)) == (True, (0, 8000))


def test_patience_with_postgres_is_one_callers_own(fleet, monkeypatch):
    monkeypatch.setattr(postgres, "SILENT_SECONDS", 0.01)
    with fleet.postgres.connection() as db:
        db.patience = 30
        db.execute("SELECT pg_sleep(0.25)")
    with pytest.raises(Unavailable, match="no answer"), fleet.postgres.transaction() as db:
        db.execute("SELECT pg_sleep(10)")


def test_a_frozen_redis_lets_its_callers_and_its_listener_go(servers, opened, monkeypatch):
    fleet, heard = opened(servers.config), queue.Queue()
    writer, first = join(fleet), fleet.events._subscription
    fleet.events.subscribe("news", heard.put)
    with frozen(servers.redis.process.pid):
        monkeypatch.setattr(redis_module, "TIMEOUT", 0.2)
        with pytest.raises(Unavailable, match="no answer"):
            ask(fleet, writer)
        wait_until(lambda: fleet.events._subscription is not first, "it to listen elsewhere")
        monkeypatch.undo()
    wait_until(lambda: fleet.events.publish("news", {}) or heard.qsize(), "events")
    assert ask(fleet, writer).ceiling == 1000


def test_racing_replicas_never_overdraw_whatever_befalls_the_servers(servers, opened):
    limit, calm, totals = 200_000, threading.Event(), [0] * 8
    give_up = time.monotonic() + 90
    replicas = [opened(servers.config) for _ in range(3)]

    def spend(n, writer):
        """Spends all that it is given, in small blocks until the faults are over."""
        mine = payer(f"lead/a{n}", bytes=limit)
        for serial in itertools.count(1):
            assert time.monotonic() < give_up, "the budget is neither spent nor free"
            take = 5000 if calm.is_set() else 1
            with suppress(Unavailable):
                claim = {"spent": totals[n], "take": take, "want": 0, "serial": serial}
                granted = ask(random.choice(replicas), writer, f"l{n}", mine, **claim)
                totals[n] = granted.ceiling
                if granted.obstacle and not granted.obstacle.unused:
                    return
                continue
            calm.wait(0.02)

    def progress():
        before = sum(totals)
        wait_until(lambda: sum(totals) > before + 20, "more grants")

    with ThreadPoolExecutor(8) as pool:
        racers = [pool.submit(spend, n, join(replicas[0])) for n in range(8)]
        try:
            for how in ("rolled back", "flushed", "restarted empty", "rolled back"):
                progress()
                servers.redis.save()
                progress()
                lose(servers.redis, how)
            servers.postgres.kill()
            servers.postgres.start()
            progress()
        finally:
            calm.set()
    assert [racer.result() for racer in racers] == [None] * 8
    assert sum(totals) == limit
    assert standing(replicas[0]) == (limit, 0)


def test_sentinels_fail_over_to_a_replica_that_lags(servers, opened):
    with ExitStack() as stack:
        master = stack.enter_context(RedisServer(ca=servers.ca))
        spare = stack.enter_context(
            RedisServer(f"replicaof 127.0.0.1 {master.port}", ca=servers.ca)
        )
        wait_until(lambda: spare.client.info()["master_link_status"] == "up", "the replica")
        watch = [f"monitor main 127.0.0.1 {master.port} 1", f"auth-pass main {PASSWORD}"]
        watch += ["down-after-milliseconds main 1000", "failover-timeout main 3000"]
        lines = [f"sentinel {line}" for line in watch]
        sentinel = stack.enter_context(RedisServer(*lines, ca=servers.ca, sentinel=True))
        wait_until(lambda: sentinel.client.sentinel_slaves("main"), "the Sentinel")
        password = servers.section["redis"]["password"]
        redis = {"sentinels": [sentinel.url], "master": "main", "ca_file": servers.ca.file}
        redis |= {"password": password, "sentinel_password": password}
        fleet = opened(StoresConfig.model_validate(servers.section | {"redis": redis}))
        writer, heard = join(fleet), queue.Queue()
        fleet.events.subscribe("news", heard.put)
        ask(fleet, writer)
        [key] = master.client.keys("*{*")
        wait_until(lambda: spare.client.exists(key), "the first lease to be copied")
        spare.client.config_set("masterauth", "wrong")
        spare.client.client_kill_filter(_type="master")
        ask(fleet, writer, spent=1000, take=6200, want=0)
        assert spare.client.hgetall(key) != master.client.hgetall(key)
        master.kill()
        wait_until(fleet.healthy, "the failover", 90)
        assert spare.client.info()["role"] == "master"
        assert ask(fleet, writer, "two", take=8000).ceiling == 800
        wait_until(lambda: fleet.events.publish("news", {}) or heard.qsize(), "events")
        fleet.close()


def test_random_renewals_get_the_answers_of_the_local_ledger(fleet, servers, clock, tmp_path):
    dice, alerts = random.Random(7), []
    above = {"lead": Budget(bytes=60_000, requests=400, bandwidth="5kB/s", cpu_seconds=0.01)}
    below = [Budget(bytes=6000, per="hour", rate="20/s"), Budget(bytes=30_000, per="total"), None]
    payers = [Payer.under("local", "acme", above | {f"lead/a{n}": b}) for n, b in enumerate(below)]
    writer, leases, seen = join(fleet), {}, set()

    def draw(slot):
        name, hour, held = leases.get(slot) or (f"l{dice.getrandbits(60)}", "", {})
        claims, last = {}, dice.random() < 0.05
        for meter, size in (("bytes", 4000), ("requests", 12)):
            was, given = held.get(meter, (0, 0))
            spent = dice.randint(was, given)
            ceiling = dice.randint(spent, given) if hour == hour_of(clock.now) else spent
            need = dice.choice([0, dice.randint(1, size)])
            asked = need, dice.choice([0, need]), dice.randint(0, size), meter == "bytes"
            claims[meter] = Claim(spent, ceiling, was, *asked)
        cpu = held.get("cpu_seconds", (0, 0))[0] + dice.randint(0, 60)
        claims["cpu_seconds"] = Claim(cpu, cpu, need=dice.randint(0, 1))
        return Renewal(name, payers[slot % 3], hour_of(clock.now), claims, last)

    with closing(Ledger(tmp_path, clock, alerts.append)) as local:
        for _ in range(150):
            clock.now += dice.choice(
                [0, 0, 0.1, 0.3, 1, 20, 1500] + [40_000] * (dice.random() < 0.1)
            )
            if dice.random() < 0.05:
                servers.redis.flush()
            batch = {slot: draw(slot) for slot in dice.sample(range(7), dice.randint(1, 7))}
            answers = fleet.ledger.renew(writer, list(batch.values()))
            for (slot, sent), answer in zip(batch.items(), answers, strict=True):
                alerts.clear()
                assert answer == (local.renew(writer, sent), tuple(alerts), None)
                held = {m: (sent.claims[m].spent, g.ceiling) for m, g in answer.granted.items()}
                leases[slot] = None if sent.last else (sent.lease, sent.hour, held)
                seen |= {type(each).__name__ for each in alerts}
                seen |= {type(each.obstacle).__name__ for each in answer.granted.values()}
        books = fleet.ledger.books(windows=True)
        assert books.leases == sorted(local.leases("1"))
        rows = local.db.execute("SELECT issuer, project, path, meter, used, period FROM usage")
        assert books.totals == sorted(rows)
    assert seen == {"Alert", "Shortfall", "TooFast", "NoneType"}


def test_a_held_body_never_reaches_postgres_and_leaves_redis_with_its_answer(fleet, servers):
    def in_redis():
        client = servers.redis.client
        read = {b"hash": client.hgetall, b"string": client.get}
        return str([read[client.type(key)](key) for key in client.scan_iter()])

    writer = join(fleet)
    fleet.approvals.file(case(writer), 5)
    assert in_redis().count("private") == 2
    fleet.approvals.approve(case(writer).id, by="ops", seconds=60)
    assert "private" not in in_redis()
    logs = (servers.postgres.folder / "data/pg_wal").glob("0*")
    assert not any(b"private=query" in log.read_bytes() for log in logs)


def test_replicas_migrate_once_and_refuse_a_newer_schema(servers, opened):
    with ThreadPoolExecutor() as pool:
        first, *_ = pool.map(opened, [servers.config] * 3)
    steps = ["CREATE TABLE things (n int)", "INSERT INTO things VALUES (1)"]
    first.postgres.migrate("things", steps[:1])
    with pytest.raises(ExeatError, match="cannot make the tables of things"):
        first.postgres.migrate("things", [*steps, "nonsense"])
    for _ in range(2):
        first.postgres.migrate("things", steps)
    assert servers.sql("select count(*) from things") == "1"
    servers.sql("update migrations set version = 99 where component = 'stores'")
    with pytest.raises(ExeatError, match="format version 99"):
        opened(servers.config)


@pytest.mark.parametrize("name", ["redis", "postgres"])
def test_a_wrong_password_is_named_and_not_shown(servers, opened, monkeypatch, name):
    section = servers.section
    section[name]["password"] = "env:STORE_PASSWORD"
    with pytest.raises(ExeatError, match="env:STORE_PASSWORD holds no password"):
        opened(StoresConfig.model_validate(section))
    monkeypatch.setenv("STORE_PASSWORD", "hunter2")
    with pytest.raises(ExeatError, match=f"(?i)cannot connect to {name}.*password") as refused:
        opened(StoresConfig.model_validate(section))
    assert "hunter2" not in str(refused.value)


def test_a_certificate_from_another_authority_is_refused(servers, opened, tmp_path):
    stranger = Ca(tmp_path)
    with RedisServer(ca=stranger) as redis:
        changes = {"redis": {"url": redis.url, "ca_file": servers.ca.file}}
        changes["postgres"] = {"ca_file": stranger.file}
        for name, change in changes.items():
            section = servers.section
            section[name] |= change
            with pytest.raises(ExeatError, match="certificate verify failed"):
                opened(StoresConfig.model_validate(section))
