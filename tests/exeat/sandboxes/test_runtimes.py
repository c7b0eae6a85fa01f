"""One life, from start to end, on each runtime that isolates."""

import asyncio
import signal
from importlib import import_module

import pytest

from policies.errors import ExeatError
from tests.support.lasting import BY, Yard, finish
from tests.support.programs import program
from tests.support.rootfs import root_file_system
from tests.support.upstream import Upstream

pytestmark = pytest.mark.slow
PROGRAMS = {"bubblewrap": "bwrap", "oci": "podman", "gvisor": "runsc"}
SLEEPERS = "cat /proc/[0-9]*/comm 2>/dev/null | grep -c '^sleep' || true"
# Which of the resident's streams a command can open. An old gVisor guards no process's descriptors.
INTRUDE = """
read -r _ _ _ resident _ </proc/$PPID/stat
for n in 3 4; do { echo $n 9>>/proc/$resident/fd/$n; } 2>&-; done; true
"""


async def control_commands(yard):
    assert await yard.out("box", "test -t 0 && stty size", terminal=(30, 100)) == "30 100"

    waiting = await yard.start("box", "trap 'exit 7' TERM; echo up; sleep 99 & wait")
    await anext(waiting)
    waiting.signal(signal.SIGTERM)
    assert (await waiting.wait()).code == 7
    late = await yard.run("box", "(setsid sleep 99 &); sleep 99", timeout=0.5)
    assert (late.code, late.stopped) == (124, "timeout")

    assert await yard.out("box", INTRUDE) == ""


@pytest.mark.parametrize("runtime", ["namespace", "bubblewrap", "oci", "gvisor", "qemu"])
async def test_a_whole_life(runtime, tmp_path, monkeypatch):
    profile = {"version": 1, "runtime": runtime}
    if runtime in PROGRAMS:
        program(PROGRAMS[runtime])
    if runtime == "oci":
        profile["image"] = str(root_file_system())
    if runtime == "qemu":
        for name, value in import_module("tests.support.vm").vm_environment().items():
            monkeypatch.setenv(name, value)
    with Upstream() as upstream:
        rule = {"host": f"api.test:{upstream.port}", "addresses": ["127.0.0.1/32"]}
        config = {"profiles": {"it": profile}, "agents": {"coder": {"allow": [rule]}}}
        config["upstream"] = {"hosts": {"api.test": "127.0.0.1"}}
        fetch = f"curl -s -o /dev/null -w '%{{http_code}}' http://api.test:{upstream.port}/"
        async with Yard(tmp_path, monkeypatch, config) as yard:
            manager = yard.manager
            assert (await yard.create("box", profile="it")).runtime == runtime
            await yard.write("box", "in", b"sent")
            ran = await yard.run("box", "cat in; echo $PWD >out; echo oops >&2; exit 3")
            assert ran == (3, "sent", "oops\n", None)
            assert await yard.read("box", "out") == b"/workspace\n"

            echo = await yard.start("box", "cat", stdin=True)
            reading = asyncio.create_task(finish(echo))
            await echo.write(b"x" * 600_000)
            echo.close_stdin()
            assert (await reading).out == "x" * 600_000
            if runtime != "qemu":  # whose kernel is Linux, and whose every command takes a second
                await control_commands(yard)

            assert await yard.out("box", fetch) == "403"
            await manager.attach("box", "coder", by=BY)
            assert await yard.out("box", f"(setsid sleep 99 >/dev/null &); {fetch}") == "200"
            await manager.detach("box", "coder", by=BY)
            assert await yard.out("box", SLEEPERS) == "0"
            assert len(upstream.requests) == 1

            assert (await manager.hibernate("box", by=BY)).state == "hibernated"
            if runtime != "qemu":  # whose every boot takes seconds
                assert await yard.out("box", "cat out") == "/workspace"
            await manager.remove("box", by=BY)
            assert yard.folders() == []


async def test_a_runtime_that_isolates_nothing_is_refused(tmp_path, monkeypatch):
    config = {"profiles": {"open": {"version": 1, "runtime": "none"}}}
    async with Yard(tmp_path, monkeypatch, config) as yard:
        with pytest.raises(ExeatError, match="none can't keep a lasting sandbox"):
            await yard.create(profile="open")
