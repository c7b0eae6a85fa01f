import shutil
import signal
import subprocess
import tempfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

from exeat.runtimes.base import Feature
from exeat.runtimes.registry import find_runtime, runtime_names
from tests.support.ca import Ca
from tests.support.kubernetes import Cluster, pod
from tests.support.networks import NODE
from tests.support.programs import program
from tests.support.rootfs import root_file_system
from tests.support.stage import TOKEN, Stage

PROGRAMS = {"bubblewrap": "bwrap", "oci": "podman", "gvisor": "runsc"}
POD = "kubernetes"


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

    def finish(self):
        """After the command has ended."""

    def expect(self, process, line):
        found = process.stdout.readline()
        assert found == f"{line}\n", found or process.stderr.read()


class PodGround(Ground):
    """The sandbox is a pod that the webhook injected, and the project's state is the broker's."""

    def __init__(self):
        super().__init__("none")
        self.runtime = SimpleNamespace(name=POD, supports={Feature.CAPTURE})
        self.cluster = self.enter_context(Cluster())

    def site(self, host):
        server = self.cluster.site(host)
        server.url = self.allow(host, server.port, addresses=[f"{NODE}/32"])
        return server

    def start(self, script, *options):
        """Once. `options` are dropped: they would mount the host's files, which is refused."""
        self.configure()
        config = {key: self.project.config[key] for key in ("secrets", "agents")}
        hosts = dict.fromkeys(self.project.config["upstream"]["hosts"], NODE)
        config["upstream"] = {"ca_file": "upstream.pem", "hosts": hosts}
        config["identities"] = [{"service_accounts": "agents/default", "agents": "client"}]
        files = {"upstream.pem": self.cluster.ca.file.read_text()}
        for name, secret in self.secrets.items():
            files[name] = Path(secret["source"].removeprefix("file:")).read_text()
            config["secrets"][name] = secret | {"source": f"file:{name}"}
            config["agents"]["client"]["secrets"].append(name)
        config["secrets"]["token"]["shape"] = {"prefix": "ghp_"}
        self.cluster.add("Secret", "real", "exeat", stringData={"REAL_TOKEN": TOKEN})
        broker = {"envFromSecrets": ["real"]}
        self.cluster.install({"config": config, "files": files, "broker": broker})
        self.project.home = self.cluster.broker_home
        command = ["bash", "-c", script.replace("$", "$$")]
        stored = self.cluster.create(pod("client", container={"command": command}))
        running = self.enter_context(self.cluster.run(stored))
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._sidecar = running.containers["exeat-sidecar"]
        return running.start("agent", **pipes).process

    def finish(self):
        """The kubelet stops a native sidecar once the work is done, and a Job waits for that."""
        assert self._sidecar.stop() == 0, self._sidecar.log


@pytest.fixture(scope="module", params=[*(name for name in runtime_names() if name != "none"), POD])
def ground(request):
    with PodGround() if request.param == POD else Ground(request.param) as ground:
        yield ground


def pytest_collection_modifyitems(config, items):
    """A pod's launcher is the kubelet, which is not exeat's and does not run here."""

    def is_moot(item):
        return "launched" in item.fixturenames and item.callspec.params["ground"] == POD

    if moot := [
        item for item in items if item.path.parent == Path(__file__).parent and is_moot(item)
    ]:
        config.hook.pytest_deselected(items=moot)
        items[:] = [item for item in items if item not in moot]


@pytest.fixture
def launched(ground):
    """Marks a test of what `exeat run` does with the host's files, signals and terminal."""


@pytest.fixture
def ground_of():
    """For a test of one runtime alone."""
    made = []
    yield lambda name: made.append(Ground(name)) or made[-1]
    for ground in made:
        ground.close()
