"""The oci runtime: an image, under Podman or else Docker. No image is ever pulled."""

import os
import re
import resource
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from exeat.links import real, within
from exeat.runtimes.base import Feature, Isolation, SandboxSpec
from exeat.runtimes.container import CAPABILITIES
from exeat.runtimes.container.sandbox import ContainerSandbox, Engine
from exeat.runtimes.namespace.problems import unsupported_platform
from exeat.runtimes.namespace.runtime import PATIENCE, try_out
from exeat.runtimes.programs import TRUSTED_PATH, installed, require
from exeat.runtimes.view import View
from policies.errors import ExeatError

_IMAGE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:/@-]{0,510}")
# Where an engine finds its configuration and its images. None reaches the container.
_ENGINE_VARIABLES = re.compile(
    r"HOME|USER|XDG_(RUNTIME_DIR|(CONFIG|DATA)_HOME)|DBUS_SESSION_BUS_ADDRESS"
    r"|CONTAINERS_(STORAGE_)?CONF"
)
_PID_MAX = Path("/proc/sys/kernel/pid_max")
_OPTIONS = (
    *("run", "--rm", "--pull=never", "--network=none", "--no-healthcheck", "--workdir=/"),
    *("--user=0:0", "--cap-drop=all", *(f"--cap-add={name}" for name in CAPABILITIES)),
    *("--security-opt=no-new-privileges", "--log-driver=none", "--tmpfs=/tmp"),
    "--security-opt=label=disable",  # SELinux would need the user's files to be relabelled
    *("--env=LD_PRELOAD=", "--env=LD_AUDIT="),  # an image's would be loaded into init
)


class OciRuntime:
    name = "oci"
    isolation = Isolation.CONTAINER
    supports = frozenset({Feature.CAPTURE, Feature.IMAGE, Feature.LASTING})

    @property
    def is_tried_out(self) -> bool:
        return not _docker()

    @staticmethod
    def problems() -> list[ExeatError]:
        if problem := unsupported_platform():
            return [problem]
        if docker := _docker():
            return _docker_problems(docker)
        with tempfile.TemporaryDirectory() as empty:
            os.chmod(empty, 0o755)
            return try_out(lambda spec: OciSandbox(replace(spec, image=empty)))

    def create(self, spec: SandboxSpec) -> "OciSandbox":
        if spec.image and spec.image.startswith("/"):
            folder = real(spec.image)
            if not folder.is_dir():
                raise ExeatError(f"the image {spec.image} is not a folder")
            for path in spec.hidden:
                if within(real(path), folder):
                    raise ExeatError(f"the image {spec.image} would expose {path}")
            # Or a sandbox could change what the next one starts with.
            spec = replace(spec, read_only=(*spec.read_only, folder))
        return OciSandbox(spec)


class OciSandbox(ContainerSandbox):
    is_detached = True

    def __init__(self, spec: SandboxSpec, view: View | None = None) -> None:
        super().__init__(spec, view, choose_engine(spec.image))


def choose_engine(image: str | None) -> Engine:
    docker = _docker()
    options = [docker, *_OPTIONS, "--userns=host"] if docker else _podman()
    if image is None:
        raise ExeatError("the oci runtime needs an image", "name one with --image, or in a profile")
    if image.startswith("/"):
        if docker:
            raise ExeatError("Docker can't run a folder", "import it as an image, or use Podman")
        named = ["--rootfs", f"{real(image)}:O"]  # O: under an overlay, so it never changes
    elif _IMAGE_NAME.fullmatch(image):
        named = [image]
    else:
        raise ExeatError(f"{image!r} is neither an image's name nor a folder's absolute path")
    variables = {k: v for k, v in os.environ.items() if _ENGINE_VARIABLES.fullmatch(k)}
    mount, start = ["--volume={source}:{target}:ro"], ["--entrypoint={init}", *named]
    return Engine(options, mount, start, variables | {"PATH": TRUSTED_PATH})


def _podman() -> list[str]:
    if problem := unsupported_platform():
        raise problem
    options = [require("podman", "podman")]
    if os.path.isdir("/sys/fs/cgroup/unified") and installed("runc"):
        options.append("--runtime=runc")  # crun refuses a mix of cgroups v1 and v2
    options += [*_OPTIONS, "--userns=host", "--http-proxy=false", "--image-volume=ignore"]
    # Podman's defaults may be above this process's, and raising them takes a capability.
    # It lowers its own limit on processes to pid_max.
    options.append("--ulimit=nofile={}:{}".format(*resource.getrlimit(resource.RLIMIT_NOFILE)))
    limits = resource.getrlimit(resource.RLIMIT_NPROC)[0], int(_PID_MAX.read_text())
    options.append(f"--ulimit=nproc={min(limit for limit in limits if limit >= 0)}")
    return options


def _docker() -> str | None:
    return None if installed("podman") else installed("docker")


def _docker_problems(docker: str) -> list[ExeatError]:
    """It can't be tried out with no image."""
    if os.geteuid() != 0:
        return [ExeatError("only root can enter Docker's containers", "install the package podman")]
    try:
        subprocess.run([docker, "version"], capture_output=True, timeout=PATIENCE, check=True)
    except (OSError, subprocess.SubprocessError):
        return [ExeatError("no Docker engine answers", "start it, or install the package podman")]
    return []
