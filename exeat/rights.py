"""What a chain leaves its holder, for people to read. It decides nothing: Rego asks every link."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from broker.chains import Chain
from policies.grants import AllowRule, Grant, Rule
from policies.narrowing import excess


class Right(NamedTuple):
    rule: AllowRule
    within: tuple[str, ...] = ()
    """Paths of the links that leave only a part of the rule, which no one rule can express."""


def effective_rights(chain: Chain, depth: int) -> list[Right]:
    """The allow rules that hold for the first `depth` links."""
    rights = [Right(rule) for rule in chain.links[0].grant.allow]
    for link, above in zip(chain.links[1:depth], chain.paths, strict=False):
        narrowed = (right for rule in link.grant.allow for right in _narrow(rule, rights, above))
        rights = list(dict.fromkeys(narrowed))
    return rights


def written(rule: Rule) -> str:
    """On one line, much as it is written in the file."""
    return _flow(rule.model_dump(mode="json", exclude_defaults=True))


def _narrow(rule: AllowRule, wider: Sequence[Right], above: str) -> list[Right]:
    near = [right for right in wider if _may_overlap(rule, right.rule)]
    if near and _covered(rule, [right.rule for right in near if not right.within]):
        return [Right(rule)]
    return [_common(rule, right, above) for right in near]


def _common(rule: AllowRule, right: Right, above: str) -> Right:
    other = right.rule
    if _covered(other, [rule]):
        return right
    if not (rule.git or rule.reads or other.git or other.reads) and None in (
        rule.paths,
        other.paths,
    ):
        methods = rule.methods or other.methods
        if methods and other.methods:
            methods = tuple(method for method in methods if method in other.methods)
        both = {"methods": methods, "paths": other.paths if rule.paths is None else rule.paths}
        if _covered(common := rule.model_copy(update=both), [other]):
            return Right(common, right.within)
    return Right(rule, (*right.within, above))


def _covered(rule: AllowRule, wider: Sequence[AllowRule]) -> bool:
    return not excess(Grant(allow=(rule,)), Grant(allow=tuple(wider)))


def _may_overlap(one: AllowRule, other: AllowRule) -> bool:
    hosts = one.pattern.matches(other.pattern.host) or other.pattern.matches(one.pattern.host)
    if () in (one.methods, other.methods):
        return False
    methods = one.methods is None or other.methods is None or {*one.methods} & {*other.methods}
    return bool(hosts and methods and {*one.ports} & {*other.ports})


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    return value if isinstance(value, str) and value[:1] not in "*[" else json.dumps(value)
