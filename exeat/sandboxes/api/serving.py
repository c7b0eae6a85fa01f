"""The manager's process: one sidecar, its sandboxes, and the sockets on which it is asked."""

import asyncio
import os
import shlex
import socket
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import cache, partial
from typing import Any

from aiohttp import web

from exeat.config import Config
from exeat.sandboxes import terms
from exeat.sandboxes.api import commands, files, lifecycle
from exeat.sandboxes.api.callers import REMEMBERED, Neighbours, Strangers
from exeat.sandboxes.api.currency import Currency
from exeat.sandboxes.api.keeper import Keeper
from exeat.sandboxes.client.errors import OverLimit
from exeat.sandboxes.client.local import Local
from exeat.sandboxes.manager import Manager
from exeat.service import errors, openapi
from exeat.service.app import Api
from exeat.service.listening import Certificate, Site, bind, url_of
from exeat.service.routing import Route, declared
from exeat.station import Station
from policies.errors import ExeatError

ROUTES = declared(Route, [lifecycle, commands, files])
DRAIN = 2  # seconds, for the answers to commands that the shutdown has ended

_ON_THE_WIRE: dict[type[Exception], type[ExeatError]] = {
    terms.NotFound: errors.NotFound,
    terms.Conflict: errors.Conflict,
    terms.OverLimit: OverLimit,
}


@cache
def document() -> dict[str, Any]:
    return openapi.document(ROUTES, "exeat sandbox serve")


class Server:
    """`url` is where it listens on TCP, if it does."""

    def __init__(self, keeper: Keeper) -> None:
        self.keeper = keeper
        self.url: str | None = None
        self._asked_at = time.monotonic()
        self._answering = 0

    async def stop_when_unused(self, seconds: float, stop: asyncio.Event) -> None:
        """Once nobody has called for that long, and there is nothing for it to look after."""
        manager = self.keeper.manager
        while True:
            await asyncio.sleep(min(seconds, 10))
            is_awake = any(info.state != "hibernated" for info in await manager.list())
            if self.url or self._answering or is_awake:
                self._asked_at = time.monotonic()
            elif time.monotonic() > self._asked_at + seconds:
                stop.set()

    async def listen(
        self, api: Api, listener: socket.socket, certificate: Certificate | None = None
    ) -> Site:
        @web.middleware
        async def counted(request: web.Request, handler: Any) -> Any:
            self._answering += 1
            try:
                return await handler(request)
            finally:
                self._answering -= 1
                self._asked_at = time.monotonic()

        api.app.middlewares.append(counted)
        site = Site(api.app, DRAIN)
        await site.start(listener, certificate.context if certificate else None)
        return site


@asynccontextmanager
async def serving(config: Config, local: Local, listen: str | None) -> AsyncIterator[Server]:
    """The caller holds `local`'s lock."""
    address, tls = listen or config.sandboxes.listen, config.sandboxes.tls
    if address and not config.broker:
        reason = "a manager listens on TCP only if it has joined a broker, which checks the tokens"
        raise ExeatError(reason, "add `broker:`, or leave out sandboxes.listen")
    certificate = Certificate(tls) if address and tls else None
    currency, explain = Currency(config), partial(_explain, config)
    for route in ROUTES:
        _ = route.adapters, route.wants  # now, and not in somebody's first claim
    async with AsyncExitStack() as stack:
        outer = stack.enter_context(bind(address, tls=bool(tls))) if address else None
        station = await stack.enter_async_context(Station.open(config))
        sites = await stack.enter_async_context(AsyncExitStack())  # they outlast the commands
        manager = await stack.enter_async_context(Manager.open(station))
        server = Server(keeper := Keeper(station, manager, currency))
        stack.callback(asyncio.create_task(currency.follow(station)).cancel)
        if outer:
            api = Api(ROUTES, keeper, Strangers(keeper), explain=explain, recheck=REMEMBERED)
            sites.push_async_callback((await server.listen(api, outer, certificate)).stop)
            server.url = url_of(outer, tls=bool(tls))
        if certificate:
            stack.callback(asyncio.create_task(_keep_fresh(certificate, station)).cancel)
        api = Api(ROUTES, keeper, Neighbours(keeper), explain=explain)
        sites.push_async_callback((await server.listen(api, _bind_unix(local))).stop)
        stack.callback(local.socket.unlink, missing_ok=True)  # who comes now waits for the next
        yield server


def _bind_unix(local: Local) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    with suppress(FileNotFoundError):
        os.unlink(local.socket)
    with local.short_address() as address:
        listener.bind(address)
    local.socket.chmod(0o600)
    return listener


async def _keep_fresh(certificate: Certificate, station: Station) -> None:
    while True:
        await asyncio.sleep(1)
        if tls := station.config.sandboxes.tls:
            await asyncio.to_thread(certificate.refresh, tls)


def _explain(config: Config, error: Exception) -> ExeatError | None:
    if not isinstance(error, ExeatError):
        return None
    if "is not set [env:" in error.reason:  # exporting it, which is the usual hint, is not enough
        which = f" -c {shlex.quote(str(config.path))}" if config.path else ""
        error.hint = f"export it, and restart the manager with `exeat sandbox serve --stop{which}`"
    kind = _ON_THE_WIRE.get(type(error))
    return kind(error.reason, error.hint) if kind else None
