"""One command in a lasting sandbox, as its caller sees it."""

import asyncio
import signal
from collections import deque
from collections.abc import Callable
from typing import Literal, Self

from exeat.cost.warden import OUT_OF_BUDGET, OUT_OF_TIME
from exeat.runtimes.namespace.command import KILLED
from exeat.runtimes.resident import wire
from exeat.sandboxes.terms import Exit, Output
from policies.errors import Code, ExeatError

PATIENCE = 15  # seconds, for a resident to end a command before the whole sandbox is ended
MAX_PIECES = 1024  # of unread output, beyond which the two streams are no longer kept in step

_CODES = {"timeout": OUT_OF_TIME, Code.BUDGET_SPENT: OUT_OF_BUDGET}
_CODES |= {Code.LEDGER_FAILED: OUT_OF_BUDGET}
_STREAMS: dict[int, Literal["stdout", "stderr"]] = {wire.STDOUT: "stdout", wire.STDERR: "stderr"}


class Execution:
    """Iterate over it for the output. A command whose output is not read is made to wait."""

    def __init__(
        self,
        send: Callable[[int, bytes], None],
        give_up: Callable[[], None],
        agent: str | None,
        timeout: float,
    ) -> None:
        self.agent = agent
        self.exit: Exit | None = None
        self.gone = asyncio.Event()
        """Set once the processes that it left in the background have ended too."""
        self._send, self._give_up = send, give_up
        self._unread: deque[tuple[int, bytearray]] = deque()
        self._owed = self._in_flight = 0
        self._input_is_open = True
        self._stopped: str | None = None
        self._news = asyncio.Event()
        self._timer = asyncio.get_running_loop().call_later(timeout, self.stop, "timeout")

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        while not self._unread:
            if self.exit:
                raise StopAsyncIteration
            await self._news.wait()
        kind, data = self._unread.popleft()
        self._owed -= len(data)
        if not self.exit:
            self._send(wire.TAKEN, len(data).to_bytes(4))
        return Output(_STREAMS[kind], bytes(data))

    async def wait(self) -> Exit:
        """Output that has not been read is dropped."""
        async for _ in self:
            pass
        assert self.exit
        return self.exit

    async def write(self, data: bytes) -> None:
        """To its input. It waits while the command does not read, and drops what none will."""
        for start in range(0, len(data), wire.CHUNK):
            chunk = data[start : start + wire.CHUNK]
            while self._in_flight + len(chunk) > wire.WINDOW and not self.exit:
                await self._news.wait()
            if self.exit or not self._input_is_open:
                return
            self._in_flight += len(chunk)
            self._send(wire.INPUT, chunk)

    def close_stdin(self) -> None:
        """On a terminal, this types Ctrl-D."""
        if self._input_is_open and not self.exit:
            self._input_is_open = False
            self._in_flight += 1  # for that key
            self._send(wire.INPUT, b"")

    def resize(self, rows: int, columns: int) -> None:
        check_size(rows, columns)
        self._send(wire.RESIZE, rows.to_bytes(2) + columns.to_bytes(2))

    def signal(self, number: int) -> None:
        """To its process group."""
        if number not in signal.valid_signals():
            raise ExeatError(f"there is no signal {number}")
        self._send(wire.SIGNAL, bytes([number]))

    def kill(self) -> None:
        """With every process that it has started. Once it has exited, this does nothing."""
        if not self.exit:
            self.stop("killed")

    # What the manager calls.

    @property
    def is_over(self) -> bool:
        return self.exit is not None and self.gone.is_set()

    def doom(self, cause: str) -> None:
        """However it now ends, that is put down to `cause`."""
        self._stopped = self._stopped or cause

    def stop(self, cause: str) -> None:
        if not self._stopped and not self.is_over:
            self._stopped = cause
            self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(PATIENCE, self._give_up)
            self._send(wire.KILL, b"")

    def hear(self, kind: int, body: bytes) -> None:
        """Raises `ValueError` for what no honest resident would say."""
        if kind in _STREAMS and not self.exit and 0 < len(body) <= wire.WINDOW - self._owed:
            self._owed += len(body)
            if self._unread and self._unread[-1][0] == kind:
                self._unread[-1][1].extend(body)
            elif len(self._unread) >= MAX_PIECES:
                self._unread[-2][1].extend(body)
            else:
                self._unread.append((kind, bytearray(body)))
        elif kind == wire.TAKEN and len(body) == 4 and 0 < int.from_bytes(body) <= self._in_flight:
            self._in_flight -= int.from_bytes(body)
        elif kind == wire.EXITED and len(body) == 1 and not self.exit:
            self.exit = _stopped(self._stopped) if self._stopped else Exit(body[0])
        elif kind == wire.GONE and not self.gone.is_set():
            self.gone.set()
        else:
            raise ValueError
        self._announce()

    def abandon(self, cause: str) -> None:
        """The sandbox is ending."""
        self.exit = self.exit or _stopped(self._stopped or cause)
        self.gone.set()
        self._announce()

    def _announce(self) -> None:
        if self.is_over or (self.exit and not self._stopped):
            self._timer.cancel()
        self._news.set()
        self._news.clear()


def check_size(rows: int, columns: int) -> None:
    if not (0 <= rows < 65536 and 0 <= columns < 65536):
        raise ExeatError("a terminal has at most 65535 rows and columns")


def _stopped(cause: str) -> Exit:
    return Exit(_CODES.get(cause, KILLED), cause)
