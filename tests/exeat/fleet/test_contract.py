"""One contract for every `Broker`: in-process, and remote on both kinds of store."""

import asyncio
import gc
import json
import weakref
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing
from itertools import count

import pytest

from broker.interface import Context, Declined, Petition
from broker.minting import extend
from broker.stores.config import StoresConfig
from broker.stores.opening import open_stores
from broker.verify import verify_archive
from exeat.config import load
from exeat.identity import Identity
from exeat.station import Station
from policies.errors import Code, Refusal
from policies.grants import Grant
from tests.support.brokers import decide, until
from tests.support.joined import REAL, Site
from tests.support.serve import Project

pytestmark = pytest.mark.slow

LIMIT = 800_000
TASKS = map("t{}".format, count())


def budgets(site):
    more = {
        "capped": {"task_budget": {"bytes": 10_000, "requests": 3}},
        "paced": {"task_budget": {"rate": "2/min"}},
        "parent": {"budget": {"bytes": LIMIT, "per": "total"}},
        "shared": {"budget": {"bytes": LIMIT, "per": "total"}},
        "timed": {"task_budget": {"cpu_seconds": 10}},
    }
    return {"agents": site.config["agents"] | more, "approvals": {"timeout": 60, "max_pending": 2}}


class World:
    def __init__(self, site, project, stores):
        self.site, self.project, self.stores = site, project, stores

    @asynccontextmanager
    async def agent(self, name, task=None):
        async with Station.open(load(self.project.file)) as station:
            identity = Identity.of(station.config, name, task or next(TASKS))
            session = await station.admit(identity, sandbox="box")
            yield station.broker, session.chain, session

    def account(self, path):
        return next(each for each in self.stores.ledger.accounts() if each.agent == path)

    def records(self, kind):
        archive = self.stores.archive
        lines = (line for entry in archive.segments() for line in archive.lines(entry))
        return [each for each in map(json.loads, lines) if each.get("type") == kind]


@pytest.fixture(scope="module", params=["in-process", "embedded", "redis and postgres"])
def whole(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("contract")
    with ExitStack() as stack:
        more = {}
        if request.param == "redis and postgres":
            more["stores"] = request.getfixturevalue("servers").fresh()
        site = stack.enter_context(Site(folder, lambda site: budgets(site) | more))
        if request.param == "in-process":
            project = Project(folder / "alone", site.config)
            stores = stack.enter_context(closing(open_stores(StoresConfig(), project.home)))
            yield World(site, project, stores)
        else:
            yield World(site, site.machine("any"), site.fleet.service.stores)


@pytest.fixture
def world(whole, monkeypatch, own_state):
    monkeypatch.setenv("EXEAT_HOME", str(whole.project.home))
    return whole


async def refused(work):
    with pytest.raises(Refusal) as caught:
        await work
    return caught.value


def context_of(session):
    return Context(session.chain, "box", session.caller.launched_by, "rev", "none")


def petition(chain, url="https://api.test:443/pay?to=shop"):
    context = Context(chain, "box", "launcher", "rev", "none")
    return Petition(context, "POST /pay", "POST", url, ("token",), ("ask[0]",), b"\xff5", True, url)


async def held(world, broker, chain):
    asking = asyncio.create_task(broker.approval(petition(chain)))

    def cases():
        return [case for case in world.stores.approvals.cases() if case.agent == chain.path]

    await until(lambda: cases() or asking.done())
    return asking, (cases() or [asking.result()])[0]


async def test_spending_is_settled_exactly_and_charged_to_every_ancestor(world):
    async with world.agent("reviewer") as (broker, chain, _):
        allowance = broker.allowance(chain)
        await allowance.admit_waiting(100)
        await allowance.spend_waiting(100, 5_000_000)
        balance = [each for each in await broker.remaining(chain) if each.meter == "bytes"]
        assert [each.agent for each in balance] == chain.paths
    account = world.account(chain.path)
    assert (account.bytes_used, account.bytes_sent_used) == (5_000_100, 100)
    assert (account.requests_used, account.bytes_reserved) == (1, 0)
    assert world.account("lead").bytes_used >= 5_000_100


async def test_a_cap_is_reached_to_the_byte_and_a_top_up_lifts_it(world):
    async with world.agent("capped") as (broker, chain, _):
        allowance = broker.allowance(chain)
        await allowance.spend_waiting(0, 9_999)
        assert (await refused(allowance.spend_waiting(0, 2))).code is Code.BUDGET_SPENT
        await allowance.spend_waiting(0, 1)
        assert (await refused(allowance.admit_waiting(10**25))).code is Code.BUDGET_SPENT
        world.stores.ledger.top_up(world.account(chain.path), {"bytes": 5}, by="ops")
        await allowance.spend_waiting(0, 5)
    assert world.account(chain.path).bytes_used == 10_005
    assert [
        each["meter"] for each in world.records("budget_warning") if each["agent"] == chain.path
    ]


async def test_a_rate_refuses_with_a_time_to_wait(world):
    async with world.agent("paced") as (broker, chain, _):
        allowance = broker.allowance(chain)
        for _ in range(2):
            await allowance.admit_waiting(1)
        refusal = await refused(allowance.admit_waiting(1))
    assert (refusal.code, refusal.retry_after > 1) == (Code.RATE_LIMITED, True)


async def test_eight_sidecars_that_race_on_one_parent_spend_it_exactly(world):
    async def race(broker, chain):
        allowance, spent = broker.allowance(chain), 0
        while True:
            try:
                await allowance.spend_waiting(1000, 0)
                spent += 1000
            except Refusal as refusal:
                if refusal.code is Code.BUDGET_SPENT:
                    return spent
                assert refusal.code is Code.BUDGET_RESERVED
            await asyncio.sleep(0)

    async with AsyncExitStack() as stack:
        racers = [await stack.enter_async_context(world.agent("parent")) for _ in range(8)]
        spent = await asyncio.gather(*(race(broker, chain) for broker, chain, _ in racers))
    assert sum(spent) == world.account("parent").bytes_used == LIMIT


async def test_an_idle_sidecars_block_does_not_keep_another_from_the_last_byte(world):
    async with world.agent("shared") as (idle, its, _), world.agent("shared") as (busy, chain, _):
        await idle.allowance(its).spend_waiting(0, 1)
        while not busy.allowance(chain).spend(0, LIMIT - 1):
            try:
                await busy.allowance(chain).spend_waiting(0, LIMIT - 1)
                break
            except Refusal as refusal:
                assert refusal.code is Code.BUDGET_RESERVED
    assert world.account("shared").bytes_used == LIMIT


async def test_a_sub_agent_pays_from_its_parents_accounts(world):
    async with world.agent("capped") as (broker, chain, session):
        grant = Grant.model_validate({"budget": {"bytes": 10**9}})
        child = extend(session.family.root.held, "helper", grant, None, chain.expires_at - 60).chain
        await broker.allowance(child).spend_waiting(0, 7)
        refusal = await refused(broker.allowance(child).spend_waiting(0, 10_000))
        assert chain.path in refusal.reason
    assert world.account(child.path).bytes_used == world.account(chain.path).bytes_used == 7


async def test_an_agent_that_ends_gives_back_its_blocks_and_is_forgotten(world):
    async with world.agent("lead") as (broker, chain, session):
        await broker.allowance(chain).spend_waiting(3, 4)
        allowance = weakref.ref(broker.allowance(chain))
        await session.end()
        leases = world.stores.ledger.books().leases
        assert [lease for lease in leases if lease.path == chain.path] == []
        assert world.account(chain.path).bytes_used == 7
        session.sidecar = session.caller = session.family = session.placeholders = None
        await until(lambda: gc.collect() >= 0 and allowance() is None)


async def test_a_tab_is_charged_once_however_often_it_is_told(world):
    async with world.agent("timed") as (broker, chain, session):
        tab = broker.tab(chain)
        for total in (4, 4, 9):
            await tab.charge({"cpu_seconds": total * 10**6})
        assert (await refused(tab.charge({"cpu_seconds": 11 * 10**6}))).code is Code.BUDGET_SPENT
        await tab.close({"cpu_seconds": 12 * 10**6}, context_of(session), {})
    assert world.account(chain.path).cpu_seconds_used == 12
    assert [
        each["cpu_seconds"] for each in world.records("usage") if each["agent"] == chain.path
    ] == [12]


async def test_records_are_in_a_log_that_verifies(world):
    async with world.agent("lead") as (broker, _, session):
        recorder = broker.recorder(context_of(session))
        decision = decide(recorder, "/recorded")
        await broker.flushed()
        recorder.outcome(decision, status=200, bytes_sent=1, bytes_received=2)
        assert broker.healthy()
    assert [each["path"] for each in world.records("decision") if each["id"] == decision] == [
        "/recorded"
    ]
    assert decision in [each["id"] for each in world.records("outcome")]
    assert verify_archive(world.stores.archive).problems == []


async def test_a_revocation_is_told_and_so_is_its_undoing(world):
    async with world.agent("lead") as (broker, chain, _):
        told = asyncio.Event()
        broker.on_revocation(lambda: broker.revoked(chain) and told.set())
        assert not broker.revoked(chain)
        world.stores.revocations.revoke("test", chain.path, by="ops")
        await asyncio.wait_for(told.wait(), 10)
        world.stores.revocations.unrevoke("test", chain.path, by="ops")
        await until(lambda: not broker.revoked(chain))
        world.stores.revocations.revoke_link("test", chain.id, by="ops")
        await until(lambda: broker.revoked(chain))


async def test_a_secret_comes_with_its_source_and_is_scrubbed(world):
    async with world.agent("lead") as (broker, _, session):
        secret = await broker.secrets.get("token", session.caller.holder)
        assert (secret.reveal().decode(), secret.source) == (
            REAL,
            f"file:{world.site.folder}/token",
        )
        assert secret.version
        assert REAL.encode() not in broker.secrets.scrubber.scrub(f"echo {REAL}".encode())


async def test_a_held_request_is_approved_denied_or_withdrawn(world):
    approvals = world.stores.approvals
    async with world.agent("lead") as (broker, chain, _):
        asking, case = await held(world, broker, chain)
        assert (case.url, case.query, case.body) == (
            "https://api.test:443/pay",
            "to=shop",
            b"\xff5",
        )
        approvals.approve(case.id, by="approver@example.com")
        assert (await asking).by == "approver@example.com"

        asking, case = await held(world, broker, chain)
        approvals.deny(case.id, by="approver@example.com", reason="no")
        assert isinstance(await refused(asking), Declined)

        asking, case = await held(world, broker, chain)
        asking.cancel()
        await until(lambda: case.id not in [each.id for each in approvals.cases()])

        asking, case = await held(world, broker, chain)
        approvals.approve(case.id, by="approver@example.com", seconds=60)
        assert await asking == await broker.approval(petition(chain))


async def test_a_sandbox_may_hold_only_so_many_requests(world):
    async with world.agent("lead") as (broker, chain, _):
        asking = [asyncio.create_task(broker.approval(petition(chain))) for _ in range(3)]
        assert (await refused(asking[2])).code is Code.RATE_LIMITED
        world.stores.revocations.revoke("test", chain.path, by="ops")
        assert (await refused(asking[0])).code is Code.CHAIN_REVOKED
        await refused(asking[1])
