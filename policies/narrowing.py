"""What a child's grant claims beyond its parent's, in plain words.

This is for warnings only. It never allows a request: Rego asks every link of the chain.
"""

import ipaddress
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import get_args

from policies.budgets import METERS, PACED_BY, Budget, Window, format_cap, format_pace
from policies.grants import AllowRule, Grant
from policies.intents import GitRule
from policies.patterns import covers

_WINDOWS = get_args(get_args(Window)[0])  # shortest first


def excess(child: Grant, parent: Grant) -> list[str]:
    """Noun phrases, such as `the host example.com`. Empty when the child only narrows.

    The parent's deny rules are left out: they bind the child without being repeated.
    """
    claims = [claim for rule in child.allow for claim in _rule(rule, parent.allow)]
    claims += [f"the secret {name}" for name in child.secrets if name not in parent.secrets]
    claims += _budget(child.budget, parent.budget)
    return list(dict.fromkeys(claims))


def _rule(rule: AllowRule, wider: Sequence[AllowRule]) -> Iterator[str]:
    host = rule.pattern.host
    on_host = [other for other in wider if other.pattern.matches(host)]
    if not on_host:
        yield "any public host" if host == "*" else f"the host {host}"
        return
    on_port = [[other for other in on_host if port in other.ports] for port in rule.ports]
    for port, others in zip(rule.ports, on_port, strict=True):
        if others:
            yield from _inside(rule, others)
            yield from _addresses(rule, others)
        elif rule.pattern.port or not any(on_port):  # a bare host is content with 443 or with 80
            yield f"port {port} of {host}"


def _inside(rule: AllowRule, wider: Sequence[AllowRule]) -> Iterator[str]:
    if rule.protocol != "http":
        if not any(other.protocol in ("tcp", rule.protocol) for other in wider):
            yield f"a {rule.protocol} tunnel to {rule.host}"
        return
    wider = [other for other in wider if other.protocol == "http"]
    if rule.other_credentials and not any(other.other_credentials for other in wider):
        yield f"other credentials on {rule.host}"
    if rule.git:
        yield from _git(rule.git, rule.host, wider)
        return
    if rule.reads:  # a wider rule's calls count where they cover all of this one's
        wider = [_plain(other) if _covers_calls(other, rule) else other for other in wider]
    methods: Iterable[str | None] = (None,) if rule.methods is None else rule.methods
    for method, path in product(methods, ("/**",) if rule.paths is None else rule.paths):
        if not any(_permits(other, method, path) for other in wider):
            where = "any path" if path == "/**" else path
            what = f"its {rule.reads} calls" if rule.reads else method or "any method"
            yield f"{what} to {where} on {rule.host}"


def _permits(rule: AllowRule, method: str | None, path: str) -> bool:
    return (
        not (rule.git or rule.reads)
        and (rule.methods is None or method in rule.methods)
        and (rule.paths is None or _any_covers(rule.paths, path))
    )


def _plain(rule: AllowRule) -> AllowRule:
    return rule.model_copy(update=dict.fromkeys(("graphql", "mcp", "jsonrpc")))


def _covers_calls(wide: AllowRule, narrow: AllowRule) -> bool:
    if wide.graphql and narrow.graphql:
        operations = _all_covered(wide.graphql.operations, narrow.graphql.operations)
        return operations and _all_covered(wide.graphql.fields, narrow.graphql.fields)
    if wide.mcp and narrow.mcp:
        tools = _all_covered(wide.mcp.tools, narrow.mcp.tools)
        return tools and _all_covered(wide.mcp.methods, narrow.mcp.methods)
    if wide.jsonrpc and narrow.jsonrpc:
        return _all_covered(wide.jsonrpc.methods, narrow.jsonrpc.methods)
    return False


def _all_covered(wide: Sequence[str] | None, narrow: Sequence[str] | None) -> bool:
    """An omitted list stands for anything."""
    names = ("**",) if narrow is None else narrow
    return wide is None or all(_any_covers(wide, name) for name in names)


def _git(git: GitRule, host: str, wider: Sequence[AllowRule]) -> Iterator[str]:
    for repo in git.repos:
        # git's smart protocol is GET and POST below the repository, so plain rules can grant it.
        if any(
            all(any(_permits(other, method, path) for other in wider) for method in ("GET", "POST"))
            for path in (f"/{repo}/**", f"/{repo}.git/**")
        ):
            continue
        granted = [other.git for other in wider if other.git and _any_covers(other.git.repos, repo)]
        if not granted:
            yield f"the git repository {repo} on {host}"
            continue
        for ref in git.push:
            if not any(
                _any_covers(other.push, ref) and _all_covered(other.actions, git.actions)
                for other in granted
            ):
                yield f"a push to {ref} of {repo} on {host}"


def _addresses(rule: AllowRule, wider: Sequence[AllowRule]) -> Iterator[str]:
    granted = [ipaddress.ip_network(text) for other in wider for text in other.addresses]
    for claimed in map(ipaddress.ip_network, rule.addresses):
        if not any(claimed[0] in network and claimed[-1] in network for network in granted):
            yield f"the addresses {claimed} for {rule.host}"


def _budget(child: Budget | None, parent: Budget | None) -> Iterator[str]:
    if child is None or parent is None:
        return
    # 1 GB a month is a real limit under 100 MB a day; 1 GB an hour is not.
    comparable = _WINDOWS.index(child.per) <= _WINDOWS.index(parent.per)
    for meter in METERS:
        cap, most = child.cap(meter), parent.cap(meter)
        if meter == "bytes_sent" and parent.bytes is not None:  # what is sent counts there too
            most = parent.bytes if most is None else min(most, parent.bytes)
        if comparable and cap is not None and most is not None and cap > most:
            yield f"a budget of {format_cap(meter, cap, child.per)}"
        pace, fastest = child.pace(meter), parent.pace(meter)
        if pace and fastest and pace.per_second > fastest.per_second:
            yield f"a {PACED_BY[meter]} of {format_pace(meter, pace)}"


def _any_covers(patterns: Iterable[str], narrow: str) -> bool:
    return any(covers(pattern, narrow) for pattern in patterns)
