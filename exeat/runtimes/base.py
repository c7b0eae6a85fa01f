"""The interface between a launcher and whatever isolates the agent."""

import asyncio
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from policies.errors import ExeatError
from sidecar.listeners import Listeners

if TYPE_CHECKING:
    from exeat.runtimes.namespace.templates import Templates


class Isolation(StrEnum):
    """What stands between a command and the host, weakest first. Compare by `strength`."""

    PROCESS = "process"  # namespaces and a system call filter, over the host's programs
    CONTAINER = "container"  # the same, with an image in place of the host's programs
    KERNEL = "kernel"  # a kernel in user space answers the system calls
    VM = "vm"  # a machine of its own

    @property
    def strength(self) -> int:
        return list(Isolation).index(self)


class Feature(StrEnum):
    CAPTURE = "capture"  # clients that ignore the proxy variables are served too, with DNS
    HOST_TOOLS = "host-tools"  # with no image, the host's programs work inside
    IMAGE = "image"  # takes `SandboxSpec.image`
    SIBLINGS = "siblings"  # `exeat run` works inside
    LASTING = "lasting"  # its sandboxes are `LastingSandbox`es, and it takes `SandboxSpec.own`


@dataclass(frozen=True, slots=True)
class Limits:
    """The launcher enforces these. A runtime reads them if it has a machine to size."""

    cpus: float | None = None
    memory: int | None = None  # bytes
    processes: int | None = None


@dataclass(frozen=True, slots=True)
class Mount:
    source: Path
    target: Path
    writable: bool = False


@dataclass(frozen=True, slots=True)
class SandboxSpec:
    """What of the host a sandbox may see. Sources are real paths, free of symbolic links."""

    home: Path
    """The host's folder that becomes the sandbox's home."""
    workspace: Mount | None = None
    mounts: tuple[Mount, ...] = ()
    search_path: tuple[Path, ...] = ()
    """Folders of programs that should work inside."""
    hidden: tuple[Path, ...] = ()
    """Never readable, whichever mount holds them."""
    read_only: tuple[Path, ...] = ()
    """Never changed, moved or replaced, whichever mount holds them."""
    helpers: tuple[Path, ...] = ()
    """Folders that come first on PATH, to be filled by the command's `files`."""
    python: Path | None = None
    """An interpreter that should work inside, though it need not be on PATH."""
    image: str | None = None
    """An image's name, or the absolute path of a folder that holds a root file system."""
    limits: Limits = Limits()
    cgroups: tuple[Path, ...] = ()
    """The launcher's folders, one for each hierarchy. See `enrol`."""
    own: tuple[Mount, ...] = ()
    """More folders like `home`: no program of the host's uses them, so they need no guards."""
    templates: "Templates | None" = None
    """Given for a lasting sandbox. The built-in runtimes fork their first process from it."""

    def enrol(self, pid: int) -> None:
        """A runtime calls this on the sandbox's first process, before that starts any other."""
        for folder in self.cgroups:
            try:
                (folder / "cgroup.procs").write_text(str(pid))
            except OSError as error:
                raise ExeatError(f"can't put the sandbox in {folder}: {error.strerror}") from None

    @property
    def shared(self) -> tuple[Mount, ...]:
        return (self.workspace, *self.mounts) if self.workspace else self.mounts

    @property
    def writable(self) -> list[Path]:
        mounts = (*self.own, *self.shared)
        return [self.home, *(mount.source for mount in mounts if mount.writable)]


@dataclass(frozen=True, slots=True)
class Command:
    argv: Sequence[str]
    environment: Mapping[str, str]
    """Laid over the runtime's own HOME, USER and PATH."""
    files: Mapping[Path, bytes]
    """Read-only inside, in place of any file of the same name. A `#!` makes one executable."""


class Sandbox(Protocol):
    warnings: list[str]
    """Where this sandbox falls short of what was asked. Complete once `listeners` returns."""
    pid: int
    """Every process of the sandbox descends from this one. Known once `listeners` returns."""
    credential: str | None
    """A password that the proxy must ask for, if others than the sandbox can reach it."""

    async def listeners(self) -> Listeners:
        """Wait until the sandbox stands. The caller owns the sockets."""

    async def run(self, command: Command) -> int:
        """Run on this process's streams, terminal and signals. Returns a shell's exit code."""

    def stop(self) -> None:
        """Start to kill every process, and return at once. `run` then returns 137."""

    def close(self) -> None:
        """End every process in the sandbox, and wait until they have gone."""


@runtime_checkable
class SandboxWithSiblings(Sandbox, Protocol):
    """What a runtime that supports `Feature.SIBLINGS` creates."""

    door: socket.socket
    """Where `exeat run` inside asks for a sibling. Listening once `listeners` returns."""

    def sibling(self, *, read_only: bool) -> "SandboxWithSiblings":
        """A sandbox with an empty home, that sees no file which this one can't."""

    # The steps of `run`, for a command whose streams and signals are another process's.

    async def start(self, command: Command, pipes: Mapping[int, int]) -> int | None:
        """A stream with no pipe gets a terminal. Then its master is returned: call `proceed`."""

    def proceed(self) -> None:
        """The terminal has its size and modes."""

    def signal(self, number: int) -> None: ...

    async def wait(self, on_stop: Callable[[], None]) -> int: ...


@runtime_checkable
class LastingSandbox(Sandbox, Protocol):
    """What a runtime that supports `Feature.LASTING` creates."""

    def reside(self, files: Mapping[Path, bytes], pipes: Mapping[int, int]) -> None:
        """Start the resident, with a pipe or socket for each standard stream.

        It is called in a thread. `resident_command` gives it as an ordinary command.
        """

    async def wait(self, on_stop: Callable[[], None]) -> int:
        """Until the sandbox ends."""


class Runtime(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def isolation(self) -> Isolation | None: ...

    @property
    def supports(self) -> frozenset[Feature]: ...

    def problems(self) -> list[ExeatError]:
        """Why this runtime can't work on this machine, each with its fix or what to install.

        A runtime that starts a sandbox to find out may say so, with `is_tried_out = True`.
        """

    def create(self, spec: SandboxSpec) -> Sandbox:
        """Returns at once, so that the sidecar can start while the sandbox is built."""


def resident_command(python: Path, files: Mapping[Path, bytes]) -> Command:
    """For a sandbox in which the host's `python` works."""
    from exeat.runtimes.resident import MODULES

    source, library = Path(__file__).parent, Path("/etc/exeat-resident")
    copies = {library / "exeat/runtimes" / name: (source / name).read_bytes() for name in MODULES}
    start = (
        f"import sys; sys.path.append('{library}'); "
        "from exeat.runtimes.resident.loop import main; main()"
    )
    return Command([str(python), "-ISB", "-X", "utf8", "-c", start], {}, {**files, **copies})


async def readable(sock: socket.socket) -> None:
    loop, ready, descriptor = asyncio.get_running_loop(), asyncio.Event(), sock.fileno()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)
