"""Totals of requests, by any of their columns and by spans of time."""

from collections.abc import Sequence

from broker.audit import CONTEXT, rfc3339
from broker.search.conditions import Clause
from broker.search.schema import Session
from broker.search.terms import MAX_GROUPS, MEASURES, Row
from policies.errors import ExeatError
from policies.units import parse_duration

SPANS = {"minute": 60, "hour": 3600, "day": 86400, "week": 604800}
_OF_REQUEST = {
    **{name: f"r.{name}" for name in ("host", "port", "method", "path", "protocol", "address")},
    **{name: f"r.{name}" for name in ("code", "status", "outcome")},
    "decision": "CASE WHEN r.outcome = 'refused' THEN 'deny' ELSE 'allow' END",
    "secret": "r.secrets",
}
KEYS = (*CONTEXT, *_OF_REQUEST, *SPANS)
_MONDAY = 3 * 86400 * 10**6  # 1970 began on a Thursday


def key_names(by: Sequence[str]) -> list[str]:
    """The columns that these keys give: a span, such as `day` or `5m`, gives `time`."""
    names = ["time" if _span(key) else key for key in by]
    if len(set(names)) < len(names):
        raise ExeatError("a key is given twice", "group by each once, and by one span of time")
    return names


def totals(
    db: Session, where: Clause, by: Sequence[str], sort: str | None, limit: int | None
) -> list[Row]:
    """Summed by context first, so that the many rows are sorted by a number and not by names."""
    names = key_names(by)
    if sort not in (None, *MEASURES):
        raise ExeatError(f"totals can't be sorted by {sort!r}", f"use {', '.join(MEASURES)}")
    inner = {name: _column(key) for name, key in zip(names, by, strict=True) if key not in CONTEXT}
    outer = [f"c.{n}" if n in CONTEXT else "s.value" if n == "secret" else f"g.{n}" for n in names]
    source, joined = "g", ""
    if len(inner) < len(names):
        inner = {"context": "r.context", **inner}
        source, joined = "g CROSS JOIN search_contexts c", "WHERE c.seq = g.context"
    if "secret" in names:
        source += " CROSS JOIN json_each(g.secret) s"
    first = ["g.time"] if "time" in names and not sort else []
    order = [*first, f"total(g.{sort or 'bytes_sent'}) DESC", "total(g.requests) DESC"]
    order += [f"{column} NULLS FIRST" for column in outer]
    refused = "CASE WHEN r.outcome = 'refused' THEN {} ELSE {} END"
    rows = db.run(
        f"WITH g AS (SELECT {''.join(f'{sql} AS {name}, ' for name, sql in inner.items())}"
        f" total(r.count) AS requests, total({refused.format(0, 1)}) AS allowed,"
        f" total({refused.format('r.count', 0)}) AS denied,"
        " total(coalesce(r.sent, 0)) AS bytes_sent,"
        " total(coalesce(r.received, 0)) AS bytes_received,"
        " min(r.time) AS earliest, max(r.time) AS latest"
        f" FROM search_requests r WHERE {where.sql} {_grouping(len(inner))})"
        f" SELECT {''.join(f'{column}, ' for column in outer)}"
        f" {', '.join(f'total(g.{name})' for name in MEASURES)}, min(g.earliest), max(g.latest)"
        f" FROM {source} {joined} {_grouping(len(outer))} ORDER BY {', '.join(order)}"
        f" LIMIT {min(MAX_GROUPS + 1, MAX_GROUPS + 1 if limit is None else max(0, limit))}",
        where.values,
    )
    if len(rows) > MAX_GROUPS:
        raise ExeatError(f"there are over {MAX_GROUPS:,} groups", "give a limit, or fewer keys")
    return [_total(names, row) for row in rows]


def _total(names: list[str], values: Sequence[int | None]) -> Row:
    row: Row = dict(zip(names, values, strict=False))
    row |= {name: int(n or 0) for name, n in zip(MEASURES, values[len(names) :], strict=False)}
    row["first"], row["last"] = (None if each is None else rfc3339(each) for each in values[-2:])
    if "time" in row:
        row["time"] = rfc3339(row["time"])
    return row


def _grouping(keys: int) -> str:
    return f"GROUP BY {', '.join(str(n + 1) for n in range(keys))}" if keys else ""


def _column(key: str) -> str:
    if not (span := _span(key) * 10**6):
        return _OF_REQUEST[key]
    shift = 0 if span % (SPANS["week"] * 10**6) else _MONDAY
    return f"(r.time + {shift}) / {span} * {span} - {shift}"


def _span(key: str) -> int:
    """In seconds, or 0 for a key that is not a span."""
    if key in KEYS:
        return SPANS.get(key, 0)
    try:
        return parse_duration(key)
    except ValueError:
        hint = f"use {', '.join(KEYS)}, or a span such as 15m"
        raise ExeatError(f"requests can't be grouped by {key!r}", hint) from None
