"""Process 1 of a sandbox. When it ends, the kernel ends every other process inside."""

import errno
import fcntl
import os
import select
import signal
import socket
import stat
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from exeat.runtimes.namespace import network, privileges
from exeat.runtimes.namespace.channel import Channel
from exeat.runtimes.namespace.filesystem import Root
from exeat.runtimes.namespace.identity import Entered
from exeat.runtimes.steps import Kind, Step

HOSTNAME = "exeat"
NOT_EXECUTABLE, NOT_FOUND = 126, 127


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
    privileges.die_with_parent(signal.SIGKILL)
    umask = os.umask(0o022)
    warnings: list[str] = []
    listeners = _build_network(warnings)
    root = _build_root(steps, entered, warnings)
    descriptors = [listener.fileno() for listener in listeners]
    ids = {"uid": os.getuid(), "gid": os.getgid()}
    channel.send("ready", descriptors, warnings=warnings, listings=root.listings, **ids)
    for listener in listeners:
        listener.close()  # so that a dead sidecar means a refused connection

    command, pipes = channel.receive()
    for path, content in command["files"].items():
        with stage("files", f"write {path} in the sandbox"):
            root.lay(path, content.encode("latin-1"))
    with stage("files", f"enter {command['folder']}"):
        root.enter()
        os.chdir(command["folder"])
    os.write(keeper, b"!")
    os.close(keeper)
    with stage("privileges", "drop privileges"):
        privileges.drop_privileges(s.target for s in steps if s.kind == Kind.LEND and _is_socket(s))
    os.umask(umask)

    os.setsid()
    streams = dict(zip(command["piped"], pipes, strict=True))
    terminal = _open_terminal(channel) if len(streams) < 3 else None
    return _supervise(channel, command, streams, terminal)


def _build_network(warnings: list[str]) -> list[socket.socket]:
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


def _build_root(steps: list[Step], entered: Entered, warnings: list[str]) -> Root:
    with stage("kernel folders", "mount the sandbox's /proc and /dev"):
        privileges.forbid_user_namespaces()
        root = Root()
        root.add_kernel_folders()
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
    return root


def _is_socket(step: Step) -> bool:
    return stat.S_ISSOCK(os.lstat(step.target).st_mode)


def _open_terminal(channel: Channel) -> int:
    master, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    channel.send("terminal", [master])
    os.close(master)
    channel.receive()  # the launcher has set its size and modes
    return terminal


def _supervise(
    channel: Channel, command: dict[str, Any], streams: dict[int, int], terminal: int | None
) -> int:
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    started, tell_started = os.pipe()
    if (child := os.fork()) == 0:
        _become(command, streams, terminal)
    for descriptor in (tell_started, *streams.values()):
        os.close(descriptor)
    os.read(started, 1)  # closed by exec; a signal sent sooner would find no process group
    while True:
        ready = select.select([channel.fileno(), woken], [], [])[0]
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


def exit_code(status: int) -> int:
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def _become(command: dict[str, Any], streams: dict[int, int], terminal: int | None) -> NoReturn:
    argv, code = command["argv"], NOT_EXECUTABLE
    try:
        os.setpgid(0, 0)
        if terminal is not None:
            signal.signal(signal.SIGTTOU, signal.SIG_IGN)
            os.tcsetpgrp(terminal, os.getpid())
        for number in (0, 1, 2):
            os.dup2(streams.get(number, terminal or 0), number)
        for ignored in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(ignored, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        _execute(argv, command["environment"])
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        if isinstance(error, FileNotFoundError):
            code, why = NOT_FOUND, "not found in the sandbox; --mount lets a folder in"
        os.write(2, f"exeat: can't run {argv[0]!r}: {why}\n".encode())
    finally:
        os._exit(code)


def _execute(argv: list[str], environment: dict[str, str]) -> None:
    """As execvp(3) does. `os.execvpe` imports a module, and Python's own are out of sight."""
    folders = [""] if "/" in argv[0] else environment["PATH"].split(":")
    failure: OSError = FileNotFoundError()
    for path in (os.path.join(folder, argv[0]) for folder in folders):
        try:
            os.execve(path, argv, environment)
        except OSError as error:
            if error.errno == errno.ENOEXEC:  # a script with no #! line
                os.execve("/bin/sh", ["sh", path, *argv[1:]], environment)
            if os.path.exists(path) and error.errno != errno.ENOENT:
                failure = error
    raise failure
