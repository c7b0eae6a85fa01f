"""The two ways to wait. The client is written once, as coroutines, and runs under either."""

import select
from collections.abc import Callable, Coroutine
from typing import Any, Protocol


class Pace(Protocol):
    async def wait(self, descriptor: int, *, writing: bool) -> None: ...

    async def do[T](self, work: Callable[[], T]) -> T:
        """`work` blocks."""

    async def give_way(self) -> None:
        """A peer that never pauses must hold up neither other tasks nor a time-out."""


class Blocking:
    """It never suspends, so `at_once` needs no event loop."""

    async def wait(self, descriptor: int, *, writing: bool) -> None:
        poll = select.poll()
        poll.register(descriptor, select.POLLOUT if writing else select.POLLIN)
        poll.poll()

    async def do[T](self, work: Callable[[], T]) -> T:
        return work()

    async def give_way(self) -> None:
        pass


class Awaiting:
    """asyncio is imported late, since it would double the time that a blocking caller waits."""

    async def wait(self, descriptor: int, *, writing: bool) -> None:
        import asyncio

        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        (loop.add_writer if writing else loop.add_reader)(descriptor, ready.set)
        try:
            await ready.wait()
        finally:
            (loop.remove_writer if writing else loop.remove_reader)(descriptor)

    async def do[T](self, work: Callable[[], T]) -> T:
        import asyncio

        return await asyncio.to_thread(work)

    async def give_way(self) -> None:
        import asyncio

        await asyncio.sleep(0)


def at_once[T](work: Coroutine[Any, Any, T]) -> T:
    try:
        work.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("a coroutine suspended under the blocking pace")
