"""The interface between a launcher and whatever isolates the agent."""

from collections.abc import Mapping, Sequence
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
    """Read-only inside, in place of any file of the same name."""


class Sandbox(Protocol):
    warnings: list[str]
    """Where this sandbox falls short of what was asked. Complete once `listeners` returns."""

    async def listeners(self) -> Listeners:
        """Wait until the sandbox stands. The caller owns the sockets."""

    async def run(self, command: Command) -> int:
        """Run on this process's streams, terminal and signals. Returns a shell's exit code."""

    def close(self) -> None:
        """End every process in the sandbox, and wait until they have gone."""


class Runtime(Protocol):
    name: str

    def problems(self) -> list[ExeatError]:
        """Why this runtime can't work on this machine, each with its fix."""

    def create(self, spec: SandboxSpec) -> Sandbox:
        """Returns at once, so that the sidecar can start while the sandbox is built."""
