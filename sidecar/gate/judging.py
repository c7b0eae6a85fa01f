"""Phase 3: the policy's answer to a request, reading as much of its body as a rule depends on."""

from dataclasses import dataclass

from broker.interface import Approval, Declined
from policies.errors import Code, Refusal
from policies.questions import MCP_LISTEN, TOOL_CALL, Call, Decision, Intent, Kind, Question
from sidecar.caller import Caller, Standing
from sidecar.gate import bodies, git, reasons, rpc
from sidecar.gate.bodies import Prefix
from sidecar.gate.ends import Route
from sidecar.gate.parse import Request
from tokenizer.placeholders import Found


@dataclass(slots=True)
class Allowed:
    """A request to which the policy said yes, under one standing. It may still want approval."""

    standing: Standing
    request: Request
    found: Found
    question: Question
    decision: Decision
    approval: Approval | None = None
    route: Route | None = None

    @property
    def lists_tools(self) -> bool:
        calls = self.question.intent.calls if self.question.intent else ()
        return any(call.action in ("tools/list", MCP_LISTEN) for call in calls)

    def may_call(self, tool: str) -> bool:
        """What the chain would say to this request, were it a call of `tool`."""
        intent = Intent(("rpc",), (Call("rpc", TOOL_CALL, tool),))
        return self.standing.judge.chain_allows(
            self.question._replace(methods=("POST",), intent=intent)
        )


class Denied(Refusal):
    """A refusal, with what the record should say of the question that was asked."""

    def __init__(self, refusal: Refusal, question: Question, decision: Decision) -> None:
        super().__init__(
            refusal.code, refusal.reason, refusal.hint, retry_after=refusal.retry_after
        )
        asked = {"placeholders": question.secrets, "asks": decision.asks}
        self.detail = detail_of(question, decision) | asked
        if isinstance(refusal, Declined):
            self.detail["approval"] = {"id": refusal.answer.id, "by": refusal.answer.by}


async def decide(caller: Caller, request: Request, prefix: Prefix | None) -> Allowed:
    """With no `prefix` the body has gone, and only what was read of it before is known."""
    if prefix and (step := git.recognise(request)):
        request.git = (
            step if step.updates is not None else await git.read_body(step, request, prefix)
        )
    if request.path:
        found = caller.placeholders.find(request.endpoint, request.headers, request.query or b"")
        if found.further:
            found = await _look_further(caller, request, found, prefix)
    else:
        found = caller.placeholders.find_login(request.endpoint, request.login)
    standing = caller.standing
    judge = standing.judge
    # Anybody can seal a token, so to a host that has a brokered secret it is somebody else's.
    foreign = found.foreign or (found.brokered and bool(request.carried))
    question = request.question(found.secrets, foreign)
    credited = found.secrets or request.carried
    if credited and (refusal := reasons.credential_refusal(found.misused, question)):
        raise Denied(refusal, question, Decision(False, ()))

    decision = judge.cached(question) or await judge.decide(question)
    unreadable = ""
    if decision.unread and prefix and (decision.asks or not decision.allow):
        request.intent, unreadable = await _read_intent(decision.unread, request, prefix)
        question = question._replace(intent=request.intent)
        decision = judge.cached(question) or await judge.decide(question)
    if decision.allow:
        return Allowed(standing, request, found, question, decision)

    if unreadable:
        refusal = Refusal(
            Code.UNINSPECTABLE_BODY,
            f"a rule depends on this request's body, which can't be read: {unreadable}",
            "send one plain, uncompressed JSON body",
        )
    else:
        refusal = reasons.policy_refusal(judge.subject, question, decision)
    raise Denied(refusal, question, decision)


def detail_of(question: Question, decision: Decision) -> dict[str, object]:
    """For the record: the rules that matched, and all that they read beyond method and path."""
    detail = decision.detail or {}
    if step := question.git:
        refs = step.updates and [update._asdict() for update in step.updates]
        detail = detail | {"git": {"repo": step.repo, "service": step.service, "refs": refs}}
    if question.intent:
        detail = detail | {"calls": [call._asdict() for call in question.intent.calls]}
    if len(question.methods) > 1:
        detail = detail | {"methods": question.methods}
    if len(question.paths) > 1:
        detail = detail | {"paths": question.paths}
    if question.foreign:
        detail = detail | {"foreign": True}
    return detail


async def _look_further(
    caller: Caller, request: Request, found: Found, prefix: Prefix | None
) -> Found:
    """A body that can't be searched goes on as it is, with any placeholder still in it."""
    finder = caller.placeholders.finder()
    media_type = b",".join(request.header(b"content-type")).partition(b";")[0].strip().lower()
    if prefix and finder.reads_body(found, media_type):
        try:
            request.body = (await bodies.whole_body(request, prefix)).encode()
        except bodies.Unreadable:
            request.body = b""
        finder = caller.placeholders.finder()  # a reload may have come meanwhile
        found = finder.find(request.endpoint, request.headers, request.query or b"")
    path = request.path.encode(errors="surrogateescape")
    return finder.look_further(found, path, media_type, request.body or b"")


async def _read_intent(
    kinds: tuple[Kind, ...], request: Request, prefix: Prefix
) -> tuple[Intent, str]:
    """The calls of each kind that can be read and, if none can, why not."""
    intent, why = Intent((), ()), ""
    for kind in kinds:
        try:
            calls = _read_calls(kind, request, await bodies.whole_body(request, prefix))
        except bodies.Unreadable as error:
            why = str(error)
        else:
            intent = Intent((*intent.kinds, kind), intent.calls + calls)
    return intent, "" if intent.kinds else why


def _read_calls(kind: Kind, request: Request, body: str) -> tuple[Call, ...]:
    if kind == "rpc":
        calls = rpc.read_calls(request, body)
    else:
        from sidecar.gate import graphql  # slow to import

        calls = graphql.read_calls(request, body)
    distinct = tuple(dict.fromkeys(calls))
    if len(distinct) > bodies.MAX_CALLS:
        raise bodies.Unreadable(f"it makes more than {bodies.MAX_CALLS} different calls")
    return distinct
