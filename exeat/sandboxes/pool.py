"""Sandboxes that are kept ready for each profile. One that has been claimed never comes back."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field, fields

from exeat.config import Config
from exeat.placement import strongest
from exeat.sandboxes.making import discard, make
from exeat.sandboxes.running import Running
from exeat.sandboxes.site import Site, needs_cgroup
from exeat.sandboxes.terms import PoolInfo
from exeat.terminal import note

MAX_AGE = 86400  # seconds, after which what the set-up fetched counts as stale
MAX_PAUSE = 300  # seconds between tries, once a set-up keeps failing

# Any other section may name a file that a sandbox must not see.
_NO_BEARING = (
    *("agents", "profiles", "catalogue", "limits", "teams", "roles", "identities"),
    *("digest", "warnings"),
)


@dataclass(slots=True)
class _Pool:
    recipe: object
    ready: deque[tuple[Running, float]] = field(default_factory=deque)
    filling: asyncio.Task[None] | None = None
    problem: str | None = None


class Pools:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._pools: dict[str, _Pool] = {}
        self._config: Config | None = None
        self._fillers: set[asyncio.Task[None]] = set()

    def claim(self, profile: str | None, least: str) -> Running | None:
        """The refill waits for `tend`, so that it does not slow the claimant's first command."""
        self._follow_config()
        pool = self._pools.get(profile or "")
        for entry in pool.ready if pool else ():
            level = entry[0].placement.isolation
            if pool and entry[0].is_alive and strongest(level, least) == level:
                pool.ready.remove(entry)
                return entry[0]
        return None

    def describe(self) -> tuple[PoolInfo, ...]:
        self._follow_config()
        profiles = self._site.config.profiles
        return tuple(
            PoolInfo(name, profiles[name].pool, len(pool.ready), pool.problem)
            for name, pool in self._pools.items()
        )

    def tend(self) -> None:
        self._follow_config()
        for name, pool in self._pools.items():
            size, oldest = self._site.config.profiles[name].pool, time.time() - MAX_AGE
            for entry in list(pool.ready):
                if not entry[0].is_alive or entry[1] < oldest or len(pool.ready) > size:
                    pool.ready.remove(entry)
                    self._site.begin(discard(self._site, entry[0]))
            if len(pool.ready) < size and (pool.filling is None or pool.filling.done()):
                pool.filling = asyncio.create_task(self._fill(name, pool))
                self._fillers.add(pool.filling)
                pool.filling.add_done_callback(self._fillers.discard)

    async def close(self) -> None:
        for name in list(self._pools):
            self._retire(name)
        await asyncio.gather(*self._fillers, return_exceptions=True)

    def _follow_config(self) -> None:
        if (config := self._site.config) is self._config:
            return
        self._config = config
        wanted = {name: _recipe(config, name) for name, its in config.profiles.items() if its.pool}
        for name in [name for name, pool in self._pools.items() if pool.recipe != wanted.get(name)]:
            self._retire(name)
        for name, recipe in wanted.items():
            self._pools.setdefault(name, _Pool(recipe))

    def _retire(self, name: str) -> None:
        pool = self._pools.pop(name)
        if pool.filling:
            pool.filling.cancel()
        for running, _ in pool.ready:
            self._site.begin(discard(self._site, running))

    async def _fill(self, name: str, pool: _Pool) -> None:
        """One at a time, so that a refill takes no more than one core from those at work."""
        pause, profiles = 1, self._site.config.profiles
        while name in profiles and len(pool.ready) < profiles[name].pool:
            try:
                running = await make(self._site, name, "none")
            except Exception as error:
                if pool.problem != str(error):
                    note(f"warning: can't fill the pool of {name}, and will try again: {error}")
                pool.problem = str(error)
                await asyncio.sleep(pause := min(2 * pause, MAX_PAUSE))
            else:
                running.line.prepare()
                pool.ready.append((running, time.time()))
                pause, pool.problem = 1, None
            profiles = self._site.config.profiles


def _recipe(config: Config, name: str) -> object:
    """All that decides what a ready sandbox holds, sees or is charged."""
    profile = config.profiles[name]
    return (
        profile.model_copy(update={"pool": 0}),
        config.agents.get(profile.setup_agent or ""),
        [getattr(config, each.name) for each in fields(Config) if each.name not in _NO_BEARING],
        needs_cgroup(config, profile),
    )
