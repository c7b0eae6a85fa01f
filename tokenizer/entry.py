"""One value in the store: its source, what was derived from it, and the timer for the next read."""

import asyncio
import logging
import math
import threading
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from urllib.parse import urlsplit

from policies.errors import Code, Refusal
from policies.hosts import parse_endpoint
from tokenizer.config import SecretConfig, binds
from tokenizer.context import Context, Holder, Post
from tokenizer.material import Material
from tokenizer.scrub import Scrubber
from tokenizer.secret import Secret, unavailable
from tokenizer.sources import Source, open_source

STALE_REFRESHES = 3  # through an outage, a value serves for this many refresh periods
IDLE_SECONDS = 300  # a secret that is unused for so long is dropped, and read when next needed
DERIVE_SECONDS = 30  # for a kind to make its token
RETRY_SECONDS = 1  # before a kind that has failed tries the same material again
RENEW_AT = 1 / 2  # of a lifetime
USE_UNTIL = 9 / 10  # of a derived token's lifetime, so that it does not expire on its way
SOONEST = 0.1  # seconds between reads

OUTAGES = frozenset(
    {Code.VAULT_UNREACHABLE, Code.VAULT_TIMEOUT, Code.VAULT_SEALED, Code.BROKER_UNREACHABLE}
    | {Code.DNS_FAILED, Code.UPSTREAM_UNREACHABLE, Code.UPSTREAM_TIMEOUT, Code.UPSTREAM_CLOSED}
)

log = logging.getLogger(__name__)


class Entry:
    def __init__(
        self,
        name: str,
        config: SecretConfig,
        context: Context,
        scrubber: Scrubber,
        clock: Callable[[], float],
    ) -> None:
        self.secret: Secret | None = None
        self.expires = self.last_used = 0.0
        self.ends = math.inf  # when the value itself stops working, however fresh it is
        self.holders: set[Holder] = set()
        self.key: Hashable = None  # under which the store has it, if it has a scope
        self.closed = False
        self.deriving: Future[Material | Refusal] | None = None
        self.name = name
        self._config = config
        self._context = context
        self._scrubber = scrubber
        self._clock = clock
        self._source: Source | None = None
        self._read: Material | None = None
        self._made: Material | None = None
        self._remake_at = self._made_expires = math.inf
        self._changes = 0
        self._failing = False
        self._refused: tuple[Material, float, Refusal] | None = None  # what, until when, and why
        self._reading: Future[Material | Refusal] | None = None
        self._flight: asyncio.Task[Refusal | None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def refresh(self) -> asyncio.Task[Refusal | None]:
        if self._flight is None or self._flight.done():
            self._flight = asyncio.create_task(self._refresh())
        return self._flight

    def close(self) -> Future[Refusal | None] | None:
        """Returns the work of giving a lease back, if there may be one."""
        self.closed, self.expires = True, 0
        if self._timer:
            self._timer.cancel()
        source, reading = self._source, self._reading
        if source is None or type(source).close is Source.close:
            return None

        def close() -> None:
            wait([reading] if reading else [])  # it may be taking a lease at this moment
            source.close()

        return _on_a_thread(close)

    async def _refresh(self) -> Refusal | None:
        if self._timer:
            self._timer.cancel()
        fault, pause = None, float(self._config.refresh)
        try:
            pause = min(pause, await self._renew())
        except Refusal as refusal:
            fault = refusal
            if self.secret and not self._failing and not self.closed:
                log.warning("secret %s can't be refreshed: %s", self.name, fault)
            if fault.code not in OUTAGES:
                self.expires = 0  # deleted or forbidden: somebody wants it out of use
        self._failing = fault is not None
        if not self.closed:
            self._timer = asyncio.get_running_loop().call_later(max(pause, SOONEST), self._tick)
        return fault

    def _tick(self) -> None:
        leased = self._source and self._source.leased
        if leased or self._clock() - self.last_used < IDLE_SECONDS:
            self.refresh()
        else:
            self.expires = 0

    async def _renew(self) -> float:
        """Returns the seconds until it is next due."""
        began = self._clock()
        read = await self._read_source()
        read_lasts = math.inf if read.lifetime is None else read.lifetime
        try:
            if read != self._read or began >= self._remake_at:
                await self._derive(read)
            elif self.secret and self._made and read.version not in ("", self.secret.version):
                self._accept(read, self._made)
        finally:  # a token outlasts an outage of its endpoint, while its source still answers
            if read == self._read and not self.closed:
                stale = self._clock() + STALE_REFRESHES * self._config.refresh
                self.ends = min(began + read_lasts, self._made_expires)
                self.expires = min(stale, self.ends)
        if self.expires <= self._clock():
            raise unavailable("it has expired")
        return min(read_lasts * RENEW_AT, self._remake_at - self._clock())

    async def _read_source(self) -> Material:
        if self.closed:
            raise unavailable("it is no longer in use")
        source = self._source = self._source or open_source(self._config.source, self._context)
        if self._reading is None or self._reading.done():  # a hung source holds one thread at most
            self._reading = _on_a_thread(source.read)
        return await _outcome(self._reading, source.timeout, source.too_slow)

    async def _derive(self, read: Material) -> None:
        if self.closed:  # nothing would wait for a refresh token that this spent
            raise unavailable("it is no longer in use")
        began, config = self._clock(), self._config
        context = replace(self._context, previous=self._made if read == self._read else None)
        if read.hosts is not None:
            context = replace(context, post=partial(_post_within, read.hosts, context.post))
        if type(config).derive is SecretConfig.derive:
            made = config.derive(read, context)
        elif self.deriving and not self.deriving.done():
            raise _slow_to_derive()
        elif self._refused and read == self._refused[0] and began < self._refused[1]:
            # Or each request would be a bad login, until the endpoint locked the client out.
            raise self._refused[2].with_traceback(None)
        else:
            self.deriving = _on_a_thread(lambda: config.derive(read, context))
            try:
                made = await _outcome(self.deriving, DERIVE_SECONDS, _slow_to_derive)
            except Refusal as refusal:
                self._refused = read, self._clock() + RETRY_SECONDS, refusal
                raise
        self._changes += made != self._made
        self._accept(read, made)
        lasts = math.inf if made.lifetime is None else made.lifetime
        self._remake_at, self._made_expires = began + lasts * RENEW_AT, began + lasts * USE_UNTIL

    def _accept(self, read: Material, made: Material) -> None:
        private = [value for key, value in made.fields.items() if key not in self._config.public]
        secret = Secret(
            self.name,
            made.value,
            self._config.shown_source,
            read.version or str(self._changes),
            fields=made.fields,
            hidden=(read.value, *read.hidden, *private, *made.hidden),
            hosts=read.hosts,
            slot=self if self._context.holder else None,
        )
        if not self.closed:
            self._scrubber.learn(secret)
        self.secret, self._read, self._made = secret, read, made


def _post_within(
    hosts: tuple[str, ...], post: Post, url: str, headers: Mapping[str, str], body: bytes
) -> tuple[int, bytes]:
    """Or whoever can edit the configuration could have a sealed key sent to their own endpoint."""
    if not binds(hosts, parse_endpoint(urlsplit(url).netloc, 443)):
        raise unavailable("it is not sealed for its token endpoint", "seal it with that host too")
    return post(url, headers, body)


def _slow_to_derive() -> Refusal:
    return Refusal(Code.UPSTREAM_TIMEOUT, f"making its token took over {DERIVE_SECONDS} s")


async def _outcome(
    work: Future[Material | Refusal], seconds: float, too_slow: Callable[[], Refusal]
) -> Material:
    try:
        outcome = await asyncio.wait_for(asyncio.wrap_future(work), seconds)
    except TimeoutError:
        raise too_slow() from None
    if isinstance(outcome, Refusal):
        raise outcome
    return outcome


def _on_a_thread[T](work: Callable[[], T]) -> Future[T | Refusal]:
    """A daemon thread: an executor's would be joined at exit, and shared with other sources."""
    future: Future[T | Refusal] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Refusal as refusal:
            future.set_result(refusal)
        except Exception as error:  # only its type is told, since its text may quote the value
            future.set_result(unavailable(f"reading it failed with {type(error).__name__}"))

    threading.Thread(target=run, name="exeat-secret", daemon=True).start()
    return future
