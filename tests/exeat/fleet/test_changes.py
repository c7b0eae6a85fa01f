"""What the broker's configuration and policy come to on a sidecar, and how changes reach it."""

import asyncio
import hmac
import json
import time

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from broker import keys
from broker.chains import sign_link
from broker.keyfiles import PREFIX
from exeat.config import load
from exeat.fleet.charter import joined
from exeat.identity import Identity
from policies.grants import Grant
from tests.support.brokers import until
from tests.support.joined import OTHER, REAL
from tests.support.programs import program
from tests.support.upstream import Upstream

pytestmark = pytest.mark.slow


def test_the_configuration_arrives_as_it_was_written_less_what_is_private(site, tmp_path):
    rule = {"host": "github.com", "git": {"repos": ["acme/app"], "push": ["refs/heads/a/**"]}}
    budget = {"bytes": "5MB", "rate": "10/s", "cpu_seconds": 0.5, "per": "hour"}
    lead = {"allow": [rule], "capabilities": ["mine"], "budget": budget, "profile": "small"}
    site.change(
        agents={
            "lead": lead | {"task_budget": {"requests": 5}, "ttl": "1h", "secrets": ["token"]},
            "reviewer": {"parent": "lead", "allow": "inherit", "ask": [{"host": "github.com"}]},
        },
        capabilities={"mine": {"allow": [{"host": "a.test", "methods": ["GET"]}]}},
        registries={"pypi": "https://mirror.test/simple"},
        profiles={"small": {"version": 3, "memory": "1GB", "cpus": 0.5, "ttl": "1h"}},
        isolation={"verified": "process"},
        limits={"connections": 7, "idle_timeout": "1m"},
        prices={"cpu_second": 0.00001, "memory_hour": 0.01},
        approvals={"timeout": "5m", "webhook": "https://hooks.test/a-private-path"},
        upstream={"proxy": {"url": "http://proxy.test:3128", "ca_file": site.ca.file}},
    )
    theirs, ours = site.fleet.service.config, joined(load(site.machine().file), tmp_path)
    assert ours.agents == {name: theirs.agents[name] for name in ("lead", "reviewer")}
    for name in ("project", "profiles", "isolation", "limits", "prices"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert ours.grant_from({"capabilities": ["mine", "pypi"]}) == theirs.grant_from(
        {"capabilities": ["mine", "pypi"]}
    )
    assert (ours.approvals.timeout, ours.approvals.webhook) == (300, None)
    for file in (ours.upstream.ca_file, ours.upstream.proxy.ca_file):
        assert file.read_text() == site.ca.file.read_text()
    assert ours.secrets["token"].model_dump() == theirs.secrets["token"].model_dump() | {
        "source": "broker:shared"
    }


async def test_a_changed_agent_is_pushed_with_its_new_secret(site):
    async with site.sidecar() as agent:
        assert (await agent.get(method="POST", token="token")).status == 200
        lead = {"allow": [site.rule | {"methods": ["GET"]}], "secrets": ["other"]}
        site.change(agents={"lead": lead})
        await agent.until("not_allowed", method="POST")
        await until(lambda: "OTHER" in agent.session.placeholders.environment())
        assert (await agent.get(token="other")).status == 200
        assert site.api.requests[-1]["Authorization"] == f"Bearer {OTHER}"
        assert (await agent.get(token="token")).code == "placeholder_misuse"


async def test_a_change_never_lengthens_a_run(site):
    async with site.station() as station:
        identity = Identity.of(station.config, "lead")
        identity.once = True
        session = await station.admit(identity, renew=False)
        before = session.chain
        site.change(agents={"lead": {"ttl": "100h"}})
        await until(lambda: session.chain != before)
        assert session.chain.expires_at == before.expires_at


async def test_a_chain_is_renewed_under_a_stream_and_keeps_its_secret(site):
    site.change(agents={"lead": site.config["agents"]["lead"] | {"ttl": "5s"}})
    site.api.answer = site.stream
    async with site.sidecar() as agent:
        first, cut = agent.session.chain, await agent.streaming()
        await until(lambda: agent.session.chain.expires_at > first.expires_at)
        site.api.answer = b"HTTP/1.1 204 No Content\r\n\r\n"
        assert (await agent.get(token="token")).status == 204
        assert not cut.done()
    await cut


async def test_a_pushed_revision_ends_a_stream_that_it_denies(site, tmp_path):
    program("opa")
    rule = 'package exeat.org\n\ndeny contains "closed" if input.request.path == "/stream"\n'
    (tmp_path / "org.rego").write_text(rule)
    site.api.answer = site.stream

    async def push(*options):
        done = await asyncio.to_thread(site.fleet.exeat, "policy push", *options, "--team", "web")
        assert done.returncode == 0, done.stderr

    async with site.sidecar() as agent:
        cut, before = await agent.streaming(), agent.station.policy.revision
        await push(tmp_path / "org.rego")
        await asyncio.wait_for(cut, 20)
        assert (await agent.get("/stream")).code == "denied_by_org"
        await push("--withdraw")
        await until(lambda: agent.station.policy.revision == before)


async def test_an_outside_issuers_chain_works_until_the_issuer_is_withdrawn(site, tmp_path):
    issuer, holder, now = (
        Ed25519PrivateKey.generate(),
        Ed25519PrivateKey.generate(),
        int(time.time()),
    )
    grant = Grant.model_validate({"allow": [site.rule], "secrets": ["token"]})
    times = {"issued_at": now, "expires_at": now + 600}
    link = sign_link(
        issuer,
        name="job",
        grant=grant,
        holder=holder.public_key(),
        issuer="ci",
        project="test",
        **times,
    )
    (tmp_path / "job.chain").write_text(json.dumps({"version": 1, "links": [link]}))
    (tmp_path / "job.key").write_bytes(keys.private_pem(holder))
    (tmp_path / "job.key").chmod(0o600)
    public = PREFIX + keys.encode(issuer.public_key().public_bytes_raw())
    trusted = {
        "keys": public,
        "secrets": ["token"],
        "addresses": "127.0.0.1/32",
        "trust": "verified",
    }
    site.change(issuers={"ci": trusted}, identities=[{"tokens": ["web"], "issuers": ["ci"]}])
    async with site.station() as station:
        files = tmp_path / "job.chain", tmp_path / "job.key"
        agent = await site.seat(station, Identity.of(station.config, None, "T-1", *files))
        assert (await agent.get(token="token")).status == 200
        assert site.api.requests[0]["Authorization"] == f"Bearer {REAL}"
        site.restore()
        await agent.until("chain_expired")
    assert site.rows(issuer="ci", decision="allow")[0]["agent"] == "job/T-1"


async def test_the_broker_signs_and_sends_the_approvals_webhook(site):
    with Upstream() as hook:
        webhook = {"url": f"http://127.0.0.1:{hook.port}/", "secret": "hook"}
        site.change(
            secrets={"hook": site.config["secrets"]["other"] | {"env": "HOOK"}},
            agents={"lead": {"allow": [site.rule], "ask": [{"host": site.host}]}},
            approvals={"webhook": webhook},
        )
        async with site.sidecar() as agent:
            asking = asyncio.create_task(agent.get("/pay", "POST"))
            await until(lambda: hook.requests and hook.requests[0].complete)
            [call] = hook.requests
            stamp, digest = (part.partition("=")[2] for part in call["Exeat-Signature"].split(","))
            assert (
                digest
                == hmac.digest(OTHER.encode(), f"{stamp}.".encode() + call.body, "sha256").hex()
            )
            case = json.loads(call.body)
            assert (case["agent"], case["launched_by"]) == ("lead", "token:web")
            site.fleet.service.stores.approvals.approve(case["id"], by="approver@example.com")
            assert (await asking).status == 200
            assert "hook" not in agent.station.config.secrets
