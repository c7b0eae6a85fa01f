import os
import signal
import subprocess
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from exeat.runtimes.namespace.runtime import NamespaceRuntime
from tests.support.programs import wait_until


def running(marker):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += [path] if marker.encode() in path.read_bytes() else []
    return found


def children(pid):
    return [int(n) for n in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("exit 7", 7, ""),
        ("kill -9 $$", 137, ""),
        (["no-such-program"], 127, "not found in the sandbox"),
        (["./data"], 126, "Permission denied"),
        (["./no-first-line"], 3, ""),
    ],
)
def test_the_exit_code_is_a_shells(own_box, command, code, message):
    own_box.write("data")
    own_box.write("no-first-line", "exit 3", 0o755)
    done = own_box.run(command)
    assert done.returncode == code
    assert message in done.stderr


def test_signals_reach_the_command(own_box):
    names = ["INT", "HUP", "USR1", "QUIT"]
    traps = "".join(f"trap 'echo {name}' {name}; " for name in names)
    process = own_box.start(traps + "echo ready; while :; do read line; done")
    assert process.stdout.readline() == "ready\n"
    for name in names:
        process.send_signal(getattr(signal, f"SIG{name}"))
        assert process.stdout.readline() == f"{name}\n"
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM


@pytest.mark.parametrize("victim", ["launcher", "keeper", "nobody"])
def test_no_process_outlives_the_run(box, victim):
    marker = uuid.uuid4().hex
    process = box.start(
        f"setsid sh -c 'trap \"\" HUP TERM; sleep 99; : {marker}' & echo up; read x"
    )
    assert process.stdout.readline() == "up\n"
    wait_until(lambda: len(running(marker)) >= 3, "the background process")
    if victim == "nobody":
        process.communicate("\n")
        assert not running(marker)
    else:
        os.kill(process.pid if victim == "launcher" else children(process.pid)[0], signal.SIGKILL)
        wait_until(lambda: not running(marker), "the sandbox to die", 10)


def test_the_command_has_no_privileges_and_no_stray_descriptors(box):
    with open(box.write("open"), "rb") as stray:
        script = "cat /proc/self/status; ls /proc/$$/fd; :"
        done = box.run(script, {"pass_fds": [stray.fileno()]})
    lines = done.stdout.splitlines()
    status = dict(line.split(":\t", 1) for line in lines if ":\t" in line)
    for name in ("CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb", "SigBlk"):
        assert int(status[name], 16) == 0, name
    # Signals 32 and 33 are glibc's own. Its posix_spawn, which make uses, leaves them ignored.
    assert int(status["SigIgn"], 16) & ~(0b11 << 31) == 0
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
    assert "0" not in status["Uid"].split()
    assert [line for line in lines if line.isdigit()] == ["0", "1", "2"]


def test_it_has_its_own_namespaces_and_an_init_that_reaps(box):
    kinds = ["pid", "ipc", "uts", "net", "mnt", "user", "cgroup"]
    script = "(true &); sleep 0.2; echo /proc/[0-9]*; cd /proc/self/ns; readlink " + " ".join(kinds)
    processes, *inside = box.output(script).splitlines()
    assert processes == "/proc/1 /proc/2"
    assert len(inside) == len(kinds)
    assert not set(inside) & {os.readlink(f"/proc/self/ns/{kind}") for kind in kinds}


def test_init_is_out_of_reach_and_never_held_the_launchers_variables(box):
    script = (
        "kill -INT 1; kill -9 1; cat /proc/1/environ || ls /proc/1/fd/* || env; echo end; read x"
    )
    process = box.start(script, {"env": os.environ | {"TOKEN": "launcher-only"}})
    seen = "".join(iter(process.stdout.readline, "end\n"))
    assert "HOME=/home/exeat" in seen
    assert "launcher-only" not in seen
    if os.getuid() == 0:
        (keeper,) = children(process.pid)
        assert Path(f"/proc/{children(keeper)[0]}/environ").read_bytes() == b""
    process.communicate("\n")
    assert process.returncode == 0


def test_it_cannot_regain_privileges_or_leave_a_setuid_file(box):
    box.write("program", mode=0o755)
    source = """if True:
        import ctypes, errno, os, socket
        def attempt(action):
            try:
                action()
                print("done")
            except OSError as error:
                print(errno.errorcode[error.errno])
        print(ctypes.CDLL(None).unshare(0x10000000))
        attempt(lambda: os.chmod("program", 0o4755))
        attempt(lambda: os.open("new", os.O_CREAT, 0o4755))
        attempt(lambda: os.chmod("program", 0o700))
        attempt(lambda: socket.socket(40, socket.SOCK_STREAM))  # AF_VSOCK
    """
    assert box.python(source).split() == ["-1", "EPERM", "EPERM", "done", "EAFNOSUPPORT"]


def test_streams_pass_whole_and_can_be_reopened_by_name(box):
    process = box.start("cat /dev/stdin; echo oops > /dev/stderr")
    assert process.communicate("x" * 10**6) == ("x" * 10**6, "oops\n")


def test_a_redirected_file_is_not_handed_over(box):
    source, log = box.write("../source", "input\n", 0o666), box.write("../log", "old\n", 0o666)
    script = "cat; echo two >&2; echo three > /dev/stdout; (echo changed > /proc/self/fd/0) 2>&-; :"
    with source.open() as stdin, log.open("a") as stdout:
        box.run(script, {"stdin": stdin, "stdout": stdout, "stderr": subprocess.STDOUT})
    assert source.read_text() == "input\n"
    assert log.read_text() == "old\ninput\ntwo\nthree\n"


def test_a_pipe_is_not_handed_over(own_box):
    process = own_box.start("readlink /proc/self/fd/0 /proc/self/fd/1")
    pipes = {f"pipe:[{os.fstat(end.fileno()).st_ino}]" for end in (process.stdin, process.stdout)}
    inside = process.communicate()[0].split()
    assert len(inside) == 2
    assert pipes.isdisjoint(inside)


def test_a_closed_pipe_ends_the_command(own_box):
    process = own_box.start(["yes"])
    process.stdout.close()
    assert process.wait(20) == 128 + signal.SIGPIPE


def test_nothing_is_imported_from_the_working_folder(own_box):
    for name in ("json", "socket", "sitecustomize", "exeat/__init__"):
        own_box.write(f"{name}.py", "raise SystemExit('imported')")
    assert own_box.output("echo fine") == "fine\n"


def test_this_machine_has_no_problems():
    assert NamespaceRuntime.problems() == []
