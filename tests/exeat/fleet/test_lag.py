"""Replicas and sidecars that are not in step, and sidecars that run for a long time."""

import asyncio
import time
from dataclasses import replace

import pytest

from broker.remote import contact, wire
from broker.remote.batches import MAX_LINKS, Batches
from broker.remote.line import Line
from broker.remote.seats import GRACE
from exeat.fleet.identities import Bound
from exeat.identity import Identity
from policies.errors import Refusal
from tests.support.brokers import until
from tests.support.joined import OTHER
from tests.support.programs import wait_until
from tests.support.upstream import Upstream, reply

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("broker.remote.line.PATIENCE", 0.1)


async def test_a_replica_that_has_yet_to_reload_signs_no_old_rights(site, monkeypatch):
    service, calls = site.fleet.service, []
    old = service.config
    site.change(agents={"lead": {"allow": [site.rule | {"methods": ["GET"]}]}})
    async with site.station() as station:
        call = Line.call
        monkeypatch.setattr(Line, "call", lambda *a, **k: calls.append(a[2]) or call(*a, **k))
        monkeypatch.setattr("exeat.fleet.identities.BELIEVED", 60)
        with monkeypatch.context() as patch:
            patch.setattr(service, "config", replace(old, digest=service.config.digest))
            for _ in range(3):
                with pytest.raises(Refusal, match="a change to lead has not reached"):
                    await station.admit(Identity.of(station.config, "lead"))
        assert calls.count("/v1/sidecar/bindings") == 1  # the rest did not wait in their turn


async def test_an_agent_that_is_admitted_during_a_change_has_the_new_rights(site, monkeypatch):
    hold, narrow = Bound.hold, {"allow": [site.rule | {"methods": ["GET"]}]}

    def overtaken(self, config, home):
        if config is before:
            site.change(agents={"lead": narrow})
            wait_until(lambda: station.config is not before, "the reload")
        return hold(self, config, home)

    monkeypatch.setattr(Bound, "hold", overtaken)
    async with site.station() as station:
        before = station.config
        agent = await site.seat(station, Identity.of(before, "lead"))
        assert (await agent.get(method="POST")).code == "not_allowed"


async def test_a_sidecar_that_has_not_taken_a_change_sends_no_new_value_to_old_hosts(
    site, monkeypatch
):
    async with site.sidecar() as agent:
        monkeypatch.setattr("exeat.fleet.backing.latest", lambda config, home: config)
        moved = site.config["secrets"]["other"] | {"env": "TOKEN", "hosts": ["elsewhere.test"]}
        site.change(secrets={"token": moved})
        await agent.until("placeholder_misuse", token="token")
    assert f"Bearer {OTHER}" not in [each["Authorization"] for each in site.api.requests]


async def test_an_agent_that_is_moved_keeps_its_journal_though_its_launcher_changes(site):
    site.change(identities=[{"tokens": ["web"], "agents": "*"}])
    async with site.sidecar("reviewer") as agent:
        agent.session.caller.launched_by = "token:ops"  # as after `exeat bind`
        site.change(
            agents={"reviewer": {"allow": [site.rule]}},
            identities=[{"tokens": ["web"], "agents": "*"}],
        )
        await until(lambda: agent.session.chain.path == "reviewer")
        assert (await agent.get("/moved")).status == 200
    assert [row["launched_by"] for row in site.rows(path="/moved")] == ["token:web"]


async def test_clocks_that_drift_apart_do_not_make_all_news_stale(site, monkeypatch):
    site.change(service={"offline": 10})
    async with site.sidecar() as agent:
        its, uptime = agent.broker.contact, contact.uptime
        monkeypatch.setattr(contact, "uptime", lambda: uptime() + 11)  # or the machine has slept
        assert not its.trusted
        its._beat_now.set()
        await until(lambda: its.trusted)


def test_a_connection_is_not_kept_to_a_replica_that_has_failed():
    with Upstream() as replica:
        line = Line(f"http://127.0.0.1:{replica.port}", lambda: "token")
        replica.answer = reply('{"code": "ledger_failed", "reason": "away"}', 503)
        with pytest.raises(Refusal):
            line.call("POST", "/", object)
        assert not any(line._idle.values())
        replica.answer = reply("null")
        line.call("POST", "/", object)
        assert any(line._idle.values())
        line.hang_up()


async def test_bindings_that_nobody_ended_are_forgotten_once_they_have_expired(site):
    async with site.station() as station:
        held = await asyncio.to_thread(Bound("lead", None).hold, station.config, station.home)
        seats = station.broker._line.seats
        seats.forget_expired(held.chain.expires_at + GRACE)
        assert seats.find(held.chain.tokens)
        seats.forget_expired(held.chain.expires_at + GRACE + 1)
        assert not seats.find(held.chain.tokens)


async def test_one_agents_large_links_do_not_make_a_call_too_large_for_all():
    calls = []

    async def send(refs):
        calls.append(sum(ref.size for ref in refs))
        return refs

    batches, large = Batches(send, lambda ref: ref.size), ("x" * 2**20,)
    refs = [wire.Ref(binding="a" * 32, more=large if n % 2 else ()) for n in range(40)]
    assert await asyncio.gather(*map(batches.ask, refs)) == refs
    assert max(calls) <= MAX_LINKS


async def test_a_fault_in_one_renewal_does_not_end_all_renewals(site, monkeypatch):
    async with site.sidecar() as agent:
        faults, hold, first = [OSError("no room")], Bound.hold, agent.session.chain

        def failing(self, config, home):
            if faults:
                raise faults.pop()
            return hold(self, config, home, time.time() + 4 * 3600)

        monkeypatch.setattr(Bound, "hold", failing)
        monkeypatch.setattr("exeat.session.RETRY", 0)
        monkeypatch.setattr(agent.session, "is_due", lambda now: agent.session.chain == first)
        await until(lambda: agent.session.chain != first)
