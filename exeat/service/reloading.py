"""Putting a changed `exeat.yaml` in force."""

import asyncio
from contextlib import suppress
from operator import attrgetter

from exeat.config import Config
from exeat.service.revisions import Rulebook
from exeat.service.service import Service
from policies.errors import ExeatError, Refusal

_READ_AT_START = ("project", "stores", "service.listen", "service.url", "service.keys")


class Reloader:
    """For `exeat.watch.Watcher`."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def reload(self, config: Config, *, whole: bool = False) -> None:
        """Raises, and changes nothing, unless all of `config` can be used."""
        service = self._service
        for key in _READ_AT_START:
            if attrgetter(key)(config) != attrgetter(key)(service.config):
                raise ExeatError(f"{key} has changed", "start it again")
        if bool(config.service.tls) != bool(service.config.service.tls):
            raise ExeatError("service.tls has come or gone", "start it again")
        while service.face == "broker":
            with suppress(Refusal):  # a store's: the change must not be lost to an outage
                await asyncio.to_thread(service.part(Rulebook).adopt, config)
                break
            await asyncio.sleep(1)
        service.config = config
        for callback in service.on_reload:
            callback()
