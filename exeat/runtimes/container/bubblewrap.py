"""The bubblewrap runtime: the namespace runtime's sandbox, in namespaces that bwrap makes."""

import os

from exeat.runtimes.base import Feature, Isolation, SandboxSpec
from exeat.runtimes.container import CAPABILITIES
from exeat.runtimes.container.sandbox import ContainerSandbox, Engine
from exeat.runtimes.namespace.runtime import try_out
from exeat.runtimes.programs import require
from exeat.runtimes.view import View
from policies.errors import ExeatError


class BubblewrapRuntime:
    name = "bubblewrap"
    isolation = Isolation.PROCESS
    supports = frozenset({Feature.CAPTURE, Feature.HOST_TOOLS, Feature.SIBLINGS, Feature.LASTING})
    is_tried_out = True

    @staticmethod
    def problems() -> list[ExeatError]:
        return try_out(BubblewrapSandbox, ["true"])

    def create(self, spec: SandboxSpec) -> "BubblewrapSandbox":
        return BubblewrapSandbox(spec)


class BubblewrapSandbox(ContainerSandbox):
    def __init__(self, spec: SandboxSpec, view: View | None = None) -> None:
        options = [require("bwrap", "bubblewrap"), "--as-pid-1", "--die-with-parent"]
        # Root stays in the host's user namespace, where init can become a user who owns nothing.
        spaces = ("user",) if os.geteuid() else ()
        options += [f"--unshare-{name}" for name in (*spaces, "ipc", "pid", "net", "uts", "cgroup")]
        options += ["--cap-drop", "ALL"]
        options += [word for name in CAPABILITIES for word in ("--cap-add", name)]
        options += ["--proc", "/proc", "--dev-bind", "/dev", "/dev", "--tmpfs", "/tmp"]
        engine = Engine(options, ("--ro-bind", "{source}", "{target}"), ("--", "{init}"), {})
        super().__init__(spec, view, engine)
