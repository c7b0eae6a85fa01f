"""Agents that come and go in a lasting sandbox: their rights, secrets and budgets."""

import asyncio
import json
import shlex
from collections import Counter

import pytest

from exeat.sandboxes.terms import Conflict, NotFound, Order
from policies.errors import Code, ExeatError, Refusal
from tests.support.ca import Ca
from tests.support.fleet import InProcess
from tests.support.lasting import BY, Yard, host_processes, until
from tests.support.upstream import Upstream, reply

pytestmark = pytest.mark.slow
TOKEN = "ghp_R3alR3alT0kenT0ken9x8y7z6w5v4u3t2s1Q"
CURL = "curl -s -o /dev/null -w '%{http_code}' -m 20"
SPIN = "while :; do :; done"


@pytest.fixture
def api(tmp_path):
    ca = Ca(tmp_path / "ca")
    with Upstream(ca.server_context("api.test")) as server:
        server.url, server.ca = f"https://api.test:{server.port}/", ca
        yield server


@pytest.fixture
async def yard(tmp_path, monkeypatch, api):
    monkeypatch.setenv("REAL", TOKEN)
    host = f"api.test:{api.port}"
    rule = {"host": host, "addresses": ["127.0.0.1/32"]}
    config = {
        "secrets": {"token": {"source": "env:REAL", "env": "TOKEN", "hosts": [host]}},
        "agents": {
            "coder": {"allow": [rule], "secrets": ["token"], "task_budget": {"bytes": "1MB"}},
            "reviewer": {"allow": [rule | {"methods": ["GET"]}]},
            "guest": {"trust": "unverified"},
            "thrifty": {"budget": {"cpu_seconds": 0.5}},
        },
        "upstream": {"ca_file": api.ca.file, "hosts": {"api.test": "127.0.0.1"}},
    }
    async with Yard(tmp_path, monkeypatch, config) as yard:
        yield yard


async def test_a_reviewer_can_not_shed_its_name_to_get_the_coders_rights(yard, api):
    await yard.create("box", agent="coder")
    post = f"{CURL} -d x {api.url}"
    ways = [post, f"{post} --noproxy '*'", f"{post} -x http://127.0.0.1:15001"]
    assert [await yard.out("box", way) for way in ways] == ["200"] * 3

    await yard.manager.attach("box", "reviewer", by=BY)
    api.reset()
    for way in ways:
        assert (await yard.run("box", way, agent="reviewer")).out in ("403", "000")
    assert api.requests == []
    assert await yard.out("box", f"{CURL} {api.url}; echo $TOKEN", agent="reviewer") == "200"
    assert await yard.out("box", post, agent="coder") == "200"
    with pytest.raises(Conflict, match="several agents: coder, reviewer"):
        await yard.start("box", post)

    # Nor by waiting until the coder is alone again.
    api.reset()
    await yard.out("box", f'(setsid sh -c "while :; do {ways[1]}; done" &)', agent="reviewer")
    await yard.manager.detach("box", "reviewer", by=BY)
    await asyncio.sleep(0.3)
    assert (api.requests, host_processes(api.url)) == ([], [])
    assert await yard.out("box", ways[1]) == "200"


async def test_detaching_ends_connections_placeholders_and_passwords(yard, api):
    await yard.create("box", agent="coder")
    proxy, placeholder = (await yard.out("box", "echo $HTTPS_PROXY $TOKEN")).split()
    api.answer = lambda request, wire: wire.send(b"HTTP/1.1 200 OK\r\n\r\nfirst\n") or wire.read(1)
    stream = await yard.start("box", f"curl -sN {api.url}")
    await anext(stream)
    await yard.manager.detach("box", "coder", by=BY)
    assert (await stream.wait()).stopped == "detached"
    assert yard.station.sessions == {}

    async def is_closed():
        return not api.open_connections

    await until(is_closed, "the upstream's connection to close")
    with pytest.raises(NotFound, match="not attached"):
        await yard.start("box", "true", agent="coder")
    await yard.manager.attach("box", "coder", by=BY)
    seen = len(api.requests)
    assert (await yard.run("box", f"{CURL} -x {proxy} {api.url}")).out == "000"
    old = f"{CURL} -H 'Authorization: Bearer {placeholder}' {api.url}"
    assert await yard.out("box", old) == "403"
    assert len(api.requests) == seen


async def test_placeholders_outlast_hibernation_and_a_fork_gets_its_own(yard, api):
    await yard.create("box", agent="coder", task="T-1")
    use = f'{CURL} -H "Authorization: Bearer $(cat saved)" {api.url}'
    await yard.out("box", "echo $TOKEN >saved; env >environment")
    await yard.manager.hibernate("box", by=BY)
    assert yard.station.sessions == {}
    assert await yard.out("box", use) == "200"
    assert api.requests[0]["Authorization"] == f"Bearer {TOKEN}"

    await yard.manager.snapshot("box", by=BY)
    fork = await yard.manager.fork("box", Order(owner=BY, name="twin", agent="coder"))
    assert [each.path for each in fork.agents] == ["coder/T-1"]  # and so the same accounts
    assert await yard.out("twin", use) == "403"
    assert await yard.out("twin", f"echo $TOKEN >saved; {use}") == "200"
    with pytest.raises(Conflict, match="no fresh budget"):
        await yard.manager.fork("box", Order(owner=BY, agent="coder", task="T-2"))
    files = [path for path in yard.top.rglob("*") if path.is_file()]
    assert len(files) > 6
    assert not any(TOKEN.encode() in path.read_bytes() for path in files)


async def test_no_sandbox_can_test_guesses_at_anothers_short_secret(yard, api):
    config = yard.project.config
    (file := yard.project.folder / "short").write_text("hunter2-x")
    secret = config["secrets"]["token"] | {"source": f"file:{file}"}
    await yard.reload(config | {"secrets": {"token": secret}})
    await yard.create("holder", agent="coder")
    await yard.create("guesser", agent="reviewer")
    api.answer = reply(guesses := "hunter1-x hunter2-x")
    assert "hunter2-x" not in await yard.out("holder", f"curl -sf {api.url}")
    assert await yard.out("guesser", f"curl -sf {api.url}") == guesses

    def as_child(secrets):
        order = shlex.quote(json.dumps({"name": "child", "allow": "inherit", "secrets": secrets}))
        ask = f"curl -sf -d {order} 'http://exeat.internal/delegates?format=sh'"
        return f'set -e; its=$({ask}); eval "$its"; curl -sf {api.url}'

    assert await yard.out("guesser", as_child([])) == guesses
    assert "hunter2-x" not in await yard.out("holder", as_child(["token"]))


async def test_floors_unknown_and_revoked_agents(yard):
    await yard.create("box", agent="coder")
    for _ in ("running", "hibernated"):
        with pytest.raises(Refusal, match="needs the isolation level vm"):
            await yard.manager.attach("box", "guest", by=BY)
        await yard.manager.hibernate("box", by=BY)
    with pytest.raises(ExeatError, match="no agent 'codr'"):
        await yard.manager.attach("box", "codr", by=BY)
    with pytest.raises(Conflict, match="attached already"):
        await yard.manager.attach("box", "coder", "T-1", by=BY)
    assert len((await yard.manager.attach("box", "coder", by=BY)).agents) == 1

    await yard.manager.resume("box", by=BY)
    [session] = yard.station.sessions.values()
    revoked = await asyncio.to_thread(yard.project.exeat, "revoke", "--agent", "coder")
    assert revoked.returncode == 0, revoked.stderr

    async def is_known():
        return yard.station.broker.revoked(session.chain)

    await until(is_known, "the revocation")
    for refused in (yard.start("box", "true"), yard.create(agent="coder")):
        with pytest.raises(Refusal, match="revoked"):
            await refused


async def test_a_reload_reaches_a_chain_that_was_signed_before_it(yard, api):
    await yard.create("first", agent="reviewer")
    config = yard.project.config
    await yard.reload(config | {"agents": config["agents"] | {"reviewer": {}}})
    await yard.create("second", agent="reviewer")
    for name in ("first", "second"):
        assert await yard.out(name, f"{CURL} {api.url}") == "403"
    for agents, cause in (({"reviewer": {"trust": "unverified"}}, "level vm"), ({}, "no agent")):
        await yard.reload(config | {"agents": {"coder": {}, **agents}})
        with pytest.raises(ExeatError, match=cause):
            await yard.start("first", "true")


async def test_compute_is_charged_to_whoever_runs_and_stops_at_the_cap(yard):
    await yard.create("box", agent="reviewer")
    await yard.manager.attach("box", "thrifty", by=BY)
    burn = "python3 -c 'import time\nwhile time.process_time() < 0.8: pass'"
    await yard.out("box", burn, agent="reviewer")
    await asyncio.sleep(1.1)
    ran = await yard.run("box", SPIN, agent="thrifty", timeout=60)
    assert (ran.code, ran.stopped) == (123, "budget_spent")
    await yard.out("box", "true", agent="reviewer")
    await yard.manager.fork("box", Order(owner=BY, name="twin", agent="thrifty"))
    for name in ("box", "twin"):
        with pytest.raises(Refusal) as refusal:
            await yard.start(name, "true", agent="thrifty")
        assert refusal.value.code is Code.BUDGET_SPENT

    async def is_hibernated():
        return await yard.state("twin") == "hibernated"

    await until(is_hibernated, "a sandbox that nobody can pay for to be hibernated")
    box = await yard.manager.hibernate("box", by=BY)
    await yard.station.broker.flushed()
    usage = {each["agent"]: each for each in yard.records("usage") if each["sandbox"] == box.id}
    assert 0.8 <= usage["reviewer"]["cpu_seconds"] < 1.3
    assert usage["thrifty"]["cpu_seconds"] >= 0.4


async def test_on_a_host_that_has_joined_a_broker(tmp_path, monkeypatch, api):
    rule = {"host": f"api.test:{api.port}", "addresses": ["127.0.0.1/32"]}
    config = {
        "agents": {"coder": {"allow": [rule], "budget": {"cpu_seconds": 100}}},
        "identities": [{"tokens": ["host", "later"], "agents": ["coder"]}],
        "upstream": {"ca_file": api.ca.file, "hosts": {"api.test": "127.0.0.1"}},
    }
    with InProcess(tmp_path / "broker", config) as fleet:
        project = fleet.joined(tmp_path / "host", fleet.enrolment("host"))
        async with Yard(None, monkeypatch, project=project) as yard:
            for name in ("first", "second"):
                await yard.create(name, agent="coder")
            await yard.manager.hibernate("first", by=BY)
            assert await yard.out("second", f"{CURL} {api.url}") == "200"
            await yard.manager.remove("second", by=BY)
            assert await yard.out("first", f"{CURL} {api.url}") == "200"

        # A record that named coder now, or was not valid text, would have the journal rejected.
        project = fleet.joined(tmp_path / "host", fleet.enrolment("later"))
        async with Yard(None, monkeypatch, project=project) as yard:
            await yard.write("first", "odd \udcff\n", b"")
            await yard.manager.detach("first", "coder", by=BY)
            await yard.manager.remove("first", by=BY)
        shipped = Yard(None, monkeypatch, project=fleet.project)
        acts = Counter(each["act"] for each in shipped.records("sandbox"))
        assert [acts[act] for act in ("hibernate", "copy_in", "detach", "remove")] == [2, 1, 1, 2]
        assert [each["agent"] for each in shipped.records("usage")] == ["coder"] * 3
