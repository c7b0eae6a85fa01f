"""Caps on bytes sent and on requests, rates, warnings and top-ups."""

import asyncio
import json
import time
from contextlib import ExitStack

import pytest

from broker.accounts import top_up
from broker.audit import journal_records
from broker.interface import Balance
from broker.verify import verify
from policies.errors import Code, ExeatError, Refusal
from tests.support.brokers import CHUNK, Clock, balances, family, open_broker, other_process


async def refused(waiting):
    with pytest.raises(Refusal) as caught:
        await waiting
    return caught.value


async def request(allowance, size=1):
    if not allowance.admit(size):
        await allowance.admit_waiting(size)


async def test_with_bytes_sent_spent_a_download_goes_on_and_nothing_leaves(home):
    async with open_broker(home) as broker:
        allowance = broker.allowance(family(home, "a", lead={"bytes_sent": 1000}))
        assert "had 1,000 bytes left" in (await refused(request(allowance, 1001))).reason
        await allowance.spend_waiting(1000, 0)
        await allowance.spend_waiting(0, 10**7)
        assert not allowance.spend(1, 0)
        refusal = await refused(allowance.spend_waiting(1, 5))
    assert "the budget of lead, 1 kB sent per day, is spent" in refusal.reason
    lead = balances(home)["lead"]
    assert (lead.bytes_sent_used, lead.bytes_used, lead.requests_used) == (1000, 10**7 + 1000, 0)


async def test_each_request_counts_once_and_the_last_may_finish(home):
    async with open_broker(home) as broker:
        allowance = broker.allowance(family(home, "a", lead={"requests": 100}))
        await asyncio.gather(*(request(allowance) for _ in range(100)))
        assert "100 requests per day, is spent" in (await refused(request(allowance))).reason
        await allowance.spend_waiting(10**6, 10**6)
    assert [each.requests_used for each in balances(home).values()] == [100, 100]


async def test_siblings_share_their_parents_rate_and_are_told_when_to_retry(home):
    clock = Clock()
    async with open_broker(home, clock=clock) as here, open_broker(home, clock=clock) as there:
        a = here.allowance(family(home, "a", lead={"rate": "3/min"}))
        b = there.allowance(family(home, "b", lead={"rate": "3/min"}, child={"rate": "9/s"}))
        for allowance in (a, b, a):
            await request(allowance)
        refusal = await refused(request(b))
        assert (refusal.code, refusal.retry_after) == (Code.RATE_LIMITED, 20)
        assert "lead may make 3 requests/m" in refusal.reason
        await asyncio.sleep(0.1)
        clock.now += 20
        await request(b)
        await refused(request(a))
    assert balances(home, clock.now)["lead"].requests_used == 4


async def test_fifty_agents_within_the_rate_are_all_admitted(home):
    async with open_broker(home, clock=Clock()) as broker:
        chains = [family(home, lead={"rate": "50/s"}, task=f"t{n}") for n in range(51)]
        await asyncio.gather(*(request(broker.allowance(chain)) for chain in chains[:50]))
        assert (await refused(request(broker.allowance(chains[50])))).code is Code.RATE_LIMITED


async def test_spent_is_said_before_too_fast(home):
    async with open_broker(home) as broker:
        allowance = broker.allowance(family(home, lead={"rate": "1/h", "bytes": 10}))
        await request(allowance)
        assert (await refused(request(allowance, 11))).code is Code.BUDGET_SPENT


async def test_bandwidth_slows_a_stream_even_in_pieces_larger_than_its_bucket(home):
    async with open_broker(home) as broker:
        allowance = broker.allowance(family(home, lead={"bandwidth": "10kB/s"}))
        began = time.monotonic()
        await request(allowance, 10**9)
        await allowance.spend_waiting(0, 12_000)
        await allowance.spend_waiting(3000, 0)
        assert time.monotonic() - began >= 0.49
    assert balances(home)["lead"].bytes_used == 15_000


async def test_a_wait_for_bandwidth_holds_up_nobody_else_nor_the_exit(home):
    async with asyncio.timeout(20), open_broker(home) as broker:
        slow = broker.allowance(family(home, "a", child={"bandwidth": "1/s"}))
        waiting = asyncio.create_task(slow.spend_waiting(0, 10**6))
        await broker.allowance(chain := family(home, "b")).spend_waiting(0, 7)
        await asyncio.sleep(0.1)
        assert (await broker.remaining(chain))[0].used == 7
    assert (await refused(waiting)).code is Code.SHUTTING_DOWN
    assert balances(home)["lead"].bytes_used == 7


def race(home, budget):
    """The seconds after the start at which 50 sub-agents in two processes made their requests."""
    budget = json.dumps(budget | {"per": "total"})
    with ExitStack() as stack:
        both = [stack.enter_context(other_process(home, "sub-agents", n, budget)) for n in "ab"]
        assert [process.stdout.readline() for process in both] == ["ready\n"] * 2
        for process in both:
            print(file=process.stdin, flush=True)
        began = min(float(process.stdout.readline()) for process in both)
        times = sorted(float(line) - began for process in both for line in process.stdout)
        assert [process.wait(30) for process in both] == [0, 0]
    return times


@pytest.mark.slow
@pytest.mark.parametrize("budget", [{"requests": 300}, {"bytes_sent": 300 * CHUNK}])
def test_fifty_sub_agents_spend_the_leads_budget_and_no_more(home, budget):
    assert len(race(home, budget)) == 300
    assert balances(home)["lead"].bytes_sent_used == 300 * CHUNK


@pytest.mark.slow
@pytest.mark.parametrize("pace", [{"rate": "50/25s"}, {"bandwidth": f"{50 * CHUNK}/25s"}])
def test_fifty_sub_agents_do_not_outrun_the_lead(home, pace):
    times = race(home, {"requests": 56} | pace)
    assert len(times) == 56
    assert all(count <= 50 + 2 * moment + 0.1 for count, moment in enumerate(times, start=1))


async def test_one_warning_for_each_window_whichever_process_crosses_it(home, caplog):
    clock, chain = Clock(), family(home, "a", lead={"bytes": 1000})

    async def spend(size):
        async with open_broker(home, clock=clock) as broker:
            await broker.allowance(chain).spend_waiting(size, 0)
        marks = balances(home, clock.now)["lead"].warnings
        return marks, len(list(journal_records(home, "budget_warning")))

    assert await spend(799) == ((), 0)
    assert await spend(1) == (("bytes",), 1)
    assert await spend(100) == (("bytes",), 1)
    assert caplog.messages == ["warning: lead has used 800 B of its budget of 1 kB per day"]
    clock.now += 86400
    assert await spend(900) == (("bytes",), 2)


async def test_a_top_up_is_recorded_honoured_at_once_and_ends_with_its_window(home):
    clock, chain = Clock(), family(home, "a", lead={"bytes": 150}, child={"bytes": 100})
    async with open_broker(home, clock=clock) as broker:
        allowance = broker.allowance(chain)
        await allowance.spend_waiting(100, 0)
        await refused(allowance.spend_waiting(1, 0))
        top_up(home, balances(home, clock.now)["lead/a"], {"bytes": 900}, by="ops", reason="why")
        await allowance.spend_waiting(50, 0)
        assert "budget of lead," in (await refused(allowance.spend_waiting(1, 0))).reason
        day = Balance("lead/a", "bytes", 150, 1000, 850, "day", "2026-03-02T00:00:00Z")
        assert day in await broker.remaining(chain)
    assert balances(home, clock.now + 86400)["lead/a"].bytes_limit == 100
    [record] = journal_records(home, "budget_grant")
    assert (record["agent"], record["amounts"], record["by"]) == ("lead/a", {"bytes": 900}, "ops")
    assert verify(home).ok


async def test_a_top_up_that_makes_no_sense_or_cannot_be_recorded_is_not_made(home):
    async with open_broker(home) as broker:
        await request(broker.allowance(family(home, lead={"bytes": 100})))
    lead = balances(home)["lead"]
    for amounts, why in (({"requests": 1}, "no cap"), ({"bytes": 0}, "nothing")):
        with pytest.raises(ExeatError, match=why):
            top_up(home, lead, {"bytes": 5} | amounts, by="ops")
    (home / "heads.db").write_text("damaged" * 100)
    with pytest.raises(ExeatError, match="cannot top up"):
        top_up(home, lead, {"bytes": 5}, by="ops")
    assert balances(home)["lead"].bytes_limit == 100
