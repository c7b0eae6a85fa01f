"""Lasting sandboxes across the fleet. Each host's manager decides who may do what."""

import asyncio

from aiohttp import web

from exeat.config.access import Role
from exeat.sandboxes.api import vouching
from exeat.sandboxes.api.bodies import Attaching, Wish
from exeat.sandboxes.api.hosts import Hosts, HostView
from exeat.sandboxes.api.vouching import Caller, Shown
from exeat.sandboxes.terms import SandboxInfo
from exeat.service.authentication import Authenticator
from exeat.service.credentials import Credentials
from exeat.service.errors import Unauthenticated
from exeat.service.principal import Principal
from exeat.service.routing import ANY_ROLE, SIDECARS, route
from exeat.service.service import Service

SANDBOX = "/v1/hosts/{host}/sandboxes/{name}"


@route("GET", "/v1/hosts", to=ANY_ROLE)
async def survey(service: Service, who: Principal) -> list[HostView]:
    """Each host, with the sandboxes there that the caller may see."""
    return await service.part(Hosts).survey(who)


@route("POST", "/v1/hosts/{host}/sandboxes", to=Role.LAUNCHER)
async def create(service: Service, who: Principal, host: str, body: Wish) -> SandboxInfo:
    """Make a sandbox on a host."""
    return await service.part(Hosts).create(who, host, body)


@route("POST", f"{SANDBOX}/agents", to=Role.LAUNCHER)
async def attach(
    service: Service, who: Principal, host: str, name: str, body: Attaching
) -> SandboxInfo:
    """Attach an agent to a sandbox."""
    return await service.part(Hosts).attach(who, host, name, body.agent, body.task)


@route("DELETE", f"{SANDBOX}/agents/{{agent}}", to=Role.LAUNCHER)
async def detach(service: Service, who: Principal, host: str, name: str, agent: str) -> SandboxInfo:
    """Take an agent out of a sandbox."""
    return await service.part(Hosts).detach(who, host, name, agent)


@route("POST", f"{SANDBOX}/hibernate", to=Role.LAUNCHER)
async def hibernate(service: Service, who: Principal, host: str, name: str) -> SandboxInfo:
    """Stop a sandbox's processes, and keep its files."""
    return await service.part(Hosts).hibernate(who, host, name)


@route("POST", f"{SANDBOX}/resume", to=Role.LAUNCHER)
async def resume(service: Service, who: Principal, host: str, name: str) -> SandboxInfo:
    """Wake a sandbox."""
    return await service.part(Hosts).resume(who, host, name)


@route("POST", vouching.PATH, to=SIDECARS)
async def vouch(
    service: Service, who: Principal, request: web.Request, body: Shown
) -> list[Caller]:
    """Who has shown a manager this token or pass. The list is empty if it is no good."""
    if body.credential.startswith(vouching.PASS):
        papers = service.stores.papers
        caller = await asyncio.to_thread(vouching.read_pass, papers, body.credential, who)
    else:
        attempt, credentials = service.part(Authenticator).attempt, service.part(Credentials)
        try:
            shown = await attempt(
                request, body.credential, lambda it: credentials.principal(credentials.proof(it))
            )
        except Unauthenticated:  # a 401 would be about the manager's own token
            return []
        caller = vouching.caller_of(shown)
    teams = vouching.teams_at(who, service.config)
    return [caller.model_copy(update={"teams": teams})] if caller else []
