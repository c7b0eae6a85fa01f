"""One contract, on the embedded ledger and on a fleet's."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace

import pytest

from broker.allowance import BlockAllowance
from broker.database import open_database
from broker.leases import UNCAPPED
from broker.ledger import MIGRATIONS, Ledger
from broker.scope import Scope
from broker.stores import vetting
from broker.stores.config import StoresConfig
from broker.stores.errors import BadClaim, Lapsed, Unavailable
from broker.writers import Writer
from policies.errors import ExeatError
from tests.support.brokers import agents
from tests.support.claims import LEAD, acts, ask, join, pass_time, payer, renewal, standing


def test_a_renewal_counts_once_however_often_it_comes(stores, replica):
    writer = join(stores)
    assert ask(stores, writer) == ask(replica, writer)
    report = {"spent": 800, "ceiling": 1000}
    assert ask(stores, writer, **report) == ask(replica, writer, **report)
    ask(stores, writer, spent=100, want=0)
    assert standing(stores)[0] == 800
    for each in (stores, replica):
        assert ask(each, writer, "two", want=0, take=50).ceiling == 50
    for each in (stores, replica):
        ask(each, writer, "two", spent=40, need=0, want=0, last=True)
    assert standing(stores) == (840, 0)
    with pytest.raises(BadClaim, match="closed"):
        ask(stores, writer, "two")


def test_a_batch_shares_one_parent_and_one_bad_claim_spoils_no_other(stores):
    batch = [renewal(name, payer(f"lead/{name}", bytes=8000)) for name in "abc"]
    batch.insert(1, renewal("x", spent=-1))
    batch.append(renewal("other", payer("leader", bytes=80)))
    first, bad, *rest = stores.ledger.renew(join(stores), batch)
    assert [each.granted["bytes"].ceiling for each in (first, *rest)] == [1000, 875, 765, 10]
    assert isinstance(bad.refusal, BadClaim)
    assert standing(stores) == (0, 2640)
    with pytest.raises(ExeatError, match="1,001 renewals"):
        stores.ledger.renew(join(stores), [renewal()] * 1001)


def test_a_late_renewal_cannot_free_a_block_that_was_given_since(stores):
    writer = join(stores)
    ask(stores, writer, serial=2)
    with pytest.raises(BadClaim, match="overtaken"):
        ask(stores, writer, serial=1, want=0)
    ask(stores, writer, serial=2, want=0)
    assert standing(stores) == (0, 1000)
    ask(stores, writer, serial=3, want=0)
    assert standing(stores) == (0, 0)


def test_hostile_claims_change_nothing(stores, clock):
    writer = join(stores)
    ask(stores, writer)
    before = stores.ledger.books()
    for claim in [
        {"spent": -5},
        {"take": -1},
        {"want": 2**62},
        {"spent": 2**63, "meter": "cost"},
        {"spent": 0.5},
        {"spent": 10, "ceiling": 5},
        {"reported": 5},
        {"ceiling": 1001},
        {"spent": 1001},
        {"lease": "new", "ceiling": 1},
        {"lease": "a b"},
        {"meter": "gold"},
        {"hour": "2026-03-02T12"},
        {"hour": "2026-03-01T13"},
        {"hour": "2026-03-01T11", "ceiling": 1000},
        {"serial": -1},
        {"payer": payer("lead/a", bytes=8000)},
        {"lease": "new", "payer": payer(project="a\0b")},
    ]:
        with pytest.raises(BadClaim):
            ask(stores, writer, **claim)
    with pytest.raises(BadClaim, match="another's"):
        ask(stores, join(stores), last=True)
    with pytest.raises(Lapsed):
        ask(stores, "0" * 16)
    assert stores.ledger.books() == before


async def test_a_real_allowance_settles_exactly_though_replies_are_lost(stores, clock):
    writer, dice, serials, spent = join(stores), random.Random(3), itertools.count(1), 0

    async def renew(sent):
        [answer] = stores.ledger.renew(writer, [replace(sent, serial=next(serials))])
        assert answer.refusal is None
        if dice.random() < 0.3 and not sent.last:
            raise Unavailable("the network", "the reply was lost")
        return answer.granted

    allowance = BlockAllowance(payer(bytes="1GB", per="total"), renew, clock, set())
    for _ in range(60):
        clock.now += dice.choice([1, 1, 2000])
        with suppress(Unavailable):
            await allowance.spend_waiting(size := dice.randint(1, 300_000), 0)
            spent += size
            if allowance.tick():
                await allowance.report()
    await allowance.close()
    assert standing(stores) == (spent, 0)


def test_large_counts_are_exact_and_never_wrap(stores):
    writer, vast = join(stores), payer(bytes=2**59 + 1)
    ask(stores, writer, "one", vast, take=2**40 - 1, want=0)
    assert ask(stores, writer, "one", vast, spent=2**40 - 1, need=2**64).obstacle
    assert stores.ledger.balances(vast)[0].left == 2**59 - 2**40 + 2
    for lease in "abc":
        ask(stores, writer, lease, vast, "cost", spent=UNCAPPED, want=0)
    assert stores.ledger.balances(vast)[-1].used == UNCAPPED


def test_a_warning_comes_once_and_a_top_up_lasts_for_its_window(stores, replica, clock):
    writer = join(stores)
    ask(stores, writer, take=8000)
    [near] = stores.ledger.renew(writer, [renewal(spent=6400, ceiling=8000)])
    [full] = replica.ledger.renew(writer, [renewal(spent=8000)])
    assert ([alert.used for alert in near.alerts], full.alerts) == ([6400], ())
    assert full.granted["bytes"].obstacle.unused == 0
    [account] = stores.ledger.accounts()
    assert account.warnings == ("bytes",)
    for amounts in ({"bytes": 0}, {"requests": 5}, {"gold": 1}):
        with pytest.raises(ExeatError):
            stores.ledger.top_up(account, amounts, by="ops")
    stores.ledger.top_up(account, {"bytes": 800}, by="ops")
    assert ask(replica, writer, spent=8000).ceiling == 8100
    assert [act["amounts"] for act in acts(stores, "budget_grant")] == [{"bytes": 800}]
    clock.now += 86400
    assert stores.ledger.balances(LEAD)[0].left == 8000


def test_listings_keep_to_their_scope(stores):
    writer = join(stores)
    for n, each in enumerate([payer("lead/a"), payer("lead/ab"), payer("x", "other")]):
        ask(stores, writer, f"l{n}", each)
        ask(stores, writer, f"l{n}", each, spent=7)
    team = Scope("acme", frozenset({("local", "lead/a")}))
    assert [a.agent for a in stores.ledger.accounts()] == ["lead", "lead/a", "lead/ab", "x"]
    assert [a.agent for a in stores.ledger.accounts(team)] == ["lead/a"]
    shown = stores.ledger.accounts(Scope("other"), agents(x={"budget": {"bytes": 9}}, y={}))
    assert [(a.agent, a.bytes_left) for a in shown] == [("x", 2), ("y", None)]
    totals, leases, _ = stores.ledger.books(team)
    assert (totals, [x.id for x in leases]) == (
        [("local", "acme", "lead/a", "bytes", 7, "total")],
        ["l0"],
    )
    assert len(stores.ledger.books(team, windows=True).totals) == 4


def test_a_silent_writer_is_charged_in_full_once_and_cannot_come_back(stores, replica, clock):
    silent, beating = join(stores, ttl=3), join(stores, ttl=3)
    ask(stores, silent)
    ask(stores, silent, spent=300, ceiling=1000, want=0)
    assert pass_time(stores, clock, 2) == []
    replica.writers.heartbeat(beating, "node")
    clock.now += 2
    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(lambda each: each.sweep(), (stores, replica))) == [[], [silent]]
    assert standing(stores) == (1000, 0)
    [record] = acts(stores, "forfeit")
    assert (record["writer"], record["reported"], record["forfeited"]) == (silent, 300, 700)
    with pytest.raises(Lapsed):
        ask(stores, silent, spent=400, last=True)
    with pytest.raises(Lapsed):
        stores.writers.heartbeat(silent, "node")
    assert standing(stores) == (1000, 0)
    assert stores.writers.get(silent).state == "lapsed"
    assert [each.id for each in stores.writers.alive()] == [beating]


def test_an_outage_of_the_broker_is_not_held_against_writers(stores, clock):
    writer = join(stores, ttl=3)
    stores.sweep()
    clock.now += 600
    assert pass_time(stores, clock, 3) == []
    assert pass_time(stores, clock, 1) == [writer]


def test_a_forfeit_passes_to_another_replica_until_it_is_recorded(config, opened, stores, clock):
    writer, doomed = join(stores), opened(config)
    ask(stores, writer)
    with pytest.raises(Lapsed):
        stores.writers.heartbeat(writer, "stranger")
    stores.writers.leave(writer, "stranger")
    assert doomed.ledger.forfeit() == []
    stores.writers.leave(writer, "node")
    [lease] = doomed.ledger.forfeit()
    assert (stores.ledger.forfeit(), stores.ledger.books().forfeits) == ([], [lease])
    doomed.close()
    clock.now += 31
    assert stores.ledger.forfeit() == [lease]
    stores.ledger.recorded([lease])
    assert (stores.ledger.forfeit(), standing(stores)) == ([], (1000, 0))


def test_pruning_keeps_open_leases_and_lasting_totals(stores, clock):
    writer, ever = join(stores), payer(bytes=8000, per="total")
    ask(stores, writer, "open", ever)
    ask(stores, writer, "done", ever)
    ask(stores, writer, "done", ever, spent=5, last=True)
    clock.now += 40 * 86400
    stores.sweep()
    assert standing(stores) == (5, 1000)
    stores.writers.leave(writer, "node")
    stores.sweep()
    assert standing(stores) == (1005, 0)


def test_local_and_remote_writers_share_a_ledger_from_the_last_release(home, clock, opened):
    home.mkdir()
    with closing(open_database(home / "ledger.db", MIGRATIONS[:1])) as old:
        old.execute("INSERT INTO usage VALUES ('local','acme','lead','bytes','2026-03-01',800,0,0)")
    stores = opened(StoresConfig())
    remote = join(stores)
    assert ask(stores, remote).ceiling == 900
    with closing(Writer(home)) as local, closing(Ledger(home, clock)) as ledger:
        assert ledger.renew(local.id, renewal("mine"))["bytes"].ceiling == 787
        assert (ledger.forfeit(local.id), stores.ledger.forfeit()) == ([], [])
        with pytest.raises(BadClaim, match="another's"):
            ask(stores, remote, "mine")
    assert [lease.id for lease in stores.ledger.forfeit()] == ["mine"]


def test_a_writer_holds_only_so_many_leases(stores, replica, monkeypatch):
    monkeypatch.setattr(vetting, "MAX_OPEN", 2)
    writer = join(stores)
    answers = stores.ledger.renew(writer, [renewal(name) for name in "abc"])
    assert [bool(each.refusal) for each in answers] == [False, False, True]
    with pytest.raises(BadClaim, match="2 leases at once"):
        ask(replica, writer, "d", payer("lead/new"))
    assert [each.agent for each in stores.ledger.accounts()] == ["lead"]
    ask(stores, join(stores), "anothers")
    ask(stores, writer, "a", spent=5, want=0, last=True)
    assert ask(replica, writer, "d").ceiling


def test_a_writer_opens_leases_and_accounts_only_so_fast(config, opened, clock, monkeypatch):
    monkeypatch.setattr(vetting, "OPEN_BURST", 2)
    stores = opened(config)
    writer = join(stores)
    ask(stores, writer, "kept")
    ask(stores, writer, "a", payer("lead/a"), last=True)
    with pytest.raises(BadClaim, match="each second"):
        ask(stores, writer, "b", payer("lead/b"), last=True)
    ask(stores, writer, "kept", spent=5)
    ask(stores, join(stores), "anothers")
    clock.now += 1
    assert ask(stores, writer, "b", payer("lead/b")).ceiling


def test_a_repeated_serial_carries_no_block_into_a_spent_hour(stores, clock):
    writer, hourly = join(stores), payer(bytes=8000, per="hour")
    ask(stores, writer, "one", hourly, serial=1)
    clock.now += 3600
    late = {"payer": hourly, "hour": "2026-03-01T13"}
    assert ask(stores, writer, "two", take=8000, **late).ceiling == 8000
    assert ask(stores, writer, "one", serial=1, **late).ceiling == 0
