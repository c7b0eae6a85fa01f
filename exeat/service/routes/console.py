"""The console's frame, and the pages that sum the log up."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial
from typing import ClassVar

from aiohttp import web

from broker.scope import Scope
from broker.search.terms import Filter, Finding
from exeat.config.access import Role
from exeat.console.asking import Requests, Window
from exeat.console.charts import series
from exeat.console.ranks import Ranks
from exeat.console.rendering import Values, Visit, assets, error_page, see
from exeat.service.errors import NotFound
from exeat.service.principal import Principal
from exeat.service.routes.audit import log_of
from exeat.service.routing import ANY_ROLE, ANYONE, lifespan, route
from exeat.service.service import Service

TOP = 6
MAX_ROWS = 500
OVERVIEWS_AT_ONCE = 4
FINDINGS_SECONDS = 30  # for which the overview keeps them, as they take the whole log to find

_SEVERITIES = ("high", "medium", "low")


class Overview(Requests):
    usual: ClassVar[str] = "24h"


class Findings(Window):
    usual: ClassVar[str] = "7d"
    kind: str = ""


class Uses(Requests):
    usual: ClassVar[str] = "7d"


@lifespan()
async def show_errors_as_pages(service: Service) -> AsyncIterator[None]:
    service.error_page = partial(error_page, service)
    yield


@lifespan()
async def finish_overviews(service: Service) -> AsyncIterator[None]:
    yield
    await asyncio.to_thread(service.part(_drawers).shutdown, cancel_futures=True)


@route("GET", "/static/{name}", to=ANYONE, page=True)
async def asset(name: str) -> web.Response:
    if not (found := assets().get(name)):
        raise NotFound("there is no such file")
    headers = {"Cache-Control": "max-age=31536000, immutable"}
    return web.Response(body=found.body, content_type=found.kind, charset="utf-8", headers=headers)


@route("GET", "/", to=ANY_ROLE, page=True)
async def overview(
    service: Service, who: Principal, request: web.Request, query: Overview
) -> web.Response:
    if not who.has(Role.AUDITOR):
        return see("/approvals" if who.has(Role.APPROVER) else "/agents")

    def work() -> Values:
        log, scope, where = log_of(service), query.scope(who), query.filter
        if not (chart := series(log, scope, where)):
            return {"chart": None, "flaws": log.flaws(scope)}
        ranks = Ranks(log, scope, where)
        ways = ranks.top(["agent", "host"], "bytes_sent", MAX_ROWS)
        return {
            "chart": chart,
            "flaws": log.flaws(scope),
            "senders": ranks.top(["agent"], "bytes_sent", TOP),
            "mostly": {row["agent"]: row["host"] for row in reversed(ways)},
            "hosts": ranks.top(["host"], "requests", TOP),
            "refusals": ranks.top(["code", "host"], "denied", TOP),
        }

    page = Visit(service, who, request).page
    return await asyncio.wrap_future(
        service.part(_drawers).submit(page, "overview", work, query=query)
    )


@route("GET", "/findings", to=Role.AUDITOR, page=True)
def findings(
    service: Service, who: Principal, request: web.Request, query: Findings
) -> web.Response:
    def work() -> Values:
        where = query.filter
        found = log_of(service).findings(query.scope(who), where.since, where.until)
        chosen = sorted((each for each in found if query.kind in ("", each.kind)), key=_gravity)
        kinds = Counter(each.kind for each in found)
        return {"findings": chosen[:MAX_ROWS], "more": len(chosen[MAX_ROWS:]), "kinds": kinds}

    return Visit(service, who, request).page("findings", work, query=query)


@route("GET", "/findings/gravest", to=Role.AUDITOR, page=True)
def gravest_findings(
    service: Service, who: Principal, request: web.Request, query: Window
) -> web.Response:
    """The overview fetches this once it has been drawn."""

    def work() -> Values:
        where, scope = query.filter, query.scope(who)
        if where.since is not None and query.since.isalnum():  # such as 24h, which moves
            where = replace(where, since=where.since // FINDINGS_SECONDS * FINDINGS_SECONDS)
        return {"findings": _gravest(service, scope, where, time.time() // FINDINGS_SECONDS)}

    return Visit(service, who, request).page("gravest", work)


@route("GET", "/secrets", to=Role.AUDITOR, page=True)
def secrets(service: Service, who: Principal, request: web.Request, query: Uses) -> web.Response:
    def work() -> Values:
        # A refused request may name a secret, but none left with it.
        where = replace(query.filter, decision=("allow",))
        keys = ["secret", "host", "agent", "launched_by", "issuer"]
        log, scope = log_of(service), query.scope(who)
        rows = log.totals(scope, where, keys, sort="requests")
        rows = [row for row in rows if row["secret"] in (where.secret or [row["secret"]])]
        uses: dict[str, list[object]] = {}
        for row in sorted(rows, key=lambda row: row["secret"]):
            uses.setdefault(row["secret"], []).append(row)
        most = MAX_ROWS if where.secret else TOP
        return {"uses": uses, "most": most, "flaws": log.flaws(scope)}

    return Visit(service, who, request).page("secrets", work, query=query)


def _drawers(service: Service) -> ThreadPoolExecutor:
    """Any role may open `/`, so an auditor's overview would hold a thread that approvers need."""
    return ThreadPoolExecutor(OVERVIEWS_AT_ONCE, "overviews")


@lru_cache(maxsize=16)
def _gravest(service: Service, scope: Scope, where: Filter, turn: float) -> list[Finding]:
    return sorted(log_of(service).findings(scope, where.since, where.until), key=_gravity)[:TOP]


def _gravity(finding: Finding) -> int:
    return _SEVERITIES.index(finding.severity)
