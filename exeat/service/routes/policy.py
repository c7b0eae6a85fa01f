"""Publishing Rego to the fleet."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from exeat.config.access import Role
from exeat.office.revisions import MAX_ARCHIVE, TOPIC, Revision, Revisions
from exeat.service.errors import BadRequest
from exeat.service.principal import Principal
from exeat.service.revisions import Rulebook
from exeat.service.routing import ANY_ROLE, chore, lifespan, route
from exeat.service.service import Service
from policies.errors import ExeatError
from policies.model import Model


class Note(Model):
    message: str = ""


class Push(Note):
    team: str | None = None


@route("GET", "/v1/policy/revisions", to=ANY_ROLE, only="broker")
def revisions(service: Service, who: Principal) -> list[Revision]:
    """Those of the caller's teams, and those for every team, oldest first."""
    return _revisions(service, who).all()


@route("POST", "/v1/policy/revisions", to=Role.AUTHOR, max_body=MAX_ARCHIVE, only="broker")
def push(service: Service, who: Principal, query: Push, body: bytes) -> Revision:
    """Put a bundle in force for one team, or with `team=*` for all."""
    if not body:
        raise BadRequest("no bundle came", "`exeat policy build` makes one")
    new = _revisions(service, who).push(body, query.team, query.message, service.home / "cache")
    return _announced(service, new)


@route("DELETE", "/v1/policy", to=Role.AUTHOR, only="broker")
def withdraw(service: Service, who: Principal, query: Push) -> Revision:
    """Leave a team with no pushed Rego. This is a revision too."""
    new = _revisions(service, who).push(b"", query.team, query.message, service.home / "cache")
    return _announced(service, new)


@route("POST", "/v1/policy/revisions/{number}/restore", to=Role.AUTHOR, only="broker")
def restore(service: Service, who: Principal, number: int, body: Note) -> Revision:
    """Publish an earlier revision again, under a new number."""
    return _announced(service, _revisions(service, who).restore(number, body.message))


@lifespan(only="broker")
async def rulebook(service: Service) -> AsyncIterator[None]:
    book, loop = await asyncio.to_thread(service.part, Rulebook), asyncio.get_running_loop()

    def follow() -> None:
        with suppress(ExeatError):  # the chore tries again, and says why
            book.follow_pushes()

    def hinted(_: object) -> None:
        loop.call_soon_threadsafe(loop.run_in_executor, None, follow)

    cancel = service.stores.events.subscribe(TOPIC, hinted)
    try:
        yield
    finally:
        cancel()


@chore(every=2, only="broker")
def follow_pushes(service: Service) -> None:
    service.part(Rulebook).follow_pushes()


@chore(every=1, only="broker")
def follow_urls(service: Service) -> None:
    service.part(Rulebook).follow_urls()


def _revisions(service: Service, who: Principal) -> Revisions:
    return Revisions(service.stores.papers, service.config, who, service.archive.record)


def _announced(service: Service, revision: Revision) -> Revision:
    service.stores.events.publish(TOPIC, {"number": revision.number})
    service.part(Rulebook).follow_pushes()
    return revision
