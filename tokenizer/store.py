"""The secrets that this process holds, kept fresh without making a request wait."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future

from policies.errors import Code, Refusal
from tokenizer.config import SecretConfig
from tokenizer.scrub import Scrubber
from tokenizer.secret import Secret, unavailable
from tokenizer.sources import Source, open_source

STALE_REFRESHES = 3  # through an outage, a value serves for this many refresh periods
IDLE_SECONDS = 300  # a secret that is unused for so long is dropped, and read when next needed

OUTAGES = frozenset({Code.VAULT_UNREACHABLE, Code.VAULT_TIMEOUT, Code.VAULT_SEALED})

log = logging.getLogger(__name__)


class SecretStore:
    """Belongs to one event loop. Every value that it hands out is known to `scrubber` first."""

    def __init__(
        self,
        configs: Mapping[str, SecretConfig],
        environ: Mapping[str, str],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.scrubber = Scrubber()
        self.configs: Mapping[str, SecretConfig] = {}
        self._environ = environ
        self._clock = clock
        self._entries: dict[str, _Entry] = {}
        self.reconfigure(configs)

    def cached(self, name: str) -> Secret | None:
        """The value, if it can be had without waiting. Otherwise call `get`."""
        entry = self._entries.get(name)
        if entry is None:
            return None
        now = entry.last_used = self._clock()
        return entry.secret if now < entry.expires else None

    async def get(self, name: str) -> Secret:
        """Raises `Refusal`. All who wait share one read, which outlives any that is cancelled."""
        while not (secret := self.cached(name)):
            entry = self._entries.get(name)
            if entry is None:
                raise unavailable(f"no secret named {name} is configured")
            fault = await asyncio.shield(entry.refresh())
            if fault and self._entries.get(name) is entry:  # a reload may have replaced it
                reason = f"secret {name} is unavailable: {fault.reason}"
                raise Refusal(fault.code, reason, fault.hint)
        return secret

    def reconfigure(self, configs: Mapping[str, SecretConfig]) -> None:
        """A value is kept only if its source and its refresh period are unchanged."""
        old, self._entries = self._entries, {}
        for name, config in configs.items():
            before = self.configs.get(name)
            if before and (before.source, before.refresh) == (config.source, config.refresh):
                self._entries[name] = old.pop(name)
            else:
                self._entries[name] = _Entry(
                    name, config, self._environ, self.scrubber, self._clock
                )
        self.configs = dict(configs)
        for entry in old.values():
            entry.close()

    def close(self) -> None:
        """Stop refreshing. A read that hangs is left to its thread, which does not delay exit."""
        self.reconfigure({})


class _Entry:
    """One secret: its value, the read in flight and the timer for the next."""

    def __init__(
        self,
        name: str,
        config: SecretConfig,
        environ: Mapping[str, str],
        scrubber: Scrubber,
        clock: Callable[[], float],
    ) -> None:
        self.secret: Secret | None = None
        self.expires = self.last_used = 0.0
        self._name = name
        self._config = config
        self._environ = environ
        self._scrubber = scrubber
        self._clock = clock
        self._source: Source | None = None
        self._changes = 0
        self._closed = self._failing = False
        self._thread: Future[tuple[bytes, str] | Refusal] | None = None
        self._flight: asyncio.Task[Refusal | None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def refresh(self) -> asyncio.Task[Refusal | None]:
        if self._flight is None or self._flight.done():
            self._flight = asyncio.create_task(self._refresh())
        return self._flight

    def close(self) -> None:
        self._closed = True
        if self._timer:
            self._timer.cancel()

    async def _refresh(self) -> Refusal | None:
        if self._timer:
            self._timer.cancel()
        fault = None
        try:
            self._accept(*await self._read())
        except Refusal as refusal:
            fault = refusal
            if self.secret and not self._failing:
                log.warning("secret %s can't be refreshed: %s", self._name, fault)
            if fault.code not in OUTAGES:
                self.expires = 0  # deleted or forbidden: somebody wants it out of use
        self._failing = fault is not None
        if not self._closed:
            self._timer = asyncio.get_running_loop().call_later(self._config.refresh, self._tick)
        return fault

    def _tick(self) -> None:
        if self._clock() - self.last_used < IDLE_SECONDS:
            self.refresh()
        else:
            self.expires = 0

    async def _read(self) -> tuple[bytes, str]:
        source = self._source = self._source or open_source(self._config, self._environ)
        if self._thread is None or self._thread.done():  # a hung source holds one thread at most
            self._thread = _read_on_a_thread(source)
        try:
            outcome = await asyncio.wait_for(asyncio.wrap_future(self._thread), source.timeout)
        except TimeoutError:
            raise source.too_slow() from None
        if isinstance(outcome, Refusal):
            raise outcome
        return outcome

    def _accept(self, value: bytes, version: str) -> None:
        if self.secret is None or value != self.secret.reveal():
            self._changes += 1
        secret = Secret(self._name, value, self._config.source, version or str(self._changes))
        self._scrubber.learn(secret)
        self.secret = secret
        self.expires = self._clock() + STALE_REFRESHES * self._config.refresh


def _read_on_a_thread(source: Source) -> Future[tuple[bytes, str] | Refusal]:
    """A daemon thread: an executor's would be joined at exit, and shared with other sources."""
    future: Future[tuple[bytes, str] | Refusal] = Future()
    future.set_running_or_notify_cancel()

    def read() -> None:
        try:
            future.set_result(source.read())
        except Refusal as refusal:
            future.set_result(refusal)
        except Exception as error:  # only its type is told, since its text may quote the value
            future.set_result(unavailable(f"reading it failed with {type(error).__name__}"))

    threading.Thread(target=read, name="exeat-secret", daemon=True).start()
    return future
