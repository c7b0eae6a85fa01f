"""Keeps a manager on its configuration, which somebody may have saved a moment ago."""

import asyncio
import hashlib
import os
import time
from pathlib import Path

from exeat.config import Config
from exeat.station import Station
from exeat.terminal import counted
from exeat.trust import doubted
from exeat.watch import Watcher

PATIENCE = 4  # seconds for which requests wait for a reload
MAX_FILE = 2**26


class Currency:
    def __init__(self, config: Config) -> None:
        self.watcher = Watcher(config)
        self.is_stale = False
        self._file = config.named
        self._digest = config.digest
        self._stamp: object = None
        self._was_doubted = False
        self._until = 0.0

    async def follow(self, station: Station) -> None:
        await self.watcher.keep_current(
            station, lambda: counted(len(station.config.agents), "agent")
        )

    async def catch_up(self, station: Station) -> None:
        """Whoever edits the file and then runs a command expects the edit to count."""
        if self._file is None:
            return
        if (stamp := _stamp(self._file)) != self._stamp:
            self._stamp, self._digest = stamp, _digest(self._file)
            self._until = time.monotonic() + PATIENCE
        if station.config.digest != self._digest:
            is_doubted = bool(
                await asyncio.to_thread(doubted, {self._file: self._digest}, station.home)
            )
            if self._was_doubted and not is_doubted:  # `exeat trust` leaves the file as it is
                self.watcher.ask()
                self._until = time.monotonic() + PATIENCE
            self._was_doubted, self._until = is_doubted, 0 if is_doubted else self._until
        while station.config.digest != self._digest and time.monotonic() < self._until:
            await asyncio.sleep(0.02)
        self.is_stale = station.config.digest != self._digest


def _stamp(file: Path) -> object:
    try:
        status = file.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_ctime_ns


def _digest(file: Path) -> str:
    try:  # without blocking, since a sandbox may have left a pipe there
        with open(os.open(file, os.O_RDONLY | os.O_NONBLOCK), "rb") as stream:
            return hashlib.sha256(stream.read(MAX_FILE) or b"").hexdigest()
    except OSError:
        return ""
