"""Sidecars join: their configuration, their presence, and the news that they listen for."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing

from aiohttp import web

from broker.remote.contact import lapse_after
from broker.remote.wire import ROOT, Charter, Id, Listening, Terms
from broker.stores.errors import Lapsed
from exeat.fleet.bindings import Bindings
from exeat.fleet.drafting import Editions
from exeat.fleet.herald import Herald
from exeat.service.errors import Conflict
from exeat.service.principal import Principal
from exeat.service.routing import SIDECARS, lifespan, route
from exeat.service.service import Service

WRITER = f"{ROOT}/writers/{{writer}}"


@route("GET", f"{ROOT}/charter", to=SIDECARS)
def charter(service: Service, who: Principal) -> Charter:
    """The configuration and policy, as far as they concern this identity."""
    return service.part(Editions).current().charter(who)


@route("POST", f"{ROOT}/writers", to=SIDECARS)
def register(service: Service, who: Principal) -> Terms:
    """Register a sidecar process, which may then hold leases."""
    service.part(Bindings).charge(who)
    settings = service.config.service
    writer = service.stores.writers.register(who.id, lapse_after(settings.offline))
    return Terms(writer=writer.id, offline=settings.offline, report=settings.report)


@route("POST", f"{WRITER}/heartbeat", to=SIDECARS)
def heartbeat(service: Service, who: Principal, writer: Id) -> None:
    """Say that the process still runs. A 409 says that its leases are forfeited."""
    try:
        service.stores.writers.heartbeat(writer, who.id)
    except Lapsed as lapsed:
        raise Conflict(lapsed.reason, lapsed.hint) from None


@route("DELETE", WRITER, to=SIDECARS)
def leave(service: Service, who: Principal, writer: Id) -> None:
    """Say that the process has ended. Any block that it has not settled is forfeited."""
    service.stores.writers.leave(writer, who.id)


@route("GET", f"{ROOT}/news", to=SIDECARS, produces="application/jsonl")
async def news(
    service: Service, who: Principal, request: web.Request, query: Listening
) -> web.StreamResponse:
    """Revocations, changes of configuration and policy, and proof that there are none."""
    reply = web.StreamResponse(headers={"Content-Type": "application/jsonl"})
    reply.headers["X-Accel-Buffering"] = "no"  # or nginx would hold the lines back
    async with aclosing(service.part(Herald).news(who.runs, query.every)) as lines:
        async for line in lines:
            if not reply.prepared:
                await reply.prepare(request)
            await reply.write(line.model_dump_json(exclude_defaults=True).encode() + b"\n")
    return reply


@lifespan(only="broker")
async def heralding(service: Service) -> AsyncIterator[None]:
    herald = service.part(Herald)
    watch, drain = map(asyncio.create_task, (herald.keep_watch(), herald.hang_up_on_drain()))
    yield
    watch.cancel()
    drain.cancel()
    await asyncio.gather(watch, drain, return_exceptions=True)


def require_writer(service: Service, who: Principal, writer: str) -> None:
    found = service.stores.writers.get(writer)
    if found is None or found.identity != who.id or found.state != "alive":
        raise Conflict(Lapsed().reason, Lapsed().hint)
