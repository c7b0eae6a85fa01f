"""Starting the service, keeping it current, and stopping it in good order."""

import asyncio
import inspect
import logging
import pkgutil
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

from broker.database import STORE_ERRORS
from broker.stores.opening import open_stores
from exeat.config import Config
from exeat.service import routes
from exeat.service.app import Api
from exeat.service.authentication import Authenticator
from exeat.service.credentials import first_admin_token
from exeat.service.errors import Unavailable
from exeat.service.keys import shared_keys
from exeat.service.lanes import InLane
from exeat.service.listening import Certificate, Site, bind, url_of
from exeat.service.routing import Chore, Face, Lifespan, Route, declared
from exeat.service.service import Service
from exeat.trust import require_trusted
from policies.errors import ExeatError

RECHECK = 5  # seconds between two looks at the credential of a request that lasts
CHORE_THREADS = 32  # more than there are chores, so that a slow one holds up no other

log = logging.getLogger(__name__)


@cache
def route_modules() -> list[ModuleType]:
    names = sorted(each.name for each in pkgutil.iter_modules(routes.__path__))
    return [import_module(f"{routes.__name__}.{name}") for name in names]


def route_table(face: Face) -> list[Route]:
    return [route for route in declared(Route, route_modules()) if route.shown_on(face)]


@asynccontextmanager
async def serving(
    config: Config, home: Path, *, face: Face = "broker", listen: str | None = None
) -> AsyncIterator[Service]:
    """Listens from when it is entered. A console has no TLS, and so only loopback."""
    tls = config.service.tls if face == "broker" else None
    certificate = Certificate(tls) if tls else None
    asyncio.get_running_loop().set_default_executor(InLane(CHORE_THREADS, "chores"))
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(bind(listen or config.service.listen, tls=bool(tls)))
        held = ExitStack()
        stack.push_async_callback(asyncio.to_thread, held.close)
        service = await asyncio.to_thread(_open, held, config, home, face)
        named = config.service.url if face == "broker" else None
        service.address = url_of(listener, tls=bool(tls))
        service.url = (named or service.address).rstrip("/")

        for each in declared(Lifespan, route_modules()):
            if each.only in (None, face):
                await stack.enter_async_context(asynccontextmanager(each.work)(service))
        chores = [each for each in declared(Chore, route_modules()) if each.only in (None, face)]
        if certificate and tls:
            chores.append(
                Chore(lambda it: certificate.refresh(it.config.service.tls or tls), 1, face)
            )
        await stack.enter_async_context(_doing(chores, service))

        api = Api(
            route_table(face),
            service,
            stack.enter_context(closing(service.part(Authenticator))),
            metrics=service.metrics,
            error_page=lambda *about: service.error_page(*about),
            explain=_explain,
            recheck=RECHECK,
            local=face == "console",
        )
        site = Site(api.app, config.service.drain)
        await site.start(listener, certificate.context if certificate else None)
        stack.push_async_callback(site.stop)
        stack.callback(service.draining.set)
        yield service


def _open(held: ExitStack, config: Config, home: Path, face: Face) -> Service:
    keys = held.enter_context(shared_keys(config, home, make=face == "broker"))
    if face == "broker":
        require_trusted(config, home, config.named)
        first_admin_token()  # so that a bad one shows now
    stores = held.enter_context(closing(open_stores(config.stores, home)))
    return Service(config, home, stores, keys, face)


@asynccontextmanager
async def _doing(chores: list[Chore], service: Service) -> AsyncIterator[None]:
    stopping = asyncio.Event()

    async def repeat(chore: Chore) -> None:
        name, last_problem = chore.work.__name__, ""
        failed = service.metrics.counter("chore_failures_total", "Chores that failed.", chore=name)
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), chore.every)
                return
            try:
                await _once(chore.work, service)
                last_problem = ""
            except Exception as error:
                failed()
                if repr(error) != last_problem:  # a store that is down says so once
                    known = isinstance(error, (ExeatError, *STORE_ERRORS))
                    log.error(
                        "%s failed, and will be tried again: %s", name, error, exc_info=not known
                    )
                last_problem = repr(error)

    tasks = [asyncio.create_task(repeat(chore)) for chore in chores]
    try:
        yield
    finally:
        stopping.set()
        if tasks:  # one on a thread can't be stopped, and needs the stores until it ends
            await asyncio.wait(tasks, timeout=10)
        for task in tasks:
            task.cancel()


async def _once(work: Callable[[Service], object], service: Service) -> None:
    if inspect.iscoroutinefunction(work):
        await work(service)
    else:
        await asyncio.to_thread(work, service)


def _explain(error: Exception) -> ExeatError | None:
    if isinstance(error, STORE_ERRORS) and not isinstance(error, ExeatError):
        log.error("a store failed: %s", error)
        return Unavailable("one of the broker's stores failed", "try again shortly")
    return None
