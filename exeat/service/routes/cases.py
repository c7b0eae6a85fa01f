"""Sidecars file the requests that they hold for approval, and collect the answers."""

import asyncio
import time

from broker.approvals import Answer, Case
from broker.interface import Context, Petition
from broker.remote.wire import Answered, Filing, Holding, Id
from exeat.fleet.claims import Claims
from exeat.fleet.custody import Custody
from exeat.service.principal import Principal
from exeat.service.routes.joining import WRITER, require_writer
from exeat.service.routing import SIDECARS, route
from exeat.service.service import Service

CASES = f"{WRITER}/cases"


@route("POST", CASES, to=SIDECARS, max_body=4 * 2**20)
async def file(service: Service, who: Principal, writer: Id, body: Filing) -> Answered:
    """Hold a request for a person's answer, unless an approval for a time covers it."""
    config = service.config.approvals

    def store() -> tuple[Case, Answer | None]:
        require_writer(service, who, writer)
        claimed = service.part(Claims).of(who)(body.chain).good()
        context = Context(claimed.chain, body.sandbox, claimed.launched_by or who.name, "", "")
        told = {name: value for name, value in body if name not in ("chain", "id", "sandbox")}
        case = Case.of(Petition(context, **told), body.id, writer, time.time(), config.timeout)
        return case, service.stores.approvals.file(case, config.max_pending)

    case, answer = await asyncio.to_thread(store)
    if answer is None:
        service.part(Custody).notifier.notify(case, config.webhook)
    return Answered(answer=answer)


@route("GET", CASES, to=SIDECARS)
def unanswered(service: Service, who: Principal, writer: Id) -> set[str]:
    """Those of the process's requests that still wait."""
    require_writer(service, who, writer)
    return service.stores.approvals.unanswered(writer)


@route("DELETE", f"{CASES}/{{case}}", to=SIDECARS)
def close(service: Service, who: Principal, writer: Id, case: Id) -> Answered:
    """Take a request's answer, if it has one. None can be given afterwards."""
    require_writer(service, who, writer)
    return Answered(answer=service.stores.approvals.close(writer, case))


@route("PUT", CASES, to=SIDECARS)
def tidy(service: Service, who: Principal, writer: Id, body: Holding) -> None:
    """Withdraw all of the process's requests but these."""
    require_writer(service, who, writer)
    service.stores.approvals.tidy(writer, body.cases)
