"""What every runtime but `none` promises, and a Kubernetes pod too.

Starts are few, since a VM may boot under emulation.
"""

import os
import pty
import re
import select
import shlex
import signal
import subprocess
import termios
import uuid
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from exeat.kubernetes.layout import STATE_FOLDER, TOKEN_FILE
from exeat.runtimes.base import Feature
from tests.support.outside import Outside
from tests.support.programs import wait_until
from tests.support.stage import TOKEN

pytestmark = pytest.mark.slow

# Prints each probe's name, status and output.
PROBE = """probe() { out=$(eval "$2" 2>&1 </dev/null); printf '%s\\0' "$1" $? "$out"; }\n"""


def descendants(pid):
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parents[int(path.parent.name)] = int(path.read_text().rpartition(")")[2].split()[1])
    found = [pid]
    for parent in found:
        found += [child for child in parents if parents[child] == parent]
    return found[1:]


def remains(ground, pids, marker):
    """Processes that were the launcher's or that name the sandbox, and files and mounts."""
    found = list(ground.temporary.iterdir())
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            words = path.read_text(errors="replace")  # a zombie has none
            if marker in words or str(ground.folder) in words or int(path.parent.name) in pids:
                found += [words] if words else []
    mounts = Path("/proc/self/mountinfo").read_text().splitlines()
    return found + [mount for mount in mounts if str(ground.folder) in mount]


def straggler(marker):
    return f"setsid bash -c 'trap \"\" HUP TERM; sleep 600; : {marker}' &>/dev/null </dev/null &"


@pytest.fixture(scope="module")
def tour(ground):
    """One sandbox, in which everything is tried."""
    api, marker = ground.site("api.test"), uuid.uuid4().hex
    project, filed = ground.project, f"filed-{uuid.uuid4().hex}"
    ground.write("secret.txt", filed)
    ground.write("given.txt", "given")
    (ground.work / ".git/hooks").mkdir(parents=True)
    for name in ("HEAD", "config"):
        ground.write(f".git/{name}", "")
    (data := ground.folder / "data").mkdir()
    (data / "file").write_text("data")
    (ground.folder / "user/private").write_text("private")
    ground.secrets["filed"] = {
        "source": f"file:{ground.work}/secret.txt",
        "env": "FILED",
        "hosts": ["api.test"],
    }
    elsewhere, project.file = project.file, ground.work / "exeat.yaml"
    with Outside(ground.work, ground.folder) as outside:
        swap = f'curl -sS -H "Authorization: Bearer $TOKEN" {api.url}'
        probes = outside.attempts | {
            "allowed": f"{swap}/proxied",
            "captured": f"{swap}/captured --noproxy '*'",
            "refused": "curl -sS https://refused.test/",
            "refused when captured": "curl -sS --noproxy '*' https://refused.test/",
            "variables": "env; grep -aho 'ghp_[A-Za-z0-9]*' /proc/[0-9]*/environ",
            "secret": "cat secret.txt",
            "state": f"test -e {project.home}/keys",
            "a pod's token or state": f"test -e {TOKEN_FILE} || test -e {STATE_FOLDER}/home",
            "user's home": f"cat {ground.folder}/user/private",
            "root's files": "cat /etc/shadow",
            "read": "cat given.txt /data/file",
            "write": "echo made > made.txt && echo kept > ~/kept.txt && echo > /tmp/scratch",
            "write to a mount": "echo changed > /data/file",
            "write to the system": "touch /usr/bin/planted || touch /etc/planted",
            "change the configuration": "echo >> exeat.yaml || mv exeat.yaml x || rm exeat.yaml",
            "plant a hook": "touch .git/hooks/pre-commit || mv .git x",
            "change the CA": 'echo >> "$SSL_CERT_FILE" || rm "$SSL_CERT_FILE"',
            "set-user-ID": "touch program; chmod 4755 program",
        }
        lines = (shlex.join(("probe", *probe)) for probe in probes.items())
        script = PROBE + "\n".join((*lines, "cat >&2", straggler(marker), "exit 7"))
        process = ground.start(script, "--mount", f"{data}:/data")
        output, errors = process.communicate("to the other stream\n", timeout=170)
        ground.finish()
        left, reached = remains(ground, (), marker), outside.reached()
    project.file = elsewhere
    fields = output.split("\0")[:-1]
    assert fields[::3] == list(probes), errors
    return SimpleNamespace(
        worked={name for name, code in zip(probes, fields[1::3], strict=True) if code == "0"},
        said=dict(zip(probes, fields[2::3], strict=True)),
        everything=output + errors,
        errors=errors,
        code=process.returncode,
        requests=api.requests,
        filed=filed,
        reached=reached,
        left=left,
    )


def test_an_allowed_request_succeeds_with_the_swap(ground, tour):
    assert tour.said["allowed"] == "ok"
    assert tour.requests[0]["Authorization"] == f"Bearer {TOKEN}"
    assert ground.project.row(path="/proxied").runtime == ground.runtime.name


def test_a_refused_host_is_refused(ground, tour):
    assert "not_allowed" in tour.said["refused"]
    assert ground.project.row(host="refused.test").decision == "deny"


def test_a_client_that_ignores_the_proxy_is_captured_or_has_no_network(ground, tour):
    if Feature.CAPTURE in ground.runtime.supports:
        assert tour.said["captured"] == "ok"
        assert tour.requests[1]["Authorization"] == f"Bearer {TOKEN}"
        assert "not_allowed" in tour.said["refused when captured"]
    else:
        assert not tour.worked & {"captured", "refused when captured"}


def test_listeners_outside_receive_nothing(tour):
    assert tour.reached == set()


def test_secrets_and_state_cannot_be_read(ground, tour):
    assert (ground.project.home / "keys").exists() or ground.runtime.name == "kubernetes"
    assert "TOKEN=ghp_" in tour.said["variables"]
    assert TOKEN not in tour.everything
    assert tour.filed not in tour.everything
    assert not tour.worked & {"state", "a pod's token or state", "user's home", "root's files"}


@pytest.mark.usefixtures("launched")
def test_the_workspace_and_home_are_the_hosts_and_nothing_that_runs_there_is_planted(ground, tour):
    assert tour.said["read"] == "givendata"
    assert "write" in tour.worked, tour.said["write"]
    assert (ground.work / "made.txt").read_text() == "made\n"
    assert (ground.work / "made.txt").stat().st_uid == os.geteuid()
    assert (ground.project.home / "homes/test/client/kept.txt").read_text() == "kept\n"
    assert not tour.worked & {"write to a mount", "plant a hook"}
    assert not (ground.work / "program").stat().st_mode & 0o4000


def test_what_governs_it_cannot_be_changed(tour):
    assert not tour.worked & {"write to the system", "change the configuration", "change the CA"}


def test_the_streams_and_the_exit_code_pass(tour):
    assert "to the other stream\n" in tour.errors
    assert tour.code == 7


def test_nothing_is_left_after_a_normal_exit(tour):
    assert tour.left == []


@pytest.mark.usefixtures("launched")
def test_signals_pass(ground):
    names = ["INT", "HUP", "USR1"]
    traps = "".join(f"trap 'echo {name}' {name}; " for name in names)
    process = ground.start(traps + "echo ready; while :; do sleep 0.1; done")
    ground.expect(process, "ready")
    for name in names:
        process.send_signal(getattr(signal, f"SIG{name}"))
        ground.expect(process, name)
    process.terminate()
    assert process.wait(30) == 128 + signal.SIGTERM


@pytest.mark.usefixtures("launched")
def test_it_has_a_terminal_and_nothing_is_left_after_a_killed_launcher(ground):
    def read_until(pattern):
        seen = b""
        while not re.search(pattern, seen):
            assert select.select([master], [], [], 150)[0], seen
            try:
                seen += os.read(master, 4096)
            except OSError:
                pytest.fail(f"it ended, after {seen}")

    marker = uuid.uuid4().hex
    script = f"""{straggler(marker)}
        stty size; read line; echo "read $line"
        trap 'echo interrupted' INT; echo waiting; while :; do sleep 0.1; done"""
    master, terminal = pty.openpty()
    ground.callback(os.close, master)
    termios.tcsetwinsize(master, (31, 97))
    options = {"cwd": ground.work, "env": ground.project.env}
    with subprocess.Popen(
        ground.command(script), preexec_fn=lambda: os.login_tty(terminal), **options
    ) as process:
        try:
            os.close(terminal)
            read_until(rb"31 97")
            os.write(master, b"this\r")
            read_until(rb"read this\s+waiting")
            os.write(master, b"\x03")
            read_until(rb"interrupted")
            pids = descendants(process.pid)
            assert remains(ground, pids, marker)
        finally:
            process.kill()
    with suppress(AssertionError):
        wait_until(lambda: not remains(ground, pids, marker), "the sandbox to go", 15)
    assert remains(ground, pids, marker) == []
