"""A command's parent. It adopts the orphans, so no `setsid` or double fork leaves the tree.

A command can kill its shepherd. Its processes then fall to the resident, which kills them.
"""

import fcntl
import os
import signal
import socket
import termios
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from exeat.runtimes.namespace import linux
from exeat.runtimes.namespace.channel import Channel
from exeat.runtimes.namespace.command import NOT_EXECUTABLE, exit_code, start

_PR_SET_CHILD_SUBREAPER = 36
_SHELL = "/bin/sh"
_RESET = [number for number in range(1, 32) if number not in (signal.SIGKILL, signal.SIGSTOP)]
_HAS_GONE = (FileNotFoundError, ProcessLookupError, IndexError)
_PATIENCE = 3  # seconds, for strays to end before every process is killed


def adopt_orphans() -> bool:
    """Returns whether this process may."""
    try:
        linux.call("prctl", _PR_SET_CHILD_SUBREAPER, 1)
    except OSError:
        return False
    return True


def can_adopt() -> bool:
    """Whether a shepherd may. An old gVisor lets process 1 alone, so a child has to ask."""
    if (pid := os.fork()) == 0:
        os._exit(0 if adopt_orphans() else 1)
    return os.waitpid(pid, 0)[1] == 0


def hire() -> tuple[int, Channel]:
    """A new shepherd's process id, and the channel on which it waits for its command."""
    ours, theirs = socket.socketpair()
    with theirs:
        if (pid := os.fork()) == 0:
            code = 1
            try:
                _tend(theirs)
                code = 0
            finally:
                os._exit(code)
    return pid, Channel(ours)


def strays(shepherds: Collection[int]) -> set[int]:
    """This process's other children."""
    return set(_children().get(os.getpid(), ())) - set(shepherds)


def kill_strays(shepherds: Collection[int]) -> None:
    """End every process below this one that is not below one of `shepherds`.

    A process that forks and exits can outrun a listing. But each stray descends from a child of
    this process, which is listed until it is reaped: so a listing with no such child is proof.
    """
    deadline = time.monotonic() + _PATIENCE
    while True:
        children = _children()
        roots = [pid for pid in children.get(os.getpid(), ()) if pid not in shepherds]
        if not roots:
            return
        doomed = list(roots)
        for pid in doomed:
            doomed += children.pop(pid, ())
        for pid in doomed if time.monotonic() < deadline else [-1]:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.001)
        for pid in roots:
            with suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)


def _children() -> dict[int, list[int]]:
    """It raises, and leaves nothing out, if a command has used prlimit to starve this process."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(*_HAS_GONE), open(f"/proc/{name}/stat", "rb", 0) as file:
            # A process chooses its name, which ends at the last bracket (proc_pid_stat(5)).
            parent = int(file.read(4096).rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(name))
    return children


def _tend(connection: socket.socket) -> None:
    """Reports the command's id, then its negated exit code. Returns once no process is left."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):  # as from `pkill python`
        signal.signal(number, signal.SIG_IGN)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor != connection.fileno():
            with suppress(OSError):
                os.close(descriptor)
    os.setsid()
    adopt_orphans()
    channel = Channel(connection)
    command, streams = channel.receive()
    try:
        os.chdir(command["folder"])
        child = _start(command, streams)
    except OSError as error:
        why = f"can't start a command in {command['folder']!r}: {error.strerror}"
        os.write(streams[-1], f"exeat: {why}\n".encode())
        connection.sendall((-NOT_EXECUTABLE).to_bytes(4, signed=True))
        return
    connection.sendall(child.to_bytes(4))
    with suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, 0)
            if pid == child:
                connection.sendall((-exit_code(status)).to_bytes(4, signed=True))
                child = 0


def _start(command: dict[str, Any], streams: list[int]) -> int:
    """`streams` are three pipes, or one terminal."""
    # The words are resolved by a program of the sandbox's, since this process still has the
    # host's Python as /proc/self/exe. In an image, which may have no shell, that is read-only.
    has_shell = os.path.exists(_SHELL)
    if has_shell:
        command["argv"] = [_SHELL, "-c", 'exec "$@"', "exeat", *command["argv"]]
    if len(streams) == 1:
        fcntl.ioctl(streams[0], termios.TIOCSCTTY, 0)
        return start(command, {}, streams[0])
    if not has_shell:
        return start(command, dict(enumerate(streams)), None)
    actions = [(os.POSIX_SPAWN_DUP2, pipe, number) for number, pipe in enumerate(streams)]
    argv, variables = command["argv"], command["environment"]
    # A fork of an interpreter would take longer than all the rest of a short command.
    child = os.posix_spawn(
        _SHELL, argv, variables, file_actions=actions, setpgroup=0, setsigdef=_RESET
    )
    for pipe in streams:
        os.close(pipe)
    return child
