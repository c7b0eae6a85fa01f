"""From a template and its values to a reply, with the frame that every page has."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import PurePath
from typing import Any, NamedTuple
from urllib.parse import urlencode

from aiohttp import web
from jinja2 import Environment, PackageLoader, StrictUndefined

from exeat.auditing import tables
from exeat.config.access import EVERY, Role
from exeat.console import wording
from exeat.office import interface as may
from exeat.office.tokens import digest
from exeat.service.app import WHO
from exeat.service.errors import to_wire
from exeat.service.principal import ANONYMOUS, Principal
from exeat.service.routing import ANY_ROLE
from exeat.service.service import Service
from exeat.terminal import counted
from policies.errors import ExeatError
from policies.units import format_size

POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = {"Content-Security-Policy": POLICY, "Cross-Origin-Opener-Policy": "same-origin"}
_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_AUDITS = (Role.AUDITOR,)

type Values = Mapping[str, Any]


class Place(NamedTuple):
    group: str
    title: str
    path: str
    roles: tuple[Role, ...]
    timed: bool = False  # it takes `since` and `until`, which then follow from page to page


PLACES = (
    Place("Watch", "Overview", "/", _AUDITS, True),
    Place("Watch", "Log", "/log", _AUDITS, True),
    Place("Watch", "Findings", "/findings", _AUDITS, True),
    Place("Watch", "Secrets", "/secrets", _AUDITS, True),
    Place("Control", "Agents", "/agents", ANY_ROLE),
    Place("Control", "Approvals", "/approvals", may.LISTS_CASES),
    Place("Control", "Sandboxes", "/sandboxes", ANY_ROLE),
    Place("Control", "Check", "/check", ANY_ROLE),
    Place("Prove", "Acts", "/acts", _AUDITS, True),
    Place("Prove", "Integrity", "/integrity", _AUDITS),
)


class Asset(NamedTuple):
    body: bytes
    kind: str
    address: str  # changes with the body, so a browser may keep it


@cache
def assets() -> dict[str, Asset]:
    found = {}
    for file in files("exeat.console").joinpath("static").iterdir():
        if kind := _TYPES.get(PurePath(file.name).suffix):
            text = file.read_text(encoding="utf-8")
            address = f"/static/{file.name}?v={digest(text)[:12]}"
            found[file.name] = Asset(text.encode(), kind, address)
    return found


def address(where: str, given: Iterable[tuple[str, object]] = (), /, **changes: object) -> str:
    """`where`, with the `given` query but for `changes`. An empty value leaves its name out."""
    pairs = [pair for pair in given if pair[0] not in changes] + list(changes.items())
    kept = [pair for pair in pairs if pair[1]]
    query = urlencode(kept, doseq=True, safe="/:", errors="backslashreplace")
    return f"{where}?{query}" if query else where


def see(where: str) -> web.Response:
    return web.Response(status=303, headers={"Location": where})


@dataclass(frozen=True, slots=True)
class Visit:
    """Who asked for which page. Templates have it as `visit`."""

    service: Service
    who: Principal
    request: web.Request

    @property
    def places(self) -> list[Place]:
        return [place for place in PLACES if self.who.has(*place.roles)]

    @property
    def standing(self) -> str:
        """Its roles, in words."""
        return "; ".join(
            role.value if EVERY in teams else f"{role.value} of {', '.join(sorted(teams))}"
            for role, teams in self.who.roles.items()
        )

    def waiting(self) -> int:
        """Requests held for this person. No page fails for want of the number."""
        with suppress(ExeatError):
            covers = self.who.scope(*may.LISTS_CASES).covers
            return sum(
                case.state == "pending" and covers(case.issuer, case.project, case.agent)
                for case in self.service.stores.approvals.cases()
            )
        return 0

    def to(self, where: str | None = None, /, **changes: object) -> str:
        """This page or another, with the filters of this one but for `changes`."""
        given = (pair for pair in self.request.query.items() if pair[0] != "cursor")
        return address(where or self.request.path, given, **changes)

    def during(self, where: str, /, **filters: object) -> str:
        """Another page, about the same span of time."""
        query = self.request.query
        return address(where, ((name, query.get(name)) for name in ("since", "until")), **filters)

    def page(
        self, template: str, work: Callable[[], Values] = dict, /, **values: object
    ) -> web.Response:
        """If `work` fails, the page says why in place of its results, and keeps its controls."""
        try:
            results, status, problem = work(), 200, None
        except ExeatError as error:
            results, status, problem = {}, to_wire(error)[0], error
        whole = {"waiting": self.waiting(), "problem": problem, **values, **results}
        return self.render(template, whole, status)

    def render(self, template: str, values: Values, status: int = 200) -> web.Response:
        frame = {"visit": self, "who": self.who, "status": status, "waiting": 0, "problem": None}
        text = _templates().get_template(f"{template}.html").render({**frame, **values})
        return web.Response(status=status, text=text, content_type="text/html", headers=_HEADERS)


def error_page(
    service: Service, request: web.Request, status: int, error: ExeatError
) -> web.Response:
    """It runs on the event loop, so it asks no store."""
    if status == 401:
        back = request.path_qs if request.method == "GET" and request.path_qs != "/" else ""
        return see(address("/sign-in", next=back))
    visit = Visit(service, request.get(WHO, ANONYMOUS), request)
    return visit.render("error", {"error": error}, status)


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("exeat.console"),
        autoescape=True,
        finalize=wording.visible,
        undefined=StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    own = (wording.stamp, wording.brief, wording.remaining, wording.number, wording.percent)
    shared = (counted, tables.request, tables.plain)
    templates.filters |= {each.__name__: each for each in (*own, wording.rule_of, *shared)}
    templates.filters["size"] = format_size
    templates.globals |= {"address": address, "assets": assets(), "FINDINGS": wording.FINDINGS}
    return templates
