"""Starts a sandbox's command. It imports only the standard library, so it can be sent as text."""

import errno
import os
import signal
from typing import Any, NoReturn

NOT_EXECUTABLE, NOT_FOUND = 126, 127
KILLED = 128 + signal.SIGKILL


def start(command: dict[str, Any], streams: dict[int, int], terminal: int | None) -> int:
    """Returns the command's process id, which is that of its group too."""
    started, tell_started = os.pipe()
    if (child := os.fork()) == 0:
        _become(command, streams, terminal)
    for descriptor in (tell_started, *streams.values()):
        os.close(descriptor)
    os.read(started, 1)  # closed by exec; a signal sent sooner would find no process group
    os.close(started)
    return child


def given_environment() -> dict[str, str]:
    """As this process got it. Python adds a locale to `os.environ`."""
    with open("/proc/self/environ", "rb") as file:
        entries = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0"))
    return {name: value for name, _, value in entries if name}


def wake_on(number: int) -> int:
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(number, lambda *_: None)
    return woken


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
