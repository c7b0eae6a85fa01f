"""A broker's collectors: each is supplied by one replica at a time, and watched by all."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial

from broker.search.log import Log, open_log
from broker.search.terms import Behind
from exeat.config.access import Role
from exeat.outlets.config import Collector
from exeat.outlets.forwarder import Forwarder
from exeat.outlets.standing import Standing, standings
from exeat.service.principal import Principal
from exeat.service.routes.audit import log_of
from exeat.service.routing import chore, lifespan, route
from exeat.service.service import Service

_GAUGES = {
    "waiting": "Requests and acts that a collector has yet to take.",
    "lag_seconds": "How long the first of those has waited.",
    "set_aside": "Records kept because a collector rejected them, or some of their batch.",
    "up": "Whether the last attempt to reach a collector worked.",
}


@dataclass
class _Outlets:
    service: Service
    running: dict[str, tuple[Collector, asyncio.Task[None]]] = field(default_factory=dict)
    measured: set[str] = field(default_factory=set)

    @cached_property
    def log(self) -> Log:
        service = self.service
        return open_log(service.archive, service.home, service.stores.postgres)

    async def stop(self, names: list[str]) -> None:
        if tasks := [self.running.pop(name)[1] for name in names]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def count(self, name: str, result: str, records: int) -> None:
        meaning = "Records that this replica offered to a collector, by result."
        labels = {"collector": name, "result": result}
        self.service.metrics.add("collector_records_total", meaning, records, **labels)


@route("GET", "/v1/collectors", to=Role.AUDITOR)
def list_collectors(service: Service, who: Principal) -> list[Standing]:
    """How far behind each collector is. It needs an auditor of every team."""
    who.require(Role.AUDITOR)
    return standings(service.config, log_of(service), service.stores.papers)


@chore(every=1, only="broker")
async def supply_collectors(service: Service) -> None:
    """Each has a task of its own, so that a slow one holds up nothing else."""
    outlets, config = service.part(_Outlets), service.config
    running = outlets.running
    await outlets.stop([n for n, (was, _) in running.items() if config.collectors.get(n) != was])
    for name in config.collectors.keys() - running.keys():
        log, tell = await asyncio.to_thread(lambda: outlets.log), partial(outlets.count, name)
        forwarder = Forwarder(config, name, log, service.stores.papers, service.home, tell)
        running[name] = forwarder.collector, asyncio.create_task(forwarder.follow())


@chore(every=2, only="broker")
def measure_collectors(service: Service) -> None:
    outlets, config = service.part(_Outlets), service.config
    removed = outlets.measured - config.collectors.keys()
    values = dict.fromkeys(removed, (0.0, 0.0, 0.0, 1.0))  # which raise no alarm
    if config.collectors:
        with suppress(Behind):
            for it in standings(config, outlets.log, service.stores.papers):
                values[it.name] = it.waiting, it.lag_seconds, it.set_aside, int(not it.problem)
                outlets.measured.add(it.name)
    for name, its in values.items():
        for (gauge, meaning), value in zip(_GAUGES.items(), its, strict=True):
            service.metrics.set(f"collector_{gauge}", meaning, value, collector=name)


@lifespan(only="broker")
async def stop_supplying(service: Service) -> AsyncIterator[None]:
    outlets = service.part(_Outlets)
    try:
        yield
    finally:
        await outlets.stop(list(outlets.running))
