"""What the gate would say to a request, link by link. Nothing is looked up, sent or recorded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import quote

from broker.chains import Chain
from policies.addresses import permitted
from policies.errors import ExeatError, Refusal
from policies.grants import Rule
from policies.hosts import is_address, parse_endpoint
from policies.policy import Policy
from policies.questions import Decision, Question, RefUpdate, Subject, Why
from sidecar.config import Limits, UpstreamConfig
from sidecar.gate import git, reasons
from sidecar.gate.messages import RequestHead
from sidecar.gate.parse import parse_request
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

    @property
    def allow(self) -> bool:
        return self.refusal is None


async def explain(
    policy: Policy,
    chain: Chain,
    secret_configs: Mapping[str, SecretConfig],
    upstream: UpstreamConfig,
    method: str,
    url: str,
    secrets: Sequence[str] = (),
    push: Sequence[str] = (),
) -> Explanation:
    """`url` is http(s)://…, or tcp://host:port or tls://host[:port] for a tunnel.

    Raises `ExeatError` for a question that can't be asked, or a policy that can't answer.
    """
    try:
        question = _question(method, url, push)._replace(secrets=tuple(secrets))
    except Refusal as refusal:
        return Explanation(f"{method} {url.partition('?')[0].rpartition('@')[2]}", refusal=refusal)
    subject = subject_of(chain)
    decision = await policy.judge(subject).decide(question)
    links = tuple(_verdict(subject, decision, at) for at in range(len(decision.verdicts)))
    outcome = _refusal(subject, question, decision, secret_configs, upstream)
    return Explanation(reasons.describe(question), links, outcome)


def _question(method: str, url: str, push: Sequence[str]) -> Question:
    scheme, _, rest = url.partition("://")
    scheme, authority = scheme.lower(), rest.partition("/")[0]
    if scheme == "tcp":
        return Question("tcp", *parse_endpoint(authority))
    if scheme == "tls":
        return Question("tls", *parse_endpoint(authority, 443))
    if scheme not in ("http", "https"):
        raise ExeatError(
            f"{url!r} is not a URL", "begin it with https://, http://, tcp:// or tls://"
        )
    target = quote(url.partition("#")[0], safe=bytes(range(33, 127)), errors="surrogateescape")
    if push and not target.endswith("/git-receive-pack"):
        method, target = "POST", target.removesuffix("/") + "/git-receive-pack"
    head = RequestHead(method.upper().encode(errors="replace"), target.encode(), [])
    request = parse_request(head, Limits().header_bytes)
    step = git.recognise(request)
    if step and step.updates is None:
        refs = [ref if ref.startswith("refs/") else f"refs/heads/{ref}" for ref in push]
        step = step._replace(updates=tuple(RefUpdate(ref, "update") for ref in refs))
    request.git = step
    return request.question((), False)


def _refusal(
    subject: Subject,
    question: Question,
    decision: Decision,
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
