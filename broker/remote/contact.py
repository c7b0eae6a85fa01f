"""A sidecar's hold on the broker: its heartbeats, the stream of news, and how long both are good.

It may carry on for `offline` seconds past the moment at which a replica last read its stores. The
broker forfeits a writer's leases later than that, so no block is spent once it is another's.
"""

import asyncio
import logging
import random
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic import BaseModel, ValidationError

from broker.chains import Chain
from broker.remote.line import Denied, Line, Unreachable, on_a_thread
from broker.remote.wire import ROOT, News, Terms
from broker.revocations import Revoked
from policies.errors import Refusal
from policies.units import format_duration

BEATS = 3  # in each `offline`
BEAT_LASTS = 1.5  # times `offline`
MAX_PAUSE = 2.0  # seconds between tries
FIRST_NEWS = 10.0  # seconds

# Unlike the monotonic clock, this one runs while the machine sleeps, as the broker's does.
uptime = partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))

log = logging.getLogger(__name__)


def lapse_after(offline: float) -> float:
    """The silence after which the broker forfeits a writer's leases."""
    return 2 * offline + 2


class Contact:
    terms: Terms

    def __init__(self, line: Line) -> None:
        self.on_change: list[Callable[[], None]] = []
        """In what is revoked, or in whether that is known."""
        self.on_news: list[Callable[[News], None]] = []
        self.on_lapse: list[Callable[[], None]] = []
        """The broker has forfeited every lease."""
        self.connected = False
        self._line = line
        self._revoked = Revoked.of(())
        self._heard_until = self._beat_until = self._trusted_until = 0.0
        self._shut_out = self._closed = False
        self._fault: Refusal = Unreachable("it has sent no news")
        self._heard = asyncio.Event()
        self._beat_now = asyncio.Event()
        self._registering = asyncio.Lock()
        self._stream: socket.socket | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._tasks: list[asyncio.Task[None]] = []

    async def open(self) -> None:
        await self._register()
        self._tasks = [*map(asyncio.create_task, (self._keep_beating(), self._keep_listening()))]
        try:
            await asyncio.wait_for(self._heard.wait(), FIRST_NEWS)
        except TimeoutError:
            raise self._fault from None

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._deadline:
            self._deadline.cancel()
        self._trusted_until = 0.0
        if self._stream:
            with suppress(OSError):  # beneath TLS, which another thread is reading
                socket.socket.shutdown(self._stream, socket.SHUT_RDWR)
        if self.connected:
            self.connected = False
            with suppress(Refusal):
                await self._line.ask("DELETE", self.path(), object, timeout=2)

    def path(self, below: str = "") -> str:
        return f"{ROOT}/writers/{self.terms.writer}{below}"

    @property
    def trusted(self) -> bool:
        return uptime() <= self._trusted_until

    def revoked(self, chain: Chain) -> bool:
        if uptime() <= self._trusted_until:
            return self._revoked.covers(chain)
        if self._shut_out:
            return True
        raise Unreachable(f"there is no news for {format_duration(round(self.terms.offline))}")

    async def ask[T](
        self, method: str, path: str, reply: type[T], body: BaseModel | None = None, **options: Any
    ) -> T:
        """As `Line.ask`. An answer that doubts this sidecar has a heartbeat find out at once."""
        try:
            return await self._line.ask(method, path, reply, body, **options)
        except Denied as denied:
            if denied.status == 401:
                self._beat_now.set()
            raise

    async def start_over(self, lapsed: str) -> None:
        """Register anew, unless that has been done since `lapsed` was the writer."""
        async with self._registering:
            if self.terms.writer == lapsed:
                self._beat_until = 0.0
                self._reckon()
                for callback in self.on_lapse:
                    callback()
                await self._register()
                log.warning("the broker had given this sidecar up, and charged its open blocks")

    async def _register(self) -> None:
        sent = uptime()
        self.terms = await self._line.ask("POST", f"{ROOT}/writers", Terms)
        self._beaten(sent)

    def _beaten(self, sent: float) -> None:
        self._beat_until, self._shut_out = sent + BEAT_LASTS * self.terms.offline, False
        self._reckon()

    async def _keep_beating(self) -> None:
        failing = False
        while True:
            pause = self.terms.offline / BEATS * random.uniform(0.8, 1)
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    self._beat_now.wait(), min(pause, MAX_PAUSE) if failing else pause
                )
            self._beat_now.clear()
            try:
                await self._beat()
                failing = False
            except Refusal as refusal:
                failing = True
                if isinstance(refusal, Denied) and refusal.status in (401, 403):
                    self._shut(refusal)

    async def _beat(self) -> None:
        sent, writer = uptime(), self.terms.writer
        try:
            await self._line.ask("POST", self.path("/heartbeat"), object)
        except Denied as denied:
            if denied.status != 409:
                raise
            await self.start_over(writer)
        else:
            self._beaten(sent)

    def _shut(self, why: Refusal) -> None:
        if not self._shut_out:
            log.error("the broker has cut this sidecar off: %s", why.reason)
            self._shut_out, self._beat_until = True, 0.0
            self._reckon()
            self._changed()

    async def _keep_listening(self) -> None:
        loop, pause = asyncio.get_running_loop(), 0.05
        while True:
            try:
                await on_a_thread(partial(self._listen, loop))
                self._fault = Unreachable("its stream of news ended")
            except Refusal as refusal:
                self._fault = refusal
                if isinstance(refusal, Denied):
                    self._beat_now.set()
            if self.connected:
                self.connected, pause = False, 0.05
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, MAX_PAUSE, self.terms.offline / 4)

    def _listen(self, loop: asyncio.AbstractEventLoop) -> None:
        asked, every = uptime(), min(self.terms.offline / 10, 5)
        opened = partial(setattr, self, "_stream")
        with suppress(RuntimeError, ValidationError):  # the loop has closed; or it is not news
            for line in self._line.lines(f"{ROOT}/news?every={every}", 2 * every + 2, opened):
                if self._closed:
                    return
                loop.call_soon_threadsafe(self._hear, asked, news := News.model_validate_json(line))
                # Clocks drift apart, and on one stream that adds up until all news looks stale.
                if abs(uptime() - asked - news.at) > max(1, self.terms.offline / 10):
                    return

    def _hear(self, asked: float, news: News) -> None:
        if self._closed:
            return
        if news.paths is not None:
            paths: dict[tuple[str, str], set[str]] = {}
            for issuer, project, path in news.paths:
                paths.setdefault((issuer, project), set()).add(path)
            by_project = {key: frozenset(each) for key, each in paths.items()}
            self._revoked = Revoked(by_project, frozenset(news.links))
            self._changed()
        # From the broker's own count, so that news that was held up on its way gains no time.
        self._heard_until = min(asked + news.at, uptime()) + self.terms.offline
        self._reckon()
        if not self.connected and self._heard.is_set():
            self._beat_now.set()
        self.connected = True
        self._heard.set()
        for callback in self.on_news:
            callback(news)

    def _reckon(self) -> None:
        self._trusted_until = min(self._heard_until, self._beat_until)
        if self._deadline:
            self._deadline.cancel()
        if (left := self._trusted_until - uptime()) > 0:
            self._deadline = asyncio.get_running_loop().call_later(left + 0.01, self._expired)

    def _expired(self) -> None:
        log.error("every request is refused until the broker is back (%s)", self._fault.reason)
        self._changed()

    def _changed(self) -> None:
        for callback in self.on_change:
            asyncio.get_running_loop().call_soon(callback)
