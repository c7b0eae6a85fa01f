import asyncio
import sqlite3
from contextlib import closing, suppress

import pytest

from broker.accounts import list_accounts
from broker.allowance import MIN_BLOCK
from policies.errors import Code, Refusal
from tests.support.brokers import Clock, balances, family, open_broker, until


async def refused(waiting):
    with pytest.raises(Refusal) as caught:
        await waiting
    return caught.value


async def spend(home, chain, size, clock):
    async with open_broker(home, clock=clock) as broker:
        await broker.allowance(chain).spend_waiting(size, 0)


async def test_every_ancestor_is_charged_exactly_capped_or_not(home):
    async with open_broker(home) as broker:
        allowance = broker.allowance(family(home, "a", child={"bytes": "1MB"}, task="42"))
        assert not allowance.admit(0)
        assert not allowance.spend(1, 0)
        await allowance.spend_waiting(100, 20)
        assert allowance.admit(3)
        assert allowance.spend(1, 2)
    assert not allowance.spend(1, 0)
    rows = [(a.agent, a.bytes_used, a.bytes_limit, a.bytes_reserved) for a in list_accounts(home)]
    assert rows == [("lead", 123, None, 0), ("lead/a", 123, 10**6, 0), ("lead/a/42", 123, None, 0)]


async def test_a_child_that_claims_more_gets_its_parents_limit_to_the_byte(home):
    clock = Clock()
    async with open_broker(home, clock=clock) as broker:
        allowance = broker.allowance(family(home, "a", lead={"bytes": 1000}, child={"bytes": 9000}))
        assert (await refused(allowance.spend_waiting(1001, 0))).code is Code.BUDGET_SPENT
        await allowance.spend_waiting(400, 600)
        refusal = await refused(allowance.admit_waiting(0))
    assert refusal.reason == (
        "the budget of lead, 1 kB per day, is spent; it resets at 2026-03-02 00:00 UTC"
    )
    assert balances(home, clock.now)["lead/a"].bytes_used == 1000


async def test_a_declared_size_is_checked_but_not_reserved(home):
    async with open_broker(home) as broker:
        allowance = broker.allowance(family(home, lead={"bytes": "1GB"}))
        assert (await refused(allowance.admit_waiting(10**9 + 1))).code is Code.BUDGET_SPENT
        await allowance.admit_waiting(10**9)
        assert allowance.admit(MIN_BLOCK)
        assert balances(home)["lead"].bytes_reserved <= 2 * MIN_BLOCK
    assert balances(home)["lead"].bytes_used == 0


async def test_connections_that_race_and_give_up_spend_the_budget_exactly(home):
    passed = 0

    async def connection(allowance, patience):
        nonlocal passed
        with suppress(Refusal):
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(patience):
                        await allowance.spend_waiting(0, 1000)
                        passed += 1000
                patience += 0.005
                await asyncio.sleep(0)

    async with open_broker(home) as broker:
        chains = [family(home, name, lead={"bytes": "2MB", "per": "total"}) for name in "ab"]
        await asyncio.gather(
            *(connection(broker.allowance(chains[n % 2]), n // 10) for n in range(30))
        )
    assert passed == balances(home)["lead"].bytes_used == 2_000_000


async def test_usage_shows_while_running_and_an_idle_block_goes_back(home):
    async with open_broker(home) as broker:
        await broker.allowance(family(home)).spend_waiting(5, 5)
        assert balances(home)["lead"].bytes_reserved > 0
        await until(lambda: balances(home)["lead"].bytes_used == 10)
        await until(lambda: balances(home)["lead"].bytes_reserved == 0)


async def test_a_stream_waits_for_a_block_that_is_held_elsewhere(home):
    chain = family(home, lead={"bytes": 8000})
    async with open_broker(home) as here, open_broker(home) as elsewhere:
        await elsewhere.allowance(chain).admit_waiting(1000)
        await here.allowance(chain).spend_waiting(0, 8000)
    assert balances(home)["lead"].bytes_used == 8000


async def test_budget_that_is_only_reserved_says_to_retry(home, monkeypatch):
    monkeypatch.setattr("broker.local.TICK", 60)
    monkeypatch.setattr("broker.allowance.PATIENCE", 0.1)
    chain = family(home, lead={"bytes": 8000})
    async with open_broker(home) as here, open_broker(home) as elsewhere:
        await elsewhere.allowance(chain).admit_waiting(1000)
        refusal = await refused(here.allowance(chain).spend_waiting(0, 8000))
    assert (refusal.code, refusal.retry_after) == (Code.BUDGET_RESERVED, 1)


async def test_a_block_is_refilled_before_it_runs_out(home, monkeypatch):
    monkeypatch.setattr("broker.local.TICK", 60)
    async with open_broker(home) as broker:
        allowance = broker.allowance(family(home))
        await allowance.admit_waiting(1)
        assert allowance.spend(0, MIN_BLOCK * 3 // 4)
        await until(lambda: allowance.spend(0, 2 * MIN_BLOCK))


async def test_a_block_does_not_outlive_its_window(home, monkeypatch):
    monkeypatch.setattr("broker.allowance.IDLE_TICKS", 10**6)
    clock = Clock()
    async with open_broker(home, clock=clock) as broker:
        allowance = broker.allowance(family(home, lead={"bytes": 1000}))
        await allowance.spend_waiting(100, 0)
        await asyncio.sleep(0.2)  # until there is nothing more to report
        assert allowance.admit(1)
        clock.now += 86400
        await until(lambda: not allowance.admit(1))
        await allowance.spend_waiting(1000, 0)
    assert balances(home, clock.now - 86400)["lead"].bytes_used == 100
    assert balances(home, clock.now)["lead"].bytes_used == 1000


@pytest.mark.parametrize("per", ["hour", "day", "month", "total"])
async def test_a_new_chain_cap_window_or_key_resets_nothing(home, per):
    clock = Clock()
    await spend(home, family(home), 900, clock)
    (home / "keys" / "issuer.pem").unlink()
    capped = {"bytes": 1000, "per": per}
    refusal = await refused(spend(home, family(home, lead=capped), 101, clock))
    assert "had 100 bytes left" in refusal.reason
    await spend(home, family(home, lead=capped, project="other"), 1000, clock)


async def test_a_stuck_ledger_refuses_and_then_recovers(home, monkeypatch):
    monkeypatch.setattr("broker.database.BUSY_SECONDS", 0.05)
    async with open_broker(home) as broker:
        allowance = broker.allowance(family(home))
        with closing(sqlite3.connect(home / "ledger.db")) as other:
            other.execute("BEGIN IMMEDIATE")
            assert (await refused(allowance.spend_waiting(1, 0))).code is Code.LEDGER_FAILED
            assert not broker.healthy()
        await until(broker.healthy)
        await allowance.spend_waiting(7, 0)
    assert balances(home)["lead"].bytes_used == 7
