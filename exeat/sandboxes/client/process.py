"""A command that is running in a sandbox."""

import json
import threading
from binascii import a2b_base64
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

from exeat.sandboxes.client.errors import OverLimit
from exeat.sandboxes.client.line import Line, Reply
from exeat.sandboxes.client.pace import at_once
from exeat.sandboxes.client.results import Excerpt, Result
from exeat.sandboxes.terms import Output
from exeat.service.errors import Conflict, NotFound, Unavailable

MAX_OUTPUT = 16 * 2**20

_MAX_LINE = 4 * 2**20
_PIECE = 2**19  # of input, in one request


class AsyncProcess:
    """Iterate over it for the output. Closing it, or dropping it, kills the command.

    A command whose output is not read is made to wait, so write much input from another task.
    """

    def __init__(self, line: Line, reply: Reply) -> None:
        self._line, self._reply = line, reply
        self._path = reply.headers.get(b"location", b"").decode()
        self._unread = bytearray()
        self._ended: dict[str, Any] | None = None
        self._reading = threading.Lock()

    def __del__(self) -> None:
        self.close()  # now, and not whenever the collector comes to the connection

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        if output := await self._next():
            return output
        raise StopAsyncIteration

    async def wait(self, *, max_output: int = MAX_OUTPUT) -> Result:
        """Until it ends. The result has the output that has not been read."""
        said = {"stdout": Excerpt(max_output), "stderr": Excerpt(max_output)}
        while output := await self._next():
            said[output.stream].add(output.data)
        assert self._ended
        out, err = said.values()
        code, stopped = self._ended["exit_code"], self._ended["stopped"]
        return Result(code, str(out), str(err), stopped, bool(out.dropped or err.dropped))

    async def write(self, data: str | bytes) -> None:
        data = data.encode() if isinstance(data, str) else data
        for start in range(0, len(data), _PIECE):
            await self._tell("POST", "/input", data[start : start + _PIECE])

    async def close_stdin(self) -> None:
        await self._tell("POST", "/input?end=true")

    async def signal(self, number: int) -> None:
        """To its process group."""
        await self._tell("POST", "/signal", {"signal": number})

    async def resize(self, rows: int, columns: int) -> None:
        await self._tell("POST", "/size", {"rows": rows, "columns": columns})

    async def kill(self) -> None:
        """With every process that it has started."""
        await self._tell("DELETE", "")

    def close(self) -> None:
        self._reply.close()

    async def _tell(self, method: str, path: str, body: object = None) -> None:
        if self._ended is None:
            with suppress(NotFound):  # it has just ended
                await self._line.call(method, self._path + path, body)

    async def _next(self) -> Output | None:
        if not self._reading.acquire(blocking=False):  # one of the two would never be woken
            raise Conflict("another task or thread is reading this output", "read it in one")
        try:
            return await self._read()
        finally:
            self._reading.release()

    async def _read(self) -> Output | None:
        while self._ended is None:
            while (end := self._unread.find(b"\n")) < 0:
                if len(self._unread) > _MAX_LINE:
                    raise OverLimit(f"the manager sent a line of over {_MAX_LINE:,} bytes")
                if not (piece := await self._reply.piece()):
                    raise Unavailable("the manager did not say how the command ended")
                self._unread += piece
            event = json.loads(self._unread[:end])
            del self._unread[: end + 1]
            if "stdout" in event:
                return Output("stdout", a2b_base64(event["stdout"]))
            if "stderr" in event:
                return Output("stderr", a2b_base64(event["stderr"]))
            if "exit_code" in event:
                self._ended = event
                with self._reply:
                    await self._reply.piece()  # its end, so that the connection can be kept
        return None


class Process:
    """Iterate over it for the output. Closing it, or dropping it, kills the command.

    A command whose output is not read is made to wait, so write much input from another thread.
    """

    def __init__(self, inner: AsyncProcess) -> None:
        self._inner = inner

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Output]:
        while output := at_once(self._inner._next()):
            yield output

    def wait(self, *, max_output: int = MAX_OUTPUT) -> Result:
        """Until it ends. The result has the output that has not been read."""
        return at_once(self._inner.wait(max_output=max_output))

    def write(self, data: str | bytes) -> None:
        at_once(self._inner.write(data))

    def close_stdin(self) -> None:
        at_once(self._inner.close_stdin())

    def signal(self, number: int) -> None:
        """To its process group."""
        at_once(self._inner.signal(number))

    def resize(self, rows: int, columns: int) -> None:
        at_once(self._inner.resize(rows, columns))

    def kill(self) -> None:
        """With every process that it has started."""
        at_once(self._inner.kill())

    def close(self) -> None:
        self._inner.close()
