"""Whether two rules can meet, and whether one holds another. For lint, and never to let out.

Each answer errs toward silence: in doubt rules do overlap, and one does not hold the other.
"""

from collections.abc import Sequence
from functools import cache

from policies.grants import AllowRule, Grant, Rule
from policies.narrowing import excess
from policies.patterns import covers

_MAX_SEGMENTS = 128  # of two patterns together; keeps the recursion shallow


def overlap(one: Rule, other: Rule) -> bool:
    """Whether some request may match both."""
    if not (one.pattern.matches(other.pattern.host) or other.pattern.matches(one.pattern.host)):
        return False
    if isinstance(one, AllowRule) and isinstance(other, AllowRule):
        if (one.protocol == "http") != (other.protocol == "http"):
            return False
    elif any(isinstance(rule, AllowRule) and rule.protocol != "http" for rule in (one, other)):
        return _meet(_ports(one), _ports(other))
    return (
        _meet(_ports(one), _ports(other))
        and _meet(one.methods, other.methods)
        and patterns_meet(paths_of(one), paths_of(other))
    )


def allows_all_of(wide: AllowRule, narrow: AllowRule) -> bool:
    return (
        overlap(wide, narrow)
        and set(narrow.ports) <= set(wide.ports)
        and not excess(Grant(allow=(narrow,)), Grant(allow=(wide,)))
    )


def stops_all_of(wide: Rule, narrow: Rule) -> bool:
    """Whether a deny or ask rule covers every request that `narrow` matches."""
    if not wide.pattern.matches(narrow.pattern.host) or not _within(_ports(narrow), _ports(wide)):
        return False
    if wide.git:
        whole = narrow.git and not wide.git.push and _covered(narrow.git.repos, wide.git.repos)
        return bool(whole) or wide.git == narrow.git
    calls = [(rule.graphql, rule.mcp, rule.jsonrpc) for rule in (wide, narrow)]
    return (
        (not wide.reads or calls[0] == calls[1])
        and _within(narrow.methods, wide.methods)
        and _covered(paths_of(narrow), paths_of(wide))
    )


def paths_of(rule: Rule) -> Sequence[str]:
    if rule.git:
        repos = rule.git.repos  # with or without .git, which can't follow a **
        return [
            f"/{repo}{end}/**" for repo in repos for end in ("", ".git")[: 2 - repo.endswith("**")]
        ]
    return ("/**",) if rule.paths is None else rule.paths


def patterns_meet(these: Sequence[str], those: Sequence[str]) -> bool:
    return any(_paths_meet(one.lower(), other.lower()) for one in these for other in those)


def _paths_meet(one: str, other: str) -> bool:
    starts = sorted(each.partition("*")[0].removesuffix("/") for each in (one, other))
    if not starts[1].startswith(starts[0]):  # most pairs end here
        return False
    left, right = one.split("/"), other.split("/")

    @cache
    def meet(i: int, j: int) -> bool:
        if "**" in (*left[i : i + 1], *right[j : j + 1]):
            return (i < len(left) and meet(i + 1, j)) or (j < len(right) and meet(i, j + 1))
        if i == len(left) or j == len(right):
            return i == len(left) and j == len(right)
        a, b = left[i], right[j]
        return (("*" in a and "*" in b) or covers(a, b) or covers(b, a)) and meet(i + 1, j + 1)

    return len(left) + len(right) > _MAX_SEGMENTS or meet(0, 0)


def _covered(narrow: Sequence[str], wide: Sequence[str]) -> bool:
    return all(any(covers(each.lower(), path.lower()) for each in wide) for path in narrow)


def _ports(rule: Rule) -> Sequence[int] | None:
    if isinstance(rule, AllowRule):
        return rule.ports
    return (rule.pattern.port,) if rule.pattern.port else None


def _meet[T](these: Sequence[T] | None, those: Sequence[T] | None) -> bool:
    """`None` stands for anything."""
    return these is None or those is None or not set(these).isdisjoint(those)


def _within[T](narrow: Sequence[T] | None, wide: Sequence[T] | None) -> bool:
    return wide is None or (narrow is not None and set(narrow) <= set(wide))
