"""The interface between a launcher and whatever isolates the agent."""

import asyncio
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from policies.errors import ExeatError
from sidecar.listeners import Listeners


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

    @property
    def shared(self) -> tuple[Mount, ...]:
        return (self.workspace, *self.mounts) if self.workspace else self.mounts

    @property
    def writable(self) -> list[Path]:
        return [self.home, *(mount.source for mount in self.shared if mount.writable)]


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
    door: socket.socket
    """Where `exeat run` inside asks for a sibling. Listening once `listeners` returns."""

    async def listeners(self) -> Listeners:
        """Wait until the sandbox stands. The caller owns the sockets."""

    async def run(self, command: Command) -> int:
        """Run on this process's streams, terminal and signals. Returns a shell's exit code."""

    def sibling(self, *, read_only: bool) -> "Sandbox":
        """A sandbox with an empty home, that sees no file which this one can't."""

    # The steps of `run`, for a command whose streams and signals are another process's.

    async def start(self, command: Command, pipes: Mapping[int, int]) -> int | None:
        """A stream with no pipe gets a terminal. Then its master is returned: call `proceed`."""

    def proceed(self) -> None:
        """The terminal has its size and modes."""

    def signal(self, number: int) -> None: ...

    async def wait(self, on_stop: Callable[[], None]) -> int: ...

    def close(self) -> None:
        """End every process in the sandbox, and wait until they have gone."""


class Runtime(Protocol):
    name: str

    def problems(self) -> list[ExeatError]:
        """Why this runtime can't work on this machine, each with its fix."""

    def create(self, spec: SandboxSpec) -> Sandbox:
        """Returns at once, so that the sidecar can start while the sandbox is built."""


async def readable(sock: socket.socket) -> None:
    loop, ready, descriptor = asyncio.get_running_loop(), asyncio.Event(), sock.fileno()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)
