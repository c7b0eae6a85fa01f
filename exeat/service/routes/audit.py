"""Asking the log. An auditor sees the agents of its teams, and nothing else."""

import threading
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Annotated, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from broker.scope import Scope
from broker.search.log import Log, open_log
from broker.search.reconcile import Reckoning, reconcile
from broker.search.sql import MAX_QUERY, MAX_SECONDS, SECONDS
from broker.search.terms import (
    MAX_GROUPS,
    MAX_PAGE,
    Behind,
    Filter,
    Finding,
    Flaw,
    Page,
    Row,
    Table,
    Whole,
)
from exeat.config.access import Role
from exeat.service.errors import NotFound, TooMany
from exeat.service.principal import NOTHING, Principal
from exeat.service.routing import chore, lifespan, route
from exeat.service.service import Service

PATIENCE = 10  # seconds that a question waits for the index to catch up
SQL_AT_ONCE = 2  # on each replica

_running_sql = threading.BoundedSemaphore(SQL_AT_ONCE)


class Window(BaseModel):
    model_config = ConfigDict(extra="forbid")

    project: str | None = None
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None

    def scope(self, who: Principal) -> Scope:
        own = who.scope(Role.AUDITOR)
        if self.project is None:
            return own
        return (
            replace(own, project=self.project) if own.project in (None, self.project) else NOTHING
        )

    @property
    def span(self) -> tuple[float | None, float | None]:
        since, until = (each.timestamp() if each else None for each in (self.since, self.until))
        return since, until


class Narrowed(Window):
    agent: list[str] = []
    descendants: bool = True

    @property
    def filter(self) -> Filter:
        given = ((each.name, getattr(self, each.name, None)) for each in fields(Filter))
        lists = {name: tuple(value) for name, value in given if isinstance(value, list)}
        since, until = self.span
        return replace(Filter(since=since, until=until, descendants=self.descendants), **lists)  # type: ignore[arg-type]


class Requests(Narrowed):
    task: list[str] = []
    sandbox: list[str] = []
    launched_by: list[str] = []
    host: list[str] = []
    secret: list[str] = []
    decision: list[Literal["allow", "deny"]] = []
    code: list[str] = []
    method: list[str] = []
    path: list[str] = []


class Continued(BaseModel):
    limit: Annotated[int, Field(ge=1, le=MAX_PAGE)] = 100
    cursor: str | None = None


class NewRequests(Requests, Continued):
    unfinished: bool = False


class RequestPage(Requests, Continued):
    newest_first: bool = True


class NewActs(Narrowed, Continued):
    kind: list[str] = []


class ActPage(NewActs):
    newest_first: bool = True


class Grouping(Requests):
    by: list[str] = []
    sort: str | None = None
    limit: Annotated[int, Field(ge=1, le=MAX_GROUPS)] | None = None


class Query(Window):
    query: Annotated[str, Field(max_length=MAX_QUERY)]
    seconds: Annotated[float, Field(gt=0, le=MAX_SECONDS)] = SECONDS


@dataclass(frozen=True, slots=True)
class IndexState:
    end: str
    """The cursor from which to follow only what comes after now."""
    flaws: list[Flaw]


def log_of(service: Service) -> Log:
    """The service's log, up to date. It blocks, and raises `Behind` sooner than be partial."""
    log = service.part(_open)
    log.refresh(patience=PATIENCE)
    return log


def _open(service: Service) -> Log:
    return open_log(service.archive, service.home, service.stores.postgres)


@chore(every=1)
def keep_index_current(service: Service) -> None:
    with suppress(Behind):  # another replica is at it, or the next turn goes on
        service.part(_open).refresh(patience=1)


@lifespan()
async def close_index(service: Service) -> AsyncIterator[None]:
    log = service.part(_open)
    yield
    log.close()


@route("GET", "/v1/audit/requests", to=Role.AUDITOR)
def list_requests(service: Service, who: Principal, query: RequestPage) -> Page:
    """A page of requests, in order of time."""
    how = query.model_dump(include={"limit", "cursor", "newest_first"})
    return log_of(service).page(query.scope(who), query.filter, **how)


@route("GET", "/v1/audit/requests/new", to=Role.AUDITOR)
def follow_requests(service: Service, who: Principal, query: NewRequests) -> Page:
    """The requests that have ended since a cursor."""
    how = query.model_dump(include={"limit", "cursor", "unfinished"})
    return log_of(service).follow(query.scope(who), query.filter, **how)


@route("GET", "/v1/audit/acts", to=Role.AUDITOR)
def list_acts(service: Service, who: Principal, query: ActPage) -> Page:
    """A page of revocations, approvals, top-ups and the other records that are not requests."""
    how = query.model_dump(include={"limit", "cursor", "newest_first"})
    return log_of(service).acts(query.scope(who), query.filter, query.kind, **how)


@route("GET", "/v1/audit/acts/new", to=Role.AUDITOR)
def follow_acts(service: Service, who: Principal, query: NewActs) -> Page:
    """The acts recorded since a cursor."""
    how = query.model_dump(include={"limit", "cursor"})
    return log_of(service).follow_acts(query.scope(who), query.filter, query.kind, **how)


@route("GET", "/v1/audit/totals", to=Role.AUDITOR)
def total_requests(service: Service, who: Principal, query: Grouping) -> list[Row]:
    """Requests and bytes, by any keys and by a span of time."""
    how = query.model_dump(include={"by", "sort", "limit"})
    return log_of(service).totals(query.scope(who), query.filter, **how)


@route("GET", "/v1/audit/decisions/{id}", to=Role.AUDITOR)
def show_decision(service: Service, who: Principal, id: str) -> Whole:
    """One decision, with its chain and the rule that matched in each link."""
    if not (whole := log_of(service).show(who.scope(Role.AUDITOR), id)):
        raise NotFound(f"no decision {id[:80]!r} is in the log that {who.name} may read")
    return whole


@route("GET", "/v1/audit/findings", to=Role.AUDITOR)
def list_findings(service: Service, who: Principal, query: Window) -> list[Finding]:
    """What deserves a look, newest first."""
    return log_of(service).findings(query.scope(who), *query.span)


@route("POST", "/v1/audit/sql", to=Role.AUDITOR)
def run_sql(service: Service, who: Principal, body: Query) -> Table:
    """One read-only query, in SQLite's dialect."""
    if not _running_sql.acquire(blocking=False):
        raise TooMany(f"{SQL_AT_ONCE} queries are running already", "try again shortly")
    try:
        return log_of(service).sql(body.scope(who), body.query, *body.span, body.seconds)
    finally:
        _running_sql.release()


@route("GET", "/v1/audit/reconciliation", to=Role.AUDITOR)
def reconcile_ledger(service: Service, who: Principal, query: Window) -> list[Reckoning]:
    """Each account's usage over all time, set against the log."""
    return reconcile(log_of(service), query.scope(who), service.stores.ledger)


@route("GET", "/v1/audit/index", to=Role.AUDITOR)
def index_state(service: Service, who: Principal) -> IndexState:
    """Where the index ends, and the records that it could not read."""
    log = log_of(service)
    return IndexState(log.end(), log.flaws(who.scope(Role.AUDITOR)))


@route("DELETE", "/v1/audit/index", to=Role.AUDITOR)
def rebuild_index(service: Service, who: Principal) -> None:
    """Build the index anew. Until that is done, questions are answered with a 503."""
    who.require(Role.AUDITOR)
    service.record(who, "reindex", {})
    service.part(_open).discard()
