"""The journal as the event loop sees it: a buffer, one write a turn, and a backlog on failure."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from itertools import islice
from typing import Protocol

import orjson

from broker.database import STORE_ERRORS, store_refusal
from broker.records import encode
from broker.segments import Segment
from policies.errors import Code, Refusal

SEGMENT_SIZE = 64 * 1024 * 1024
SEGMENT_SECONDS = 86_400  # so that retention reaches the records of a writer that runs for months
MAX_BACKLOG = 100_000  # records kept while nothing can be written
MAX_BACKLOG_REFUSALS = 1000  # past this, room is saved for requests that did leave
_CHUNK = 64  # of the backlog in one write, so that a write that will fail is cheap

log = logging.getLogger(__name__)

LAZY_SECONDS = 0.005  # for which a record that nobody waits for may wait for one that somebody does


class Keeper(Protocol):
    """Where a writer's segments are kept. Every method blocks, and may raise `OSError`."""

    def start(self) -> Segment: ...

    def checkpoint(self, segment: Segment) -> None: ...

    def finish(self, segment: Segment) -> None: ...

    def is_in_place(self, segment: Segment) -> bool: ...


class Journal:
    def __init__(
        self,
        segments: Keeper,
        first: Segment,
        thread: Executor,
        clock: Callable[[], float],
        segment_size: int = SEGMENT_SIZE,
    ) -> None:
        self.segment = first
        self._segments = segments
        self._thread = thread
        self._clock = clock
        self._segment_size = segment_size
        self._started = clock()
        self._loop = asyncio.get_running_loop()
        self._buffer: list[bytes] = []
        self._waiters: list[asyncio.Future[None]] = []
        self._backlog: deque[bytes] = deque()
        self._lost = {"refusals": 0, "others": 0}
        self._next: Segment | None = None
        self._full: Segment | None = None
        self._sync_fault: BaseException | None = None
        self._checkpointing = asyncio.Lock()
        self._due = self._closed = False

    @property
    def healthy(self) -> bool:
        return not (self._backlog or self._sync_fault or self._closed)

    def append(self, body: bytes) -> None:
        """`body` is one JSON object."""
        if not self._due and not self._loop.is_closed():
            self._due = True
            self._loop.call_later(LAZY_SECONDS, self._flush_when_due)
        self._buffer.append(body)

    def flushed(self, at_once: bool = False) -> asyncio.Future[None]:
        waiter = self._loop.create_future()
        self._waiters.append(waiter)
        if at_once or not self._buffer:
            self._flush()
        elif len(self._waiters) == 1:
            self._loop.call_soon(self._flush)
        return waiter

    async def checkpoint(self) -> None:
        """Write, sync and sign all so far, and roll the segment if it is due."""
        async with self._checkpointing:
            self._flush()
            try:
                await self._roll()
                if self._sync_fault or self.segment.position != self.segment.head.position:
                    await self._off_loop(self._segments.checkpoint, self.segment)
            except STORE_ERRORS as error:
                if not self._sync_fault:
                    log.error("the audit journal cannot be synced and signed: %s", error)
                self._sync_fault = error
            else:
                self._sync_fault = None

    async def close(self) -> None:
        """A segment that can't be closed is left open, for the next writer to seal."""
        self._sync_fault = None
        self._flush()
        self._closed = True
        if self._backlog:
            log.error("%d audit records could not be written, and are lost", len(self._backlog))
        for segment in filter(None, (self._full, self.segment, self._next)):
            try:
                await self._off_loop(self._segments.finish, segment)
            except STORE_ERRORS as error:
                log.error("the audit journal could not be closed: %s", error)

    def _flush_when_due(self) -> None:
        self._due = False
        if self._buffer:
            self._flush()

    def _flush(self) -> None:
        batch, self._buffer = self._buffer, []
        waiters, self._waiters = self._waiters, []
        fault = self._write(batch)
        if fault:
            self._hold(batch, fault.code)
        for waiter in waiters:
            if waiter.done():
                continue
            if fault:  # one each, since the gate writes its decision's id on it
                waiter.set_exception(Refusal(fault.code, fault.reason, fault.hint))
            else:
                waiter.set_result(None)

    def _write(self, batch: list[bytes]) -> Refusal | None:
        if self._closed:
            return Refusal(Code.JOURNAL_FAILED, "the audit journal is closed")
        if self._sync_fault:
            return store_refusal(Code.JOURNAL_FAILED, "audit journal", self._sync_fault)
        try:
            if self._backlog:
                self._write_backlog()
            if batch:
                self.segment.append(batch)
        except OSError as error:
            if not self._backlog:
                log.error("the audit journal cannot be written: %s", error)
            return store_refusal(Code.JOURNAL_FAILED, "audit journal", error)
        return None

    def _write_backlog(self) -> None:
        while self._backlog:
            chunk = list(islice(self._backlog, _CHUNK))
            self.segment.append(chunk)
            for _ in chunk:
                self._backlog.popleft()
            if not self._backlog and any(self._lost.values()):
                self._backlog.append(encode({"type": "gap", "time": self._clock(), **self._lost}))
                self._lost = dict.fromkeys(self._lost, 0)

    def _hold(self, batch: list[bytes], code: Code) -> None:
        """Keep for later. An allow that wasn't written becomes the refusal that its request got."""
        for body in batch:
            record = orjson.loads(body)
            refusal = record["type"] == "decision" or record.get("refused")
            limit = MAX_BACKLOG_REFUSALS if refusal else MAX_BACKLOG
            if len(self._backlog) < limit or record["type"] == "context":
                allow = record["type"] == "decision" and record["code"] is None
                self._backlog.append(orjson.dumps(record | {"code": code}) if allow else body)
            elif record["type"] == "decision":
                self._lost["refusals"] += 1
            elif not refusal:
                self._lost["others"] += 1

    async def _roll(self) -> None:
        if self._next is None and self._full is None and await self._is_due():
            self._next = await self._loop.run_in_executor(self._thread, self._segments.start)
        if self._next:
            self._sync_fault = None
            self._flush()
            if not self._backlog:  # whose decisions name contexts in the old segment
                self._full, self.segment, self._next = self.segment, self._next, None
                self._started = self._clock()
        if self._full:
            await self._off_loop(self._segments.finish, self._full)
            self._full = None

    async def _is_due(self) -> bool:
        records, size, _ = self.segment.position
        old = records > 1 and self._clock() - self._started >= SEGMENT_SECONDS
        if old or size >= self._segment_size:
            return True
        return not await self._off_loop(self._segments.is_in_place, self.segment)

    def _off_loop[T](self, work: Callable[[Segment], T], segment: Segment) -> asyncio.Future[T]:
        return self._loop.run_in_executor(self._thread, work, segment)
