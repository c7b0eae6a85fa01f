"""Nothing passes before it is paid for."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

from policies.errors import Code, Refusal
from sidecar.caller import Caller

type _Item = tuple[int, int, Callable[..., None], tuple[Any, ...]]


class Meter:
    """Charges one exchange's bytes. When the open block runs dry, it queues them and waits."""

    __slots__ = ("_caller", "_on_error", "_on_wait", "_queue", "_task", "received", "sent")

    def __init__(
        self, caller: Caller, on_wait: Callable[[], None], on_error: Callable[[Exception], None]
    ) -> None:
        self.sent = self.received = 0
        self._caller = caller
        self._on_wait = on_wait  # `waiting` has changed
        self._on_error = on_error
        self._queue: deque[_Item] | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def waiting(self) -> bool:
        return self._queue is not None

    def charge(self, sent: int, received: int, then: Callable[..., None], *arguments: Any) -> None:
        if self._queue is not None:
            self._queue.append((sent, received, then, arguments))
        elif self._caller.standing.allowance.spend(sent, received):
            self.sent += sent
            self.received += received
            then(*arguments)
        else:
            self._queue = deque([(sent, received, then, arguments)])
            self._task = asyncio.create_task(self._work_off(self._queue))
            self._on_wait()

    def stop(self) -> None:
        """Drop what is waiting, uncharged."""
        if self._queue is not None and self._task is not None:
            self._queue.clear()
            self._task.cancel()
        del self._on_wait, self._on_error  # they refer back to the exchange

    async def _work_off(self, queue: deque[_Item]) -> None:
        on_wait, on_error = self._on_wait, self._on_error
        try:
            while queue:
                sent, received, then, arguments = queue.popleft()
                await self._pay(sent, received)
                then(*arguments)
        except Exception as error:
            return on_error(error)
        self._queue = None
        return on_wait()

    async def _pay(self, sent: int, received: int) -> None:
        try:
            await self._spend(sent, received)
        except Refusal as refusal:
            if refusal.code is Code.BUDGET_SPENT:
                await self._take_the_rest(received)
            raise

    async def _take_the_rest(self, received: int) -> None:
        """These bytes have crossed the wire, so what the budget can still bear of them, it does."""
        for power in reversed(range(received.bit_length())):
            try:
                if (piece := 1 << power) <= received:
                    await self._spend(0, piece)
                    received -= piece
            except Refusal as refusal:
                if refusal.code is not Code.BUDGET_SPENT:
                    return

    async def _spend(self, sent: int, received: int) -> None:
        await self._caller.standing.allowance.spend_waiting(sent, received)
        self.sent += sent
        self.received += received
