"""One command, as the resident sees it: its shepherd, and the near ends of its streams."""

import os
import select
import signal
import termios
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from exeat.runtimes.namespace.channel import Channel
from exeat.runtimes.namespace.command import KILLED
from exeat.runtimes.resident import wire

_LARGEST_PIPE = 1 << 20  # what a command can have left unread in one, by default

type Interest = tuple[int, int, Callable[[], object]]


class Job:
    def __init__(
        self,
        shepherd: int,
        channel: Channel,
        command: dict[str, Any],
        tell: Callable[[int, bytes], None],
    ) -> None:
        self.shepherd: int | None = shepherd
        self.is_cut = self.is_gone = False
        self.strays_before: set[int] = set()
        self.credit = wire.WINDOW
        self._channel, self._tell = channel, tell
        self._child: int | None = None
        self._code: int | None = None
        self._signals: list[int] = []
        self._unwritten = bytearray()
        self._input_ends = self._has_reported = self._is_silent = False
        self._after_exit = 2 * _LARGEST_PIPE
        self._terminal: int | None = None
        self._input: int | None
        if size := command["terminal"]:
            self._terminal, far = os.openpty()
            termios.tcsetwinsize(self._terminal, size)
            self._input, theirs = os.dup(self._terminal), [far]
            self._outputs = {os.dup(self._terminal): wire.STDOUT}
        else:
            (its_input, self._input), (out, its_out), (err, its_err) = (os.pipe() for _ in "012")
            self._outputs = {out: wire.STDOUT, err: wire.STDERR}
            theirs = [its_input, its_out, its_err]
        for descriptor in (self._input, *self._outputs):
            os.set_blocking(descriptor, False)
        with suppress(ConnectionError):  # it has been killed, and will be reaped
            channel.send("run", theirs, **command)
        for descriptor in theirs:
            os.close(descriptor)

    def interests(self) -> Iterator[Interest]:
        if not self._is_silent:
            yield self._channel.fileno(), select.POLLIN, self._hear
        if self._input is not None and self._unwritten:
            yield self._input, select.POLLOUT, self._write
        if self.credit or self._has_reported:
            for descriptor in self._outputs:
                yield descriptor, select.POLLIN, partial(self._read, descriptor)

    def feed(self, data: bytes) -> None:
        self._unwritten += data
        if not data and self._terminal is not None:
            self._unwritten += b"\x04"  # a terminal's input can't be closed
        self._input_ends |= not data
        self._write()

    def signal(self, number: int) -> None:
        if self._child is None:
            self._signals.append(number)
        elif self._code is None:
            with suppress(OSError):
                os.killpg(self._child, number)

    def resize(self, rows: int, columns: int) -> None:
        if self._terminal is not None:
            with suppress(termios.error):
                termios.tcsetwinsize(self._terminal, (rows, columns))

    def kill(self) -> None:
        self.is_cut = True
        if self.shepherd:
            os.kill(self.shepherd, signal.SIGKILL)

    def orphan(self) -> None:
        """The shepherd has been reaped."""
        while not self._is_silent:
            self._hear()
        self.shepherd = None
        self._code = KILLED if self._code is None else self._code

    def bury(self) -> None:
        """No process of this command is left."""
        self.is_gone = True
        self._tell(wire.GONE, b"")

    def settle(self) -> bool:
        """Report the exit once the output before it is out. Returns whether the job is over."""
        if self._code is not None and not self._has_reported:
            # What was left in the background holds the pipes open, and may go on writing.
            for descriptor in list(self._outputs):
                while self.credit and self._after_exit > 0 and (size := self._read(descriptor)):
                    self._after_exit -= size
            if self.credit or self.is_cut or self._after_exit <= 0:
                self._has_reported = True
                self._tell(wire.EXITED, bytes([self._code]))
                self._close_input()
        if not (self.is_gone and self._has_reported):
            return False
        for descriptor in self._outputs:
            os.close(descriptor)
        if self._terminal is not None:
            os.close(self._terminal)
        self._channel.connection.close()
        return True

    def _hear(self) -> None:
        word = b""
        with suppress(ConnectionError):
            word = self._channel.connection.recv(4)
        if not word:
            self._is_silent = True
        elif (number := int.from_bytes(word, signed=True)) <= 0:
            self._code = -number
        else:
            self._child = number
            for early in self._signals:
                self.signal(early)

    def _read(self, descriptor: int) -> int:
        """After the exit, output is dropped: closing the pipe would kill a background server."""
        size = wire.CHUNK if self._has_reported else min(wire.CHUNK, self.credit)
        if not size:
            return 0
        try:
            data = os.read(descriptor, size)
        except BlockingIOError:
            return 0
        except OSError:  # EIO, from a terminal that nothing has open
            data = b""
        if not data:
            del self._outputs[descriptor]
            os.close(descriptor)
        elif not self._has_reported:
            self.credit -= len(data)
            self._tell(self._outputs[descriptor], data)
        return len(data)

    def _write(self) -> None:
        size = len(self._unwritten)  # what nothing will read counts as taken
        if size and self._input is not None:
            try:
                size = os.write(self._input, self._unwritten)
            except BlockingIOError:
                return
            except OSError:
                self._close_input()
        if size:
            del self._unwritten[:size]
            self._tell(wire.TAKEN, size.to_bytes(4))
        if self._input_ends and not self._unwritten:
            self._close_input()

    def _close_input(self) -> None:
        if self._input is not None:
            os.close(self._input)
            self._input = None
