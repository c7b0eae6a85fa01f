"""What deserves a look. The thresholds are stated in `docs/audit.md`."""

from collections import defaultdict, deque
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import islice, zip_longest
from typing import Any, Literal, NamedTuple

from broker.audit import rfc3339
from broker.scope import Scope
from broker.search.conditions import of_requests
from broker.search.schema import Session
from broker.search.terms import Filter, Finding, FindingKind
from policies.units import format_size

BURST, BURST_SECONDS = 20, 60
LEARNING_SECONDS = 3600
UPLOAD_BYTES, UPLOAD_TIMES = 1_000_000, 10
USUAL_OF, USUAL_NEEDS, USUAL_DAYS = 1000, 10, 30
MAX_IDS = 20
MAX_OF_A_KIND = 1000  # trees share them evenly, and each keeps its newest

_SECOND = 10**6
_LEFT = "r.outcome <> 'refused' AND r.host <> 'exeat.internal'"
_JOINED = "FROM search_requests r CROSS JOIN search_contexts c WHERE c.seq = r.context"
_MARKED: dict[FindingKind, str] = {
    "placeholder_misuse": "a placeholder was sent where its secret may not go, and was refused",
    "foreign_credential": "a key that the sidecar did not issue was sent, and was refused",
    "secret_echoed": "the reply held a real secret, which was kept from the agent",
}
_SEVERITY: dict[FindingKind, Literal["high", "medium", "low"]] = {
    "placeholder_misuse": "high",
    "foreign_credential": "high",
    "large_upload": "high",
    "secret_echoed": "medium",
    "refusal_burst": "medium",
    "new_host": "low",
}
KINDS = tuple(_SEVERITY)

type _Agent = tuple[str, str, str]  # issuer, project and path
type _Tree = tuple[str, str]  # issuer and root


class Past(NamedTuple):
    """Where each tree had been before a time, so that one who asks often need not read it again."""

    until: float
    trees: dict[_Agent, tuple[str, int, set[str]]]  # the first sandbox, the first time, and hosts


@dataclass(slots=True)
class _Case:
    kind: FindingKind
    agent: _Agent
    host: str
    summary: str
    first: int
    last: int = 0
    count: int = 0
    ids: list[str] = field(default_factory=list)

    def add(self, time: int, decision_id: str, count: int = 1) -> "_Case":
        self.last, self.count = time, self.count + count
        if len(self.ids) < MAX_IDS:
            self.ids.append(decision_id)
        return self


def findings(
    db: Session, scope: Scope, since: float | None, until: float | None, past: Past | None = None
) -> list[Finding]:
    """Newest first. What is usual is learnt from the scope's own requests, and no others."""
    window = Filter(since=since, until=until)
    start = round(max(0, min(since or 0, 2**38)) * _SECOND)
    found: dict[FindingKind, dict[_Tree, deque[_Case]]] = defaultdict(_by_tree)
    for cases in (
        _marked(db, scope, window),
        _bursts(db, scope, window),
        _new_hosts(db, scope, start, until, past or Past(0, {})),
        _uploads(db, scope, window),
    ):
        for case in cases:
            if case.first >= start:
                found[case.kind][_tree(case.agent)].append(case)
    kept = (case for trees in found.values() for case in _shared(trees))
    return [_finding(case) for case in sorted(kept, key=lambda case: -case.last)]


def past_of(db: Session, scope: Scope, until: float) -> Past:
    past = Past(until, {})
    deque(_first_visits(db, scope, Filter(until=until), past), maxlen=0)
    return past


def _tree(agent: _Agent) -> _Tree:
    return agent[0], agent[2].partition("/")[0]


def _by_tree[T]() -> dict[_Tree, deque[T]]:
    return defaultdict(lambda: deque(maxlen=MAX_OF_A_KIND))


def _shared[T](trees: dict[_Tree, deque[T]]) -> list[T]:
    """In turns, so that no agent or sidecar can hide another tree's findings behind its own."""
    turns = zip_longest(*map(reversed, trees.values()))
    return list(islice((each for turn in turns for each in turn if each), MAX_OF_A_KIND))[::-1]


def _finding(case: _Case) -> Finding:
    summary = case.summary
    if case.kind == "refusal_burst":
        seconds = max(1, round((case.last - case.first) / _SECOND))
        summary = f"{case.count:,} refusals in {seconds:,} s"
    return Finding(
        time=rfc3339(case.first),
        kind=case.kind,
        severity=_SEVERITY[case.kind],
        agent=case.agent[2],
        project=case.agent[1],
        host=case.host,
        count=case.count,
        summary=summary,
        last=rfc3339(case.last),
        decision_ids=case.ids,
    )


def _stream(db: Session, scope: Scope, window: Filter, columns: str, more: str) -> Iterator[Any]:
    sql, values = of_requests(scope, window)
    query = f"SELECT c.issuer, c.project, c.agent, r.time, r.id, {columns} {_JOINED}"
    return db.stream(f"{query} AND {sql} AND {more} ORDER BY +r.time, r.seq", values)


def _marked(db: Session, scope: Scope, window: Filter) -> Iterator[_Case]:
    """One for each kind, agent and host."""
    cases: dict[tuple[FindingKind, _Agent, str], _Case] = {}
    marked = f"(r.scrubbed = 1 OR r.code IN {tuple(_MARKED)})"
    for row in _stream(db, scope, window, "r.code, r.host, r.count", marked):
        agent, (time, decision_id, code, host, count) = row[:3], row[3:]
        kind: FindingKind = code if code in _MARKED else "secret_echoed"
        key = kind, agent, host
        if key not in cases:
            yield cases.setdefault(key, _Case(*key, _MARKED[kind], time))
            if len(cases) > len(_MARKED) * MAX_OF_A_KIND:
                del cases[next(iter(cases))]
        cases[key].add(time, decision_id, count)


def _bursts(db: Session, scope: Scope, window: Filter) -> Iterator[_Case]:
    """A burst lasts while the agent is refused at least once in each `BURST_SECONDS`."""
    recent: dict[_Agent, deque[tuple[int, str, str, int]]] = {}
    running: dict[_Agent, _Case] = {}
    # Many clients send a proxy's password only once they have been asked for it.
    refused = "r.outcome = 'refused' AND r.code <> 'proxy_auth_required'"
    for row in _stream(db, scope, window, "r.host, r.count", refused):
        agent, (time, decision_id, host, count) = row[:3], row[3:]
        horizon = time - BURST_SECONDS * _SECOND
        if (case := running.get(agent)) and case.last > horizon:
            case.add(time, decision_id, count)
            case.host = case.host if host in (case.host, "") else ""
            continue
        running.pop(agent, None)
        refusals = recent[agent] = recent.pop(agent, deque())  # so the stalest is first
        refusals.append(row[3:])
        while refusals[0][0] <= horizon:
            refusals.popleft()
        while recent[oldest := next(iter(recent))][-1][0] <= horizon:
            del recent[oldest]
        if sum(each[3] for each in refusals) >= BURST:
            hosts = {each[2] for each in refusals} - {""}
            only = hosts.pop() if len(hosts) == 1 else ""
            case = running[agent] = _Case("refusal_burst", agent, only, "", refusals[0][0])
            for time, decision_id, _, count in recent.pop(agent):
                case.add(time, decision_id, count)
            yield case


def _new_hosts(
    db: Session, scope: Scope, start: int, until: float | None, past: Past
) -> Iterator[_Case]:
    new: dict[_Tree, deque[tuple[_Agent, int, str, int]]] = _by_tree()
    window = Filter(since=past.until or None, until=until)
    for visit in _first_visits(db, scope, window, deepcopy(past)):
        if visit[3] >= start:
            new[_tree(visit[0])].append(visit)
    query = "SELECT id FROM search_requests WHERE time = ? AND +context = ? AND host = ?"
    for agent, context, host, time in _shared(new):
        summary = f"neither {_tree(agent)[1]} nor any agent below it had been there"
        case = _Case("new_host", agent, host, summary, time)
        yield case.add(time, db.run(query, (time, context, host))[0][0])


def _first_visits(
    db: Session, scope: Scope, window: Filter, past: Past
) -> Iterator[tuple[_Agent, int, str, int]]:
    """New to the agent's whole tree, so that a fresh sub-agent or task is no way round it.

    It adds them to `past`.
    """
    sql, values = of_requests(scope, window)
    for issuer, project, path, sandbox, context, host, time in db.stream(
        "SELECT c.issuer, c.project, c.agent, c.sandbox, g.* FROM"
        " (SELECT r.context, r.host, min(r.time) AS earliest FROM search_requests r"
        f" WHERE {sql} AND {_LEFT} GROUP BY r.context, r.host) g"
        " CROSS JOIN search_contexts c WHERE c.seq = g.context ORDER BY g.earliest",
        values,
    ):
        root = path.partition("/")[0]
        first_sandbox, began, hosts = past.trees.setdefault(
            (issuer, project, root), (sandbox, time, set())
        )
        if host in hosts:
            continue
        hosts.add(host)
        if sandbox != first_sandbox or time - began > LEARNING_SECONDS * _SECOND:
            yield (issuer, project, path), context, host, time


def _uploads(db: Session, scope: Scope, window: Filter) -> Iterator[_Case]:
    """An agent's tasks share its past. One with too little is set against its whole tree."""
    sql, values = of_requests(scope, window)
    large = f"SELECT DISTINCT c.agent {_JOINED} AND {sql} AND r.sent >= {UPLOAD_BYTES}"
    roots = {path.partition("/")[0] for (path,) in db.stream(large, values)}
    since = window.since and window.since - USUAL_DAYS * 86400
    for root in sorted(roots):
        past: dict[_Agent, deque[int]] = defaultdict(lambda: deque(maxlen=USUAL_OF))
        tree = replace(window, since=since, agent=(f"/{root}",))
        for issuer, project, path, time, decision_id, task, host, sent in _stream(
            db, scope, tree, "c.task, r.host, r.sent", f"{_LEFT} AND r.sent > 0"
        ):
            role = f"{path}/".replace(f"/{task}/", "/", 1) if task else f"{path}/"
            own, all_below = past[issuer, project, role], past[issuer, project, ""]
            earlier = own if len(own) >= USUAL_NEEDS else all_below
            if sent >= UPLOAD_BYTES and len(earlier) >= USUAL_NEEDS:
                usual = sorted(earlier)[len(earlier) * 99 // 100]
                if sent >= UPLOAD_TIMES * usual:
                    summary = f"sent {format_size(sent)}, where up to {format_size(usual)} is usual"
                    case = _Case("large_upload", (issuer, project, path), host, summary, time)
                    yield case.add(time, decision_id)
            own.append(sent)
            all_below.append(sent)
