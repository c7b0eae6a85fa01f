"""Moves a tunnel's download from socket to socket inside the kernel, with splice(2).

Bytes wait in a pipe until they are paid for. The streams stay in charge of everything else: this
borrows their sockets, and hands the source back at its end or at any error.
"""

import asyncio
import contextlib
import fcntl
import os
from collections.abc import Callable

from sidecar.stream import Stream

PIPE_SIZE = 1024 * 1024

type Pay = Callable[[int, Callable[[], None]], None]
"""Charges so many bytes and then calls back, now or later or never."""


class Splice:
    def __init__(self, source: Stream, sink: Stream, pay: Pay) -> None:
        """Raises `OSError` if descriptors are short, and then nothing has changed."""
        self._source, self._sink, self._pay = source, sink, pay
        self._loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as opened:
            self._out, self._in = os.pipe()
            for end in (self._out, self._in):
                opened.callback(os.close, end)
            self._from, self._to = (_borrow(stream, opened) for stream in (source, sink))
            self._opened = opened.pop_all()
        with contextlib.suppress(OSError):  # a user's pipes have a quota
            fcntl.fcntl(self._in, fcntl.F_SETPIPE_SZ, PIPE_SIZE)
        self.running = True
        self._held = 0
        source.pause(True)
        self._loop.add_reader(self._from, self._read)

    def stop(self) -> None:
        if self.running:
            self.running = False
            self._loop.remove_reader(self._from)
            self._loop.remove_writer(self._to)
            self._opened.close()

    def _read(self) -> None:
        try:
            self._held = os.splice(self._from, self._in, PIPE_SIZE, flags=os.SPLICE_F_NONBLOCK)
        except BlockingIOError:
            return None
        except OSError:
            return self._fail(self._source)
        if not self._held:
            self.stop()
            return self._source.pause(False)  # to find the end for itself
        self._pay(self._held, self._write)
        if self._held and self.running:
            self._loop.remove_reader(self._from)
        return None

    def _write(self) -> None:
        try:
            # What the stream was given before we began must go first.
            if self.running and not self._sink.get_write_buffer_size():
                self._held -= os.splice(self._out, self._to, self._held, flags=os.SPLICE_F_NONBLOCK)
        except BlockingIOError:
            pass
        except OSError:
            self._fail(self._sink)
        if self.running and self._held:
            self._loop.add_writer(self._to, self._write)
        elif self.running:
            self._loop.remove_writer(self._to)
            self._loop.add_reader(self._from, self._read)

    def _fail(self, stream: Stream) -> None:
        self.stop()
        stream.abort()


def _borrow(stream: Stream, opened: contextlib.ExitStack) -> int:
    descriptor = os.dup(stream.get_extra_info("socket").fileno())
    opened.callback(os.close, descriptor)
    return descriptor
