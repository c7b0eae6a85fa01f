"""Chains are bound to sidecars: at their own asking, or at a launcher's order."""

import asyncio
import time
from contextlib import suppress

from broker.chains import LOCAL_ISSUER
from broker.remote.wire import ROOT, Asking, Binding, Presenting, Ref, Unbinding
from exeat.config.access import Role
from exeat.fleet.bindings import Bindings
from exeat.fleet.claims import Claims
from exeat.fleet.vacancies import KIND, Order, Outcome, Vacancies, Waiting, Wish
from exeat.service.errors import Forbidden
from exeat.service.principal import Principal
from exeat.service.routing import SIDECARS, chore, route
from exeat.service.service import Service
from policies.model import Name

CHAIN_BODY = 2 * 2**20
LONG_POLL = 6  # seconds
VACANCY = f"{ROOT}/vacancies/{{sandbox}}"


@route("POST", f"{ROOT}/bindings", to=SIDECARS)
def bind(service: Service, who: Principal, body: Asking) -> Binding:
    """Mint an agent's chain for the sidecar's key, and bind it to that sidecar."""
    by = None
    if body.vacancy:
        sandbox, key = body.vacancy
        order = Vacancies(service.stores).ordered(sandbox, who.id, key)
        if order is None or (order.agent, order.task) != (body.agent, body.task):
            raise Forbidden(f"no launcher has ordered {body.agent} for {sandbox}")
        by = order.by
    return service.part(Bindings).bind(who, body, by)


@route("POST", f"{ROOT}/presentations", to=SIDECARS, max_body=CHAIN_BODY)
def present(service: Service, who: Principal, body: Presenting) -> Binding:
    """Bind a chain to the sidecar that proves that it holds the chain's key."""
    return service.part(Bindings).present(who, body)


@route("POST", f"{ROOT}/standings", to=SIDECARS, max_body=CHAIN_BODY)
def standing(service: Service, who: Principal, body: Ref) -> None:
    """Refuses unless a bound chain is still good. A revocation is left to the news."""
    service.part(Claims).of(who, revocations=False)(body).good()


@route("POST", f"{ROOT}/unbindings", to=SIDECARS)
def unbind(service: Service, who: Principal, body: Unbinding) -> None:
    """Forget the bindings of agents that have ended."""
    for binding in body.bindings:
        service.part(Bindings).unbind(who, binding)


@route("POST", VACANCY, to=SIDECARS)
async def wait(service: Service, who: Principal, sandbox: Name, body: Waiting) -> list[Order]:
    """Wait a few seconds for a launcher's order, of which there is one at most."""
    loop, nudged = asyncio.get_running_loop(), asyncio.Event()
    offer, until = Vacancies(service.stores).offer, time.monotonic() + LONG_POLL
    cancel = service.stores.events.subscribe(
        KIND, lambda it: it["sandbox"] == sandbox and loop.call_soon_threadsafe(nudged.set)
    )
    try:
        while time.monotonic() < until and not service.draining.is_set():
            nudged.clear()
            if order := await asyncio.to_thread(
                offer, sandbox, who.id, body.key, who.name, who.runs
            ):
                return [order]
            with suppress(TimeoutError):
                await asyncio.wait_for(nudged.wait(), LONG_POLL / 3)
    finally:
        cancel()
    return []


@route("PUT", VACANCY, to=SIDECARS)
def answer(service: Service, who: Principal, sandbox: Name, body: Outcome) -> None:
    """Say whether an order was carried out."""
    Vacancies(service.stores).answer(sandbox, who.id, body)


@route("DELETE", VACANCY, to=SIDECARS)
def withdraw(service: Service, who: Principal, sandbox: Name, body: Waiting) -> None:
    """Stop waiting for an agent."""
    Vacancies(service.stores).withdraw(sandbox, who.id, body.key)


@route("POST", "/v1/bindings", to=Role.LAUNCHER, only="broker")
async def order(service: Service, who: Principal, body: Wish) -> str:
    """Give a waiting sidecar one of the team's agents. Returns its path, once it is served."""
    config = service.config
    path = body.agent in config.agents and config.agent_path(body.agent)
    # An agent that does not exist is refused alike, so that no other team's names are told.
    if not (path and who.scope(Role.LAUNCHER).covers(LOCAL_ISSUER, config.project, path)):
        reason = f"{who.name} is not a launcher of a team with the agent {body.agent}"
        raise Forbidden(reason, "check the name, or ask an admin")
    about = {"issuer": LOCAL_ISSUER, "project": config.project, "agent": (path := body.path(path))}
    about["sandbox"] = body.sandbox

    def record(sidecar: str) -> None:
        service.record(who, "bind_order", about | {"sidecar": sidecar})

    await Vacancies(service.stores).fill(body, config.project, path, who.name, record)
    return path


@chore(every=60, only="broker")
def forget_unused(service: Service) -> None:
    service.part(Bindings).forget_paid()
    service.part(Claims).forget_unused()
