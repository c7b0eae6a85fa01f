"""From one request to the small rules that allow it, and from many of those to a readable few."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic import ValidationError

from exeat.toolkit.ids import generalised
from exeat.toolkit.writing import flow, plain_data
from policies.grants import AllowRule, Rule
from policies.patterns import covers
from policies.questions import MCP_SESSION, TOOL_CALL, TUNNELS, Call, Git, Question

type Data = dict[str, Any]

_MCP_METHODS = ("resources/**", "prompts/**", "completion/**", "tasks/**")
# Rules that differ in one of these lists alone are the same as one rule with the lists joined.
_JOINED = (
    *(("methods",), ("graphql", "fields"), ("mcp", "tools"), ("jsonrpc", "methods")),
    *(("git", "push"), ("git", "repos"), ("paths",)),
)


class Unlearnable(Exception):
    """No rule should be drafted for this request. The argument says why."""


def rules_for(
    question: Question, guards: Sequence[Rule], extra: Data, ids: bool
) -> list[AllowRule]:
    """`guards` are the git, GraphQL and RPC rules on this host, which no wildcard may defeat."""
    endpoint = question.endpoint
    usual = 443 if question.protocol == "https" else None
    shared = {"host": endpoint.authority(usual)} | extra
    try:
        return [AllowRule.model_validate(shared | part) for part in _parts(question, guards, ids)]
    except ValidationError:
        raise Unlearnable("a rule can't spell it") from None


def merged(rules: Iterable[AllowRule]) -> list[Data]:
    """Allows just what `rules` do, with fewer of them."""
    data = [plain_data(rule) for rule in rules]
    # A rule that lets a repository be pushed to lets it be fetched too.
    fetches = [
        rule | {"git": {"repos": rule["git"]["repos"]}}
        for rule in data
        if rule.get("git", {}).get("push")
    ]
    data = [rule for rule in data if rule not in fetches]
    for place in _JOINED:
        groups: dict[str, Data] = {}
        for rule in data:
            holder = rule.get(place[0], {}) if len(place) > 1 else rule
            if not (items := holder.get(place[-1])):
                groups.setdefault(flow(rule), rule)
                continue
            holder[place[-1]] = []
            first = groups.setdefault(flow(rule), rule)
            (first[place[0]] if len(place) > 1 else first)[place[-1]] += items
        data = [_tidied(rule) for rule in groups.values()]
    return sorted(data, key=lambda rule: (rule["host"], flow(rule)))


def _tidied(rule: Data) -> Data:
    for key, value in rule.items():
        if isinstance(value, list):
            rule[key] = sorted(set(value))
        elif isinstance(value, dict):
            _tidied(value)
    return rule


def _parts(question: Question, guards: Sequence[Rule], ids: bool) -> Iterator[Data]:
    if question.protocol in TUNNELS:
        yield {"protocol": question.protocol}
        return
    # npm's /@scope%2Fname has two readings. Any other difference hides a second path in the first.
    if len({path.replace("%2F", "/") for path in question.paths}) > 1:
        raise Unlearnable("servers read its path in several ways")
    if question.git and question.git.service != "other":
        yield from _git(question.git)
        return
    paths = [_literal(path) for path in question.paths]
    if ids and not question.git:
        paths = [_pattern(path, question.methods, guards) for path in paths]
    where = {"methods": question.methods, "paths": paths}
    if question.intent is None:
        yield where
    elif not question.intent.calls:
        raise Unlearnable("a rule depends on its body, which could not be read")
    else:
        yield from (where | _call(call) for call in question.intent.calls)


def _pattern(path: str, methods: Sequence[str], guards: Sequence[Rule]) -> str:
    pattern = generalised(path)
    pushes = "POST" in methods and pattern.endswith("/*") and any(rule.git for rule in guards)
    calls = any(covers(pattern, each) for rule in guards for each in rule.paths or ())
    return path if pushes or calls else pattern


def _git(git: Git) -> Iterator[Data]:
    repos = {"repos": [_literal(git.repo)]}
    if git.service == "fetch":
        yield {"git": repos}
    elif git.updates is None:
        raise Unlearnable("the refs of this push could not be read")
    for ref, action in git.updates or ():
        # The branch that one run creates, the next updates.
        actions = ["delete"] if action == "delete" else ["create", "update"]
        yield {"git": repos | {"push": [_literal(ref)], "actions": actions}}


def _call(call: Call) -> Data:
    action, name = _literal(call.action), _literal(call.name)
    if call.kind == "graphql":
        return {"graphql": {"operations": [action], "fields": [name]}}
    if action == TOOL_CALL:
        return {"mcp": {"tools": [name]}}
    if any(covers(pattern, action) for pattern in MCP_SESSION):
        return {"mcp": {}}
    if any(covers(pattern, action) for pattern in _MCP_METHODS):
        return {"mcp": {"methods": [action]}}
    return {"jsonrpc": {"methods": [action]}}


def _literal(text: str) -> str:
    """The agent chose `text`. Patterns have no escape, so its * would be a wildcard."""
    if "*" in text or not (text.isascii() and text.isprintable()):
        raise Unlearnable("it holds a * or a special character")
    return text
