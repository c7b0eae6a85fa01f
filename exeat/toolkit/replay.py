"""What a candidate configuration would say to the recorded requests, where that differs."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from exeat.config import Config
from exeat.config.model import AD_HOC_AGENT
from exeat.toolkit.ids import generalised
from exeat.toolkit.recorded import Asker, Recorded
from policies.addresses import permitted
from policies.errors import Code, Refusal
from policies.hosts import is_address
from policies.policy import Judge, Policy
from policies.questions import TUNNELS, Decision, Question
from policies.reads import Reads
from sidecar.gate import reasons

MAX_GROUPS = 1000  # past this, changes are counted by agent alone, and past twice this, together
MAX_JUDGES = 256
OTHERS = "(others)"

# What can be rebuilt of the team's `input`.
_RECORDED = Reads(
    frozenset(
        (
            *("version", "chain", "agent", "sandbox", "secrets"),
            *(f"request.{key}" for key in ("protocol", "host", "port", "method", "path")),
            *(f"request.{key}" for key in ("git", "graphql", "rpc")),
        )
    )
)


class Ruling(NamedTuple):
    answer: str  # allow, ask, deny, or unknown where the log lacks what it depends on
    code: str = ""
    reason: str = ""


@dataclass(slots=True)
class Change:
    """Requests alike but for their ids. `decision_id` and `reason` are those of the first."""

    agent: str
    was: str
    now: str
    code: str
    request: str
    reason: str
    decision_id: str
    count: int = 0


@dataclass(slots=True)
class Report:
    judged: int = 0
    changes: dict[tuple[str, ...], Change] = field(default_factory=dict)
    caveats: Counter[str] = field(default_factory=Counter)
    """How many requests each remark is about."""

    def add(self, request: Recorded, ruling: Ruling) -> None:
        question, asker = request.question, request.asker
        agent = "/".join(name for at, name in enumerate(asker.names) if at != asker.task_at)
        what = reasons.describe(question._replace(paths=(generalised(question.paths[0]),)))
        key = (agent, request.answer, ruling.answer, ruling.code, what)
        if key not in self.changes and len(self.changes) >= MAX_GROUPS:
            key = (*key[:4], OTHERS)
        if key not in self.changes and len(self.changes) >= 2 * MAX_GROUPS:
            key = (OTHERS, *key[1:])
        if key not in self.changes:
            self.changes[key] = Change(*key, ruling.reason, request.id)
        self.changes[key].count += 1


async def replay(requests: Iterable[Recorded], config: Config, policy: Policy) -> Report:
    report = Report()
    judges: dict[Asker, Judge] = {}
    for request in requests:
        asker = request.asker
        if asker.local and asker.names[0] == AD_HOC_AGENT and AD_HOC_AGENT not in config.agents:
            report.caveats["ran under --allow, which no configuration governs"] += 1
            continue
        if asker not in judges:
            if len(judges) >= MAX_JUDGES:
                judges.clear()
            judges[asker] = policy.judge(replace(asker.subject, links=asker.links_under(config)[0]))
        report.judged += 1
        ruling = await _rule(request, judges[asker], config, policy, report.caveats)
        if ruling.answer != request.answer:
            report.add(request, ruling)
    return report


def unrecorded(config: Config, policy: Policy) -> list[str]:
    """What the team's Rego reads that no record can supply."""
    lacking = [
        f"the Rego reads input.{name}, which the log lacks"
        for name in sorted(policy.reads.fields)
        if name and not _RECORDED.touches(name)
    ]
    if config.policy.opa_url:
        lacking.append("the OPA server answers by today's clock and data, which the log lacks")
    elif policy.reads.clock:
        lacking.append("the Rego reads the clock, so each request is judged at its recorded time")
    return lacking


async def _rule(
    request: Recorded, judge: Judge, config: Config, policy: Policy, caveats: Counter[str]
) -> Ruling:
    if not judge.subject.links:
        return Ruling("deny", Code.NOT_ALLOWED, "the candidate has no such agent")
    ruling = await judge_again(request, judge, config)
    if request.clipped:
        caveats["had a clipped record, of which only the rest was judged"] += 1
        if ruling.answer != request.answer:
            ruling = Ruling("unknown", reason="its record is clipped")
    if ruling.answer == "unknown":
        asker = request.asker
        if (judge.subject.links, policy.revision) == (asker.subject.links, asker.revision):
            return Ruling(request.answer)
        caveats[f"can't be judged, since {ruling.reason}"] += 1
    elif request.question.protocol in TUNNELS and ruling.answer == "deny" != request.answer:
        caveats["opened a tunnel; the log lacks the requests inside, which a rule may allow"] += 1
    return ruling


async def judge_again(request: Recorded, judge: Judge, config: Config) -> Ruling:
    """The gate's own checks, in its order, with the record in place of the body and of DNS."""
    question = _under(config, request.question)
    endpoint, secrets = question.endpoint, config.secrets
    misused = [
        name
        for name in question.secrets
        if name not in secrets or not secrets[name].is_bound_to(endpoint)
    ]
    if question.secrets and (refusal := reasons.credential_refusal(misused, question)):
        return _denied(refusal)
    try:
        decision = await _decide(judge, question._replace(intent=None), request.time)
        if decision.unread and (decision.asks or not decision.allow):
            intent = question.intent
            if intent is None or (intent.kinds and not {*intent.kinds} & {*decision.unread}):
                return Ruling("unknown", reason="a rule depends on a body that was not read")
            decision = await _decide(judge, question, request.time)
    except Refusal as failure:  # as the sidecar would, when its policy can't answer
        return _denied(failure)
    if not decision.allow:
        return _denied(reasons.policy_refusal(judge.subject, question, decision))

    known = addresses_of(request, config)
    stopped_earlier = request.code and request.answer != "deny"
    if known and not stopped_earlier and not any(permitted(at, decision.ranges) for at in known):
        return _denied(reasons.address_refusal(endpoint, known[0]))
    if not known and request.code == Code.ADDRESS_NOT_ALLOWED:
        if not all(decision.ranges):
            return Ruling("deny", Code.ADDRESS_NOT_ALLOWED)
        return Ruling("unknown", reason="the address that was refused is not recorded")
    return Ruling("ask", reason="; ".join(decision.asks)) if decision.asks else Ruling("allow")


def addresses_of(request: Recorded, config: Config) -> tuple[str, ...]:
    """Where the request would go, as far as is known without DNS."""
    host, proxy = request.question.host, config.upstream.proxy
    if is_address(host):
        return (host,)
    if proxy and proxy.resolves and not request.address:
        return ()
    return config.upstream.hosts.get(host) or ((request.address,) if request.address else ())


def _under(config: Config, question: Question) -> Question:
    """A credential is foreign only toward a host that has a brokered secret."""
    endpoint = question.endpoint
    if question.foreign and not any(each.is_bound_to(endpoint) for each in config.secrets.values()):
        return question._replace(foreign=False)
    return question


async def _decide(judge: Judge, question: Question, now: float) -> Decision:
    return judge.cached(question) or await judge.decide(question, now=now)


def _denied(refusal: Refusal) -> Ruling:
    return Ruling("deny", refusal.code, refusal.reason)
