"""A sidecar's journal in a fleet: written to a local spool, and shipped to the broker behind."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Self

from broker.database import explained
from broker.journal import Journal
from broker.proof.shipment import End, Receipt, Rejected, Shipment
from broker.proof.spool import BATCH, Spool, SpoolKeeper, spools_of
from broker.segments import Segment
from policies.errors import Code, ExeatError, Refusal

SPOOL_LIMIT = 256 * 1024 * 1024  # of records that the broker has not taken
SEGMENT_SIZE = 16 * 1024 * 1024  # a segment stays on the disk until all of it is shipped
TICK = 0.25  # seconds between syncs
SHIP_SECONDS = 1.0  # between shipments, unless somebody waits
HEARTBEAT_SECONDS = 30  # an empty shipment says that the journal is not abandoned
PATIENCE = 10.0  # for one shipment, for an acknowledgement, and for the last shipments at exit

type Send = Callable[[Shipment], Awaitable[Receipt]]
"""Raises `Rejected` if the broker refused for good. Any other failure is tried again."""

log = logging.getLogger(__name__)


class Shipper:
    """Use it as `async with`. Entering registers the journal, and leaving ships the rest of it."""

    def __init__(
        self,
        home: Path,
        identity: str,
        writer: str,
        send: Send,
        *,
        limit: int = SPOOL_LIMIT,
        clock: Callable[[], float] = time.time,
        segment_size: int = SEGMENT_SIZE,
    ) -> None:
        self._home, self._identity, self._writer = home.absolute(), identity, writer
        self._send = send
        self._limit = limit
        self._clock = clock
        self._segment_size = segment_size
        self._thread = ThreadPoolExecutor(1, "journal")
        self._waiters: list[tuple[tuple[int, int], asyncio.Future[None]]] = []
        self._wake, self._stopping = asyncio.Event(), asyncio.Event()
        self._closed = self._failing = False

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        first = await self._loop.run_in_executor(self._thread, self._open)
        self.journal = Journal(self._keeper, first, self._thread, self._clock, self._segment_size)
        try:
            await self._ship_next()
        except BaseException:
            await self.journal.close()
            self._release()  # the broker may have registered it, so a successor must end it
            raise
        self._syncing = asyncio.create_task(self._keep_synced())
        self._shipping = asyncio.create_task(self._keep_shipped())
        self._adopting = asyncio.create_task(self._adopt_orphans())
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.shield(self._close())

    @property
    def healthy(self) -> bool:
        """Whether records can be written. A broker that is away does not change that at once."""
        return self.journal.healthy and not self._keeper.rejected

    async def acknowledged(self) -> None:
        """Returns once the broker has stored and signed all records so far. Or a 503."""
        await self.journal.flushed()
        segment = self.journal.segment
        waiter = self._loop.create_future()
        wanted = segment.head.number, segment.position.size
        if wanted <= self._keeper.shipped:
            return
        if self._keeper.rejected:
            raise _unacknowledged()
        self._waiters.append((wanted, waiter))
        self._wake.set()
        try:
            await asyncio.wait_for(waiter, PATIENCE)
        except TimeoutError:
            raise _unacknowledged() from None

    def _open(self) -> Segment:
        with explained(f"keep a journal in {self._home}"):
            self._spool = Spool.create(spools_of(self._home, self._identity), self._writer)
            self._keeper = SpoolKeeper(self._spool, self._limit, self._clock)
            return self._keeper.start()

    async def _close(self) -> None:
        self._stopping.set()
        await self._syncing
        await self.journal.close()
        self._closed = True
        self._wake.set()
        await asyncio.wait([self._shipping, self._adopting], timeout=PATIENCE)
        for task in (self._shipping, self._adopting):
            task.cancel()
        await asyncio.gather(self._shipping, self._adopting, return_exceptions=True)
        if self._keeper.segments:
            log.error("the broker lacks some audit records: they stay in %s", self._spool.folder)
        self._release()

    def _release(self) -> None:
        if self._keeper.segments:
            self._spool.mark_closed()
        else:
            self._spool.remove()
        self._spool.close()
        self._thread.shutdown(wait=False)

    async def _keep_synced(self) -> None:
        while not await _is_set(self._stopping, TICK):
            await self.journal.checkpoint()

    async def _keep_shipped(self) -> None:
        while self._keeper.segments and not self._keeper.rejected:
            await _is_set(self._wake, TICK if self._closed else SHIP_SECONDS)
            self._wake.clear()
            try:
                # What comes meanwhile waits for company: each shipment costs the broker a commit.
                least = 1
                while self._is_due(least):
                    await self._ship_next()
                    self._answer_waiters()
                    least, self._failing = 1 if self._waiters else BATCH, False
            except Rejected as error:
                log.error("the audit journal cannot be shipped, so all is refused: %s", error)
                self._keeper.rejected = True
            except Exception as error:
                if not self._failing:
                    log.warning("audit records wait for the broker: %s", str(error) or "timed out")
                self._failing = True
                await asyncio.sleep(TICK)  # or those who wait would have it tried without pause
            self._answer_waiters()

    def _is_due(self, least: int) -> bool:
        part, size = self._keeper.shipped
        if (segment := self._keeper.segments.get(part)) is None:
            return False
        heard = 0 <= self._clock() - self._last_shipped < HEARTBEAT_SECONDS
        return not heard or segment.position.size - size >= least or bool(self._ending(segment))

    def _ending(self, segment: Segment) -> End | None:
        if segment.head.state != "closed" and not self._closed:
            return None
        if segment.head.number + 1 in self._keeper.segments:
            return "rolled"
        return "closed" if self._closed else None

    async def _ship_next(self) -> None:
        part, offset = self._keeper.shipped
        segment = self._keeper.segments[part]
        end, size = self._ending(segment), segment.position.size
        data = await _read(self._spool, part, offset, size)
        if offset != size and not data:
            raise Rejected(f"{self._spool.path(part)} was cut short")
        last = offset + len(data) == size
        receipt = await self._ship(self._spool, part, offset, data, end if last else None)
        self._last_shipped = self._clock()
        if not (receipt.ended or receipt.part > part):
            self._keeper.shipped = part, receipt.size
        elif end and last:
            del self._keeper.segments[part]
            self._keeper.shipped = part + 1, 0
            await asyncio.to_thread(self._spool.path(part).unlink, missing_ok=True)
        else:
            raise Rejected("the broker has ended this journal")

    async def _ship(
        self, spool: Spool, part: int, offset: int, data: bytes, end: End | None
    ) -> Receipt:
        text = data.decode(errors="replace")
        shipment = Shipment(writer=spool.folder.name, part=part, offset=offset, lines=text, end=end)
        return await asyncio.wait_for(self._send(shipment), PATIENCE)

    def _answer_waiters(self) -> None:
        for wanted, waiter in self._waiters:
            if waiter.done():
                continue
            if wanted <= self._keeper.shipped:
                waiter.set_result(None)
            elif self._keeper.rejected:
                waiter.set_exception(_unacknowledged())
        self._waiters = [each for each in self._waiters if not each[1].done()]

    async def _adopt_orphans(self) -> None:
        """Ship what dead writers left: at the start, and then now and again."""
        rejected: set[Path] = set()
        while True:
            with suppress(ExeatError, OSError):  # the next round tries again
                for spool in Spool.orphans(self._spool.folder.parent):
                    try:
                        with closing(spool):
                            if spool.folder not in rejected:
                                await self._ship_orphan(spool)
                    except (Rejected, ValueError) as error:
                        log.error("the journal in %s cannot be shipped: %s", spool.folder, error)
                        rejected.add(spool.folder)
            if await _is_set(self._stopping, HEARTBEAT_SECONDS):
                return

    async def _ship_orphan(self, spool: Spool) -> None:
        parts = spool.parts()
        final: End = "closed" if spool.was_closed() else "recovered"
        for part in parts:
            receipt = await self._ship(spool, part, 0, b"", None)
            while receipt.part == part and not receipt.ended:
                data = await _read(spool, part, receipt.size, None)
                end = None if data else final if part == parts[-1] else "rolled"
                receipt = await self._ship(spool, part, receipt.size, data, end)
        await asyncio.to_thread(spool.remove)


async def _read(spool: Spool, part: int, offset: int, end: int | None) -> bytes:
    try:
        return await asyncio.to_thread(spool.read, part, offset, end)
    except FileNotFoundError:
        raise Rejected(f"{spool.path(part)} was removed") from None


async def _is_set(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()


def _unacknowledged() -> Refusal:
    reason = "the broker has not taken the record of this request"
    return Refusal(Code.JOURNAL_FAILED, reason, "try again shortly")
