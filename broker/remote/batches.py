"""Many askers, and few calls."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from copy import copy
from itertools import accumulate

from broker.remote.line import Unreachable
from broker.remote.wire import MAX_BATCH

MAX_LINKS = 4 * 2**20  # bytes in one call: agents choose how large their sub-agents' links are
MAX_CALLS = 8  # at once; what is asked meanwhile goes in the next


class Batches[Ask, Answer]:
    """All that is asked in one turn of the loop goes in one call."""

    def __init__(
        self, send: Callable[[list[Ask]], Awaitable[Sequence[Answer]]], size: Callable[[Ask], int]
    ) -> None:
        self._send, self._size = send, size
        self._queue: list[tuple[Ask, asyncio.Future[Answer]]] = []
        self._calls: set[asyncio.Task[None]] = set()
        self._gathering = False

    def ask(self, ask: Ask) -> asyncio.Future[Answer]:
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._queue.append((ask, answer))
        self._start()
        return answer

    def _start(self) -> None:
        if self._queue and not self._gathering and len(self._calls) < MAX_CALLS:
            self._gathering = True
            self._calls.add(call := asyncio.create_task(self._call()))
            call.add_done_callback(self._ended)

    def _ended(self, call: asyncio.Task[None]) -> None:
        self._calls.discard(call)
        if not call.cancelled():
            self._start()

    async def _call(self) -> None:
        sizes = accumulate(self._size(ask) for ask, _ in self._queue[:MAX_BATCH])
        count = max(1, sum(size <= MAX_LINKS for size in sizes))
        batch, self._queue = self._queue[:count], self._queue[count:]
        self._gathering = False
        self._start()
        try:
            answers = await self._send([ask for ask, _ in batch])
            if len(answers) != len(batch):
                raise Unreachable("its answer is not one that this exeat reads")
        except Exception as error:
            for _, waiter in batch:
                if not waiter.done():  # one each, since the gate writes its decision's id on it
                    waiter.set_exception(_twin(error))
            return
        for (_, waiter), answer in zip(batch, answers, strict=True):
            if not waiter.done():
                waiter.set_result(answer)


def _twin(error: Exception) -> Exception:
    twin = type(error).__new__(type(error), *error.args)
    twin.__dict__ = copy(error.__dict__)
    return twin
