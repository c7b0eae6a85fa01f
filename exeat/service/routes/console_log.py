"""The console's log: requests as they come, one whole, acts, and the proof that all is there."""

import asyncio
import csv
import io
from collections.abc import AsyncIterator, Iterable

from aiohttp import web
from pydantic import Field

from broker.audit import AUDIT_FIELDS
from broker.search.terms import MAX_PAGE
from exeat.cli.listing import spreadsheet_cell
from exeat.config.access import EVERY, Role
from exeat.console.asking import Requests, Texts, Window
from exeat.console.rendering import Values, Visit, see
from exeat.console.verifying import Verifier
from exeat.service.errors import NotFound, Unavailable
from exeat.service.principal import Principal
from exeat.service.routes.audit import log_of
from exeat.service.routing import lifespan, route
from exeat.service.service import Service
from policies.errors import Code

ROWS = 100
SEEN = "Exeat-Seen"
"""Where the index ended when a page was drawn. A browser sends it to ask whether there is more."""


class RequestPage(Requests):
    cursor: str = ""


class ActPage(Window):
    agent: Texts = Field(default_factory=list)
    kind: Texts = Field(default_factory=list)
    cursor: str = ""


@route("GET", "/log", to=Role.AUDITOR, page=True)
def requests(
    service: Service, who: Principal, request: web.Request, query: RequestPage
) -> web.Response:
    scope = query.scope(who)
    if seen := request.headers.get(SEEN):
        # This reads only what is new, where a filter that matches little reads the whole log.
        news = log_of(service).follow(scope, query.filter, cursor=seen, limit=1, unfinished=True)
        if not (news.rows or news.restarted):
            return web.Response(status=204, headers={SEEN: news.cursor or seen})

    def work() -> Values:
        log = log_of(service)
        end = log.end()  # first, so that what comes meanwhile is news
        page = log.page(scope, query.filter, limit=ROWS, cursor=query.cursor)
        return {"seen": end, "page": page, "flaws": log.flaws(scope)}

    return Visit(service, who, request).page("log", work, query=query, codes=list(map(str, Code)))


@route("GET", "/log.csv", to=Role.AUDITOR, page=True)
async def download(
    service: Service, who: Principal, request: web.Request, query: Requests
) -> web.StreamResponse:
    """All that match, oldest first, as `exeat audit --format csv` writes them."""
    log, scope, where = await asyncio.to_thread(log_of, service), query.scope(who), query.filter

    def some(cursor: str | None) -> tuple[bytes, str | None]:
        if service.draining.is_set():
            raise Unavailable("the console is stopping", "try again")
        page = log.page(scope, where, limit=MAX_PAGE, cursor=cursor, newest_first=False)
        return _sheet([row.get(name) for name in AUDIT_FIELDS] for row in page.rows), page.cursor

    lines, cursor = await asyncio.to_thread(some, None)
    reply = web.StreamResponse(headers={"Content-Type": "text/csv; charset=utf-8"})
    reply.headers["Content-Disposition"] = 'attachment; filename="exeat-log.csv"'
    await reply.prepare(request)
    await reply.write(_sheet([AUDIT_FIELDS]) + lines)
    while cursor:
        lines, cursor = await asyncio.to_thread(some, cursor)
        await reply.write(lines)
    return reply


@route("GET", "/log/{id}", to=Role.AUDITOR, page=True)
def decision(service: Service, who: Principal, request: web.Request, id: str) -> web.Response:
    if not (whole := log_of(service).show(who.scope(Role.AUDITOR), id)):
        reason = f"no decision {id[:80]!r} is in the log that you may read"
        raise NotFound(reason, "it may have been pruned")
    return Visit(service, who, request).page("decision", whole=whole, row=whole.row)


@route("GET", "/acts", to=Role.AUDITOR, page=True)
def acts(service: Service, who: Principal, request: web.Request, query: ActPage) -> web.Response:
    def work() -> Values:
        about = query.scope(who), query.filter, query.kind
        return {"page": log_of(service).acts(*about, limit=ROWS, cursor=query.cursor)}

    return Visit(service, who, request).page("acts", work, query=query)


@route("GET", "/integrity", to=Role.AUDITOR, page=True)
def integrity(service: Service, who: Principal, request: web.Request) -> web.Response:
    check, everything = service.part(Verifier).latest(), who.has(Role.AUDITOR, team=EVERY)
    return Visit(service, who, request).page("integrity", check=check, everything=everything)


@route("POST", "/integrity", to=Role.AUDITOR, page=True)
def verify(service: Service) -> web.Response:
    service.part(Verifier).start()
    service.part(Verifier).wait(1)
    return see("/integrity")


@lifespan()
async def finish_verifying(service: Service) -> AsyncIterator[None]:
    yield
    await asyncio.to_thread(service.part(Verifier).wait, 10)


def _sheet(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(spreadsheet_cell, row) for row in rows)
    return text.getvalue().encode()
