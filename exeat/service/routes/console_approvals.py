"""The console's held requests. One is answered on its own page, where no list can shift."""

from typing import Annotated, Literal

from aiohttp import web
from pydantic import BaseModel, Field

from exeat.console.rendering import Values, Visit, address, see
from exeat.office import interface as may
from exeat.service.principal import Principal
from exeat.service.routes.office import office_of
from exeat.service.routing import route
from exeat.service.service import Service

MAX_CASES = 200  # in each list, the oldest first


class Answered(BaseModel):
    answered: Literal["", "approved", "denied"] = ""


class Yes(BaseModel):
    seconds: Annotated[int, Field(ge=0)] = 0


class No(BaseModel):
    reason: str = ""


@route("GET", "/approvals", to=may.LISTS_CASES, page=True)
def cases(service: Service, who: Principal, request: web.Request, query: Answered) -> web.Response:
    def work() -> Values:
        found = office_of(service, who).cases(None)
        return {
            "pending": [case for case in found if case.state == "pending"],
            "standing": [case for case in found if case.state == "approved" and case.until],
        }

    answers = who.scope(*may.ANSWERS).covers
    page = Visit(service, who, request).page
    return page("approvals", work, query=query, answers=answers, most=MAX_CASES)


@route("GET", "/approvals/{id}", to=may.ANSWERS, page=True)
def case(service: Service, who: Principal, request: web.Request, id: str) -> web.Response:
    office = office_of(service, who)
    found = office.case(id)
    others = (it for it in office.cases(None) if it.state == "pending" and it.id != found.id)
    alike = sum(it.kind == found.kind for it in others)
    lines = found.body.decode(errors="backslashreplace").removesuffix("\n").split("\n")
    return Visit(service, who, request).page("case", case=found, lines=lines, alike=alike)


@route("POST", "/approvals/{id}/approve", to=may.ANSWERS, page=True)
def approve(service: Service, who: Principal, id: str, form: Yes) -> web.Response:
    office_of(service, who).approve(id, form.seconds)
    return see(address("/approvals", answered="approved"))


@route("POST", "/approvals/{id}/deny", to=may.ANSWERS, page=True)
def deny(service: Service, who: Principal, id: str, form: No) -> web.Response:
    office_of(service, who).deny(id, form.reason.strip())
    return see(address("/approvals", answered="denied"))
