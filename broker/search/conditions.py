"""Scopes and filters as SQL. What a user wrote goes only into values, never into a statement."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any, NamedTuple

import orjson

from broker.scope import Scope
from broker.search.terms import MAX_VALUES, Filter
from policies.errors import ExeatError

_DECISIONS = {"allow": "r.outcome <> 'refused'", "deny": "r.outcome = 'refused'"}
_LATEST = 2**38  # seconds: after any record


class Clause(NamedTuple):
    sql: str
    values: tuple[Any, ...] = ()


def every(clauses: Iterable[Clause]) -> Clause:
    return _joined(" AND ", list(clauses), "1 = 1")


def some(clauses: Iterable[Clause]) -> Clause:
    return _joined(" OR ", list(clauses), "1 = 0")


def of_requests(scope: Scope, where: Filter) -> Clause:
    """On `search_requests r`."""
    _check(where)
    clauses = of_time("r.time", where)
    narrow = _of_agent(where) + _among(where, "task", "sandbox", "launched_by")
    if contexts := _of_scope(scope) + narrow:
        sql, values = every(contexts)
        # A scope holds much of the log, which is read faster in its own order than by an index.
        column = "r.context" if narrow else "+r.context"
        clauses.append(Clause(f"{column} IN (SELECT seq FROM search_contexts WHERE {sql})", values))
    choices = (
        [_of_host(host) for host in where.host],
        [Clause("instr(r.secrets, ?) > 0", (orjson.dumps(s).decode(),)) for s in where.secret],
        [Clause(_DECISIONS[decision]) for decision in where.decision],
        [Clause("r.code = ?", (code,)) for code in where.code],
        [Clause("r.method = ?", (method.upper(),)) for method in where.method],
        [Clause("instr(r.path, ?) > 0", (text,)) for text in where.path],
    )
    return every(clauses + [some(each) for each in choices if each])


def of_contexts(scope: Scope) -> Clause:
    return every(_of_scope(scope))


def of_acts(scope: Scope, where: Filter, kinds: Iterable[str] = ()) -> Clause:
    """An act that names no project, such as a prune, belongs to each. None is a team's."""
    _check(where)
    for field in fields(where):
        if field.name not in ("since", "until", "agent", "descendants") and getattr(
            where, field.name
        ):
            raise ExeatError(f"acts have no {field.name}", "filter them by time, agent or kind")
    clauses = of_time("time", where) + _of_agent(where)
    if scope.roots is None and scope.project is not None:
        clauses.append(Clause("(project = ? OR project IS NULL)", (scope.project,)))
    else:
        clauses += _of_scope(scope)
    if wanted := [Clause("act = ?", (_text(kind),)) for kind in kinds]:
        clauses.append(some(wanted[:MAX_VALUES]))
    return every(clauses)


def of_time(column: str, where: Filter) -> list[Clause]:
    return [
        Clause(f"{column} {sign} {round(min(max(seconds, 0), _LATEST) * 10**6)}")
        for sign, seconds in ((">=", where.since), ("<", where.until))
        if seconds is not None
    ]


def _of_scope(scope: Scope) -> list[Clause]:
    """The same test as `Scope.covers`."""
    clauses = [] if scope.project is None else [Clause("project = ?", (_text(scope.project),))]
    if scope.roots is not None:
        below = "(issuer = ? AND instr(agent || '/', ?) = 1)"
        roots = (
            Clause(below, (issuer, f"{root}/")) if root else Clause("issuer = ?", (issuer,))
            for issuer, root in sorted(scope.roots)
        )
        clauses.append(some(roots))
    return clauses


def _of_agent(where: Filter) -> list[Clause]:
    path = "'//' || agent || '//'"  # doubled, so that a pattern can name either end
    patterns = (
        ("//" if agent.startswith("/") else "/")
        + agent.strip("/")
        + ("/" if where.descendants else "//")
        for agent in where.agent
    )
    clauses = [Clause(f"instr({path}, ?) > 0", (pattern,)) for pattern in patterns]
    return [some(clauses)] if clauses else []


def _among(where: Filter, *names: str) -> list[Clause]:
    return [
        Clause(f"{name} IN ({','.join('?' * len(values))})", values)
        for name in names
        if (values := tuple(getattr(where, name)))
    ]


def _of_host(text: str) -> Clause:
    host, colon, port = text.strip().lower().rpartition(":")
    bare_address = ":" in host and not host.endswith("]")
    if not (colon and port.isascii() and port.isdigit() and len(port) < 6) or bare_address:
        host, port = text.strip().lower(), ""
    host = host.strip("[]").removesuffix(".")
    if "/" in host:
        raise ExeatError(f"{text!r} is not a host", "write it like api.github.com or *.github.com")
    clause = Clause("r.host = ?", (host,))
    if host.startswith("*."):
        clause = Clause(f"substr(r.host, length(r.host) - {len(host) - 2}) = ?", (host[1:],))
    return every([clause, Clause(f"r.port = {int(port)}")]) if port else clause


def _check(where: Filter) -> None:
    for field in fields(where):
        value = getattr(where, field.name)
        if isinstance(value, float) and value != value:
            raise ExeatError(f"{field.name} is not a time")
        if isinstance(value, str):
            raise TypeError(f"Filter.{field.name} takes a tuple")
        if isinstance(value, tuple | list):
            if len(value) > MAX_VALUES:
                raise ExeatError(f"{field.name} takes at most {MAX_VALUES} values")
            for each in value:
                if _text(each) != each:
                    raise ExeatError(f"the {field.name} {each!a} is not UTF-8")
    for decision in where.decision:
        if decision not in _DECISIONS:
            raise ExeatError(f"{decision!r} is not a decision", "use allow or deny")


def _text(text: str) -> str:
    """As the journal writes a name that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def _joined(word: str, clauses: list[Clause], empty: str) -> Clause:
    sql = word.join(clause.sql for clause in clauses) or empty
    return Clause(f"({sql})", tuple(value for clause in clauses for value in clause.values))
