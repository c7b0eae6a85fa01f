"""The console's tree of agents, revoking one, and asking what one would be allowed."""

from itertools import islice
from typing import Annotated, Literal

from aiohttp import web
from pydantic import BaseModel, Field

from broker.chains import LOCAL_ISSUER
from exeat.config.access import Role
from exeat.console.asking import Texts
from exeat.console.rendering import Values, Visit, address, see
from exeat.console.tree import Key, Node, forest, nodes_of
from exeat.office import interface as may
from exeat.office.terms import Acting, Inquiry, Target
from exeat.service.errors import Conflict, NotFound
from exeat.service.principal import Principal
from exeat.service.routes.office import office_of
from exeat.service.routing import ANY_ROLE, route
from exeat.service.service import Service

MAX_AGENTS = 500  # on a page


class Named(BaseModel):
    project: str = ""
    issuer: str = LOCAL_ISSUER
    agent: str = ""
    """A path."""

    @property
    def key(self) -> Key:
        return self.project, self.issuer, self.agent


class Search(Named):
    """The agent that is named has just been revoked or restored."""

    find: str = ""


class Question(BaseModel):
    agent: str = ""
    method: Annotated[str, Field(max_length=100)] = "GET"
    url: str = ""
    secret: Texts = []
    task: str = ""
    push: str = ""
    mcp: str = ""
    graphql: str = ""
    trust: Literal["", "verified", "unverified"] = ""


@route("GET", "/agents", to=ANY_ROLE, page=True)
def agents(service: Service, who: Principal, request: web.Request, query: Search) -> web.Response:
    def work() -> Values:
        office, wanted = office_of(service, who), query.find.strip().lower()
        nodes = nodes_of(office, configured=bool(service.config.agents))
        found = [pair for pair in nodes.items() if wanted in pair[1].path.lower()]
        return {
            "forest": forest(dict(islice(found, MAX_AGENTS))),
            "more": len(found[MAX_AGENTS:]),
            "changed": nodes.get(query.key),
            "links": [each for each in office.revocations(None) if each.kind == "link"],
        }

    def allows(roles: tuple[Role, ...], node: Node) -> bool:
        return who.scope(*roles).covers(node.issuer, node.project, node.path)

    return Visit(service, who, request).page("agents", work, query=query, may=may, allows=allows)


@route("GET", "/agents/revoke", to=may.REVOKES, page=True)
def confirm(service: Service, who: Principal, request: web.Request, query: Named) -> web.Response:
    nodes = nodes_of(office_of(service, who), configured=bool(service.config.agents))
    node = nodes.get(query.key)
    if not (node and who.scope(*may.REVOKES).covers(node.issuer, node.project, node.path)):
        raise NotFound(f"there is no agent {query.agent[:200]!r} that you may revoke")
    below = [
        path
        for project, issuer, path in nodes
        if (project, issuer) == query.key[:2] and path.startswith(f"{node.path}/")
    ]
    return Visit(service, who, request).page("revoke", node=node, below=below)


@route("POST", "/agents/revoke", to=may.REVOKES, page=True)
def revoke(service: Service, who: Principal, form: Named) -> web.Response:
    office_of(service, who).revoke(_target(service, form))
    return see(address("/agents", form))


@route("POST", "/agents/restore", to=may.RESTORES, page=True)
def restore(service: Service, who: Principal, form: Named) -> web.Response:
    office_of(service, who).restore(_target(service, form))
    return see(address("/agents", form))


@route("GET", "/check", to=ANY_ROLE, page=True)
def check(service: Service, who: Principal, request: web.Request, query: Question) -> web.Response:
    config, covers = service.config, who.scope().covers
    paths = {name: config.agent_path(name) for name in config.agents}
    paths = {n: path for n, path in paths.items() if covers(LOCAL_ISSUER, config.project, path)}
    secrets = sorted({secret for name in paths for secret in config.agents[name].secrets})

    def work() -> Values:
        if not (url := query.url.strip()):
            return {"verdict": None}
        inquiry = Inquiry(
            acting=Acting(agent=query.agent or None, task=query.task.strip() or None),
            method=query.method.strip().upper() or "GET",
            url=url if "://" in url else f"https://{url}",
            secrets=tuple(query.secret),
            push=tuple(query.push.split()),
            mcp=tuple(query.mcp.split()),
            graphql=query.graphql.strip() or None,
            trust=query.trust or None,
        )
        return {"verdict": office_of(service, who).check(inquiry)}

    return Visit(service, who, request).page("check", work, query=query, paths=paths, names=secrets)


def _target(service: Service, form: Named) -> Target:
    config = service.config
    # The office reads a configured agent's name before a path, and they may be different agents.
    own = form.project in ("", config.project) and form.issuer == LOCAL_ISSUER
    if own and form.agent in config.agents and config.agent_path(form.agent) != form.agent:
        raise Conflict(f"{form.agent} is not the whole path of a configured agent")
    return Target(agent=form.agent, issuer=form.issuer, project=form.project or None)
