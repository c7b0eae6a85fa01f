"""A broker that goes away, and one that shuts a sidecar out."""

import asyncio

import pytest

from broker.verify import verify_archive
from exeat.service.revisions import Rulebook
from policies.errors import Code, Refusal
from tests.support.brokers import until
from tests.support.joined import REAL, Switchboard

pytestmark = pytest.mark.slow

BRIEF = {"service": {"offline": 2}}


@pytest.fixture
def board(site):
    with Switchboard(site.fleet.url) as board:
        yield board


async def test_a_revocation_ends_an_open_stream(site):
    site.api.answer = site.stream
    async with site.sidecar(task="streams") as agent:
        cut = await agent.streaming()
        site.fleet.service.stores.revocations.revoke("test", "lead/streams", by="ops")
        await asyncio.wait_for(cut, 10)
        assert (await agent.get()).code == "chain_revoked"


async def test_a_sidecar_that_is_cut_off_carries_on_within_its_leases(site, board, monkeypatch):
    monkeypatch.setattr("broker.remote.secrets.SLACK", 0.2)
    monkeypatch.setattr("broker.remote.line.PATIENCE", 0.2)
    async with site.sidecar(url=board.url) as agent:
        assert (await agent.get(token="token")).status == 200
        board.targets.clear()
        board.hang_up()
        await asyncio.sleep(1.3)  # the secret is now overdue
        assert (await agent.get(token="token")).status == 200
        assert site.api.requests[-1]["Authorization"] == f"Bearer {REAL}"
        with pytest.raises(Refusal) as caught:
            await agent.broker.allowance(agent.session.chain).spend_waiting(0, 10**9)
        assert caught.value.code is Code.BROKER_UNREACHABLE
        board.targets.append(site.fleet.url)
        await until(lambda: agent.broker.contact.connected)
    assert len(site.rows(sandbox=agent.session.caller.sandbox, decision="allow")) == 2


async def test_in_silence_it_stops_before_its_leases_are_forfeited_and_then_recovers(site, board):
    site.change(**BRIEF)
    stores = site.fleet.service.stores
    async with site.sidecar(task="silent", url=board.url) as agent:
        await agent.until(None)
        site.api.answer = site.stream
        cut, writer = await agent.streaming(), agent.broker.contact.terms.writer
        board.passing.clear()
        await asyncio.wait_for(cut, 20)
        assert stores.writers.get(writer).state == "alive"
        assert (await agent.get()).code == "broker_unreachable"
        assert not agent.broker.healthy()

        def forfeits():
            return [each for each in site.records("forfeit") if each["agent"] == "lead/silent"]

        await until(forfeits, 30)
        site.api.reset()
        board.hang_up()
        board.passing.set()
        await agent.until(None)
        assert agent.broker.contact.terms.writer != writer
    [lost] = [each for each in forfeits() if each["meter"] == "requests"]
    [account] = [each for each in stores.ledger.accounts() if each.agent == "lead/silent"]
    assert account.requests_used == lost["reported"] + lost["forfeited"] + 1
    assert verify_archive(stores.archive).problems == []


@pytest.mark.parametrize(
    ("store", "method"), [("revocations", "version"), ("rules", "follow_pushes")]
)
async def test_a_replica_that_cannot_read_a_store_vouches_for_nothing(
    site, monkeypatch, store, method
):
    site.change(service={"offline": 1})
    service = site.fleet.service
    stores = {"revocations": service.stores.revocations, "rules": service.part(Rulebook)}

    def failing():
        raise Refusal(Code.LEDGER_FAILED, "the store is away")

    async with site.sidecar() as agent:
        with monkeypatch.context() as patch:
            patch.setattr(stores[store], method, failing)
            await agent.until("broker_unreachable")
        await agent.until(None)


async def test_under_strict_nothing_leaves_that_the_broker_has_not_recorded(
    site, board, monkeypatch
):
    async with site.sidecar(url=board.url, config={"broker": {"strict": True}}) as agent:
        seen = []
        site.api.answer = lambda *_: (
            seen.extend(site.records("decision")) or b"HTTP/1.1 204 No\r\n\r\n"
        )
        assert (await agent.get("/strict")).status == 204
        assert "/strict" in [each["path"] for each in seen]
        with monkeypatch.context() as patch:
            patch.setattr("broker.remote.shipper.PATIENCE", 0.5)
            board.passing.clear()
            assert (await agent.get("/lost")).code == "journal_failed"
        board.passing.set()
    assert len(site.api.requests) == 1


async def test_a_revoked_token_cuts_its_sidecars_off(site):
    site.api.answer = site.stream
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("broker.remote.shipper.PATIENCE", 0.3)
        async with site.sidecar(identity="web-gone") as agent:
            cut = await agent.streaming()
            assert site.fleet.ask("DELETE", "/v1/tokens/web-gone", site.fleet.admin).status == 200
            await asyncio.wait_for(cut, 20)
            assert (await agent.get(token="token")).code == "chain_revoked"


async def test_a_removed_identity_cuts_its_sidecars_off_until_it_is_back(site):
    async with site.sidecar() as agent:
        site.change(identities=[])
        await agent.until("chain_expired")
        site.restore()
        await agent.until(None, token="token")
