"""The warm pool, and the set-up that fills it."""

import pytest

from policies.errors import ExeatError
from tests.support.lasting import BY, Yard, until
from tests.support.upstream import Upstream, reply

pytestmark = pytest.mark.slow


def pooled(setup, **more):
    return {"profiles": {"it": {"version": 1, "pool": 1, "setup": setup, **more}}}


async def filled(yard):
    async def is_full():
        return all(pool.ready == pool.size for pool in await yard.manager.pools())

    await until(is_full, "the pool to fill")


async def test_nothing_of_one_claimant_reaches_the_next(tmp_path, monkeypatch):
    config = pooled("echo built >file; (setsid sleep 99 &)") | {"agents": {"coder": {}}}
    # Not across mounts: where the checkout is under /tmp, its Python is seen there too.
    look = "cat file; find . ~ /tmp /dev/shm -xdev -type f; pgrep -x sleep || true"
    async with Yard(tmp_path, monkeypatch, config) as yard:
        for _ in range(2):
            await filled(yard)
            assert (await yard.create("box", profile="it", agent="coder")).warm
            assert await yard.out("box", look) == "built\n./file"
            await yard.out("box", "echo mine | tee file ~/a /tmp/a /dev/shm/a; sleep 99 &")
            await yard.manager.remove("box", by=BY)
        await filled(yard)
        first, second = await yard.create(profile="it"), await yard.create(profile="it")
        assert (first.warm, second.warm) == (True, False)
        assert await yard.out(second.id, look) == "built\n./file"
    assert yard.folders() == sorted([first.id, second.id])


async def test_a_changed_profile_retires_what_is_ready(tmp_path, monkeypatch):
    async with Yard(tmp_path, monkeypatch, pooled("echo old >file")) as yard:
        await filled(yard)
        [ready] = yard.folders()
        await yard.reload(pooled("echo old >file") | {"agents": {"coder": {}}})
        assert (await yard.create(profile="it")).id == ready
        await filled(yard)
        await yard.reload(pooled("echo new >file"))
        assert await yard.out((await yard.create(profile="it")).id, "cat file") == "new"
        await yard.reload({})

        async def is_emptied():
            return len(yard.folders()) == 2

        await until(is_emptied, "the pool's sandboxes to be removed")
        assert await yard.manager.pools() == ()


async def test_the_set_up_has_its_own_agents_network_and_leaves_none(tmp_path, monkeypatch):
    with Upstream() as upstream:
        upstream.answer = reply("fetched")
        host = f"api.test:{upstream.port}"
        setup = f"curl -sf http://{host}/ >file; echo $HTTP_PROXY >proxy"
        config = pooled(setup, setup_agent="builder", workspace="ro")
        rule = {"host": host, "addresses": ["127.0.0.1/32"]}
        config["agents"] = {"builder": {"allow": [rule]}, "guest": {"trust": "unverified"}}
        config["upstream"] = {"hosts": {"api.test": "127.0.0.1"}}
        config["profiles"]["it"]["runtime"] = "namespace"
        async with Yard(tmp_path, monkeypatch, config) as yard:
            await filled(yard)
            with pytest.raises(ExeatError, match="needs the isolation level vm"):
                await yard.create(profile="it", agent="guest")
            assert (await yard.create("box", profile="it")).warm
            assert await yard.out("box", "cat file") == "fetched"
            assert (await yard.run("box", f"curl -sf -x $(cat proxy) http://{host}/")).code == 22
            assert "Read-only" in (await yard.run("box", "touch new")).err
    assert {row.agent for row in yard.project.rows(decision="allow")} == {"builder"}


async def test_a_set_up_that_fails_says_why(tmp_path, monkeypatch):
    config = pooled("echo no such package >&2; exit 4")
    config["profiles"]["slow"] = {"version": 1, "setup": "sleep 99", "setup_timeout": 1}
    async with Yard(tmp_path, monkeypatch, config) as yard:
        with pytest.raises(ExeatError, match="exited with 4\n  no such package"):
            await yard.create(profile="it")
        with pytest.raises(ExeatError, match=r"stopped \(timeout\)"):
            await yard.create(profile="slow")

        async def problem():
            return (await yard.manager.pools())[0].problem

        assert "no such package" in await until(problem, "the pool to fail")
    assert yard.folders() == []
