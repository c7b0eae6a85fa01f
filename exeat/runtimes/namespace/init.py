"""Process 1 of a sandbox. When it ends, the kernel ends every other process inside."""

import fcntl
import os
import select
import signal
import socket
import stat
import termios
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from exeat.runtimes.namespace import linux, network, privileges
from exeat.runtimes.namespace.channel import Channel
from exeat.runtimes.namespace.command import exit_code, start, wake_on
from exeat.runtimes.namespace.filesystem import Root
from exeat.runtimes.namespace.identity import Entered
from exeat.runtimes.steps import Kind, Step

HOSTNAME = "exeat"


class SetupError(Exception):
    """Its arguments are the stage that failed, the error number, and a description."""


@contextmanager
def stage(name: str, doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        about = f" ({error.filename})" if error.filename else ""
        raise SetupError(name, error.errno, f"can't {doing}: {error.strerror}{about}") from None


def run_init(channel: Channel, steps: list[Step], entered: Entered, keeper: int) -> int:
    """Build the sandbox, run its command, and return that command's exit code."""
    command, pipes = build(channel, steps, entered, keeper)
    with stage("privileges", "drop privileges"):
        privileges.drop_privileges(lent_sockets(steps))
    return supervise(channel, command, pipes)


def build(
    channel: Channel, steps: list[Step], entered: Entered, keeper: int
) -> tuple[dict[str, Any], list[int]]:
    """Returns the command and its pipes, from inside the finished sandbox."""
    privileges.die_with_parent(signal.SIGKILL)
    umask = os.umask(0o022)
    warnings: list[str] = []
    listeners = build_network(warnings)
    with stage("kernel folders", "mount the sandbox's /proc and /dev"):
        privileges.forbid_user_namespaces()
        root = Root()
        root.add_kernel_folders()
    take_steps(root, steps, entered, warnings)
    announce(channel, listeners, root, warnings, uid=os.getuid(), gid=os.getgid())
    command, pipes = channel.receive()
    move_in(root, command)
    os.write(keeper, b"!")
    os.close(keeper)
    os.umask(umask)
    return command, pipes


def announce(
    channel: Channel, listeners: list[socket.socket], root: Root, warnings: list[str], **ids: int
) -> None:
    descriptors = [listener.fileno() for listener in listeners]
    channel.send("ready", descriptors, warnings=warnings, listings=root.listings, **ids)
    for listener in listeners:
        listener.close()  # so that a dead sidecar means a refused connection


def move_in(root: Root, command: dict[str, Any]) -> None:
    for path, content in command["files"].items():
        with stage("files", f"write {path} in the sandbox"):
            root.lay(path, content.encode("latin-1"))
    with stage("files", f"enter {command['folder']}"):
        root.enter()
        os.chdir(command["folder"])


def build_network(warnings: list[str]) -> list[socket.socket]:
    with stage("namespaces", "set up the sandbox's network"):
        socket.sethostname(HOSTNAME)
        listeners = [network.open_door(), network.open_proxy()]
    with suppress(OSError):
        network.allow_low_ports()
    try:
        listeners += network.open_capture()
    except OSError as error:
        warnings.append(
            f"this kernel's nftables can't redirect ({error.strerror or error}), so only clients "
            "that honour HTTPS_PROXY have a network; try `modprobe nft_chain_nat nft_redir`"
        )
    return listeners


def take_steps(root: Root, steps: list[Step], entered: Entered, warnings: list[str]) -> None:
    for step in steps:
        with stage("files", f"{step.kind} {step.target} in the sandbox"):
            root.take(step, entered.trees)
    if entered.still_root:
        with stage("files", "hide root's files"):
            root.cover_private_files("/etc")
        warnings.append(
            f"{entered.still_root}, so the sandbox reads files as root; root-only files are "
            "hidden in /etc alone. Run exeat as an ordinary user to hide the rest"
        )


def lent_sockets(steps: list[Step]) -> list[str]:
    lent = (step.target for step in steps if step.kind == Kind.LEND)
    return [path for path in lent if stat.S_ISSOCK(os.lstat(path).st_mode)]


def supervise(
    channel: Channel, command: dict[str, Any], pipes: list[int], lifelines: Sequence[int] = ()
) -> int:
    """Run the command, and return its exit code. With none to run, become the resident."""
    if not command["argv"]:
        from exeat.runtimes.resident.loop import Resident  # imported while it was in sight

        del command["files"]
        linux.trim_heap()
        orders, events, errors = pipes
        os.close(errors)
        Resident(orders, events, command["environment"]).serve([channel.fileno(), *lifelines])
    streams, terminal = open_streams(channel, command, pipes)
    woken = wake_on(signal.SIGCHLD)
    return follow(channel, start(command, streams, terminal), woken, lifelines)


def open_streams(
    channel: Channel, command: dict[str, Any], pipes: list[int]
) -> tuple[dict[int, int], int | None]:
    """The pipes by stream, and a terminal if any stream has none."""
    if os.getsid(0) != os.getpid():
        os.setsid()
    streams = dict(zip(command["piped"], pipes, strict=True))
    if len(streams) == 3:
        return streams, None
    master, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    channel.send("terminal", [master])
    os.close(master)
    channel.receive()  # the launcher has set its size and modes
    return streams, terminal


def follow(channel: Channel, child: int, woken: int, lifelines: Sequence[int] = ()) -> int:
    """Pass signals on and reap. Raises `EOFError` if the channel or a lifeline is closed."""
    while True:
        ready = select.select([channel.fileno(), woken, *lifelines], [], [])[0]
        if set(lifelines) & set(ready):
            raise EOFError
        if channel.fileno() in ready:
            request, _ = channel.receive()  # EOFError: the launcher has died, so the sandbox does
            with suppress(ProcessLookupError):
                os.kill(-child if request["group"] else child, request["signal"])
        if woken in ready:
            os.read(woken, 4096)
        while (reaped := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
            if reaped[0] == child and os.WIFSTOPPED(reaped[1]):
                channel.send("stopped")
            elif reaped[0] == child:
                return exit_code(reaped[1])
