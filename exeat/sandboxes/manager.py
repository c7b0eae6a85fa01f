"""Everything that can be done to a host's lasting sandboxes. Who may do it is decided above.

`name` is a sandbox's name or id, and `by` is whoever acts, for the journal. Changes to one sandbox
take turns, and each runs to its end even if its caller is cancelled.
"""

import asyncio
import time
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from pathlib import Path
from typing import IO, Self

from exeat.sandboxes import transfer
from exeat.sandboxes.box import Box
from exeat.sandboxes.commands import Asked
from exeat.sandboxes.execution import Execution
from exeat.sandboxes.orders import check_name
from exeat.sandboxes.roster import Roster
from exeat.sandboxes.site import Site, in_thread, seen_through
from exeat.sandboxes.spool import Download, fill
from exeat.sandboxes.store import Store
from exeat.sandboxes.terms import FileInfo, NotFound, Order, PoolInfo, SandboxInfo, Snapshot
from exeat.sandboxes.trees import Quota
from exeat.station import Station


class Manager:
    def __init__(self, site: Site, roster: Roster) -> None:
        self._site = site
        self._roster = roster

    @classmethod
    @asynccontextmanager
    async def open(cls, station: Station) -> AsyncIterator[Self]:
        """On the way out, ephemeral sandboxes are removed and the others hibernated."""
        with closing(Store(station.home, station.config.project)) as store:
            site = Site(station, store)
            roster = Roster(site)
            await roster.recover()
            tidying = asyncio.create_task(roster.keep_tidy())
            try:
                yield cls(site, roster)
            finally:
                tidying.cancel()
                site.is_closing = True
                with closing(site.templates):
                    await seen_through(roster.close())

    async def create(self, order: Order) -> SandboxInfo:
        """From the profile's pool, if that has one ready."""
        with self._delivery(order) as deliver:
            return await self._site.complete(deliver(self._roster.create(order)))

    async def obtain(self, order: Order) -> tuple[SandboxInfo, bool]:
        """The sandbox of this scope and key, or else of this name, and whether it is new.

        One that is found is not changed in any way, so its caller's rights can be checked first.
        """
        box, is_new = await self._site.complete(self._roster.obtain(order))
        return box.info(), is_new

    async def get(self, name: str) -> SandboxInfo:
        return self._roster.find(name).info()

    def touch(self, name: str) -> None:
        """It is in use, so it is not to be reaped as idle."""
        self._roster.find(name).record.used_at = time.time()

    async def list(self) -> tuple[SandboxInfo, ...]:
        """Oldest first."""
        infos = (box.info() for box in self._roster.boxes.values())
        return tuple(sorted(infos, key=lambda info: info.created_at))

    async def pools(self) -> tuple[PoolInfo, ...]:
        return self._roster.pools.describe()

    async def attach(
        self, name: str, agent: str, task: str | None = None, *, by: str
    ) -> SandboxInfo:
        """Attaching it again changes nothing. A hibernated sandbox stays so."""

        async def attach(box: Box) -> None:
            if await box.attach(agent, task, by):
                box.journal("attach", by, agent)
                await box.save()

        return await self._change(name, attach)

    async def detach(self, name: str, agent: str, *, by: str) -> SandboxInfo:
        """Its connections, placeholders, leases and processes have ended when this returns."""
        return await self._change(name, lambda box: box.detach(agent, by))

    async def hibernate(self, name: str, *, by: str) -> SandboxInfo:
        return await self._change(name, lambda box: box.hibernate(by, "hibernated"))

    async def resume(self, name: str, *, by: str) -> SandboxInfo:
        return await self._change(name, lambda box: box.wake(by))

    async def snapshot(self, name: str, snapshot: str | None = None, *, by: str) -> Snapshot:
        check_name(snapshot, "snapshot")
        return await self._in_turn(name, lambda box: box.snapshot(snapshot, by))

    async def restore(self, name: str, snapshot: str, *, by: str) -> SandboxInfo:
        """Every process ends. The agents stay attached."""
        return await self._change(name, lambda box: box.restore(snapshot, by))

    async def remove_snapshot(self, name: str, snapshot: str, *, by: str) -> SandboxInfo:
        return await self._change(name, lambda box: box.remove_snapshot(snapshot, by))

    async def fork(self, name: str, order: Order, snapshot: str | None = None) -> SandboxInfo:
        """A new sandbox with a copy of the files. Only the order's agent is attached to it."""
        fork = self._roster.fork
        with self._delivery(order) as deliver:
            return await self._in_turn(name, lambda box: deliver(fork(box, order, snapshot)))

    async def remove(self, name: str, *, by: str) -> None:
        await self._in_turn(name, lambda box: self._roster.remove(box, by, "removed"))

    async def exec(
        self,
        name: str,
        argv: Sequence[str],
        *,
        by: str,
        agent: str | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        stdin: bool = False,
        terminal: tuple[int, int] | None = None,
    ) -> Execution:
        """Start a command, as `agent` or else as the only one attached. It wakes the sandbox.

        Without `stdin` or a `terminal`, of so many rows and columns, its input is empty.
        """
        config = self._site.config
        timeout = config.sandboxes.command_timeout if timeout is None else timeout
        asked = Asked(argv, timeout, cwd or "", env or {}, stdin, terminal)
        asked.check(config)
        started: list[Execution] = []
        is_wanted = True

        async def start(box: Box) -> Execution:
            started.append(await box.exec(asked, agent, by))
            if not is_wanted:
                started[0].kill()
            return started[0]

        try:
            return await self._in_turn(name, start)
        except asyncio.CancelledError:
            is_wanted = False
            for execution in started:
                execution.kill()
            raise

    async def write_file(
        self, name: str, path: str, chunks: AsyncIterable[bytes], *, by: str, mode: int = 0o644
    ) -> None:
        """It appears whole or not at all. Folders on the way are made."""
        await self._copy_in(
            name, path, chunks, by, lambda top, file: transfer.write_file(top, path, file, mode)
        )

    async def put_archive(
        self, name: str, path: str, chunks: AsyncIterable[bytes], *, by: str
    ) -> None:
        """Unpack a plain tar archive into the folder `path`."""
        quota = self._quota()
        await self._copy_in(
            name, path, chunks, by, lambda top, file: transfer.unpack(top, path, file, quota)
        )

    async def read_file(self, name: str, path: str, *, by: str) -> Download:
        return await self._copy_out(name, path, by, transfer.read_file)

    async def get_archive(self, name: str, path: str, *, by: str) -> Download:
        """What the folder `path` holds, as a plain tar archive. A sandbox chose its links."""
        return await self._copy_out(name, path, by, transfer.pack)

    async def list_files(self, name: str, path: str = "") -> tuple[FileInfo, ...]:
        return await self._in_turn(
            name, lambda box: in_thread(transfer.list_files, box.workspace, path, self._quota())
        )

    async def _copy_in(
        self,
        name: str,
        path: str,
        chunks: AsyncIterable[bytes],
        by: str,
        write: Callable[[Path, IO[bytes]], None],
    ) -> None:
        identifier, quota = self._roster.find(name).record.id, self._quota()
        transfer.names_in(path)  # refused before the upload, and not after

        async def put(box: Box) -> None:
            await in_thread(write, box.workspace, file)
            box.journal("copy_in", by, path=path, bytes=quota.bytes)

        with self._site.store.spool() as file:
            await fill(file, chunks, quota)
            await seen_through(self._in_turn(identifier, put))

    async def _copy_out(
        self,
        name: str,
        path: str,
        by: str,
        read: Callable[[Path, str, IO[bytes], Quota], int | None],
    ) -> Download:
        async def get(box: Box) -> Download:
            with ExitStack() as stack:
                file = stack.enter_context(self._site.store.spool())
                mode = await in_thread(read, box.workspace, path, file, self._quota())
                download = Download(file, 0o644 if mode is None else mode)
                stack.pop_all()
            box.journal("copy_out", by, path=path, bytes=download.size)
            return download

        return await self._in_turn(name, get)

    @contextmanager
    def _delivery(
        self, order: Order
    ) -> Iterator[Callable[[Awaitable[Box]], Coroutine[None, None, SandboxInfo]]]:
        """A sandbox with no name or key is removed if its caller goes before learning its id."""
        made: list[Box] = []
        is_wanted = True

        async def deliver(making: Awaitable[Box]) -> SandboxInfo:
            made.append(await making)
            if not is_wanted:
                await discard(made[0])
            return made[0].info()

        async def discard(box: Box) -> None:
            async with box.turn:
                if not (order.name or order.scope or box.is_removed):
                    await self._roster.remove(box, order.owner, "abandoned")

        try:
            yield deliver
        except asyncio.CancelledError:
            is_wanted = False
            for box in made:
                self._site.begin(discard(box))
            raise

    def _quota(self) -> Quota:
        limits = self._site.config.sandboxes
        return Quota(limits.max_transfer, limits.max_files, "max_transfer")

    async def _change(self, name: str, work: Callable[[Box], Awaitable[object]]) -> SandboxInfo:
        box = self._roster.find(name)
        await self._in_turn(name, work)
        return box.info()

    async def _in_turn[T](self, name: str, work: Callable[[Box], Awaitable[T]]) -> T:
        box = self._roster.find(name)

        async def take_turn() -> T:
            async with box.turn:
                if box.is_removed:
                    raise NotFound(f"the sandbox {box.record.name} has been removed")
                try:
                    return await work(box)
                finally:
                    box.record.used_at = time.time()

        return await self._site.complete(take_turn())
