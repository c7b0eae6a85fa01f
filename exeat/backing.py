"""What a sidecar process gets from outside itself: its configuration, policy and broker."""

import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from broker.interface import Broker
from broker.local import LocalBroker
from exeat.config import Config
from exeat.terminal import note
from exeat.trust import guarded_disk, require_trusted
from policies.following import follow
from policies.policy import Policy
from tokenizer.store import SecretStore

if TYPE_CHECKING:
    from exeat.station import Station


class Backing(Protocol):
    def admit(self, config: Config) -> tuple[Config, Policy]:
        """What is in force, given this machine's configuration. It blocks, and changes nothing."""

    def broker(self, config: Config) -> AbstractAsyncContextManager[Broker]: ...

    def reconfigure(self, config: Config) -> None:
        """The station has switched to `config`."""

    async def follow(self, station: "Station") -> None:
        """Bring the station whatever changes elsewhere, until cancelled."""


class LocalBacking:
    """This machine's own files."""

    _broker: LocalBroker

    def __init__(self, home: Path) -> None:
        self._home = home

    def admit(self, config: Config) -> tuple[Config, Policy]:
        disk = guarded_disk(self._home, require_trusted(config, self._home, config.named))
        return config, Policy.load(config.policy, self._home / "cache", disk)

    @asynccontextmanager
    async def broker(self, config: Config) -> AsyncIterator[Broker]:
        store = SecretStore(config.secrets, os.environ, home=self._home, sections=config.sections)
        with closing(store):
            async with LocalBroker(self._home, store, approvals=config.approvals) as self._broker:
                yield self._broker

    def reconfigure(self, config: Config) -> None:
        self._broker.secrets.reconfigure(config.secrets, config.sections)
        self._broker.reconfigure(config.approvals)

    async def follow(self, station: "Station") -> None:
        await follow(lambda: station.policy, station.adopt, note)


def backing_for(config: Config, home: Path) -> Backing:
    if config.broker:
        from exeat.fleet.backing import RemoteBacking

        return RemoteBacking(config, home)
    return LocalBacking(home)
