import shutil
import signal
import subprocess
import tempfile
from importlib import import_module
from pathlib import Path

import pytest

from exeat.runtimes.base import Feature
from exeat.runtimes.registry import find_runtime, runtime_names
from tests.support.ca import Ca
from tests.support.programs import program
from tests.support.rootfs import root_file_system
from tests.support.stage import Stage

PROGRAMS = {"bubblewrap": "bwrap", "oci": "podman", "gvisor": "runsc"}


class Ground(Stage):
    """A stage whose sandboxes are one runtime's."""

    def __init__(self, name):
        # Not tmp_path, whose name may be too long for a Unix socket.
        folder = Path(tempfile.mkdtemp(prefix="exeat-")).resolve()
        super().__init__(folder, Ca(folder / "ca"))
        self.callback(shutil.rmtree, folder)
        self.runtime = find_runtime(name)
        self.temporary = folder / "tmp"
        self.temporary.mkdir()
        self.project.env["TMPDIR"] = str(self.temporary)
        self.options, self.secrets = ["--runtime", name], {}
        if name in PROGRAMS:
            program(PROGRAMS[name])
        if name == "qemu":
            self.project.env |= import_module("tests.support.vm").vm_environment()
        if self.runtime.isolation and Feature.HOST_TOOLS not in self.runtime.supports:
            self.options += ["--image", root_file_system()]

    def command(self, script, *options):
        self.configure()
        config = self.project.config
        self.project.write(config | {"secrets": config["secrets"] | self.secrets})
        options = ("--agent", "client", *self.options, *options)
        return self.project.command("run", *options, "--", "bash", "-c", script)

    def start(self, script, *options):
        process = subprocess.Popen(
            self.command(script, *options),
            cwd=self.work,
            env=self.project.env,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def expect(self, process, line):
        found = process.stdout.readline()
        assert found == f"{line}\n", found or process.stderr.read()


@pytest.fixture(scope="module", params=[name for name in runtime_names() if name != "none"])
def ground(request):
    with Ground(request.param) as ground:
        yield ground


@pytest.fixture
def ground_of():
    """For a test of one runtime alone."""
    made = []
    yield lambda name: made.append(Ground(name)) or made[-1]
    for ground in made:
        ground.close()
