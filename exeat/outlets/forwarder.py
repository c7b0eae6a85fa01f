"""Keeping one collector supplied. A cursor moves only past what is delivered or set aside.

It reads the index, which no sidecar opens, and holds no lock, thread or connection of the stores
while it waits for the collector.
"""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from broker.database import STORE_ERRORS
from broker.search.findings import Past
from broker.search.log import Log
from broker.search.terms import Behind
from broker.stores.interface import Papers
from exeat.config import Config
from exeat.outlets import backlog
from exeat.outlets.delivery import Line, Parcel, Receipt, Undelivered, packed
from exeat.outlets.events import Event
from exeat.outlets.places import Bookmark
from exeat.outlets.turns import LEASE_SECONDS, Lease, Lock, Turn
from exeat.terminal import counted
from policies.errors import ExeatError

POLL = 1.0  # seconds, as are the rest
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 60
SURVEY_EVERY = 300  # findings and the tally each read much of the index

log = logging.getLogger(__name__)


class Forwarder:
    def __init__(
        self,
        config: Config,
        name: str,
        source: Log,
        papers: Papers,
        home: Path,
        tell: Callable[[str, int], object] = lambda result, records: None,
    ) -> None:
        """`tell` hears of records that were `sent` or `rejected`, and of those that `failed`."""
        self.name, self.collector = name, config.collectors[name]
        self.bookmark = Bookmark(papers, config, name)
        self._source, self._tell = source, tell
        key = self.bookmark.key
        self._turn: Turn = Lease(papers, key) if config.stores.postgres else Lock(home, key)
        self._line = Line(self.collector)
        self._patience: float | None = None
        self._problem: str | None = None
        self._warning = self._surveyed = ""
        self._past: Past | None = None

    async def once(self, patience: float) -> None:
        """Send what there is. Raises once the collector has failed for `patience` seconds."""
        self._patience = patience
        async with self._open():
            if not await _blocking(self._turn.take):
                raise Undelivered("another process is sending to it")
            with suppress(_Displaced):
                async with self._keeping_turn():
                    while await self._step():
                        pass
                    await self._survey()
                    return
            raise Undelivered("another process has taken over")

    async def follow(self) -> None:
        """Whenever it has the turn, until it is cancelled."""
        async with self._open():
            while True:
                pause = POLL
                try:
                    if await _blocking(self._turn.take):
                        self._problem = None  # the last holder may have noted one
                        async with self._keeping_turn():
                            await self._keep_up()
                except (Behind, _Displaced):
                    pass
                except Exception as error:
                    known = isinstance(error, (ExeatError, *STORE_ERRORS))
                    pause = 5 * POLL if known else LONGEST_PAUSE
                    self._warn(f"forwarding is held up: {error}", traced=not known)
                await asyncio.sleep(pause)

    async def resend(self, patience: float) -> None:
        """Offer what was set aside again. It needs no turn."""
        self._patience = patience
        async with self._open():
            for name in (await _blocking(self.bookmark.read)).aside:
                events, taken = await _blocking(self.bookmark.aside, name), True
                for batch in await _blocking(packed, events, self.collector):
                    taken &= not (await self._post(batch)).rejected
                if taken:
                    await _blocking(self.bookmark.drop_aside, name)

    async def _keep_up(self) -> None:
        due = time.monotonic()
        while True:
            await _blocking(partial(self._source.refresh, patience=POLL))
            if not await self._step():
                await asyncio.sleep(POLL)
            if time.monotonic() >= due:
                await self._survey()
                due = time.monotonic() + SURVEY_EVERY

    async def _step(self) -> bool:
        """A batch of each kind. Returns whether there may be more."""
        # Stored even before the first is delivered, so that other projects' pruning waits.
        place, more = await _blocking(self.bookmark.update, lambda _: {}), False
        for kind in (each for each in backlog.FOLLOWED if each in place.send):
            limit = self.collector.batch
            events, cursor = await _blocking(backlog.next_events, self._source, place, kind, limit)
            await self._deliver(events)
            if cursor != place.cursors.get(kind):
                await _blocking(self.bookmark.advance, kind, cursor)
            more |= bool(events)
        return more

    async def _survey(self) -> None:
        source, place = self._source, await _blocking(self.bookmark.read)
        if "findings" in place.send and (end := await _blocking(source.end)) != self._surveyed:
            found = await _blocking(self.bookmark.found)
            events, found, self._past = await _blocking(
                backlog.new_findings, source, place, found, self._past
            )
            await self._deliver(events)
            await _blocking(self.bookmark.note_found, found)
            self._surveyed = end
        tally = await _blocking(backlog.tally, source, place)
        # Unless it was forgotten meanwhile.
        await _blocking(self.bookmark.update, lambda it: tally if it.cursors else {})

    async def _deliver(self, events: Sequence[Event]) -> None:
        for batch in await _blocking(packed, events, self.collector) if events else ():
            await self._place(batch)

    async def _place(self, batch: Sequence[Parcel]) -> None:
        """A batch that is refused is halved, until the records to blame stand alone."""
        while (receipt := await self._post(batch)).rejected:
            if receipt.whole and len(batch) > 1:
                await self._place(batch[: len(batch) // 2])
                await self._place(batch[len(batch) // 2 :])
                return
            if await _blocking(self.bookmark.set_aside, [parcel.event for parcel in batch]):
                self._tell("rejected", receipt.rejected)
                what = counted(receipt.rejected, "record")
                self._warn(f"it rejected {what}, kept for --resend: {receipt.reason}")
                return
            hint = "see `exeat audit forward --resend` and `--discard`"
            reason = f"it rejects records, and no more can be set aside; {hint}: {receipt.reason}"
            await self._pause(Undelivered(reason), 0, 0)

    async def _post(self, batch: Sequence[Parcel]) -> Receipt:
        began = time.monotonic()
        for attempt in count():
            try:
                receipt = await self._line.post(batch)
                break
            except Undelivered as failure:
                self._tell("failed", len(batch))
                await self._pause(failure, attempt, time.monotonic() - began)
        self._tell("sent", len(batch) - receipt.rejected)
        await self._note("")
        if receipt.reason and not receipt.rejected:
            self._warn(f"it warns: {receipt.reason}")
        return receipt

    async def _pause(self, failure: Undelivered, attempt: int, waited: float) -> None:
        await self._note(failure.reason)
        most = FIRST_PAUSE * 2 ** min(attempt, 16) if failure.passing else LONGEST_PAUSE
        pause = max(failure.after, min(most, LONGEST_PAUSE) * random.uniform(0.5, 1))
        if self._patience is not None and (not failure.passing or waited + pause > self._patience):
            raise failure
        self._warn(f"{failure.reason}; its records wait")
        await asyncio.sleep(pause)

    async def _note(self, problem: str) -> None:
        """For `--status` and the metrics, on any replica."""
        if problem != self._problem:
            await _blocking(self.bookmark.update, lambda _: {"problem": problem})
            if self._problem and not problem:
                self._warn("it answers again")
            self._problem = problem

    def _warn(self, text: str, traced: bool = False) -> None:
        if text != self._warning:
            log.warning("collector %s: %s", self.name, text, exc_info=traced)
        self._warning = text

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await self._line.close()
            with suppress(ExeatError):  # a lease runs out by itself
                await _blocking(self._turn.give_up)

    @asynccontextmanager
    async def _keeping_turn(self) -> AsyncIterator[None]:
        async def keep() -> None:
            while True:
                await asyncio.sleep(LEASE_SECONDS / 3)
                if not await _blocking(self._turn.take):
                    raise _Displaced

        try:
            async with asyncio.TaskGroup() as tasks:
                keeping = tasks.create_task(keep())
                yield
                keeping.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None


class _Displaced(Exception):
    """Another replica has the turn."""


async def _blocking[T](work: Callable[..., T], *arguments: Any) -> T:
    """A thread can't be cancelled, so it is given a moment to end before the stores close."""
    running = asyncio.ensure_future(asyncio.to_thread(work, *arguments))
    try:
        await asyncio.wait([running])
    except asyncio.CancelledError:
        await asyncio.wait([running], timeout=5)
        running.cancel()
        raise
    return running.result()
