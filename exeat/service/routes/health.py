"""What an orchestrator and a monitor ask, the API's own description, and the stores' upkeep."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass

from exeat import __version__
from exeat.service import keys, openapi
from exeat.service.errors import Unavailable
from exeat.service.routing import ANYONE, chore, lifespan, route
from exeat.service.service import Service
from policies.errors import ExeatError, Refusal


@dataclass(slots=True)
class _Health:
    """Kept by chores, so that a caller with no credential puts no load on the stores."""

    stores: bool = True
    keys: bool = True
    recorded: str = ""  # the digest of the last configuration that the log knows of


def _health(_: Service) -> _Health:
    return _Health()


def _document(service: Service) -> bytes:
    from exeat.service.serving import route_table  # which loads this module

    return json.dumps(openapi.document(route_table(service.face), f"exeat {service.face}")).encode()


@route("GET", "/healthz", to=ANYONE, produces="text/plain")
async def alive() -> bytes:
    """Whether the process answers."""
    return b"ok\n"


@route("GET", "/readyz", to=ANYONE, produces="text/plain")
async def ready(service: Service) -> bytes:
    """Whether its stores work, its keys are the fleet's, and it is not stopping."""
    health = service.part(_health)
    if service.draining.is_set():
        raise Unavailable("it is stopping")
    if not (health.stores and health.keys):
        what = "its keys are not the fleet's" if health.stores else "a store is failing"
        raise Unavailable(what, "its log has the cause")
    return b"ok\n"


@route("GET", "/metrics", to=ANYONE, produces="text/plain", only="broker")
async def metrics(service: Service) -> bytes:
    """Counters and gauges, in Prometheus's text format. None names an agent or a person."""
    service.metrics.set("info", "Its version.", 1, version=__version__)
    service.metrics.set("stores_up", "Whether they work.", int(service.part(_health).stores))
    return service.metrics.render().encode()


@route("GET", "/openapi.json", to=ANYONE)
def described(service: Service) -> bytes:
    """This document."""
    return service.part(_document)


@chore(every=1, only="broker")
def sweep(service: Service) -> None:
    health = service.part(_health)
    try:
        lapsed = service.stores.sweep()
    except Exception:
        health.stores = False
        raise
    health.stores = True
    service.metrics.add("lapsed_writers_total", "Sidecars given up for silence.", len(lapsed))


@chore(every=1, only="broker")
def record_config(service: Service) -> None:
    health, digest = service.part(_health), service.config.digest
    if digest != health.recorded:
        service.archive.record("config", {"sha256": digest, "replica": socket.gethostname()})
        health.recorded = digest


@lifespan(only="broker")
async def take_its_place(service: Service) -> AsyncIterator[None]:
    await asyncio.to_thread(compare_keys.work, service)
    await asyncio.to_thread(record_config.work, service)
    yield


@chore(every=5, only="broker")
def compare_keys(service: Service) -> None:
    health = service.part(_health)
    try:
        changed = keys.agree(service.keys, service.stores.papers)
    except Refusal:  # a store's, which says nothing of the keys
        raise
    except ExeatError:
        health.keys = False
        raise
    health.keys = True
    if changed:
        service.archive.record("broker_keys", {"keys": changed})
