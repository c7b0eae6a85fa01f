"""Commands in a lasting sandbox, and a resident that does not keep to the rules."""

import asyncio
import errno
import os
import sys

import pytest

from exeat.runtimes.resident import shepherd, wire
from exeat.sandboxes.execution import MAX_PIECES, Execution
from exeat.sandboxes.line import Line
from exeat.sandboxes.terms import OverLimit
from policies.errors import ExeatError
from tests.support.lasting import BY, Yard, finish, host_processes, until

pytestmark = pytest.mark.slow


@pytest.fixture
async def yard(tmp_path, monkeypatch):
    monkeypatch.setenv("REAL", "a-real-secret-value")
    secret = {"source": "env:REAL", "env": "TOKEN", "hosts": ["api.test"]}
    config = {"secrets": {"token": secret}, "sandboxes": {"max_commands": 8}}
    async with Yard(tmp_path, monkeypatch, config) as yard:
        await yard.create("box")
        yield yard


@pytest.fixture
def nap():
    """A command that no other test runs, and the text by which it is found on the host."""
    seconds = f"99.{int.from_bytes(os.urandom(4))}"
    return f"sleep {seconds}", f"sleep\0{seconds}"


async def test_folder_variables_input_and_failures(yard):
    await yard.out("box", "mkdir sub; printf 'echo plain' >script; chmod +x script; touch data")
    script = 'echo "$PWD $A ${REAL-unset}"; pwd -P; cat'
    assert await yard.out("box", script, cwd="sub", env={"A": "b c"}) == (
        "/workspace/sub b c unset\n/workspace/sub"
    )
    for argv, code, said in [
        (["./script"], 0, "plain"),
        (["nothing-here"], 127, "not found"),
        (["./data"], 126, "denied"),
        (["printf", "%s", "$(id); é"], 0, "$(id); é"),
        (["sh", "-c", "kill -SEGV $$"], 139, ""),
        (["sh", "-c", "yes | head -1; ls /proc/self/fd | xargs"], 0, "y\n0 1 2 3\n"),
    ]:
        ran = await finish(await yard.manager.exec("box", argv, by=BY))
        assert (ran.code, said in ran.out + ran.err) == (code, True), ran
    ran = await yard.run("box", "true", cwd="absent")
    assert (ran.code, "/workspace/absent" in ran.err) == (126, True)


async def test_what_can_not_be_run_is_refused_with_the_cause(yard):
    for argv, options, cause in [
        ([], {}, "no command"),
        ("ls -l", {}, "no command"),
        (["a\0b"], {}, "NUL"),
        (["\ud800"], {}, "Unicode"),
        (["echo", "x" * 200_000], {}, "each word"),
        (["true"], {"timeout": 0}, "time-out"),
        (["true"], {"timeout": float("nan")}, "time-out"),
        (["true"], {"terminal": (1, 70000)}, "rows"),
        (["true"], {"env": {"A=B": "c"}}, "name an ="),
        (["true"], {"env": {"COPY": "Bearer a-real-secret-value"}}, "would put the secret token"),
    ]:
        with pytest.raises(ExeatError, match=cause):
            await yard.manager.exec("box", argv, by=BY, **options)
    longest = ["x" * 100_000] * 9
    assert (await finish(await yard.manager.exec("box", ["true", *longest], by=BY))).code == 0


async def test_the_hosts_python_can_not_be_run_by_way_of_proc(yard):
    argv = ["/proc/self/exe", "-c", "import os; print(os.readlink('/proc/self/exe'))"]
    ran = await finish(await yard.manager.exec("box", argv, by=BY))
    assert ran.code != 0
    assert os.path.realpath(sys.executable) not in ran.out


async def test_unread_output_holds_up_its_own_command_alone(yard):
    flood = await yard.start("box", "head -c 20000000 /dev/zero; touch finished")
    deaf = await yard.start("box", "sleep 99", stdin=True)
    writing = asyncio.create_task(deaf.write(bytes(5_000_000)))
    assert await yard.out("box", "sleep 0.5; ls") == ""
    assert not writing.done()
    assert sum([len(output.data) async for output in flood]) == 20_000_000
    assert await yard.out("box", "ls") == "finished"
    deaf.kill()
    await writing
    assert (await deaf.wait()).stopped == "killed"


async def test_several_at_once_up_to_the_limit(yard):
    runs = [await yard.start("box", f"read word; echo $word {n}", stdin=True) for n in range(8)]
    assert (await yard.manager.get("box")).commands == 8
    with pytest.raises(OverLimit, match="max_commands"):
        await yard.start("box", "true")
    for number, run in reversed(list(enumerate(runs))):
        await run.write(b"hello\n")
        assert (await finish(run)).out == f"hello {number}\n"


async def test_a_time_out_ends_the_whole_tree_and_no_other(yard, nap):
    sleep, marker = nap
    await yard.out("box", "(while echo noise; do echo . >>alive; sleep 0.05; done) &")
    tree = f"trap '' TERM; (setsid {sleep} &); nohup {sleep} & kill -STOP $PPID; yes"
    stuck = await yard.start("box", tree, timeout=1)
    await stuck.gone.wait()  # though none of its output has been read
    assert host_processes(marker) == []
    ran = await finish(stuck)
    assert (ran.code, ran.stopped) == (124, "timeout")
    await yard.out("box", "rm alive; until [ -e alive ]; do sleep 0.05; done", timeout=30)


async def test_killing_its_shepherd_frees_no_process(yard, nap):
    sleep, marker = nap
    ran = await yard.run("box", f"(setsid {sleep} &); kill -9 $PPID; {sleep}")
    assert ran.code == 137
    assert host_processes(marker) == []
    await yard.run("box", "kill -9 -1 1; kill -STOP 1")
    assert await yard.out("box", "echo still here") == "still here"


def test_a_process_that_can_not_be_read_is_not_taken_for_gone(monkeypatch):
    """A command can lower the resident's limit on open files, for just as long as it likes."""

    def refuse(*_):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    monkeypatch.setattr(shepherd, "open", refuse, raising=False)
    with pytest.raises(OSError, match="open files"):
        shepherd.strays([])


async def test_a_terminal_has_job_control_and_a_size(yard):
    script = "trap 'stty size; exec sleep 99' WINCH; echo up; while sleep 0.05; do :; done"
    run = await yard.start("box", script, terminal=(24, 80))
    said = (await anext(run)).data
    run.resize(50, 132)
    while said.count(b"\n") < 2:
        said += (await anext(run)).data
    assert said == b"up\r\n50 132\r\n"

    async def is_interrupted():
        await run.write(b"\x03")
        return run.exit

    assert (await until(is_interrupted, "Ctrl-C")).code == 130


async def test_a_sandbox_that_dies_ends_its_commands_and_starts_again(yard):
    run = await yard.start("box", "echo kept >file; echo up; sleep 99")
    await anext(run)
    os.kill(yard.manager._roster.find("box").running.sandbox.pid, 9)
    assert (await run.wait()).stopped == "crashed"
    assert await yard.out("box", "cat file") == "kept"


@pytest.mark.parametrize(
    "lie",
    [
        wire.frame(wire.STDOUT, 1, bytes(wire.CHUNK)) * 5,
        wire.frame(wire.STDOUT, 2, b"of no command"),
        wire.frame(wire.EXITED, 1, b"long"),
        wire.frame(wire.STDERR, 1),
        wire.frame(wire.TAKEN, 1, b"\0\0\0\1"),
        wire.frame(99, 1),
        wire.HEAD.pack(wire.STDOUT, 1, 2**31) + bytes(3 * wire.CHUNK),
    ],
    ids=[
        "past the window",
        "unknown command",
        "bad code",
        "empty",
        "not sent",
        "unknown kind",
        "endless",
    ],
)
async def test_a_resident_that_breaks_a_rule_is_given_up(lie):
    line = Line(lambda: line.close("crashed"))
    orders, events = os.dup(line.theirs[0]), os.dup(line.theirs[1])
    line.listen()
    run = line.start({}, None, 60)
    await asyncio.gather(asyncio.to_thread(os.write, events, lie), return_exceptions=True)
    await asyncio.wait_for(run.gone.wait(), 30)
    assert sum([len(output.data) async for output in run]) <= wire.WINDOW
    assert run.exit.stopped == "crashed"
    os.close(orders)
    os.close(events)


async def test_output_in_tiny_pieces_takes_no_more_room():
    run = Execution(lambda *_: None, lambda: None, None, 60)
    for number in range(5000):
        run.hear(wire.STDOUT, b"%d," % number)
        run.hear(wire.STDERR, b"e")
    run.abandon("crashed")
    pieces = [output async for output in run]
    assert len(pieces) <= MAX_PIECES
    out = b"".join(piece.data for piece in pieces if piece.stream == "stdout")
    assert out == b"".join(b"%d," % number for number in range(5000))


async def test_a_resident_that_ignores_a_kill_is_given_up(monkeypatch):
    monkeypatch.setattr("exeat.sandboxes.execution.PATIENCE", 0.05)
    line = Line(lambda: line.close("crashed"))
    run = line.start({}, None, 0.01)
    assert (await run.wait()).code == 124
    assert not line.is_open
