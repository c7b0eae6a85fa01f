"""The guards that take work during a run, where another program starts the command."""

import asyncio
import os
import shutil
import signal
from contextlib import closing
from pathlib import Path

import pytest

from exeat.runtimes.base import Command, SandboxSpec
from exeat.runtimes.registry import find_runtime
from tests.support.programs import program
from tests.support.rootfs import root_file_system

pytestmark = pytest.mark.slow

NOBODY = 65534
PROGRAMS = {"namespace": "sh", "bubblewrap": "bwrap", "oci": "podman", "gvisor": "runsc"}


@pytest.fixture(params=PROGRAMS)
def job(request):
    program(PROGRAMS[request.param])
    image = str(root_file_system()) if request.param == "oci" else None
    return {"runtime": request.param, "image": image}


def replace(path, text):
    path.with_suffix(".new").write_text(text)
    os.replace(path.with_suffix(".new"), path)


def rootless_podman(box, job, request):
    """It needs an account, a folder to run in, and an image that the account can reach."""

    def end_its_pause_process():
        for file in run.rglob("pause.pid"):
            os.kill(int(file.read_text()), signal.SIGKILL)

    box.user = NOBODY
    (run := box.top / "run").mkdir(mode=0o700)
    job["image"] = shutil.copytree(job["image"], box.top / "image", symlinks=True)
    request.addfinalizer(end_its_pause_process)
    return {"env": os.environ | {"XDG_RUNTIME_DIR": str(run)}}


def test_the_guards_outlast_changes_on_the_host(box, job, request):
    options = rootless_podman(box, job, request) if job["image"] and box.user != os.getuid() else {}
    rules, token = box.write("exeat.yaml", "old"), box.write("token", "old")
    box.write(".git/HEAD")
    script = """
        grep -E 'CapEff|CapBnd' /proc/self/status | grep -v 0000000000000000
        no-such-program 2>/dev/null; echo $?; read x
        while (: >> exeat.yaml) 2>/dev/null; do sleep 0.05; done; echo protected
        echo .. > .git/commondir; while test -e .git/commondir; do sleep 0.05; done; echo removed
        sleep 30"""
    process = box.start(script, options, read_only=[rules], hidden=[token], **job)
    assert process.stdout.readline() == "127\n"
    replace(rules, "new")
    print(file=process.stdin, flush=True)
    assert process.stdout.readline() + process.stdout.readline() == "protected\nremoved\n"
    replace(token, "new")
    assert "token was replaced or removed" in process.communicate(timeout=20)[1]


@pytest.mark.parametrize("runtime", ["bubblewrap", "oci"])
def test_a_container_cannot_regain_privileges(own_box, runtime):
    program(PROGRAMS[runtime])
    job = {"runtime": runtime, "image": root_file_system() if runtime == "oci" else None}
    attempts = ("true", "unshare -U true", "grep 'NoNewPrivs:.0' /proc/self/status", "ls /.exeat")
    assert own_box.succeeding(*attempts, "cat /proc/1/environ", **job) == ["true"]


async def test_the_launcher_can_find_every_process_and_stop_them(own_box, job):
    (cgroup := own_box.top / "cgroup").mkdir()
    spec = SandboxSpec(own_box.home, image=job["image"], cgroups=(cgroup,))
    with closing(find_runtime(job["runtime"]).create(spec)) as sandbox:
        for listener in sandbox.wait_until_ready():
            listener.close()
        assert (cgroup / "cgroup.procs").read_text() == str(sandbox.pid)
        output, pipe = os.pipe()
        command = Command(["sh", "-c", "echo; sleep 60"], {}, {})
        await sandbox.start(command, dict.fromkeys(range(3), pipe))
        os.close(pipe)
        assert await asyncio.to_thread(os.read, output, 1) == b"\n"
        os.close(output)
        assert Path(f"/proc/{sandbox.pid}/task/{sandbox.pid}/children").read_text()
        sandbox.stop()
        assert await sandbox.wait(lambda: None) == 128 + signal.SIGKILL
