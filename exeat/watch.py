"""Reloading a station when its configuration or Rego changes, or when asked to."""

import asyncio
import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from exeat.config import Config, load
from exeat.terminal import note
from policies.disk import policy_files
from policies.errors import ExeatError

POLL_SECONDS = 0.5

type Stamp = tuple[int, ...] | None


class Reloadable(Protocol):
    async def reload(self, config: Config, *, whole: bool = False) -> None:
        """Switch to `config` all at once, or raise and change nothing."""


class Watcher:
    """Polls, since inotify misses network folders and the link swaps of a ConfigMap."""

    def __init__(self, config: Config, *, whole: bool = False) -> None:
        """Made before the station opens, so that an edit during start-up is not missed."""
        self._config = config
        self._whole = whole
        self._asked = asyncio.Event()
        self._tried = self._stamps()
        if config.named and config.named.is_file() and _digest(config.named) != config.digest:
            self._tried = {}

    def ask(self) -> None:
        self._asked.set()

    async def keep_current(self, station: Reloadable, reloaded: Callable[[], str]) -> None:
        """`reloaded` is called after each reload, and says how things now stand."""
        seen = self._tried
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), POLL_SECONDS)
            before, seen = seen, await asyncio.to_thread(self._stamps)
            # Half a file can be valid and lack its deny rules, so let the writer finish first.
            if self._asked.is_set() or before == seen != self._tried:
                self._asked.clear()
                self._tried = seen
                await self._reload(station, reloaded)

    async def _reload(self, station: Reloadable, reloaded: Callable[[], str]) -> None:
        try:
            # Watched from now on even if its Rego is broken, so that the mending is noticed.
            self._config = await asyncio.to_thread(load, self._config.named)
            stamps = await asyncio.to_thread(self._stamps)
            if any(self._tried.get(path, stamp) != stamp for path, stamp in stamps.items()):
                return  # it changed under the reader, and is read again once it settles
            self._tried = stamps
            await station.reload(self._config, whole=self._whole)
        except Exception as error:  # whatever went wrong, the next edit must still be read
            cause = str(error) if isinstance(error, ExeatError | OSError) else repr(error)
            note(f"reload failed, keeping the last good configuration: {' '.join(cause.split())}")
            return
        note(f"reloaded {self._config.named}: {reloaded()}")

    def _stamps(self) -> dict[Path, Stamp]:
        config, proxy = self._config, self._config.upstream.proxy
        paths = [config.named, config.upstream.ca_file, proxy.ca_file if proxy else None]
        for path in config.policy.paths:
            with suppress(OSError):  # loading it will say why
                paths += policy_files(path)
        return {path: _stamp(path) for path in paths if path}


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
