"""What a broker does every so often, until it is closed."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

type Chore = Callable[[], Awaitable[object]]

log = logging.getLogger(__name__)


class Chores:
    def __init__(self) -> None:
        self._stopping = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    def every(self, seconds: float, *chores: Chore) -> None:
        """Each by itself, so that one that hangs does not hold up the others."""
        self._tasks += [asyncio.create_task(self._repeat(seconds, chore)) for chore in chores]

    async def stop(self, *, at_once: bool = False) -> None:
        """Unless `at_once`, what is under way is finished."""
        self._stopping.set()
        for task in self._tasks if at_once else ():
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _repeat(self, seconds: float, chore: Chore) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), seconds)
                return
            try:
                await chore()
            except Exception:
                log.exception("the broker's %s failed, and will be tried again", chore.__name__)
