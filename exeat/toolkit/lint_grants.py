"""Lint for `exeat.yaml`: rules that do nothing, and rules that do more than they seem to."""

from collections.abc import Iterator

from broker.config import delegations
from exeat.config import Config
from exeat.toolkit.findings import Check, Finding
from exeat.toolkit.open_hosts import is_over_public_suffix, open_places
from exeat.toolkit.overlap import allows_all_of, overlap, paths_of, patterns_meet, stops_all_of
from exeat.toolkit.places import Place, Places
from policies.grants import AllowRule, Grant, Rule
from policies.hosts import HostPattern
from policies.narrowing import excess


def lint_grants(config: Config) -> Iterator[Finding]:
    places = Places(config)
    for name in config.agents:
        yield from _Agent(config, places, name).findings()
    for name, capability in places.written.capabilities.items():
        for index, rule in enumerate(capability.allow):
            place = places.of("capabilities", name, "allow", index)
            yield from _strangers(place, rule, [Grant(allow=(rule,), deny=capability.deny)])
    yield from _secrets(config, places)


class _Agent:
    """Only the rules that it spells out are reported, and not those that it inherits."""

    def __init__(self, config: Config, places: Places, name: str) -> None:
        self._config, self._places, self._name = config, places, name
        self._links = {each: grant for each, grant, _ in delegations(config.agents, name)}
        self._grant = self._links[name]
        self._ancestors = {each: grant for each, grant in self._links.items() if each != name}

    def findings(self) -> Iterator[Finding]:
        for index, rule in enumerate(self._grant.allow[: self._places.own(self._name, "allow")]):
            place = self._place("allow", index)
            if dead := self._unreachable(place, rule) or self._shadowed(place, index, rule):
                yield dead
                continue
            yield from self._beyond(place, rule)
            yield from self._defeated(rule, place)
            yield from _strangers(place, rule, list(self._links.values()))
        for kind in ("deny", "ask"):
            yield from self._repeated(kind)
        yield from self._idle_asks()
        yield from self._unusable_secrets()

    def _place(self, kind: str, index: int) -> Place:
        return self._places.of_rule(self._name, kind, index)

    def _unreachable(self, place: Place, rule: AllowRule) -> Finding | None:
        if why := self._obstacle(rule, self._ancestors):
            message = f"{self._name} can never use this rule: {why}"
            return Finding(
                place, Check.UNREACHABLE_RULE, message, "remove it, or widen the ancestor"
            )
        return None

    def _obstacle(self, rule: Rule, links: dict[str, Grant]) -> str | None:
        """Why no request that matches `rule` gets past these links."""
        for name, grant in links.items():
            if not any(overlap(rule, other) for other in grant.allow):
                return f"{name} allows none of it"
            for index, deny in enumerate(grant.deny):
                if stops_all_of(deny, rule):
                    return f"{name} denies all of it at {self._places.of_rule(name, 'deny', index)}"
        return None

    def _beyond(self, place: Place, rule: AllowRule) -> Iterator[Finding]:
        for name, grant in reversed(self._ancestors.items()):
            if claims := excess(Grant(allow=(rule,)), grant):
                message = f"{self._name} claims {claims[0]}, beyond what {name} has"
                yield Finding(place, Check.BEYOND_PARENT, message, f"narrow it, or widen {name}")
                return

    def _shadowed(self, place: Place, index: int, rule: AllowRule) -> Finding | None:
        for at, deny in enumerate(self._grant.deny):
            if stops_all_of(deny, rule):
                message = f"the rule at {self._place('deny', at)} denies all that this allows"
                fix = "a deny always wins, so remove this rule or narrow that one"
                return Finding(place, Check.SHADOWED_RULE, message, fix)
        for at, other in enumerate(self._grant.allow):
            if at == index or not self._makes_needless(other, rule):
                continue
            if at < index or not self._makes_needless(rule, other):  # of two equals, the second
                message = f"the rule at {self._place('allow', at)} already allows all of this"
                fix = "allow rules add up, so remove this rule or narrow that one"
                return Finding(place, Check.SHADOWED_RULE, message, fix)
        return None

    def _makes_needless(self, wide: AllowRule, narrow: AllowRule) -> bool:
        if wide.pattern.host == "*" != narrow.pattern.host and self._grant.secrets:
            return False  # * never carries a secret
        return (
            wide.http2 >= narrow.http2
            and not _defeats(wide, narrow)
            and allows_all_of(wide, narrow)
        )

    def _defeated(self, rule: AllowRule, place: Place) -> Iterator[Finding]:
        for at, broad in enumerate(self._grant.allow):
            if _defeats(broad, rule):
                kind = next(
                    key for key in ("git", "graphql", "mcp", "jsonrpc") if getattr(rule, key)
                )
                yield Finding(
                    self._place("allow", at),
                    Check.DEFEATED_RESTRICTION,
                    f"this lets through what the {kind} rule at {place} would refuse",
                    "allow rules add up, so give this one paths or methods that leave that out",
                )

    def _repeated(self, kind: str) -> Iterator[Finding]:
        rules = getattr(self._grant, kind)
        for index, rule in enumerate(rules[: self._places.own(self._name, kind)]):
            for at, other in enumerate(rules):
                if stops_all_of(other, rule) and (at < index or not stops_all_of(rule, other)):
                    message = f"the rule at {self._place(kind, at)} already covers all of this"
                    yield Finding(
                        self._place(kind, index), Check.SHADOWED_RULE, message, "remove it"
                    )
                    break

    def _idle_asks(self) -> Iterator[Finding]:
        for index, rule in enumerate(self._grant.ask[: self._places.own(self._name, "ask")]):
            if why := self._obstacle(rule, self._links):
                fix = "ask grants nothing by itself, so allow the request too, or remove this"
                message = f"nobody will ever be asked: {why}"
                yield Finding(self._place("ask", index), Check.IDLE_ASK, message, fix)

    def _unusable_secrets(self) -> Iterator[Finding]:
        for index, secret in enumerate(self._grant.secrets):
            place = self._places.of("agents", self._name, "secrets", index)
            config = self._config.secrets[secret]
            if without := [
                name for name, each in self._links.items() if secret not in each.secrets
            ]:
                message = f"{self._name} can't use the secret {secret}, which {without[0]} lacks"
                fix = f"add it to the secrets of {without[0]}, or remove it here"
            elif not any(map(self._can_carry_to, config.patterns)):
                message = f"{self._name} may send the secret {secret} to none of its hosts"
                fix = f"allow {' or '.join(config.hosts)} by name in every link, or remove it here"
            else:
                continue
            yield Finding(place, Check.UNUSABLE_SECRET, message, fix)

    def _can_carry_to(self, host: HostPattern) -> bool:
        wanted = AllowRule(host=str(HostPattern(host.host, host.port or 443)))
        return not self._obstacle(wanted, self._links) and all(
            any(rule.pattern.host != "*" and overlap(rule, wanted) for rule in grant.allow)
            for grant in self._links.values()
        )


def _defeats(broad: AllowRule, careful: AllowRule) -> bool:
    """Whether a rule that reads no body lets the same requests through unread."""
    if broad.git or broad.reads or not (careful.git or careful.reads):
        return False
    if careful.git:
        doors = [path.removesuffix("/**") + "/git-receive-pack" for path in paths_of(careful)]
        if not patterns_meet(doors, paths_of(broad)):
            return False
    # GraphQL servers take queries by GET too.
    methods = {"POST", "GET"} if careful.graphql and careful.graphql.fields else {"POST"}
    return overlap(broad, careful) and (broad.methods is None or bool(methods & {*broad.methods}))


def _strangers(place: Place, rule: AllowRule, chain: list[Grant]) -> Iterator[Finding]:
    if rule.pattern.host == "*":
        message = "* is every public host, a stranger's included"
        yield Finding(place, Check.OPEN_HOST, message, "name the hosts that the agent needs")
    elif is_over_public_suffix(rule.pattern):
        yield _public_suffix(place, rule.pattern)
    else:
        for kind, request in open_places():
            if _reaches(rule, request) and all(_passes(request, grant) for grant in chain):
                message = f"this reaches {kind}, where anyone can publish or collect data"
                fix = "confine it to your own names, paths or methods, or remove it"
                yield Finding(place, Check.OPEN_HOST, message, fix)
                return


def _reaches(rule: AllowRule, request: AllowRule) -> bool:
    if rule.protocol != "http":
        return rule.pattern.matches(request.pattern.host)
    if rule.git:
        is_push = paths_of(request)[0].endswith("/git-receive-pack")
        return is_push and bool(rule.git.push) and overlap(rule, request)
    return not rule.reads and overlap(rule, request)


def _passes(request: AllowRule, grant: Grant) -> bool:
    allowed = any(_reaches(rule, request) for rule in grant.allow)
    return allowed and not any(stops_all_of(rule, request) for rule in (*grant.deny, *grant.ask))


def _public_suffix(place: Place, pattern: HostPattern) -> Finding:
    message = f"anyone can have a name under {pattern.host[2:]}, so {pattern} is not only yours"
    return Finding(place, Check.PUBLIC_SUFFIX, message, "name your own hosts below it")


def _secrets(config: Config, places: Places) -> Iterator[Finding]:
    proxy, webhook = config.upstream.proxy, config.approvals.webhook
    used = {proxy.credentials if proxy else None, webhook.secret if webhook else None}
    used.update(*(agent.secrets for agent in config.agents.values()))
    used.update(*(issuer.secrets for issuer in config.issuers.values()))
    for name, secret in config.secrets.items():
        if name not in used:
            message, fix = f"no agent holds the secret {name}", "grant it, or remove it"
            yield Finding(places.of("secrets", name), Check.UNUSABLE_SECRET, message, fix)
        for index, pattern in enumerate(secret.patterns):
            if is_over_public_suffix(pattern):
                yield _public_suffix(places.of("secrets", name, "hosts", index), pattern)
