"""A chain and a request as `rego/exeat/chain` reads them.

This only spells things out: it indexes rules by host, compiles their patterns, and folds the case
of all that a deny or ask rule compares. Every name is given a leading slash, to match as a path.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from policies.grants import AllowRule, Grant, Rule
from policies.paths import fold
from policies.patterns import Compiled, compile_pattern, literal_prefix
from policies.questions import MCP_SESSION, TOOL_CALL, Git, Intent, Question

# Whoever may tunnel to a host may also let the sidecar look.
_PROTOCOLS = {
    "http": ["https", "http"],
    "tls": ["https", "tls"],
    "tcp": ["https", "http", "tls", "tcp"],
}


def rego_data(grants: Iterable[Grant]) -> dict[str, Any]:
    return {"links": [_link(grant) for grant in grants]}


def rego_input(question: Question) -> dict[str, Any]:
    document = {
        "protocol": question.protocol,
        "host": question.host,
        "port": question.port,
        "methods": question.methods,
        "paths": question.paths,
        "folded_paths": [*map(fold, question.paths)],
        "secrets": question.secrets,
        "foreign": question.foreign,
    }
    if question.git:
        document["git"] = _git(question.git)
    if question.intent:
        document["intent"] = _intent(question.intent)
    return document


def _git(git: Git) -> dict[str, Any]:
    updates = git.updates and [
        {"ref": f"/{ref}", "folded_ref": fold(f"/{ref}"), "action": action}
        for ref, action in git.updates
    ]
    return {
        "service": git.service,
        "method": git.method,
        "repo": f"/{git.repo}",
        "folded_repo": fold(f"/{git.repo}"),
        "updates": updates,
    }


def _intent(intent: Intent) -> dict[str, Any]:
    def calls(spell: Callable[[str], str]) -> list[dict[str, str]]:
        return [
            {"kind": kind, "action": spell(f"/{action}"), "name": spell(f"/{name}")}
            for kind, action, name in intent.calls
        ]

    return {"kinds": intent.kinds, "calls": calls(str), "folded_calls": calls(fold)}


def _link(grant: Grant) -> dict[str, Any]:
    link = {"allow": _index(grant.allow), "deny": _index(grant.deny), "secrets": grant.secrets}
    # These are left out when empty, and then cost a decision nothing.
    if grant.ask:
        link["ask"] = _index(grant.ask)
    if readers := [rule for rule in (*grant.allow, *grant.deny, *grant.ask) if rule.reads]:
        link["readers"] = _index(readers)
    return link


def _index(rules: Sequence[Rule]) -> dict[str, Any]:
    named: dict[str, list[Any]] = {}
    wildcard: list[Any] = []
    for index, rule in enumerate(rules):
        host = rule.pattern.host
        group = wildcard if host.startswith("*") else named.setdefault(host, [])
        laid_out = _allowing(index, rule) if isinstance(rule, AllowRule) else _denying(index, rule)
        group.append(laid_out | {"suffix": host.removeprefix("*")})
    return {"named": named, "wildcard": wildcard}


def _allowing(index: int, rule: AllowRule) -> dict[str, Any]:
    laid_out: dict[str, Any] = _matchers(rule, str) | {
        "ports": rule.ports,
        "methods": rule.methods,
        "protocols": _PROTOCOLS[rule.protocol],
        "other_credentials": rule.other_credentials,
        "result": [index, *rule.addresses],
    }
    if rule.mcp:
        # With no name, so that `methods: [tools/*]` does not let every tool be called.
        session = _patterns((*MCP_SESSION, *rule.mcp.methods), str)
        laid_out["calls"]["covers"][0] = {"actions": session, "names": _patterns([""], str)}
    return laid_out


def _denying(index: int, rule: Rule) -> dict[str, Any]:
    port = rule.pattern.port
    # Servers answer HEAD by running GET, so denying one denies the other.
    implied = ("HEAD",) if "GET" in (rule.methods or ()) else ()
    return _matchers(rule, fold) | {
        "ports": port and [port],
        "methods": rule.methods and rule.methods + implied,
        "looks_inside": rule.looks_inside,
        "index": index,
    }


def _matchers(rule: Rule, spell: Callable[[str], str]) -> dict[str, Any]:
    def patterns(names: Iterable[str] | None) -> list[Compiled] | None:
        return None if names is None else _patterns(names, spell)

    paths = None if rule.paths is None else [path[1:] for path in rule.paths]
    matchers: dict[str, Any] = {"paths": patterns(paths), "plain": not (rule.git or rule.reads)}
    matchers["prefix"] = literal_prefix(map(spell, rule.paths or ()))
    covered: list[tuple[Sequence[str], Sequence[str] | None]] = []
    if git := rule.git:
        repos, push = patterns(git.repos), patterns(git.push)
        matchers["git"] = {"repos": repos, "push": push, "actions": git.actions}
    elif rule.graphql:
        covered = [(rule.graphql.operations, rule.graphql.fields)]
    elif rule.jsonrpc:
        covered = [(rule.jsonrpc.methods, None)]
    elif rule.mcp:
        covered = [(rule.mcp.methods, None), ([TOOL_CALL], rule.mcp.tools)]
    if covered:
        covers = [{"actions": patterns(each), "names": patterns(names)} for each, names in covered]
        matchers["calls"] = {
            "kind": rule.reads,
            "covers": covers,
            "scope": _patterns(paths or (), fold),
        }
    return matchers


def _patterns(names: Iterable[str], spell: Callable[[str], str]) -> list[Compiled]:
    return [compile_pattern(spell(f"/{name}")) for name in names]
