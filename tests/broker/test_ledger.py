import sqlite3
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from broker.accounts import list_accounts
from broker.ledger import Cap, Ledger, Payer, Renewal, resets_at
from broker.writers import Writer
from policies.errors import ExeatError
from tests.support.brokers import agents

HOUR = "2026-03-01T12"
LEAD = Cap("lead", 8000, "day")
ASK = Renewal("one", Payer("local", "acme", (LEAD,)), HOUR, spent=0, ceiling=0, need=1, want=10**6)


@pytest.fixture
def ledger(home):
    home.mkdir()
    with closing(Ledger(home)) as ledger:
        yield ledger


def test_a_renewal_applied_twice_counts_once(ledger):
    assert ledger.renew("w", ASK) == ledger.renew("w", ASK)
    report = replace(ASK, spent=800, ceiling=1000)
    assert ledger.renew("w", report) == ledger.renew("w", report)
    assert ledger.used("local", "acme", LEAD, HOUR) == 800


def test_blocks_shrink_with_what_is_left(ledger):
    sizes = [ledger.renew("w", replace(ASK, lease=name)).ceiling for name in "abc"]
    assert sizes == [1000, 875, 765]


def test_a_similar_name_is_not_a_child(ledger):
    other = Payer("local", "acme", (Cap("leader", None, "day"),))
    ledger.renew("w", replace(ASK, lease="other", payer=other))
    assert ledger.renew("w", ASK).ceiling == 1000


def test_a_forfeit_is_charged_once_and_handed_on_until_it_is_recorded(ledger, home):
    owner = Writer(home)
    ledger.renew(owner.id, ASK)
    assert ledger.forfeit("first") == []
    owner.close()
    assert [lease.ceiling for lease in ledger.forfeit("first")] == [1000]
    [again] = ledger.forfeit("second")  # the first died before it could record that
    ledger.recorded([again])
    assert ledger.forfeit("third") == []
    assert ledger.used("local", "acme", LEAD, HOUR) == 1000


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
