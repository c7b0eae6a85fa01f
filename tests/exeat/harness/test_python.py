"""`exeat.Sandbox` and `exeat.AsyncSandbox`, against a real manager."""

import asyncio
import inspect
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import exeat
from tests.support.lasting import host_processes, until
from tests.support.programs import wait_until

pytestmark = pytest.mark.slow


def test_a_command_gives_its_output_and_code(box):
    result = box.exec("echo $A; pwd; cat; echo no >&2; exit 3", env={"A": "é"}, input="in")
    assert result == exeat.Result(3, "é\n/workspace\nin", "no\n")
    assert box.exec(["echo", "$A; x"], cwd="/tmp").stdout == "$A; x\n"
    assert box.exec(["no-such-program"]).exit_code == 127


def test_check_raises_with_the_result(box):
    with pytest.raises(exeat.CommandFailed, match="exited with 4: why") as failed:
        box.exec("echo why >&2; exit 4", check=True)
    assert pickle.loads(pickle.dumps(failed.value)).result.exit_code == 4


def test_a_failures_message_cannot_drive_a_terminal():
    failed = exeat.CommandFailed(exeat.Result(1, "", "one\n\x1b]52;c;eA==\x07"))
    assert str(failed).endswith("one\n\\x1b]52;c;eA==\\x07")


def test_a_time_out_keeps_the_output_so_far(box):
    with box.start("echo begun; sleep 600", timeout=2) as process:
        assert process.wait() == exeat.Result(124, "begun\n", "", "timeout")


def test_much_input_and_output_do_not_wait_for_each_other(box):
    data = os.urandom(2**21).hex()
    assert box.exec(["cat"], input=data).stdout == data
    cut = box.exec(["cat"], input=data, max_output=20)
    assert cut.truncated
    assert cut.stdout == f"{data[:10]}\n[{len(data) - 20:,} bytes left out]\n{data[-10:]}"


def test_output_streams_and_input_and_signals_follow(box):
    script = (
        "trap 'echo caught; exit 7' USR1; read line; echo got $line; while :; do sleep .1; done"
    )
    with box.start(script, stdin=True) as process:
        process.write("this\n")
        assert next(iter(process)) == exeat.Output("stdout", b"got this\n")
        process.signal(signal.SIGUSR1)
        result = process.wait()
        process.kill()
    assert (result.exit_code, result.stdout) == (7, "caught\n")


def test_a_terminal_has_a_size_that_can_change(box):
    with box.start("read x; stty size", terminal=(10, 20)) as process:
        process.resize(30, 40)
        process.write("\n")
        assert "30 40" in process.wait().stdout


def test_closing_a_process_kills_it(box):
    with box.start(["sleep", "76543"]):
        wait_until(lambda: host_processes("sleep\x0076543"), "the command")
    wait_until(lambda: not host_processes("sleep\x0076543"), "its end")
    with box.start(["sleep", "600"]) as process:
        process.kill()
        assert process.wait().stopped == "killed"


def test_a_dropped_process_ends_at_once_though_a_child_has_been_forked(project, box):
    script = f"""
import exeat, gc, os, sys
gc.disable()
process = exeat.Sandbox.get({box.id!r}).start("echo up; read x; echo on; sleep 600", stdin=True)
next(iter(process))
if not os.fork():
    del process
    os._exit(0)
os.wait()
process.write("\\n")
assert next(iter(process)).data == b"on\\n"
if os.fork():
    del process
    print("dropped", flush=True)
sys.stdin.read()
os._exit(0)
"""
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": project.file.parent}
    with subprocess.Popen([sys.executable, "-c", script], **streams) as harness:
        assert harness.stdout.readline() == b"dropped\n"
        wait_until(lambda: not box.info().commands, "its end")


async def test_a_second_reader_is_refused_and_not_left_waiting(project, box):
    same = await exeat.AsyncSandbox.get(box.id, config=project.file)
    async with await same.start(["sleep", "600"]) as process:
        first = asyncio.create_task(process.wait())
        await asyncio.sleep(0)
        with pytest.raises(exeat.Conflict, match="another task"):
            await asyncio.wait_for(process.wait(), 10)
        await process.kill()
        assert (await first).stopped == "killed"


def test_each_command_has_its_agents_rights(project):
    with project.sandbox() as box:
        assert box.exec(f"{project.curl}").stdout != "200"
        box.attach("lead")
        box.attach("reviewer")
        post = f"{project.curl} -d x"
        assert [box.exec(post, agent=it).stdout for it in ("lead", "reviewer")] == ["200", "403"]
        with pytest.raises(exeat.Conflict, match="several agents"):
            box.exec("true")
        box.detach("lead")
        assert box.exec(post).stdout == "403"


def test_only_a_sandbox_that_nothing_could_find_again_is_removed(project):
    named, keyed = project.sandbox("kept"), project.sandbox(key="chat/1 é")
    with named, keyed, project.sandbox() as nameless, keyed.fork() as fork:
        assert {nameless.name, fork.name} < {*project.names()}
    assert sorted(project.names()) == sorted([keyed.name, "kept"])
    used_at = keyed.info().used_at
    again = [project.sandbox("kept", agent="lead"), project.sandbox(key="chat/1 é")]
    assert [(it.id, it.created) for it in again] == [(named.id, False), (keyed.id, False)]
    assert keyed.info().used_at > used_at
    assert [each.agent for each in named.info().agents] == ["lead"]
    with pytest.raises(exeat.Conflict, match="another profile"):
        project.sandbox("kept", profile="other")
    for each in again:
        each.remove()


def test_threads_that_ask_for_one_key_share_one_sandbox(project):
    def ask(number):
        box = project.sandbox(key="raced", agent="lead")
        return box.id, box.exec(["echo", str(number)]).stdout

    with ThreadPoolExecutor(8) as threads:
        ids, said = zip(*threads.map(ask, range(8)), strict=True)
    assert (len({*ids}), said) == (1, tuple(f"{number}\n" for number in range(8)))
    project.sandbox(key="raced").remove()


def test_files_outlast_hibernation_and_come_back_with_a_snapshot(box):
    box.write("a b/?&é#", "one", mode=0o755)
    snapshot = box.snapshot()
    box.hibernate()
    box.write("a b/?&é#", b"\xfftwo")
    assert box.info().state == "hibernated"
    assert box.read_bytes("a b/?&é#", offset=1, limit=2) == b"tw"
    with box.fork(snapshot=snapshot.name) as fork:
        assert fork.read_text("/workspace/a b/?&é#") == "one"
        assert [each.agent for each in fork.info().agents] == ["lead"]
    box.restore(snapshot.name)
    box.exec("touch \"a b/$(printf '\\377')\"", check=True)
    assert [(it.name, it.size) for it in box.list_files("a b")] == [("?&é#", 3), ("\\xff", 0)]
    box.remove_snapshot(snapshot.name)
    assert box.info().snapshots == ()


def test_each_mistake_has_its_own_error(project, box):
    box.exec("ln -s /etc/passwd link", check=True)
    mistakes = [
        (exeat.NotFound, "no sandbox", lambda: exeat.Sandbox.get("../x", config=project.file)),
        (exeat.NotFound, "has no 'absent'", lambda: box.read_text("absent")),
        (exeat.NotFound, "not attached", lambda: box.exec("true", agent="reviewer")),
        (exeat.NotFound, "no snapshot", lambda: box.remove_snapshot("..")),
        (exeat.OverLimit, "more than 20", lambda: box.write("big", bytes(30_000_000))),
        (exeat.ExeatError, f"--stop -c {project.file}", lambda: project.sandbox(agent="keyless")),
        (exeat.ExeatError, "did you mean lead", lambda: project.sandbox(agent="leed")),
        (exeat.ExeatError, "outside the workspace", lambda: box.write("../x", "")),
        (exeat.ExeatError, "symbolic link", lambda: box.read_text("link")),
        (exeat.ExeatError, "no command", lambda: box.exec([])),
        (exeat.ExeatError, "above 0", lambda: box.exec("true", timeout=0)),
        (exeat.ExeatError, "not a manager's address", lambda: exeat.Remote("http://far.test")),
    ]
    for kind, words, mistake in mistakes:
        with pytest.raises(kind, match=words):
            mistake()
    assert box.exec("true").exit_code == 0


async def test_the_async_api_runs_commands_at_once_and_kills_what_is_cancelled(project):
    async def is_running():
        return host_processes("sleep\x0065432")

    async def is_gone():
        return not await is_running()

    async with exeat.AsyncSandbox(agent="lead", config=project.file) as box:
        first = box.exec("until [ -e second ]; do sleep .02; done; echo 1", timeout=60)
        results = await asyncio.gather(first, box.exec("touch second; echo 2"))
        assert [each.stdout for each in results] == ["1\n", "2\n"]
        async with await box.start(["cat"], stdin=True) as process:
            await process.write("x")
            await process.close_stdin()
            assert [output.data async for output in process] == [b"x"]
        sleeping = asyncio.create_task(box.exec(["sleep", "65432"]))
        await until(is_running, "the command")
        sleeping.cancel()
        await until(is_gone, "its end")
    assert box.name not in project.names()
    with pytest.raises(exeat.ExeatError, match="await it"):
        await exeat.AsyncSandbox(config=project.file).exec("true")


@pytest.mark.parametrize("name", ["Sandbox", "Process"])
def test_the_two_apis_are_alike(name):
    def shape(kind):
        found = inspect.getmembers(kind, inspect.isroutine)
        return {n: inspect.signature(it).parameters for n, it in found if not n.startswith("_")}

    assert shape(getattr(exeat, name)) == shape(getattr(exeat, f"Async{name}"))


def test_the_api_imports_nothing_heavy(project, box):
    heavy = "{'asyncio', 'pydantic', 'aiohttp', 'ssl', 'cryptography'}"
    script = f"import exeat, sys; exeat.Sandbox.get({box.id!r}).exec('true')\n"
    command = [sys.executable, "-c", f"{script}print({heavy} & {{*sys.modules}})"]
    assert subprocess.check_output(command, cwd=project.file.parent, timeout=60) == b"set()\n"
    assert all(getattr(exeat, name) for name in exeat.__all__)
