"""Finding, keeping, copying and reaping sandboxes, and finding them again after a crash."""

import asyncio
import errno
import json
import os
import re
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from exeat.cost.hierarchies import usable_folders
from exeat.cost.processes import ProcessTable
from exeat.sandboxes.manager import Manager
from exeat.sandboxes.store import Store
from exeat.sandboxes.terms import Conflict, NotFound, Order, OverLimit
from policies.errors import ExeatError
from tests.support.lasting import BY, Yard, until
from tests.support.programs import wait_until

pytestmark = pytest.mark.slow
CONFIG = {
    "agents": {"coder": {}},
    "profiles": {
        "brief": {"version": 1, "persistence": "ephemeral"},
        "saved": {"version": 1, "persistence": "checkpoint"},
        "sleepy": {"version": 1, "idle": "1s"},
        "fleeting": {"version": 1, "idle": "1s", "persistence": "ephemeral"},
        "hourly": {"version": 1, "ttl": "1h"},
    },
    "sandboxes": {"max_sandboxes": 6, "max_snapshots": 2},
}


@pytest.fixture
async def yard(tmp_path, monkeypatch):
    async with Yard(tmp_path, monkeypatch, CONFIG) as yard:
        yield yard


async def names(yard):
    return [info.name for info in await yard.manager.list()]


async def test_many_who_ask_for_one_key_at_once_get_one_sandbox(yard):
    async def obtain(owner="ann", scope="conversation", key="c1", **more):
        info, is_new = await yard.manager.obtain(Order(owner=owner, scope=scope, key=key, **more))
        return info.id, is_new

    found = await asyncio.gather(*(obtain() for _ in range(10)))
    assert (len({id for id, _ in found}), sum(is_new for _, is_new in found)) == (1, 1)
    assert (await obtain(owner="bob"))[1]
    assert (await obtain(scope="user", key=""))[1]
    for options in ({"scope": "shared"}, {"scope": "agent", "agent": "coder"}):
        first, _ = await obtain(**options)
        assert await obtain(owner="bob", **options) == (first, False)
    made = await asyncio.gather(yard.create("same"), yard.create("same"), return_exceptions=True)
    assert isinstance(made[1], Conflict)
    with pytest.raises(OverLimit, match="max_sandboxes"):
        await yard.create()


async def test_a_bad_order_is_refused_and_leaves_nothing(yard):
    for options, cause in [
        ({"name": "../up"}, "not a name"),
        ({"profile": "absent"}, "no profile"),
        ({"agent": "absent"}, "no agent"),
        ({"task": "T-1"}, "needs its agent"),
        ({"scope": "conversation"}, "needs a key"),
        ({"scope": "world"}, "no scope"),
        ({"visibility": "team"}, "needs a team"),
        ({"scope": "user", "key": "a\nb"}, "printable"),
        ({"profile": "hourly", "ttl": 3601}, "between a second and 1h"),
    ]:
        with pytest.raises(ExeatError, match=cause):
            await yard.create(**options)
    assert yard.folders() == []
    with pytest.raises(NotFound):
        await yard.manager.get("absent")


async def test_snapshot_restore_and_fork(yard):
    manager = yard.manager
    await yard.create("box", agent="coder")
    await yard.out("box", "echo one >file; echo home >~/file; echo scratch >/tmp/file; sleep 99 &")
    assert (await manager.snapshot("box", "first", by=BY)).size == 9
    await yard.out("box", "echo two >file; touch later")
    await manager.fork("box", Order(owner=BY, name="now"))
    await manager.fork("box", Order(owner=BY, name="then"), "first")
    await yard.out("now", "echo three >>file")
    look = "cat file ~/file /tmp/file; pgrep sleep || true"
    assert await yard.out("then", look) == "one\nhome"
    assert await yard.out("box", "cat file") == "two"

    waiting = await yard.start("box", "sleep 99")
    restored = await manager.restore("box", "first", by=BY)
    assert (restored.state, len(restored.agents)) == ("running", 1)
    assert (await waiting.wait()).stopped == "restored"
    assert await yard.out("box", "ls; cat file") == "file\none"

    with pytest.raises(Conflict):
        await manager.snapshot("box", "first", by=BY)
    await manager.snapshot("box", by=BY)
    with pytest.raises(OverLimit):
        await manager.snapshot("box", by=BY)
    await manager.remove_snapshot("box", "first", by=BY)
    with pytest.raises(NotFound, match="no snapshot"):
        await manager.restore("box", "first", by=BY)
    assert len(list((yard.top / restored.id).iterdir())) == 3  # the record, files and a snapshot

    await manager.detach("box", "coder", by=BY)
    await manager.remove("box", by=BY)
    await yard.station.broker.flushed()
    acts = [each["act"] for each in yard.records("sandbox") if each["sandbox"] == restored.id]
    assert [act for act in acts if act != "exec"] == [
        *("create", "attach", "snapshot", "hibernate", "restore", "resume", "snapshot"),
        *("remove_snapshot", "detach", "remove"),
    ]
    verified = await asyncio.to_thread(yard.project.exeat, "audit verify")
    assert verified.returncode == 0, verified.stdout + verified.stderr


async def test_each_hibernation_leaves_a_checkpoint(yard):
    await yard.create("box", profile="saved")
    for number in range(4):
        await yard.out("box", f"echo {number} >file")
        info = await yard.manager.hibernate("box", by=BY)
    assert [each.automatic for each in info.snapshots] == [True] * 3
    await yard.manager.restore("box", info.snapshots[0].name, by=BY)
    assert await yard.read("box", "file") == b"1\n"


async def test_the_reaper(yard):
    await yard.create("busy", profile="sleepy")
    working = await yard.start("busy", "cat", stdin=True)
    await yard.create("idle", profile="sleepy")
    await yard.write("idle", "file", b"kept")
    await yard.create("ephemeral", profile="fleeting")
    await yard.create("expired", ttl=1)

    async def is_reaped():
        return len(yard.folders()) == 2 and await yard.state("idle") == "hibernated"

    await until(is_reaped, "the reaper")
    assert (await names(yard), working.exit) == (["busy", "idle"], None)
    assert await yard.out("idle", "cat file") == "kept"


async def test_the_files_outlast_the_ttl_for_as_long_again(tmp_path, monkeypatch, capfd):
    async with (yard := Yard(tmp_path, monkeypatch, CONFIG)):
        box = await yard.create("box", profile="hourly")
        await yard.write("box", "file", b"work")
    record = yard.top / box.id / "record.json"
    past = {"created_at": time.time() - 9000, "expires_at": time.time() - 5400}
    record.write_text(json.dumps(json.loads(record.read_text()) | past))

    async def is_removed():
        return not await names(yard)

    async with yard:
        await until(is_removed, "the reaper")
    async with yard:
        await yard.create("box")
    [kept] = yard.top.glob("*/files-0/workspace/file")
    assert kept.read_bytes() == b"work"
    assert str(kept.parent) in capfd.readouterr().err
    aside = kept.parents[2]
    assert 3000 < int(aside.name.rpartition("-")[2]) - time.time() <= 3601
    aside.rename(aside.with_name(f"{box.id}.until-1"))
    async with yard:
        pass
    assert len(yard.folders()) == 1


async def test_an_ephemeral_sandbox_is_not_idle_because_it_crashed_or_lost_its_profile(yard):
    await yard.reload({"profiles": {"brief": CONFIG["profiles"]["brief"] | {"idle": "1h"}}})
    await yard.create("box", profile="brief")
    box, working = yard.manager._roster.find("box"), await yard.start("box", "sleep 99")
    await yard.reload({})
    box.record.used_at -= 7200  # the command has run for two hours
    os.kill(box.running.sandbox.pid, 9)
    assert (await working.wait()).stopped == "crashed"
    assert not box.is_idle(time.time() + 1800)


async def test_a_failure_in_stopping_leaves_no_agent_and_no_sandbox_stuck(yard, monkeypatch):
    await yard.reload({"agents": {"coder": {}, "reviewer": {}}})
    await yard.create("box", agent="coder")
    await yard.manager.attach("box", "reviewer", by=BY)

    async def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(yard.manager._roster.find("box").running.warden, "close", fail)
    assert (await yard.manager.hibernate("box", by=BY)).state == "hibernated"
    assert yard.station.sessions == {}
    assert await yard.out("box", "echo awake", agent="coder") == "awake"


async def test_a_name_is_not_free_while_a_crash_would_bring_its_sandbox_back(yard):
    record = yard.top / (await yard.create("box")).id / "record.json"
    removing = asyncio.create_task(yard.manager.remove("box", by=BY))
    while await names(yard):
        await asyncio.sleep(0)
    assert not record.exists()
    await removing


async def test_a_caller_that_gives_up_leaves_nothing_half_done(yard):
    creating = asyncio.create_task(yard.create("box"))
    await asyncio.sleep(0)
    creating.cancel()
    assert not (await yard.manager.obtain(Order(owner=BY, name="box")))[1]
    await yard.manager.hibernate("box", by=BY)
    starting = asyncio.create_task(yard.start("box", "sleep 99"))
    await asyncio.sleep(0)
    starting.cancel()
    await yard.out("box", "while pgrep -x sleep; do :; done", timeout=30)


async def test_a_restart_and_what_the_store_may_hold(tmp_path, monkeypatch, capfd):
    descendants = len(ProcessTable().tree(os.getpid()))
    async with (yard := Yard(tmp_path, monkeypatch, CONFIG)):
        order = Order(owner=BY, name="box", agent="coder", scope="user", team="web")
        before, _ = await yard.manager.obtain(order)
        damaged = await yard.create("damaged")
        await yard.create("ephemeral", profile="brief")
        await yard.write("box", "file", b"kept")
        with pytest.raises(Conflict, match="another process manages"):
            async with Manager.open(yard.station):
                pass
        Store(yard.project.home, "another-project").close()
    assert len(ProcessTable().tree(os.getpid())) == descendants
    (yard.top / damaged.id / "record.json").write_text("{")
    (yard.top / before.id / "snapshot-00/half").mkdir(parents=True)
    async with yard:
        after, is_new = await yard.manager.obtain(Order(owner=BY, scope="user"))
        assert (after.id, after.agents, after.team) == (before.id, before.agents, "web")
        assert (after.state, is_new, await names(yard)) == ("hibernated", False, ["box"])
        assert await yard.out("box", "cat file", agent="coder") == "kept"
    assert "is damaged" in capfd.readouterr().err
    assert (yard.top / damaged.id / "files-0").exists()
    assert not (yard.top / before.id / "snapshot-00").exists()

    record = yard.top / before.id / "record.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 2}))
    with pytest.raises(ExeatError, match="newer exeat"):
        await yard.__aenter__()


DOOMED = """
import asyncio, sys
from exeat.config import load
from exeat.sandboxes.manager import Manager
from exeat.sandboxes.terms import Order
from exeat.session import run_loop
from exeat.station import Station

async def main():
    async with Station.open(load(sys.argv[1])) as station, Manager.open(station) as manager:
        while not (await manager.pools())[0].ready:
            await asyncio.sleep(0.05)
        await manager.create(Order(owner="ops", name="brief", profile="brief"))
        await manager.create(Order(owner="ops", name="box", agent="coder"))
        script = "echo kept >file; (setsid sleep 99 &); echo up; sleep 99"
        await anext(await manager.exec("box", ["sh", "-c", script], by="ops"))
        print("ready", flush=True)
        await asyncio.sleep(99)

run_loop(main())
"""


async def test_a_killed_manager_leaks_nothing_and_the_next_finds_its_sandboxes(
    tmp_path, monkeypatch
):
    profiles = {"brief": CONFIG["profiles"]["brief"], "pooled": {"version": 1, "pool": 1}}
    agents = {"coder": {"budget": {"cpu_seconds": 1000}}}
    yard = Yard(tmp_path, monkeypatch, {"agents": agents, "profiles": profiles})
    argv, project = [sys.executable, "-c", DOOMED, yard.project.file], yard.project
    with subprocess.Popen(argv, env=project.env, stdout=subprocess.PIPE) as doomed:
        try:
            assert doomed.stdout.readline() == b"ready\n"
            pids = [each.pid for each in ProcessTable().tree(doomed.pid)]
            handles = [os.open(f"/proc/{pid}", os.O_RDONLY) for pid in pids]
            cgroups = {name for pid in pids for name in sandbox_cgroups(pid)}
            assert len(pids) >= 10
            assert len(cgroups) == (3 if usable_folders() else 0)
            assert open_leases(project.home)
        finally:
            doomed.kill()
    wait_until(lambda: not any(map(is_running, handles)), "every process to end")
    for handle in handles:
        os.close(handle)
    tops = usable_folders().values()
    wait_until(lambda: not any((top / n).exists() for top in tops for n in cgroups), "no cgroup")
    assert str(tmp_path) not in Path("/proc/self/mountinfo").read_text()
    assert len(yard.folders()) == 3

    project.write({"agents": agents})
    async with yard:
        assert (await names(yard), len(yard.folders())) == (["box"], 1)
        assert await yard.out("box", "cat file", agent="coder") == "kept"
    assert open_leases(project.home) == 0


def sandbox_cgroups(pid):
    return re.findall(r"exeat-sandbox-\w+", Path(f"/proc/{pid}/cgroup").read_text())


def is_running(folder):
    """By a descriptor, which no later process of the same number can pass for."""
    try:
        with open(os.open("stat", os.O_RDONLY, dir_fd=folder)) as status:
            return status.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def open_leases(home):
    with closing(sqlite3.connect(home / "ledger.db")) as ledger:
        return ledger.execute("SELECT count(*) FROM leases").fetchone()[0]
