"""No sandbox chooses what a later one is made from."""

from contextlib import closing

import pytest

from exeat.runtimes.base import Command, SandboxSpec
from exeat.runtimes.namespace.runtime import NamespaceSandbox
from exeat.runtimes.qemu import image
from exeat.runtimes.qemu.runtime import QemuRuntime
from tests.support.serve import Project
from tests.support.vm import vm_environment

pytestmark = pytest.mark.slow
REFUSAL = "where a sandbox could write"


def run(project, script, *options):
    return project.exeat("run", "--agent", "lead", *options, "--", "sh", "-c", script)


@pytest.mark.parametrize("planting", ["mkdir root", "ln -s ../private root"])
def test_an_image_that_a_sandbox_could_have_made_is_refused(tmp_path, planting):
    project = Project(tmp_path, {"agents": {"lead": {}}})
    (project.work.parent / "private").mkdir()
    boxed = {"version": 1, "runtime": "oci", "workspace": "isolated"}
    project.write({"agents": {"lead": {}}, "profiles": {"boxed": boxed}})
    assert run(project, planting).returncode == 0

    done = run(project, "true", "--profile", "boxed", "--image", "./root")
    assert done.returncode == 2
    assert f"the image {project.work}/root" in done.stderr
    assert REFUSAL in done.stderr


def test_an_image_cannot_hold_a_writable_mount(tmp_path):
    project = Project(tmp_path, {"agents": {"lead": {}}})
    (etc := tmp_path / "root/etc").mkdir(parents=True)
    options = ("--runtime", "oci", "--image", str(etc.parent), "--mount", f"{etc}:/data:rw")
    assert REFUSAL in run(project, "true", *options).stderr


@pytest.mark.parametrize("variable", [image.KERNEL_VARIABLE, image.BUSYBOX_VARIABLE])
def test_a_kernel_or_busybox_that_a_sandbox_could_have_chosen_is_refused(tmp_path, variable):
    project = Project(tmp_path, {"agents": {"lead": {}}})
    project.env |= vm_environment()
    assert run(project, f"ln -s {project.env[variable]} part").returncode == 0
    project.env[variable] = str(project.work / "part")

    done = run(project, "true", "--runtime", "qemu")
    assert (done.returncode, REFUSAL in done.stderr) == (2, True), done.stderr


def test_the_monitor_loads_no_library_from_the_working_folder(tmp_path, monkeypatch):
    environ = {"EXEAT_HOME": str(tmp_path / "state"), "LD_LIBRARY_PATH": "/usr/lib::lib:"}
    for name, value in (vm_environment() | environ).items():
        monkeypatch.setenv(name, value)
    (home := tmp_path / "home").mkdir()
    sent = []
    monkeypatch.setattr(NamespaceSandbox, "_send_command", lambda _, it, __: sent.append(it))
    with closing(QemuRuntime().create(SandboxSpec(home))) as sandbox:
        sandbox._send_command(Command(["true"], {}, {}), {})
    assert sent[0].environment == {"LD_LIBRARY_PATH": "/usr/lib"}
