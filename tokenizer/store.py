"""The secrets that this process holds, kept fresh without making a request wait.

Most are shared by all. One whose source or kind has a *scope* has a value for each scope, which
lasts as long as some holder in that scope does.
"""

import asyncio
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import Future, wait
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

from policies.errors import Code, Refusal
from tokenizer.config import SecretConfig
from tokenizer.context import AsyncPost, Context, Holder, Shelf, Surroundings
from tokenizer.entry import IDLE_SECONDS, OUTAGES, Entry
from tokenizer.scrub import Scrubber
from tokenizer.secret import Secret, unavailable
from tokenizer.sources import scope_of

__all__ = ["IDLE_SECONDS", "OUTAGES", "SecretStore"]

CLOSE_SECONDS = 5  # at exit, for tokens to arrive, and again for leases to be given back


class SecretStore:
    """Belongs to one event loop. Every value that it hands out is known to `scrubber` first."""

    def __init__(
        self,
        configs: Mapping[str, SecretConfig],
        environ: Mapping[str, str],
        clock: Callable[[], float] = time.monotonic,
        *,
        home: Path | None = None,
        sections: Mapping[str, Any] | None = None,
        shelf: Shelf | None = None,
    ) -> None:
        self.scrubber = Scrubber()
        self.configs: Mapping[str, SecretConfig] = dict(configs)
        self.surroundings = Surroundings(environ, home, sections or {}, shelf)
        self.post: AsyncPost = _no_network
        self._clock = clock
        self._own: dict[str, SecretConfig] = {}
        self._shared: dict[str, Entry] = {}
        self._scoped: dict[Hashable, Entry] = {}
        # Each holder's entries, with the grants from which their scopes were worked out.
        self._held: dict[Holder, dict[str, tuple[object, Entry]]] = {}
        self._closing: list[Future[Any]] = []
        self._deriving: list[Future[Any]] = []  # of entries that are closed

    def cached(self, name: str, holder: Holder | None = None) -> Secret | None:
        """The value, if it can be had without waiting. Otherwise call `get`."""
        entry = self._shared.get(name)
        if entry is None:
            held = self._held.get(holder, {}).get(name) if holder else None
            if not (holder and held and held[0] is holder.grants):
                return None
            entry = held[1]
        now = entry.last_used = self._clock()
        return entry.secret if now < entry.expires else None

    async def get(self, name: str, holder: Holder | None = None) -> Secret:
        """Raises `Refusal`. All who wait share one read, which outlives any that is cancelled."""
        while True:
            entry = self._entry(name, holder)
            if secret := self.cached(name, holder):
                return secret
            fault = await asyncio.shield(entry.refresh())
            if fault and not entry.closed:  # a reload may have replaced it
                reason = f"secret {name} is unavailable: {fault.reason}"
                raise Refusal(fault.code, reason, fault.hint)

    def lifetime(self, name: str, holder: Holder | None = None) -> float:
        """Seconds for which what `get` has just given will work, if nobody withdraws it."""
        return self._entry(name, holder).ends - self._clock()

    async def own(self, name: str, config: SecretConfig) -> Secret:
        """A secret of the sidecar's own, which is not among `configs`. No agent can name it."""
        name = f"({name})"
        if self._own.get(name) != config:
            self._drop(lambda each: each == name)
            self._own[name] = config
        return self.cached(name) or await self.get(name)

    def release(self, holder: Holder) -> None:
        """The holder has ended or been revoked. What was its alone is given back."""
        holder.ended = True
        for _, entry in self._held.pop(holder, {}).values():
            self._let_go(holder, entry)

    def withdraw(self, holder: Holder, names: Iterable[str]) -> None:
        """The holder is no longer granted these. What was its alone is given back."""
        held = self._held.get(holder, {})
        for name in held.keys() & names:
            self._let_go(holder, held.pop(name)[1])

    def reconfigure(
        self, configs: Mapping[str, SecretConfig], sections: Mapping[str, Any] | None = None
    ) -> None:
        """A value is kept only if all that it was made from is unchanged."""
        before, old = self.surroundings, self.configs
        kept = {n for n, c in configs.items() if n in old and c.recipe == old[n].recipe}
        kept |= self._own.keys()
        if sections is not None and sections != before.sections:
            self.surroundings = Surroundings(before.environ, before.home, sections, before.shelf)
            kept = set()
        self.configs = dict(configs)
        self._drop(lambda name: name not in kept)

    async def settle(self) -> None:
        """Before `close`, while the loop runs: a reply on its way may hold a new refresh token."""
        self._drop(lambda _: True)
        if self._deriving:
            await asyncio.wait([*map(asyncio.wrap_future, self._deriving)], timeout=CLOSE_SECONDS)

    def close(self) -> None:
        """Stop refreshing. A read that hangs is left to its thread, which does not delay exit."""
        self._own.clear()
        self.reconfigure({})
        wait(self._closing, CLOSE_SECONDS)

    def _entry(self, name: str, holder: Holder | None) -> Entry:
        if entry := self._shared.get(name):
            return entry
        config = self.configs.get(name) or self._own.get(name)
        if config is None:
            raise unavailable(f"no secret named {name} is configured")
        if not config.is_scoped:
            return self._shared.setdefault(name, self._new(name, config, None))
        if holder is None:
            raise unavailable(f"each agent has its own secret {name}, and no agent is named")
        if holder.ended:
            raise Refusal(Code.CHAIN_EXPIRED, f"{holder.path} has been ended")

        key = (name, (scope_of(config.source, holder), config.scope(holder)))
        entry = self._scoped[key] = self._scoped.get(key) or self._new(name, config, holder)
        entry.key = key
        entry.holders.add(holder)
        held = self._held.setdefault(holder, {})
        if name in held and held[name][1] is not entry:
            self._let_go(holder, held[name][1])
        held[name] = holder.grants, entry
        return entry

    def _new(self, name: str, config: SecretConfig, holder: Holder | None) -> Entry:
        post = partial(self._post_from_a_thread, asyncio.get_running_loop())
        # A copy, since a reload may widen this holder while others in its scope keep the value.
        context = Context(self.surroundings, post, copy(holder))
        return Entry(name, config, context, self.scrubber, self._clock)

    def _post_from_a_thread(
        self, loop: asyncio.AbstractEventLoop, url: str, headers: Mapping[str, str], body: bytes
    ) -> tuple[int, bytes]:
        async def post() -> tuple[int, bytes]:
            return await self.post(url, headers, body)

        return asyncio.run_coroutine_threadsafe(post(), loop).result()

    def _let_go(self, holder: Holder, entry: Entry) -> None:
        entry.holders.discard(holder)
        if not entry.holders and not entry.closed:
            del self._scoped[entry.key]
            self._close(entry)

    def _drop(self, named: Callable[[str], bool]) -> None:
        for name in [*filter(named, self._shared)]:
            self._close(self._shared.pop(name))
        for key in [key for key, entry in self._scoped.items() if named(entry.name)]:
            self._close(self._scoped.pop(key))

    def _close(self, entry: Entry) -> None:
        self.scrubber.retire(entry)
        deriving = (*self._deriving, entry.deriving)
        self._deriving = [each for each in deriving if each and not each.done()]
        if closing := entry.close():
            self._closing = [*(each for each in self._closing if not each.done()), closing]


async def _no_network(url: str, headers: Mapping[str, str], body: bytes) -> tuple[int, bytes]:
    raise Refusal(Code.UPSTREAM_UNREACHABLE, "its token endpoint has not been called yet")
