"""The process between the launcher and init. The sandbox can neither see nor signal it.

It stays to do what a mount can't. When the host renames a new file over a guarded one, the kernel
drops the sandbox's mounts on that name; and no mount can guard a file that doesn't exist yet.
"""

import os
import select
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from exeat.runtimes.namespace import linux
from exeat.runtimes.namespace.channel import Channel
from exeat.runtimes.namespace.command import KILLED, exit_code
from exeat.runtimes.namespace.filesystem import rebind
from exeat.runtimes.namespace.identity import Entered, enter_namespaces
from exeat.runtimes.namespace.init import SetupError, run_init, stage
from exeat.runtimes.steps import Kind, Step

_FAILED = 125
_SWEEP = 250  # milliseconds between looks for forbidden files


def main() -> NoReturn:
    serve(keep)


def serve(run: Callable[[Channel, list[Step], dict[str, Any]], int]) -> NoReturn:
    """Standard input is the channel to the launcher."""
    channel = Channel(socket.socket(fileno=os.dup(0)))
    os.dup2(1, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    code = _FAILED
    try:
        request, _ = channel.receive()
        steps = [
            Step(Kind(kind), target, source, writable, tuple(names))
            for kind, target, source, writable, names in request["steps"]
        ]
        code = run(channel, steps, request)  # init, if it is a fork, returns here too
    except SetupError as error:
        name, number, reason = error.args
        channel.send("failed", stage=name, errno=number, reason=reason)
    except (EOFError, ConnectionError):
        code = KILLED
    os._exit(code)


def keep(
    channel: Channel,
    steps: list[Step],
    request: dict[str, Any],
    be_init: Callable[[Channel, list[Step], Entered, int], int] = run_init,
) -> int:
    with stage("namespaces", "create the sandbox's namespaces"):
        entered = enter_namespaces(steps, as_root=request.get("as_root", False))
    mounts = os.open("/proc/self/mountinfo", os.O_RDONLY)
    entered_root, tell_entered = os.pipe()
    if (init := os.fork()) == 0:
        os.close(mounts)
        os.close(entered_root)
        return be_init(channel, steps, entered, tell_entered)
    for descriptor in (tell_entered, *entered.trees.values()):
        os.close(descriptor)
    forbidden = []
    try:
        if os.read(entered_root, 1):
            forbidden = [step.target for step in steps if step.kind == Kind.FORBID]
            keep_guards(steps, forbidden, mounts, linux.call("pidfd_open", init), channel)
    finally:
        os.kill(init, signal.SIGKILL)
        status = os.waitpid(init, 0)[1]  # returns once every process inside has gone
        remove(forbidden)
    channel.send("exited", code=exit_code(status))
    return 0


def keep_guards(
    steps: list[Step], forbidden: list[str], mounts: int, init: int, channel: Channel
) -> None:
    """Return when the launcher has ended, or the process whose descriptor is `init` has."""
    events = select.poll()
    events.register(mounts, select.POLLPRI)
    events.register(init, select.POLLIN)
    events.register(channel, select.POLLRDHUP)
    root = os.open("/", os.O_PATH)
    while (ready := dict(events.poll(_SWEEP if forbidden else None))).keys() <= {mounts}:
        remove(forbidden)
        if not ready:
            continue
        for step in steps:
            if step.kind == Kind.HIDE and not _is_guarded(step):
                reason = f"{step.target} was replaced or removed, so the sandbox was ended"
                raise SetupError("hidden", 0, reason)
        for step in steps:
            if step.kind in (Kind.PIN, Kind.PROTECT) and not _is_guarded(step):
                with suppress(OSError):
                    rebind(root, step.target, linux.READ_ONLY if step.kind == Kind.PROTECT else 0)


def remove(paths: list[str]) -> None:
    for path in paths:
        with suppress(OSError):
            os.unlink(path)


def _is_guarded(step: Step) -> bool:
    try:
        return linux.is_mount(step.target)
    except OSError:
        return False
