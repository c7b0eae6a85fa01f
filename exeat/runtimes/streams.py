"""Connects a sandbox to the launcher's standard streams without handing them over.

With the user's terminal, a command could type into their shell (TIOCSTI) or read what they type
later. With a file, a folder or a pipe, it could reopen `/proc/self/fd/N` the other way round, and
so write the script that a shell is reading. It gets a pseudo-terminal or pipes of its own, and
threads copy the bytes. They block, because a non-blocking flag would be shared with the shell.
"""

import os
import re
import select
import signal
import termios
import threading
import time
import tty
from collections.abc import Callable
from contextlib import suppress
from typing import Any

# A terminal sends these to the whole job, and `kill` sends the others to one process.
TO_GROUP = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)
RELAYED = (*TO_GROUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

_CHUNK = 65536
_GLANCE = 0.1  # seconds; nothing tells a running job that it has come to the foreground
_REACTION = 10  # seconds, within which a command that stops is answering Ctrl-Z
# Ctrl-Z, under kitty's keyboard protocol and xterm's modifyOtherKeys.
_ENCODED_SUSPEND = re.compile(rb"\x1b\[(122[\d:]*;[\d:;]+u|27;5;122~)")


class Streams:
    def __init__(self) -> None:
        self.terminals = [number for number in (0, 1, 2) if os.isatty(number)]
        self._outputs: list[threading.Thread] = []
        self._master: int | None = None
        self._cooked: list[Any] | None = None  # the modes to restore, while the terminal is raw
        self._modes_lock = threading.Lock()
        self._closed = False
        self._may_suspend_until = 0.0

    def open_pipes(self) -> dict[int, int]:
        """A new descriptor for each stream that is not a terminal. The caller closes them."""
        ends: dict[int, int] = {}
        for number in (0, 1, 2):
            if number in self.terminals:
                continue
            if number == 2 and 1 in ends and os.path.sameopenfile(1, 2):
                ends[2] = os.dup(ends[1])  # one pipe keeps the order of 2>&1
                continue
            if number == 0:
                ends[0], ours = os.pipe()
                _start(_copy, 0, ours, ours)
            else:
                ours, ends[number] = os.pipe()
                self._outputs.append(_start(_copy, ours, number, ours))
            # The sandbox may be another user, and `> /dev/stderr` opens the pipe afresh.
            os.fchmod(ends[number], 0o666)
        return ends

    def attach_terminal(self, master: int) -> None:
        self._master = master
        modes = termios.tcgetattr(self.terminals[0])
        if not self._takes_over_output:
            modes[tty.OFLAG] &= ~termios.OPOST  # the user's terminal still does it
        if self._in_foreground(self.terminals[0]):  # else these are the modes of a shell's prompt
            termios.tcsetattr(master, termios.TCSANOW, modes)
        self.resize()
        # With only the input on a terminal, echoes and prompts still belong there.
        self._outputs.append(_start(_show, master, self.terminals[-1]))
        if 0 in self.terminals:
            self._make_raw()
            _start(self._copy_keys, master)

    def resize(self) -> None:
        if self._master is not None:
            with suppress(termios.error):
                termios.tcsetwinsize(self._master, termios.tcgetwinsize(self.terminals[0]))

    def suspend(self) -> None:
        """The command has stopped. If that was for Ctrl-Z, stop this job too, until `fg`.

        A stopped launcher keeps no TTL or budget, so the command alone must not bring that about.
        """
        until, self._may_suspend_until = self._may_suspend_until, 0.0
        if time.monotonic() > until:
            return
        with self._modes_lock:
            if self._restore():
                os.killpg(0, signal.SIGTSTP)
        self._make_raw()
        self.resize()

    @property
    def is_interactive(self) -> bool:
        return self._cooked is not None

    def drained(self, seconds: float) -> bool:
        """Whether all output has been passed on, after waiting so long for each stream."""
        for thread in self._outputs:
            thread.join(seconds)
        return not any(thread.is_alive() for thread in self._outputs)

    def close(self) -> None:
        """Call once the sandbox has gone. Waits until all its output has been passed on."""
        self._closed = True
        for thread in self._outputs:
            thread.join()
        with self._modes_lock:
            self._restore()

    @property
    def _takes_over_output(self) -> bool:
        # In `exeat run … | tee`, another program writes to the terminal too.
        return self.terminals[:2] == [0, 1]

    def _copy_keys(self, master: int) -> None:
        with suppress(OSError):
            while not self._closed:
                if not self._make_raw():
                    time.sleep(_GLANCE)
                elif select.select([0], [], [], _GLANCE)[0] and not self._closed:
                    if not (keys := os.read(0, _CHUNK)):
                        return
                    if self._asks_to_suspend(keys):
                        self._may_suspend_until = time.monotonic() + _REACTION
                    _write(master, keys)

    def _asks_to_suspend(self, keys: bytes) -> bool:
        modes = self._cooked
        key = modes[tty.CC][termios.VSUSP] if modes else b"\x1a"
        return key in keys or _ENCODED_SUSPEND.search(keys) is not None

    def _make_raw(self) -> bool:
        """Let keys such as Ctrl-C through, unless this is a background job."""
        with self._modes_lock, suppress(termios.error):
            if self._cooked is None and not self._closed and self._in_foreground(0):
                self._cooked = termios.tcgetattr(0)
                modes = termios.tcgetattr(0)
                tty.cfmakeraw(modes)
                if not self._takes_over_output:
                    modes[tty.OFLAG] = self._cooked[tty.OFLAG]
                termios.tcsetattr(0, termios.TCSADRAIN, modes)
        return self._cooked is not None

    def _restore(self) -> bool:
        modes, self._cooked = self._cooked, None
        if modes is not None:
            with suppress(termios.error):
                # Flushed, or the terminal's answer to a query from the sandbox would reach the
                # user's shell as if typed.
                termios.tcsetattr(0, termios.TCSAFLUSH, modes)
        return modes is not None

    @staticmethod
    def _in_foreground(terminal: int) -> bool:
        try:
            return os.tcgetpgrp(terminal) == os.getpgrp()
        except OSError:
            return True  # not the controlling terminal, so there is no job control


def fill_closed_streams() -> None:
    """Or the next file opened, perhaps a key, would be taken for the command's input."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def _start(function: Callable[..., None], *args: int) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


def _copy(source: int, sink: int, pipe: int) -> None:
    """Closing the pipe passes on the end of the input, or the failure of the output."""
    with suppress(OSError):
        while data := _read(source):
            _write(sink, data)
    os.close(pipe)


def _show(master: int, terminal: int) -> None:
    with suppress(OSError):  # EIO, once the last process has closed the other end
        while data := _read(master):
            with suppress(OSError):  # after a hang-up, keep draining, or the command would block
                _write(terminal, data)


def _read(descriptor: int) -> bytes:
    while True:
        try:
            return os.read(descriptor, _CHUNK)
        except BlockingIOError:
            select.select([descriptor], [], [])


def _write(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
