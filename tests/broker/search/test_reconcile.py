"""With the real ledger and journal. `tests/exeat/auditing` does it after real traffic."""

import sqlite3
import time
from contextlib import closing

import pytest

from broker.audit import journal_records
from broker.proof.retention import tidy
from broker.scope import Scope
from broker.search.log import open_log
from broker.search.reconcile import reconcile
from broker.stores.config import StoresConfig
from broker.stores.opening import open_stores
from tests.support.brokers import decide, family, open_broker, other_process, recorder_for
from tests.support.scribe import Scribe


@pytest.fixture
def stores(home):
    with open_stores(StoresConfig(), home) as opened:
        yield opened


@pytest.fixture
def reckon(stores, home):
    def reckonings(scope=None):
        found = reconcile(open_log(stores.archive, home), scope or Scope(), stores.ledger, ())
        assert all(each.agrees for each in found if each.meter == "bytes_sent")
        return {each.agent: each for each in found if each.meter == "bytes"}

    return reckonings


async def spend(broker, chain, received=900, host="api.test"):
    recorder = recorder_for(broker, chain)
    if host == "api.test":
        await broker.allowance(chain).spend_waiting(100, received)
    decision_id = decide(recorder, host=host)
    recorder.outcome(decision_id, status=200, bytes_sent=100, bytes_received=received)
    await broker.flushed()


def edit(home, change, where):
    with closing(sqlite3.connect(home / "ledger.db", isolation_level=None)) as db:
        assert db.execute(f"UPDATE usage SET {change} WHERE meter = 'bytes' AND {where}").rowcount


def crash(home):
    with other_process(home, "spend") as process:
        for _ in range(20):
            assert process.stdout.readline()


async def test_each_account_holds_all_below_it_while_sidecars_run_and_after(home, reckon):
    async with open_broker(home) as broker:
        await spend(broker, family(home, "a"))
        await spend(broker, family(home, "b"), 4900)
        await spend(broker, family(home), host="exeat.internal")
        await broker.allowance(family(home, "a")).spend_waiting(0, 50)  # a download goes on
        await broker.remaining(family(home, "a"))
        live = reckon()
        assert all(each.agrees and each.reserved and not each.margin for each in live.values())
        assert (live["lead/a"].ledger, live["lead/a"].unsettled) == (1050, 50)
        recorder = recorder_for(broker, family(home, "a"))
        recorder.outcome(decide(recorder), status=200, bytes_sent=0, bytes_received=50)
    assert {name: (each.ledger, each.logged, each.agrees) for name, each in reckon().items()} == {
        "lead": (6050, 6050, True),
        "lead/a": (1050, 1050, True),
        "lead/b": (5000, 5000, True),
    }
    assert list(reckon(Scope("acme", frozenset({("local", "lead/b")})))) == ["lead/b"]


@pytest.mark.parametrize(
    ("change", "where", "difference", "uneven"),
    [
        ("used = used - 1", "path = 'lead/a'", -1, 0),
        ("used = used + 7", "path = 'lead/a'", 7, 0),
        ("path = 'gone/' || period", "path = 'lead/a'", -1000, 0),
        ("used = 0", "path = 'lead/a' AND length(period) = 10", 0, 2),  # only today's
    ],
)
async def test_an_edited_ledger_is_caught(home, reckon, change, where, difference, uneven):
    async with open_broker(home) as broker:
        await spend(broker, family(home, "a"))
    edit(home, change, where)
    lead, child = reckon()["lead"], reckon()["lead/a"]
    assert (lead.agrees, child.agrees) == (True, False)
    assert (child.difference, len(child.uneven)) == (difference, uneven)


@pytest.mark.slow
async def test_a_crash_is_accounted_for_to_the_byte_until_it_is_pruned(home, stores, reckon):
    crash(home)
    assert reckon()["lead"].agrees  # nobody has forfeited its blocks yet
    async with open_broker(home) as broker:
        await spend(broker, family(home, "a"))
    for forfeit in list(journal_records(home, "forfeit")):  # as a second crash would repeat them
        stores.archive.record("forfeit", {k: v for k, v in forfeit.items() if k != "hash"})
    lead = reckon()["lead"]
    assert (lead.agrees, lead.margin, lead.reserved) == (True, 0, 0)
    assert lead.forfeited > 0
    assert lead.ledger == lead.logged + lead.forfeited + lead.unsettled
    edit(home, "used = used + 1", "path = 'lead'")
    assert reckon()["lead"].difference == 1
    edit(home, "used = used - 1", "path = 'lead'")

    stores.archive.clock = lambda: time.time() + 100
    assert tidy(stores.archive, keep=1, compress_after=None, by="ops").pruned
    pruned = reckon()["lead"]
    assert (pruned.agrees, pruned.logged, pruned.forfeited) == (True, lead.logged, lead.forfeited)
    edit(home, f"used = used + {pruned.margin + 1}", "path = 'lead'")
    assert not reckon()["lead"].agrees


async def test_a_sidecar_cannot_explain_a_difference_away(home, stores, reckon):
    async with open_broker(home) as broker:
        await spend(broker, family(home))
    edit(home, "used = used + 500", "path = 'lead'")
    account = {"issuer": "local", "project": "acme", "agent": "lead", "meter": "bytes"}
    lease = {"lease": "l", "writer": "w", "reported": 0, "forfeited": 500}
    Scribe(stores.archive).write({"type": "forfeit", "time": 1} | account | lease)
    assert reckon()["lead"].difference == 500
