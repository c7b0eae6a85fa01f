"""The routes that make, list, change and remove sandboxes."""

import json

from exeat.config.access import Role
from exeat.sandboxes.api import access
from exeat.sandboxes.api.bodies import (
    Attaching,
    Forking,
    Naming,
    Obtained,
    Overview,
    Restoring,
    Wish,
)
from exeat.sandboxes.api.keeper import Keeper, choose_team, may_attach, may_choose, require_agent
from exeat.sandboxes.terms import Order, SandboxInfo, Snapshot
from exeat.service.errors import Conflict, Forbidden
from exeat.service.principal import Principal
from exeat.service.routing import ANY_ROLE, ANYONE, route

SANDBOX = "/v1/sandboxes/{name}"


@route("GET", "/openapi.json", to=ANYONE)
def described() -> bytes:
    """This document."""
    from exeat.sandboxes.api.serving import document  # which loads this module

    return json.dumps(document()).encode()


@route("GET", "/v1/manager", to=ANY_ROLE)
async def overview(service: Keeper, who: Principal) -> Overview:
    """The project, and the agents and profiles that the caller may choose."""
    config, pools = service.station.config, await service.manager.pools()
    profiles = [name for name in config.profiles if may_choose(who, name)]
    return Overview(
        project=config.project,
        caller=who.name,
        agents=[name for name in config.agents if may_attach(who, name)],
        profiles=profiles,
        pools=[pool for pool in pools if pool.profile in profiles],
        stale=service.currency.is_stale,
    )


@route("GET", "/v1/sandboxes", to=ANY_ROLE)
async def list_sandboxes(service: Keeper, who: Principal) -> list[SandboxInfo]:
    """Those that the caller may see, oldest first."""
    return [info for info in await service.manager.list() if access.may_see(who, info)]


@route("POST", "/v1/sandboxes", to=Role.LAUNCHER)
async def create(service: Keeper, who: Principal, body: Wish) -> Obtained:
    """Make a sandbox, or find it by its key. Either way the agent is attached."""
    if body.profile and not may_choose(who, body.profile):
        reason = f"the profile {body.profile} is set up by another team's agent"
        raise Forbidden(reason, "choose another")
    order = _order(who, body, body.profile)
    if not (body.scope or body.reuse):
        return Obtained(sandbox=await service.manager.create(order), created=True)
    info, created = await service.manager.obtain(order)
    if not created:
        # Or whoever took the name first would be handed the caller's agent and work.
        is_own = info.owner == who.name or body.scope in ("agent", "shared")
        if not (is_own and access.may_see(who, info)):
            raise Conflict("that name or key is somebody else's", "choose another")
        info = await service.find(who, info.id, access.may_use)
        service.manager.touch(info.id)
        for what in ("profile", "visibility", "team"):
            if (wanted := getattr(body, what)) not in (None, getattr(info, what)):
                reason = f"the sandbox {info.name} exists, and has another {what} than {wanted}"
                raise Conflict(reason, f"remove it, or leave out the {what}")
        if body.agent:
            info = await service.attach(who, info.id, body.agent, body.task)
    return Obtained(sandbox=info, created=created)


@route("GET", SANDBOX, to=ANY_ROLE)
async def get(service: Keeper, who: Principal, name: str) -> SandboxInfo:
    """One sandbox, by its name or id."""
    return await service.find(who, name)


@route("DELETE", SANDBOX, to=Role.LAUNCHER)
async def remove(service: Keeper, who: Principal, name: str) -> None:
    """Delete it, with its files and snapshots."""
    info = await service.find(who, name, access.may_remove)
    await service.manager.remove(info.id, by=who.name)


@route("POST", f"{SANDBOX}/agents", to=Role.LAUNCHER)
async def attach(service: Keeper, who: Principal, name: str, body: Attaching) -> SandboxInfo:
    """Bind an agent's chain to it."""
    return await service.attach(who, name, body.agent, body.task)


@route("DELETE", f"{SANDBOX}/agents/{{agent}}", to=Role.LAUNCHER)
async def detach(service: Keeper, who: Principal, name: str, agent: str) -> SandboxInfo:
    """End an agent's processes, connections, placeholders and leases there."""
    rule = access.may_see if may_attach(who, agent) else access.may_stop
    info = await service.find(who, name, rule)
    return await service.manager.detach(info.id, agent, by=who.name)


@route("POST", f"{SANDBOX}/hibernate", to=Role.LAUNCHER)
async def hibernate(service: Keeper, who: Principal, name: str) -> SandboxInfo:
    """Stop its processes, and keep its files."""
    info = await service.find(who, name, access.may_stop)
    return await service.manager.hibernate(info.id, by=who.name)


@route("POST", f"{SANDBOX}/resume", to=Role.LAUNCHER)
async def resume(service: Keeper, who: Principal, name: str) -> SandboxInfo:
    """Wake it, as any command would."""
    info = await service.find(who, name, access.may_use)
    return await service.manager.resume(info.id, by=who.name)


@route("POST", f"{SANDBOX}/snapshots", to=Role.LAUNCHER)
async def snapshot(service: Keeper, who: Principal, name: str, body: Naming) -> Snapshot:
    """Save its files."""
    info = await service.find(who, name, access.may_use)
    return await service.manager.snapshot(info.id, body.name, by=who.name)


@route("DELETE", f"{SANDBOX}/snapshots/{{snapshot}}", to=Role.LAUNCHER)
async def remove_snapshot(service: Keeper, who: Principal, name: str, snapshot: str) -> SandboxInfo:
    """Delete a snapshot."""
    info = await service.find(who, name, access.may_remove)
    return await service.manager.remove_snapshot(info.id, snapshot, by=who.name)


@route("POST", f"{SANDBOX}/restore", to=Role.LAUNCHER)
async def restore(service: Keeper, who: Principal, name: str, body: Restoring) -> SandboxInfo:
    """End its processes, and put a snapshot's files in place of its own."""
    info = await service.find(who, name, access.may_use)
    return await service.manager.restore(info.id, body.snapshot, by=who.name)


@route("POST", f"{SANDBOX}/forks", to=Role.LAUNCHER)
async def fork(service: Keeper, who: Principal, name: str, body: Forking) -> SandboxInfo:
    """Make a sandbox of the caller's with a copy of its files, and only the agent named."""
    info = await service.find(who, name, access.may_use)
    kept = info.team if info.team and who.has(Role.LAUNCHER, team=info.team) else None
    order = _order(who, body.model_copy(update={"team": body.team or kept}), None)
    return await service.manager.fork(info.id, order, body.snapshot)


def _order(who: Principal, wish: Wish | Forking, profile: str | None) -> Order:
    if wish.agent is not None:
        require_agent(who, wish.agent)
    team = choose_team(who, wish.team, wish.agent)
    return Order(
        owner=who.name,
        name=wish.name,
        profile=profile,
        agent=wish.agent,
        task=wish.task,
        team=team,
        visibility=wish.visibility
        or ("team" if team and wish.scope in ("agent", "shared") else "private"),
        scope=wish.scope,
        key=wish.key,
        ttl=wish.ttl,
    )
