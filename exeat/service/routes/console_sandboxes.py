"""The console's lasting sandboxes. Each host's manager decides who may do what."""

import asyncio
from typing import Annotated

from aiohttp import web
from pydantic import BaseModel, BeforeValidator, ValidationError

from exeat.config.access import EVERY, Role
from exeat.console.rendering import Visit, see
from exeat.sandboxes.api import access
from exeat.sandboxes.api.bodies import Wish
from exeat.sandboxes.api.hosts import Hosts
from exeat.service.errors import BadRequest
from exeat.service.principal import Principal
from exeat.service.routing import ANY_ROLE, route
from exeat.service.service import Service

Blankable = Annotated[str | None, BeforeValidator(lambda text: text.strip() or None)]
"""A form sends its empty fields too."""


class Wanted(BaseModel):
    host: str
    name: Blankable = None
    profile: Blankable = None
    agent: Blankable = None
    team: Blankable = None
    visibility: str = "private"


class Chosen(BaseModel):
    host: str
    id: str


class WithAgent(Chosen):
    agent: str


@route("GET", "/sandboxes", to=ANY_ROLE, page=True)
async def sandboxes(service: Service, who: Principal, request: web.Request) -> web.Response:
    hosts, own = await service.part(Hosts).survey(who), who.teams(Role.LAUNCHER)
    teams = [name for name in service.config.teams if own & {name, EVERY}]
    page = Visit(service, who, request).page
    return await asyncio.to_thread(page, "sandboxes", hosts=hosts, teams=teams, access=access)


@route("POST", "/sandboxes/create", to=Role.LAUNCHER, page=True)
async def create(service: Service, who: Principal, form: Wanted) -> web.Response:
    try:
        wish = Wish.model_validate(form.model_dump(exclude={"host"}))
    except ValidationError as error:
        first = error.errors()[0]
        raise BadRequest(f"{''.join(map(str, first['loc'][:1]))}: {first['msg']}") from None
    await service.part(Hosts).create(who, form.host, wish)
    return see("/sandboxes")


@route("POST", "/sandboxes/attach", to=Role.LAUNCHER, page=True)
async def attach(service: Service, who: Principal, form: WithAgent) -> web.Response:
    await service.part(Hosts).attach(who, form.host, form.id, form.agent)
    return see("/sandboxes")


@route("POST", "/sandboxes/detach", to=Role.LAUNCHER, page=True)
async def detach(service: Service, who: Principal, form: WithAgent) -> web.Response:
    await service.part(Hosts).detach(who, form.host, form.id, form.agent)
    return see("/sandboxes")


@route("POST", "/sandboxes/hibernate", to=Role.LAUNCHER, page=True)
async def hibernate(service: Service, who: Principal, form: Chosen) -> web.Response:
    await service.part(Hosts).hibernate(who, form.host, form.id)
    return see("/sandboxes")


@route("POST", "/sandboxes/resume", to=Role.LAUNCHER, page=True)
async def resume(service: Service, who: Principal, form: Chosen) -> web.Response:
    await service.part(Hosts).resume(who, form.host, form.id)
    return see("/sandboxes")
