"""A station's configuration, policy and broker, all from `exeat broker`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import orjson
from pydantic import ValidationError

from broker.interface import Broker
from broker.remote.broker import RemoteBroker
from broker.remote.wire import News
from exeat.config import Config
from exeat.fleet.charter import Joined, explaining, joined, latest
from exeat.fleet.link import line_to, with_environment
from exeat.terminal import note
from policies.errors import ExeatError
from policies.following import follow
from policies.policy import Policy
from policies.published import Rules, policy_of

if TYPE_CHECKING:
    from exeat.station import Station

RETRY = 1.0  # seconds, before an edition that could not be taken is asked for again


class RemoteBacking:
    _broker: RemoteBroker

    def __init__(self, config: Config, home: Path) -> None:
        self._home = home
        self._link = with_environment(config).broker
        self._edition = ""  # the latest that the broker has announced
        self._announced = asyncio.Event()

    def admit(self, config: Config) -> tuple[Config, Policy]:
        own = config.own if isinstance(config, Joined) else with_environment(config)
        if own.broker != self._link:
            raise ExeatError("the `broker:` section has changed", "start it again")
        config = joined(config, self._home)
        try:
            rules = Rules.model_validate_json(orjson.dumps(config.charter.rules))
        except ValidationError:
            raise ExeatError("can't read the broker's policy", "upgrade exeat") from None
        return config, policy_of(rules, config.policy, self._home / "cache")

    @asynccontextmanager
    async def broker(self, config: Config) -> AsyncIterator[Broker]:
        assert isinstance(config, Joined)
        line = line_to(config)
        identity = f"{line.url} {config.charter.identity}"
        broker = self._broker = RemoteBroker(line, self._home, identity, config.secrets)
        self.reconfigure(config)
        broker.contact.on_news.append(self._hear)
        async with AsyncExitStack() as stack:
            with explaining(line):
                await stack.enter_async_context(broker)
            yield broker

    def reconfigure(self, config: Config) -> None:
        assert isinstance(config, Joined) and config.broker
        self._broker.secrets.reconfigure(config.secrets)
        self._broker.reconfigure(config.approvals)
        self._broker.strict = config.broker.strict or config.charter.strict

    async def follow(self, station: "Station") -> None:
        judging = follow(lambda: station.policy, station.adopt, note)
        await asyncio.gather(judging, self._keep_current(station))

    def _hear(self, news: News) -> None:
        self._edition = news.edition
        self._announced.set()

    async def _keep_current(self, station: "Station") -> None:
        said = ""
        while await self._announced.wait():
            self._announced.clear()
            config = station.config
            assert isinstance(config, Joined)
            if self._edition == config.charter.edition:
                continue
            try:
                newer = await asyncio.to_thread(latest, config, self._home)
                if newer.charter.edition != config.charter.edition:  # another replica may lag
                    await station.reload(newer)
                    note(
                        f"the broker sent a change: serving under policy {station.policy.revision}"
                    )
                    said = ""
                    continue
            except Exception as error:  # whatever went wrong, the next change must still be taken
                if said != (said := str(error)):
                    note(f"can't take the broker's change, and will keep trying: {error}")
            await asyncio.sleep(RETRY)
            self._announced.set()
