"""Totals over time, laid out as bars. Every length is a percentage of the plot."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from broker.scope import Scope
from broker.search.log import Log
from broker.search.terms import MAX_PAGE, Filter, Row
from exeat.console.wording import seconds_of
from policies.units import format_duration

MAX_BARS = 72
MAX_LABELS = 6

_MINUTE, _HOUR, _DAY = 60_000, 3_600_000, 86_400_000
_STEPS = (
    *(10, 25, 50, 100, 250, 500, 1000, 2000, 5000, 15_000, 30_000),
    *(n * _MINUTE for n in (1, 2, 5, 15, 30)),
    *(n * _HOUR for n in (1, 3, 6, 12)),
    *(n * _DAY for n in (1, 2, 5, 10, 30, 90, 360, 36_000)),
)
_TOPS = (2, 4, 6, 10, 12, 16, 20, 30, 40, 50, 60, 80, 100)
_MEASURES = ("allowed", "denied", "bytes_sent", "bytes_received")


@dataclass(frozen=True, slots=True)
class Bucket:
    since: str
    until: str
    label: str  # under the axis; most have none
    totals: dict[str, int]


@dataclass(frozen=True, slots=True)
class Series:
    step: str
    buckets: list[Bucket]

    def total(self, measure: str) -> int:
        return sum(bucket.totals[measure] for bucket in self.buckets)

    def top(self, measures: Iterable[str]) -> int:
        """The axis's end: a round number with a whole half, above the tallest stack."""
        tallest = max(sum(bucket.totals[name] for name in measures) for bucket in self.buckets)
        power: int = 10 ** max(0, len(str(tallest)) - 2)
        return next(n * power for n in _TOPS if n * power >= tallest)


def series(log: Log, scope: Scope, where: Filter) -> Series | None:
    """None if nothing matches. With no `since`, it runs from the first request to the last."""
    if not (first := _edge(log, scope, where, newest=False)):
        return None
    start, end = where.since, min(where.until or math.inf, time.time() + _DAY / 1000)
    if start is None:
        start, end = first, (_edge(log, scope, where, newest=True) or first) + 0.001
    elif where.until is None:
        end = time.time()
    begin = math.floor(start * 1000)
    finish = max(begin + 1, math.ceil(end * 1000))
    step = next((each for each in _STEPS if finish - begin <= each * MAX_BARS), _STEPS[-1])
    step, rows = _totals(log, scope, replace(where, since=start, until=end), step)

    moments = range(begin // step * step, finish, step)
    found = {moment: dict.fromkeys(_MEASURES, 0) for moment in moments}
    for row in rows:
        if totals := found.get(math.floor(seconds_of(row["time"]) * 1000 + 0.0005) // step * step):
            for name in _MEASURES:
                totals[name] += row[name] or 0
    label = _labeller(step, len(moments))
    buckets = [Bucket(_iso(at), _iso(at + step), label(at), found[at]) for at in moments]
    return Series(f"{step} ms" if step < 1000 else format_duration(step // 1000), buckets)


def _edge(log: Log, scope: Scope, where: Filter, *, newest: bool) -> float | None:
    rows = log.page(scope, where, limit=1, newest_first=newest).rows
    return seconds_of(rows[0]["time"]) if rows else None


def _totals(log: Log, scope: Scope, where: Filter, step: int) -> tuple[int, list[Row]]:
    """The log totals by whole seconds. For less, few enough requests are counted here."""
    if step < 1000 and not (page := log.page(scope, where, limit=MAX_PAGE)).cursor:
        for row in page.rows:
            refused = row["decision"] == "deny"
            row.update(allowed=int(not refused), denied=row["count"] if refused else 0)
        return step, page.rows
    step = max(step, 1000)
    return step, log.totals(scope, where, [f"{step // 1000}s"])


def _labeller(step: int, bars: int) -> Callable[[int], str]:
    fits = (each for each in _STEPS if each % step == 0 and each * MAX_LABELS >= step * bars)
    every = next(fits, step)
    forms = ((_DAY * 30, "%b %Y"), (_DAY, "%b %d"), (_MINUTE, "%H:%M"), (1000, "%H:%M:%S"))

    def label(moment: int) -> str:
        when = datetime.fromtimestamp(moment / 1000, UTC)
        if moment % every:
            return ""
        form = next((form for least, form in forms if every >= least), None)
        if form and every < _DAY and moment % _DAY == 0:
            form = "%b %d"
        return when.strftime(form) if form else f"{when:%H:%M:%S}.{moment % 1000 // 10:02}"

    return label


def _iso(moment: int) -> str:
    when = datetime.fromtimestamp(moment // 1000, UTC)
    return f"{when:%Y-%m-%d %H:%M:%S}" + (f".{moment % 1000:03}" if moment % 1000 else "")
