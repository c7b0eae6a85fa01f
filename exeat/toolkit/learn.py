"""Which rules each configured agent needs for its recorded requests.

The agent chose those requests, so each is a suggestion from a stranger. The real evaluator says
which link lacks a rule; what must stay a person's own decision is left out, with the reason.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from ipaddress import ip_address, ip_network
from typing import Any

from broker.config import delegations, lineage
from exeat.config import Config
from exeat.toolkit.drafting import Data, Unlearnable, merged, rules_for
from exeat.toolkit.patching import Edit
from exeat.toolkit.recorded import Links, Recorded
from exeat.toolkit.replay import addresses_of, judge_again
from policies.addresses import is_public, permitted
from policies.errors import Code, ExeatError
from policies.grants import MAX_RULES, AllowRule, Grant
from policies.hosts import WEB_PORTS, Endpoint
from policies.narrowing import excess
from policies.policy import Judge, Policy
from policies.questions import TUNNELS, Decision, Question, Subject
from sidecar.gate import reasons

MAX_DISTINCT = 20_000  # requests that differ; the rest are counted


class _CarriesSecret(Unlearnable):
    def __init__(self, secret: str, agent: str, rules: Sequence[AllowRule]) -> None:
        super().__init__(f"a rule for it would let {agent} send the secret {secret} there")
        self.agent, self.rules = agent, rules


@dataclass(slots=True)
class Lesson:
    edits: dict[str, Edit] = field(default_factory=dict)
    left_out: dict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    """For each reason, the requests."""
    withheld: dict[str, list[Data]] = field(default_factory=dict)
    """For each agent, the rules that would take a secret somewhere new."""
    read: int = 0
    unread: int = 0  # beyond MAX_DISTINCT


class Learner:
    def __init__(
        self,
        config: Config,
        written: Mapping[str, list[Any]],
        policy: Policy,
        builtin: Policy,
        *,
        replacing: Iterable[str] = (),
        addresses: Sequence[str] = (),
    ) -> None:
        """`builtin` is `policy` less the team's Rego. `replacing` have their rules drafted anew."""
        self._config, self._written, self._policy, self._builtin = config, written, policy, builtin
        self._replacing, self._ranges = set(replacing), addresses
        self._grants = {name: delegations(config.agents, name)[-1][1] for name in config.agents}
        self._drafts: dict[str, dict[AllowRule, None]] = {}
        self._withheld: dict[str, dict[AllowRule, None]] = defaultdict(dict)
        self._judges: dict[object, Judge] = {}
        self._web: set[Endpoint] = set()  # where HTTP was spoken
        self._forges: set[Endpoint] = set()  # and git

    async def learn(self, requests: Iterable[Recorded]) -> Lesson:
        lesson = Lesson()
        distinct: dict[tuple[str, Question], Recorded] = {}
        for request in requests:
            key = request.asker.subject.path(), request.question
            if key in distinct or len(distinct) < MAX_DISTINCT:
                distinct[key] = request  # the latest, which knows the most
                lesson.read += 1
            else:
                lesson.unread += 1
        for _, question in distinct:
            if question.protocol not in TUNNELS:
                self._web.add(question.endpoint)
            if question.git:
                self._forges.add(question.endpoint)
        # The first step of a push names no refs, so it rests on what the second taught.
        for request in sorted(distinct.values(), key=lambda each: _opens_push(each.question)):
            try:
                await self._learn(request)
            except Unlearnable as why:
                what = f"{request.asker.subject.path()}: {reasons.describe(request.question)}"
                lesson.left_out[str(why)][what] = None
                if isinstance(why, _CarriesSecret):
                    self._withheld[why.agent] |= dict.fromkeys(why.rules)
        lesson.withheld = {name: merged(rules) for name, rules in self._withheld.items()}
        for name, draft in self._drafts.items():
            rules, afresh = merged(draft), name in self._replacing
            if len(rules) + len(self._kept(name)) > MAX_RULES:
                reason = f"{name} would have more than {MAX_RULES} rules"
                raise ExeatError(reason, "learn from less, with --since")
            if rules or afresh:
                lesson.edits[name] = Edit(rules, afresh)
        return lesson

    async def _learn(self, request: Recorded) -> None:
        links, defined = request.asker.links_under(self._config)
        if not defined:
            raise Unlearnable("its agent is not in this configuration")
        names = [name for name, _ in links[:defined]]
        for name in self._replacing.intersection(names):
            self._drafts.setdefault(name, {})
        lacking = [
            name
            for name in names
            if (name in self._replacing or not self._inherits(name))
            and not await self._allows(self._kept(name), request)
        ]
        await self._check_objections(request, links, defined)
        # All or nothing: a child's rule is no use under a parent that can't be given one.
        needed = {name: await self._rules(name, request) for name in lacking}
        for name, rules in needed.items():
            self._drafts.setdefault(name, {}).update(dict.fromkeys(rules))

    async def _check_objections(self, request: Recorded, links: Links, defined: int) -> None:
        """Ask the whole policy as if the configured links allowed everything. A no is meant."""
        question = request.question
        tunnel = {"protocol": question.protocol} if question.protocol in TUNNELS else {}
        anything = AllowRule.model_validate(
            {"host": str(question.endpoint), "other_credentials": True, **tunnel}
            | {"addresses": ["0.0.0.0/0", "::/0", *addresses_of(request, self._config)]}
        )
        opened = {*range(defined), *([defined] if request.asker.task_at == defined else [])}
        links = tuple(
            (name, grant.model_copy(update={"allow": (anything,)}) if at in opened else grant)
            for at, (name, grant) in enumerate(links)
        )
        judge = self._judge(self._policy, replace(request.asker.subject, links=links))
        ruling = await judge_again(replace(request, code=None), judge, self._config)
        if ruling.answer == "deny":
            raise Unlearnable(f"more allow rules would not help ({ruling.code})")

    async def _rules(self, name: str, request: Recorded) -> list[AllowRule]:
        try:
            return await self._draft(name, request)
        except Unlearnable:
            # Only while replacing can the old rules allow it. Then those that did so stay.
            old = [rule for rule in self._grants[name].allow if rule.pattern.host != "*"]
            if not (decision := await self._allows(old, request)):
                raise
            return [old[index] for index in decision.verdicts[0].rules]

    async def _draft(self, name: str, request: Recorded) -> list[AllowRule]:
        question = request.question
        endpoint = question.endpoint
        here = [rule for rule in self._grants[name].allow if rule.applies_to(endpoint)]
        if request.clipped:
            raise Unlearnable("its record is clipped")
        if question.foreign:
            raise Unlearnable("it carried a credential of its own, which needs other_credentials")
        if question.protocol in TUNNELS and (
            endpoint.port in WEB_PORTS or endpoint in self._web or here
        ):
            raise Unlearnable("a tunnel would hide the HTTP requests to that port")
        if _opens_push(question):
            if not await self._allows(list(self._drafts.get(name, ())), request):
                raise Unlearnable("no push that can be granted names its refs")
            return []
        guards = [rule for rule in here if rule.git or rule.reads]
        if question.intent is None and any(rule.reads for rule in guards):
            decision = await self._decide(guards, question)
            if decision.unread:
                raise Unlearnable("a rule depends on its body, which was not recorded")
        if endpoint in self._forges:
            guards.append(AllowRule.model_validate({"host": str(endpoint), "git": {"repos": []}}))

        extra: Data = {"addresses": self._addresses(here, request)}
        extra["http2"] = any(rule.http2 for rule in here)
        rules = rules_for(question, guards, extra, ids=True)
        if secret := self._secret_let_out(name, rules):
            exact = rules_for(question, guards, extra, ids=False)
            if self._secret_let_out(name, exact):
                raise _CarriesSecret(secret, name, rules)
            rules = exact
        if not await self._allows(rules, request):
            raise Unlearnable("no narrow rule would allow it")
        return rules

    def _addresses(self, here: Sequence[AllowRule], request: Recorded) -> list[str]:
        """Those that this agent already has for the host, or that the user has named."""
        granted = list(dict.fromkeys(each for rule in here for each in rule.addresses))
        known = addresses_of(request, self._config)
        if not known and request.code == Code.ADDRESS_NOT_ALLOWED:
            if not self._ranges:
                raise Unlearnable("its address is not public; --addresses RANGE grants one")
            return list(self._ranges)
        if not known or any(map(is_public, known)):
            return granted
        for ranges in (granted, self._ranges):
            holding = [
                each for each in ranges if any(ip_address(at) in ip_network(each) for at in known)
            ]
            if holding:
                return holding
        raise Unlearnable("its address is not public; --addresses RANGE grants one")

    def _secret_let_out(self, name: str, rules: Sequence[AllowRule]) -> str | None:
        """A secret that `rules` would let the agent, or any below it, send where it could not."""
        chain = [self._grants[each].secrets for each in lineage(self._config.agents, name)]
        held = [secret for secret in chain[0] if all(secret in each for each in chain)]
        named = tuple(rule for rule in self._grants[name].allow if rule.pattern.host != "*")
        for rule in rules:
            endpoints = [Endpoint(rule.pattern.host, port) for port in rule.ports]
            for secret in held:
                bound = any(map(self._config.secrets[secret].is_bound_to, endpoints))
                if bound and _widens(rule, named):
                    return secret
        return None

    def _inherits(self, name: str) -> bool:
        return [str(each).strip().lower() for each in self._written[name]] == ["inherit"]

    def _kept(self, name: str) -> tuple[AllowRule, ...]:
        """The rules that stay. Those of its capabilities follow an agent's own."""
        rules, parent = self._grants[name].allow, self._config.agents[name].parent
        if name not in self._replacing:
            return rules
        own = self._grants[parent].allow if parent and self._inherits(name) else self._written[name]
        return rules[len(own) :]

    async def _allows(self, rules: Sequence[AllowRule], request: Recorded) -> Decision | None:
        decision = await self._decide(rules, request.question)
        if known := addresses_of(request, self._config):
            reaches = any(permitted(address, decision.ranges) for address in known)
        else:
            reaches = request.code != Code.ADDRESS_NOT_ALLOWED or all(decision.ranges)
        return decision if decision.allow and reaches else None

    async def _decide(self, rules: Sequence[AllowRule], question: Question) -> Decision:
        grant = Grant.model_construct(allow=tuple(rules), secrets=question.secrets)
        return await self._judge(self._builtin, Subject((("", grant),))).decide(question)

    def _judge(self, policy: Policy, subject: Subject) -> Judge:
        if (judge := self._judges.get(key := (policy, subject))) is None:
            judge = self._judges[key] = policy.judge(subject)
        return judge


def _widens(rule: AllowRule, old: Sequence[AllowRule]) -> bool:
    """Port by port, since a bare host means 443 as well as 80."""
    port = rule.pattern.port or 443
    on_port = tuple(each for each in old if port in each.ports)
    return bool(excess(Grant(allow=(rule,)), Grant(allow=on_port)))


def _opens_push(question: Question) -> bool:
    return bool(question.git and question.git.service == "push" and question.git.updates == ())
