import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest

from broker.accounts import list_accounts
from broker.leases import Claim, Payer, Renewal, resets_at
from broker.ledger import Ledger
from broker.writers import Writer
from policies.budgets import Budget
from policies.errors import ExeatError
from tests.support.brokers import Clock, agents

HOUR = "2026-03-01T12"
LEAD = Payer.under("local", "acme", {"lead": Budget(bytes=8000)})


def renew(ledger, lease="one", payer=LEAD, writer="w", meter="bytes", **claim):
    claim = Claim(**{"spent": 0, "ceiling": 0, "need": 1, "want": 10**6} | claim)
    return ledger.renew(writer, Renewal(lease, payer, HOUR, {meter: claim}))[meter]


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def ledger(home, clock):
    home.mkdir()
    with closing(Ledger(home, clock)) as ledger:
        yield ledger


def test_a_renewal_applied_twice_counts_once(ledger):
    assert renew(ledger) == renew(ledger)
    assert renew(ledger, spent=800, ceiling=1000) == renew(ledger, spent=800, ceiling=1000)
    assert ledger.usage(LEAD.caps[0], HOUR)[0] == 800


def test_blocks_shrink_with_what_is_left(ledger):
    sizes = [renew(ledger, name).ceiling for name in "abc"]
    assert sizes == [1000, 875, 765]


def test_a_similar_name_is_not_a_child(ledger):
    other = Payer.under("local", "acme", {"leader": None})
    renew(ledger, "other", other)
    assert renew(ledger).ceiling == 1000


def test_streams_queue_for_bandwidth_and_one_that_leaves_gives_its_turn_back(ledger):
    payer = Payer.under("local", "acme", {"lead": Budget(bandwidth="1kB/s")})
    piece = {"payer": payer, "need": 2000, "take": 2000, "want": 0, "queues": True}
    assert [renew(ledger, name, **piece).wait for name in "abc"] == [1, 3, 5]
    renew(ledger, "c", payer, need=0, want=0)
    assert renew(ledger, "d", **piece).wait == 5


def test_blocks_that_are_saved_up_make_no_larger_burst(ledger, clock):
    payer = Payer.under("local", "acme", {"lead": Budget(rate="100/s")})
    saved = 0
    for name in range(50):
        saved += renew(ledger, str(name), payer, meter="requests", take=1).ceiling
        clock.now += 1
    assert saved == 100


def test_a_clock_that_steps_back_fills_no_bucket(ledger, clock):
    payer = Payer.under("local", "acme", {"lead": Budget(rate="1/h")})
    assert renew(ledger, payer=payer, meter="requests", take=1).ceiling == 1
    clock.now -= 86400
    again = renew(ledger, payer=payer, meter="requests", spent=1, ceiling=1, take=1)
    assert (again.ceiling, again.obstacle.retry_after) == (1, 3600)


def test_a_forfeit_is_charged_once_and_handed_on_until_it_is_recorded(ledger, home):
    owner = Writer(home)
    renew(ledger, writer=owner.id)
    assert ledger.forfeit("first") == []
    owner.close()
    assert [lease.ceiling for lease in ledger.forfeit("first")] == [1000]
    [again] = ledger.forfeit("second")  # the first died before it could record that
    ledger.recorded([again])
    assert ledger.forfeit("third") == []
    assert ledger.usage(LEAD.caps[0], HOUR)[0] == 1000


@pytest.mark.parametrize(
    ("per", "expected"),
    [("hour", (2026, 12, 31, 23)), ("day", (2027, 1, 1)), ("month", (2027, 1, 1))],
)
def test_windows_are_utc_calendar_periods(per, expected):
    now = datetime(2026, 12, 31, 22, 30, tzinfo=UTC).timestamp()
    assert resets_at(per, now) == datetime(*expected, tzinfo=UTC)


def test_agents_that_never_ran_are_listed_and_nothing_is_created(home):
    tree = agents(lead={"budget": {"bytes": 5}}, child={"parent": "lead"})
    listed = [(a.agent, a.bytes_used, a.bytes_limit) for a in list_accounts(home, "acme", tree)]
    assert listed == [("lead", 0, 5), ("lead/child", 0, None)]
    assert not home.exists()


def test_a_newer_or_damaged_ledger_is_refused(home):
    home.mkdir()
    with closing(sqlite3.connect(home / "ledger.db")) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(ExeatError, match="upgrade exeat"):
        list_accounts(home)
    (home / "ledger.db").write_text("not a database" * 100)
    with pytest.raises(ExeatError, match="cannot read the ledger"):
        list_accounts(home)
