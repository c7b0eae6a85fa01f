"""Phases 5 and 9: what the journal, the metrics and the closing summary are told."""

import logging
import traceback
from collections.abc import Mapping, Sequence

from policies.errors import Code, Refusal
from sidecar.caller import Caller, Standing
from sidecar.gate.judging import Allowed, Denied, detail_of
from sidecar.gate.messages import Worded
from sidecar.gate.parse import Request, query_names
from sidecar.metrics import Metrics
from tokenizer.secret import Secret

log = logging.getLogger("exeat")


class Records:
    """A request is recorded as it was before the swap, and without its query's values."""

    def __init__(self) -> None:
        self.metrics = Metrics()

    def allow(self, allowed: Allowed, secrets: Mapping[str, Secret]) -> str:
        detail = detail_of(allowed.question, allowed.decision)
        if approval := allowed.approval:
            detail = detail | {"approval": {"id": approval.id, "by": approval.by}}
        if carried := allowed.request.carried:
            detail = detail | {"sealed": [each.name for each in carried]}
        return _decision(allowed.standing, allowed.request, None, [*secrets.values()], detail)

    def refuse(self, caller: Caller, request: Request, refusal: Refusal) -> Worded:
        detail = refusal.detail if isinstance(refusal, Denied) else {}
        detail = {"reason": refusal.reason} | {key: value for key, value in detail.items() if value}
        decision_id = _decision(caller.standing, request, refusal.code, (), detail)
        self.metrics.refused[refusal.code] += 1
        worded = Worded(refusal, decision_id, request.wording)
        _tally(caller, request, worded)
        return worded

    def settle(
        self,
        caller: Caller,
        allowed: Allowed,
        decision_id: str,
        refusal: Refusal | None,
        status: int | None,
        sent: int = 0,
        received: int = 0,
        scrubbed: bool = False,
        address: str = "",
    ) -> None:
        code, refused = None, False
        if caller.futility.debt or not sent:
            caller.futility.settle(paid=bool(sent or received))
        if refusal:
            code = refusal.code
            failed = code is Code.CLIENT_CLOSED or code.status in (502, 504)
            refused = not (failed or sent or received)
            _tally(caller, allowed.request, Worded(refusal, decision_id, None))
        allowed.standing.recorder.outcome(
            decision_id,
            status=status,
            bytes_sent=sent,
            bytes_received=received,
            code=code,
            refused=refused,
            scrubbed=scrubbed,
            address=address,
        )
        self.metrics.settled(code, refused, sent, received)


def as_refusal(error: Exception) -> Refusal:
    """Any error refuses. The text of an unexpected one may hold a secret, so it is not logged."""
    if isinstance(error, Refusal):
        return error
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("internal error: %s\n%s", type(error).__name__, frames)
    return Refusal(Code.INTERNAL_ERROR, "the sidecar failed, and has logged where")


def _decision(
    standing: Standing,
    request: Request,
    code: Code | None,
    secrets: Sequence[Secret],
    detail: Mapping[str, object],
) -> str:
    return standing.recorder.decision(
        code=code,
        protocol=request.protocol,
        method=request.methods[0] or "CONNECT",
        host=request.endpoint.host,
        port=request.endpoint.port,
        path=request.path,
        query=query_names(request.query) if request.query else (),
        secrets=secrets,
        detail=detail,
    )


def _tally(caller: Caller, request: Request, refusal: Refusal) -> None:
    # Neither is news to the user: many clients wait to be asked for a credential, or hang up.
    if refusal.code not in (Code.PROXY_AUTH_REQUIRED, Code.CLIENT_CLOSED):
        destination = str(request.endpoint) if request.endpoint.host else ""
        about = f"{request.git.service} {request.git.repo}" if request.git else ""
        caller.tally(refusal, request.methods[0] or "CONNECT", destination, about)
