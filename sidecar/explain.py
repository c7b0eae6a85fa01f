"""What the gate would say to a request, link by link. Nothing is looked up, sent or recorded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal
from urllib.parse import quote

import orjson

from broker.chains import Chain
from policies.addresses import permitted
from policies.errors import Code, ExeatError, Refusal
from policies.grants import Rule
from policies.hosts import is_address, parse_endpoint
from policies.policy import Policy
from policies.questions import TOOL_CALL, Decision, Intent, Kind, Question, RefUpdate, Subject, Why
from sidecar.config import Limits, UpstreamConfig
from sidecar.gate import bodies, git, reasons, rpc
from sidecar.gate.messages import RequestHead
from sidecar.gate.parse import Request, parse_request
from sidecar.subject import subject_of
from tokenizer.config import SecretConfig

_SUMMARIES: dict[Why, str] = {
    "allowed": "allows it",
    "deny_rule": "denies it",
    "hidden": "has an ask rule that a tunnel would blind",
    "secret": "is not granted the secret",
    "credentials": "allows it, but not with this credential",
    "some_readings": "allows only some readings of it",
    "no_rule": "has no rule that allows it",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Particulars:
    """What a URL doesn't say: the calls in the body, where the agent runs, and when."""

    graphql: str | None = None  # a document, as in `mutation { addStar }`
    mcp: Sequence[str] = ()  # tools
    jsonrpc: Sequence[str] = ()  # methods, MCP's own included
    trust: str | None = None  # in place of the chain's
    runtime: str = ""
    launched_by: str = ""
    now: float | None = None

    @property
    def body(self) -> str:
        """As a client would send it, so that the gate's own readers say what it asks."""
        calls: list[dict[str, object]] = [{"method": method} for method in self.jsonrpc]
        calls += [{"method": TOOL_CALL, "params": {"name": tool}} for tool in self.mcp]
        if calls and self.graphql is not None:
            raise ExeatError("one request is either GraphQL or JSON-RPC", "ask about each apart")
        if self.graphql is not None:
            return orjson.dumps({"query": self.graphql}).decode()
        return orjson.dumps([{"jsonrpc": "2.0"} | call for call in calls]).decode() if calls else ""


@dataclass(frozen=True, slots=True)
class LinkVerdict:
    agent: str  # the link's path
    allow: bool
    summary: str
    rules: Mapping[str, Rule]  # those that matched, by place: `allow[0]`


@dataclass(frozen=True, slots=True)
class Explanation:
    request: str  # as it was understood
    links: tuple[LinkVerdict, ...] = ()
    refusal: Refusal | None = None
    asks: tuple[str, ...] = ()  # why a person must approve first

    @property
    def decision(self) -> Literal["allow", "deny", "ask"]:
        return "deny" if self.refusal else "ask" if self.asks else "allow"

    @property
    def allow(self) -> bool:
        return self.decision == "allow"


async def explain(
    policy: Policy,
    chain: Chain,
    secret_configs: Mapping[str, SecretConfig],
    upstream: UpstreamConfig,
    method: str,
    url: str,
    secrets: Sequence[str] = (),
    push: Sequence[str] = (),
    particulars: Particulars | None = None,
) -> Explanation:
    """`url` is http(s)://…, or tcp://host:port or tls://host[:port] for a tunnel.

    Each of `push` is a ref that is updated, or `create REF` or `delete REF`.
    Raises `ExeatError` for a question that can't be asked, or a policy that can't answer.
    """
    given = particulars or Particulars()
    body = given.body
    try:
        request = _request(method, url, push, body)
    except Refusal as refusal:
        return Explanation(f"{method} {url.partition('?')[0].rpartition('@')[2]}", refusal=refusal)
    subject = subject_of(chain, runtime=given.runtime, launched_by=given.launched_by)
    subject = replace(subject, trust=given.trust or subject.trust)
    judge, question = policy.judge(subject), request.question(tuple(secrets), False)

    decision, unreadable = await judge.decide(question, now=given.now), ""
    if decision.unread and (decision.asks or not decision.allow):  # as the gate does
        intent, unreadable = _intent(decision.unread, request, body)
        question = question._replace(intent=intent)
        decision = await judge.decide(question, now=given.now)

    links = tuple(_verdict(subject, decision, at) for at in range(len(decision.verdicts)))
    outcome = _refusal(subject, question, decision, unreadable, secret_configs, upstream)
    return Explanation(reasons.describe(question), links, outcome, () if outcome else decision.asks)


def _request(method: str, url: str, push: Sequence[str], body: str) -> Request:
    scheme, _, rest = url.partition("://")
    scheme, authority = scheme.lower(), rest.partition("/")[0]
    if scheme in ("tcp", "tls"):
        if push or body:
            raise ExeatError("a tunnel hides pushes and calls", "ask about an https:// URL")
        endpoint = parse_endpoint(authority, 443 if scheme == "tls" else None)
        return Request("tls" if scheme == "tls" else "tcp", endpoint, ("",), "", ("",), None, [], 0)
    if scheme not in ("http", "https"):
        raise ExeatError(
            f"{url!r} is not a URL", "begin it with https://, http://, tcp:// or tls://"
        )
    target = quote(url.partition("#")[0], safe=bytes(range(33, 127)), errors="surrogateescape")
    if push and not target.endswith("/git-receive-pack"):
        method, target = "POST", target.removesuffix("/") + "/git-receive-pack"
    headers = [(b"Content-Type", b"application/json")] if body else []
    head = RequestHead(method.upper().encode(errors="replace"), target.encode(), headers)
    request = parse_request(head, Limits().header_bytes)
    step = git.recognise(request)
    if step and step.updates is None:
        step = step._replace(updates=tuple(map(_update, push)))
    request.git = step
    return request


def _update(text: str) -> RefUpdate:
    *verb, name = text.split() or [""]
    ref = name if name.startswith("refs/") else f"refs/heads/{name}"
    for action in ("create", "update", "delete"):
        if name and " ".join(verb or ["update"]).lower() == action:
            return RefUpdate(ref, action)
    raise ExeatError(f"{text!r} is not a push", "write REF, create REF or delete REF")


def _intent(kinds: Sequence[Kind], request: Request, body: str) -> tuple[Intent, str]:
    """The calls of each kind that can be read and, if none can, why not."""
    from sidecar.gate import graphql  # slow to import

    intent, why = Intent((), ()), ""
    for kind in kinds:
        try:
            calls = (rpc if kind == "rpc" else graphql).read_calls(request, body)
        except bodies.Unreadable as error:
            why = str(error) if body else "none was stated"
        else:
            intent = Intent((*intent.kinds, kind), (*intent.calls, *dict.fromkeys(calls)))
    return intent, "" if intent.kinds else why


def _refusal(
    subject: Subject,
    question: Question,
    decision: Decision,
    unreadable: str,
    configs: Mapping[str, SecretConfig],
    upstream: UpstreamConfig,
) -> Refusal | None:
    """The gate's own checks, in its order."""
    endpoint = question.endpoint
    for name in question.secrets:
        if name not in configs:
            raise ExeatError(f"no secret named {name} is configured")
    misused = [name for name in question.secrets if not configs[name].is_bound_to(endpoint)]
    if question.secrets and (refusal := reasons.credential_refusal(misused, question)):
        return refusal
    if unreadable and not decision.allow:
        reason = f"a rule depends on this request's body, which can't be read: {unreadable}"
        return Refusal(Code.UNINSPECTABLE_BODY, reason, "state its GraphQL, MCP or JSON-RPC call")
    if not decision.allow:
        return reasons.policy_refusal(subject, question, decision)
    known = upstream.hosts.get(endpoint.host, [endpoint.host] if is_address(endpoint.host) else [])
    if known and not any(permitted(address, decision.ranges) for address in known):
        return reasons.address_refusal(endpoint, known[0])
    return None


def _verdict(subject: Subject, decision: Decision, at: int) -> LinkVerdict:
    verdict, grant = decision.verdicts[at], subject.links[at][1]
    kind, rules = ("deny", grant.deny) if verdict.why == "deny_rule" else ("allow", grant.allow)
    matched = {f"{kind}[{index}]": rules[index] for index in verdict.rules}
    return LinkVerdict(subject.path(at), verdict.why == "allowed", _SUMMARIES[verdict.why], matched)
