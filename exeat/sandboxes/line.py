"""The manager's end of the streams to a resident. A resident that breaks a rule is given up."""

import asyncio
import json
import os
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from exeat.runtimes.resident import wire
from exeat.sandboxes.execution import Execution

MAX_UNSENT = 1 << 27


class Line:
    def __init__(self, on_break: Callable[[], None]) -> None:
        """Hand `theirs` to the resident, and then call `listen`."""
        (its_orders, self._orders), (self._events, its_events) = _stream(), _stream()
        self._errors, its_errors = os.pipe()
        self.theirs = {0: its_orders, 1: its_events, 2: its_errors}
        self.executions: dict[int, Execution] = {}
        """Those that run, or have left a process running."""
        self.answered = asyncio.Event()
        """Set when the resident is ready, or never will be."""
        self.is_open = True
        self.ended_at = 0.0
        """When a command last exited."""
        self._on_break = on_break
        self._loop = asyncio.get_running_loop()
        self._numbers = count(1)
        self._unread, self._unsent = bytearray(), bytearray()
        self._is_blocked = False
        for descriptor in (self._orders, self._events, self._errors):
            os.set_blocking(descriptor, False)

    def listen(self) -> None:
        while self.theirs:
            os.close(self.theirs.popitem()[1])
        if self.is_open:
            self._loop.add_reader(self._events, self._read)

    def prepare(self) -> None:
        """Have the resident do now what it can of starting the next command."""
        self._send(0, wire.PREPARE, b"")

    def start(self, command: Mapping[str, Any], agent: str | None, timeout: float) -> Execution:
        number = next(self._numbers)
        execution = Execution(partial(self._send, number), self._on_break, agent, timeout)
        self.executions[number] = execution
        self._send(number, wire.START, json.dumps(command).encode())
        return execution

    def close(self, cause: str) -> str:
        """Returns the resident's last words."""
        if not self.is_open:
            return ""
        self.is_open = False
        self.listen()
        self._loop.remove_reader(self._events)
        self._loop.remove_writer(self._orders)
        said = b""
        with suppress(BlockingIOError):
            said = os.read(self._errors, wire.CHUNK)
        for descriptor in (self._orders, self._events, self._errors):
            os.close(descriptor)
        for execution in self.executions.values():
            self.ended_at = self.ended_at if execution.exit else time.time()
            execution.abandon(cause)
        self.executions.clear()
        self.answered.set()
        return said.decode(errors="replace").strip().rpartition("\n")[2][:500]

    def _send(self, number: int, kind: int, body: bytes) -> None:
        if self.is_open:
            self._unsent += wire.frame(kind, number, body)
            if len(self._unsent) > MAX_UNSENT:
                self._on_break()
            elif not self._is_blocked:
                self._write()

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._orders, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            return self._on_break()
        if self._unsent and not self._is_blocked:
            self._loop.add_writer(self._orders, self._write)
        elif self._is_blocked and not self._unsent:
            self._loop.remove_writer(self._orders)
        self._is_blocked = bool(self._unsent)
        return None

    def _read(self) -> None:
        try:
            self._unread += (data := os.read(self._events, wire.CHUNK + wire.HEAD.size))
            while event := wire.take_frame(self._unread):
                self._hear(*event)
            if not data or len(self._unread) > wire.CHUNK + wire.HEAD.size:
                raise ValueError
        except BlockingIOError:
            pass
        except (ValueError, OSError):
            self._on_break()

    def _hear(self, kind: int, number: int, body: bytes) -> None:
        if kind == wire.READY and not self.answered.is_set():
            self.answered.set()
        elif execution := self.executions.get(number):
            execution.hear(kind, body)
            if kind == wire.EXITED:
                self.ended_at = time.time()
            if execution.is_over:
                del self.executions[number]
        else:
            raise ValueError


def _stream() -> tuple[int, int]:
    """Not a pipe. Under an old gVisor, any command could open that by way of /proc/1/fd."""
    one, other = socket.socketpair()
    return one.detach(), other.detach()
