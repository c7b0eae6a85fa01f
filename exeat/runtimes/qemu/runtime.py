"""The launcher's side of the qemu runtime: a namespace sandbox whose command is the monitor."""

import json
import math
import os
import select
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from exeat.home import state_home
from exeat.links import real
from exeat.runtimes.base import Command, Feature, Isolation, Limits, SandboxSpec, resident_command
from exeat.runtimes.namespace.network import DNS_PORT, PROXY_PORT
from exeat.runtimes.namespace.runtime import PATIENCE, NamespaceRuntime, NamespaceSandbox
from exeat.runtimes.programs import require_out_of_reach
from exeat.runtimes.qemu import image, kvm
from exeat.runtimes.qemu.machine import IMAGE, KVM_DESCRIPTOR, LIBRARY, PLAN, python_command
from exeat.runtimes.steps import Kind, Step
from exeat.runtimes.streams import RELAYED, TO_GROUP
from exeat.runtimes.survey import is_socket
from exeat.runtimes.view import View, plan_view
from exeat.trust import once_writable
from policies.errors import ExeatError

DEFAULT_MEMORY = 2 << 30
OVERHEAD = 256 << 20  # of a memory limit, what is left to QEMU and the monitor
MIN_MEMORY = OVERHEAD + (192 << 20)
MIN_PROCESSES = 32  # QEMU's own threads count against the limit on the host

_MODULES = (
    *("namespace/__init__.py", "qemu/cpio.py", "qemu/guest.py", "qemu/machine.py"),
    *("qemu/monitor.py", "qemu/visits.py", "qemu/wire.py"),
)
"""All that the monitor and the guest import beyond the standard library."""


class QemuRuntime:
    name = "qemu"
    isolation = Isolation.VM
    supports = frozenset({Feature.CAPTURE, Feature.HOST_TOOLS, Feature.SIBLINGS, Feature.LASTING})

    @staticmethod
    def problems() -> list[ExeatError]:
        """Boots nothing: under emulation that would take seconds."""
        problems = NamespaceRuntime.problems()
        checks: tuple[Callable[[], object], ...] = (
            image.find_qemu,
            lambda: image.find_kernel(os.environ),
            lambda: image.find_busybox(os.environ),
        )
        for check in checks:
            try:
                check()
            except ExeatError as error:
                problems.append(error)
        return problems

    def create(self, spec: SandboxSpec) -> "QemuSandbox":
        for mount in spec.mounts:
            if is_socket(mount.source):
                raise ExeatError(f"{mount.source} is a socket, which a virtual machine can't use")
        spec = replace(spec, python=real(sys.executable))
        kernel, busybox = image.find_kernel(os.environ), image.find_busybox(os.environ)
        named = Path(os.environ.get(image.KERNEL_VARIABLE) or kernel.path)  # with its links
        writable = [*once_writable(state_home()), *spec.writable]
        for part in (named, *kernel.modules, busybox):
            require_out_of_reach("the virtual machine's", part, writable)
        try:
            built = real(image.build(kernel, busybox, state_home() / "cache"))
        except OSError as error:
            raise ExeatError(f"can't build the virtual machine's image: {error}") from None
        view = plan_view(spec, os.environ)
        own = [
            Step(Kind.SHOW, str(IMAGE), str(built)),
            Step(Kind.LINK, kvm.DEVICE, f"/proc/self/fd/{KVM_DESCRIPTOR}"),
        ]
        return QemuSandbox(spec, replace(view, steps=[*own, *view.steps]))


class QemuSandbox(NamespaceSandbox):
    def __init__(self, spec: SandboxSpec, view: View | None = None) -> None:
        self._machine = {"qemu": image.find_qemu(), **size(spec.limits)}
        wants_kvm = kvm.is_worth_trying(os.environ)
        super().__init__(spec, view)
        self._kvm = None
        try:
            if wants_kvm:
                self._kvm = kvm.open_device()
                self._owned.callback(os.close, self._kvm)
            elif not os.environ.get(kvm.VARIABLE):
                self.warnings.append("this processor offers no KVM, so the VM is emulated")
        except OSError as error:
            self.warnings.append(
                f"can't use {kvm.DEVICE} ({error.strerror}), so the VM is emulated"
            )

    def reside(self, files: Mapping[Path, bytes], pipes: Mapping[int, int]) -> None:
        self._send_command(resident_command(real(sys.executable), files), pipes)
        self.door.close()

    def proceed(self) -> None:
        super().proceed()
        self._hand_over_kvm()

    def _send_command(self, command: Command, pipes: Mapping[int, int]) -> None:
        home = self._view.home
        live = [str(home / mount.target) for mount in (*self._spec.own, *self._spec.shared)]
        plan = {
            "machine": {**self._machine, "live": [str(home), *live]},
            "kvm": self._kvm is not None,
            "to_process": RELAYED,
            "to_group": (*TO_GROUP, signal.SIGCONT),
            "command": {
                "argv": list(command.argv),
                "environment": dict(command.environment),
                "processes": self._spec.limits.processes,
                "ports": (PROXY_PORT, DNS_PORT),
            },
        }
        files = {**command.files, PLAN: json.dumps(plan).encode()}
        source, copy = Path(__file__).parents[1], LIBRARY / "exeat/runtimes"
        files |= {copy / name: (source / name).read_bytes() for name in _MODULES}
        # An empty or relative entry means the working folder, which a guest can write.
        entries = os.environ.get("LD_LIBRARY_PATH", "").split(":")
        libraries = ":".join(entry for entry in entries if entry.startswith("/"))
        variables = {"LD_LIBRARY_PATH": libraries} if libraries else {}
        monitor = python_command(str(self._spec.python), "monitor")
        super()._send_command(Command(monitor, variables, files), pipes)
        if len(pipes) == 3:  # else the monitor starts on `proceed`
            self._hand_over_kvm()

    def _hand_over_kvm(self) -> None:
        """The monitor is the first to call at the door, and does so at once."""
        waits = select.poll()  # a manager has descriptors beyond select's reach
        for each in (self.door, self._channel.connection):
            waits.register(each, select.POLLIN)
        if self._kvm is not None and self.door.fileno() in dict(waits.poll(PATIENCE * 1000)):
            with suppress(OSError), self.door.accept()[0] as monitor:
                socket.send_fds(monitor, [b"!"], [self._kvm])


def size(limits: Limits) -> dict[str, int]:
    """The machine that fits within the limits, which the launcher enforces on QEMU as a whole."""
    if limits.memory is not None and limits.memory < MIN_MEMORY:
        raise ExeatError(
            f"a virtual machine needs {MIN_MEMORY >> 20}MiB of memory", "raise the profile's limit"
        )
    if limits.processes is not None and limits.processes < MIN_PROCESSES:
        raise ExeatError(
            f"a virtual machine needs {MIN_PROCESSES} processes", "raise the profile's limit"
        )
    return {
        "cpus": min(math.ceil(limits.cpus or 1), os.cpu_count() or 1),
        "memory": limits.memory - OVERHEAD if limits.memory else DEFAULT_MEMORY,
    }
