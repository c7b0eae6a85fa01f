"""The launcher's side of the gvisor runtime."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from exeat.links import real
from exeat.runtimes.base import Command, Feature, Isolation, SandboxSpec, resident_command
from exeat.runtimes.namespace.runtime import PYTHON_OPTIONS, NamespaceSandbox, try_out
from exeat.runtimes.programs import require
from exeat.runtimes.streams import RELAYED, TO_GROUP
from exeat.runtimes.survey import is_socket
from exeat.runtimes.view import View
from policies.errors import ExeatError

_OLD_RELEASE = b"20221219"  # Debian 12's
_GUEST = ("namespace/command.py", "gvisor/guest.py")


class GvisorRuntime:
    name = "gvisor"
    isolation = Isolation.KERNEL
    supports = frozenset({Feature.CAPTURE, Feature.HOST_TOOLS, Feature.LASTING})
    is_tried_out = True

    @staticmethod
    def problems() -> list[ExeatError]:
        return try_out(_start, ["true"])

    def create(self, spec: SandboxSpec) -> "GvisorSandbox":
        for mount in spec.mounts:
            if is_socket(mount.source):
                raise ExeatError(f"{mount.source} is a socket, which gVisor does not let in")
        sandbox = _start(spec)
        version = subprocess.run([require("runsc", "runsc"), "--version"], capture_output=True)
        if _OLD_RELEASE in version.stdout:
            sandbox.warnings.append(
                "under this runsc, from 2022, GNU ls and a blocking read() of a socket fail; "
                "put a newer one in /usr/local/bin"
            )
        return sandbox


def _start(spec: SandboxSpec) -> "GvisorSandbox":
    return GvisorSandbox(replace(spec, python=real(sys.executable), helpers=()))


class GvisorSandbox(NamespaceSandbox):
    keeper = "exeat.runtimes.gvisor.keeper"

    def __init__(self, spec: SandboxSpec, view: View | None = None) -> None:
        super().__init__(spec, view, runsc=os.fspath(real(require("runsc", "runsc"))), as_root=True)

    def reside(self, files: Mapping[Path, bytes], pipes: Mapping[int, int]) -> None:
        """In the guest's place, since an old gVisor gives orphans to process 1 alone."""
        super()._send_command(resident_command(real(sys.executable), files), pipes)
        self.door.close()

    def signal(self, number: int) -> None:
        """To gVisor's kernel alone. The guest knows which signals are for the whole job."""
        self._send("signal", signal=number, group=False)

    def _send_command(self, command: Command, pipes: Mapping[int, int]) -> None:
        source = "".join((Path(__file__).parents[1] / name).read_text() for name in _GUEST)
        to_group = (*TO_GROUP, signal.SIGWINCH)
        source += f"main({[*map(int, RELAYED)]}, {[*map(int, to_group)]})"
        argv = [str(self._spec.python), *PYTHON_OPTIONS, source, *command.argv]
        super()._send_command(replace(command, argv=argv), pipes)
