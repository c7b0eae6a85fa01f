"""Docker is a script of the test's own here. No real engine of its is ever called."""

import os
import subprocess
from contextlib import closing

import pytest

from exeat.runtimes import programs
from exeat.runtimes.base import SandboxSpec
from exeat.runtimes.container.oci import OciRuntime
from exeat.runtimes.container.sandbox import ContainerSandbox, Engine
from policies.errors import ExeatError
from tests.support.programs import program
from tests.support.rootfs import root_file_system


@pytest.fixture
def docker(tmp_path, monkeypatch):
    (tmp_path / "docker").write_text("#!/bin/sh\necho 'Cannot connect to the daemon' >&2; exit 1")
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setattr(programs, "TRUSTED_PATH", str(tmp_path))


def test_docker_with_no_engine_starts_nothing(docker, tmp_path):
    assert "podman" in OciRuntime.problems()[0].hint
    with (
        closing(OciRuntime().create(SandboxSpec(tmp_path, image="debian"))) as sandbox,
        pytest.raises(ExeatError, match="Cannot connect to the daemon"),
    ):
        sandbox.wait_until_ready()


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (None, "needs an image"),
        ("--privileged", "neither an image's name"),
        ("/no/such/folder", "is not a folder"),
        ("/", "would expose"),
        ("/usr", "Docker can't run a folder"),
    ],
)
def test_a_bad_image_is_refused(docker, tmp_path, image, message):
    with pytest.raises(ExeatError, match=message):
        OciRuntime().create(SandboxSpec(tmp_path, hidden=(tmp_path / "secret",), image=image))


def test_a_container_on_the_hosts_network_is_refused(tmp_path):
    options = [program("bwrap"), "--as-pid-1", "--unshare-pid", "--unshare-uts", "--proc", "/proc"]
    engine = Engine(options, ("--ro-bind", "{source}", "{target}"), ("{init}",), {})
    with (
        closing(ContainerSandbox(SandboxSpec(tmp_path), None, engine)) as sandbox,
        pytest.raises(ExeatError, match="shares the host's net namespace"),
    ):
        sandbox.wait_until_ready()


@pytest.mark.slow
def test_a_named_image_brings_its_files_and_variables_under_podmans_filter(ground_of):
    ground = ground_of("oci")
    storage = ground.folder / "storage.conf"
    storage.write_text(
        f'[storage]\ndriver = "vfs"\ngraphroot = "{ground.folder}/images"\n'
        f'runroot = "{ground.folder}/run"\n'
    )
    ground.project.env["CONTAINERS_STORAGE_CONF"] = str(storage)
    archive = subprocess.check_output(["tar", "-cC", root_file_system(), "."])
    subprocess.run(
        [program("podman"), "import", "--change=ENV GREETING=hello", "-", "localhost/test"],
        input=archive,
        env=ground.project.env,
        capture_output=True,
        check=True,
    )
    ground.site("api.test")
    script = "cat /etc/os-release; echo $GREETING; grep Seccomp_ /proc/self/status; ls /.exeat"
    output, errors = ground.start(script, "--image", "localhost/test").communicate(timeout=60)
    assert output.split() == ["ID=exeat-test", "hello", "Seccomp_filters:", str(filters() + 2)]
    assert "No such file" in errors
    absent = ground.start("true", "--image", "localhost/absent")
    assert "localhost/absent" in absent.communicate(timeout=60)[1]
    assert absent.returncode == 2
    listing = [program("podman"), "ps", "--all", "--quiet"]
    assert subprocess.check_output(listing, env=ground.project.env) == b""


def filters():
    with open(f"/proc/{os.getpid()}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("Seccomp_filters"))
