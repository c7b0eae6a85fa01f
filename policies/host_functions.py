"""Rego built-ins that OPA leaves out of Wasm, for the host to supply.

`Undefined` stands for OPA's own answer to a bad argument. Any other exception fails the decision:
a form that is not supported here must never quietly switch a deny rule off.
"""

import calendar
import json
import re
import time
from collections.abc import Callable
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta, tzinfo
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

from policies.go_time import SECOND, WEEKDAYS, format_time, parse_duration, parse_time

MAX_VALUES = 1000
READS_THE_CLOCK = "time.now_ns"
NOW: ContextVar[int] = ContextVar("now")
"""In nanoseconds. As in OPA, the clock stands still for the length of a decision."""

_VERB = re.compile(r"%([-+0 ]*)([0-9]{0,3})(\.[0-9]{1,2})?(.?)", re.DOTALL)
_GO_TYPES = {int: "int", float: "float64"}

type Time = int | list[Any]
"""`ns`, `[ns, zone]` or `[ns, zone, layout]`."""


class Undefined(Exception):
    pass


def _sprintf(template: str, values: list[Any]) -> str:
    if len(values) > MAX_VALUES:  # each may be padded to 999 characters
        raise ValueError(f"it takes {MAX_VALUES:,} values at most")
    remaining = iter(values)

    def fill(match: re.Match[str]) -> str:
        flags, width, precision, verb = match.groups("")
        if verb == "%":
            return "%"
        if not verb or verb not in "vsqdxXofeEt":
            raise ValueError(f"{match[0]} is not supported here; use %v")
        for value in remaining:
            number = type(value) in _GO_TYPES
            if verb in {int: "dxXo", float: "feE"}.get(type(value), ""):
                return str(match[0] % value)
            if verb == "v" or (verb == "s" and not number):
                return f"%{flags}{width}{precision}s" % _plain(value)
            if verb == "q" and not number:
                return f"%{flags}{width}s" % json.dumps(_plain(value), ensure_ascii=False)
            if verb in "qxX":
                raise ValueError(f"{match[0]} can't format {_plain(value)} here; use %v")
            return f"%!{verb}({_typed(value)})"
        return f"%!{verb}(MISSING)"

    text = _VERB.sub(fill, template)
    extra = ", ".join(map(_typed, remaining))
    return f"{text}%!(EXTRA {extra})" if extra else text


def _plain(value: Any) -> str:
    if isinstance(value, float):  # Go's %g: the fewest digits, with an exponent from a million up
        exact = Decimal(repr(value)).normalize()
        if -4 <= exact.adjusted() < 6:
            return f"{exact:f}"
        return f"{value:.{len(exact.as_tuple().digits) - 1}e}"
    return (
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)
    )


def _typed(value: Any) -> str:
    return f"{_GO_TYPES.get(type(value), 'string')}={_plain(value)}"


def _parts(argument: Time) -> tuple[int, tzinfo | None, str]:
    nanoseconds, name, layout = [*(argument if isinstance(argument, list) else [argument]), "", ""][
        :3
    ]
    zone = None if name == "Local" else ZoneInfo(name) if name else UTC
    return _defined(int(nanoseconds)), zone, layout


def _moment(argument: Time) -> datetime:
    nanoseconds, zone, _ = _parts(argument)
    return _at(nanoseconds // SECOND, zone)


def _at(seconds: int, zone: tzinfo | None) -> datetime:
    return datetime.fromtimestamp(seconds, UTC).astimezone(zone)


def _defined(nanoseconds: int | None) -> int:
    if nanoseconds is None or not -(2**63) <= nanoseconds < 2**63:
        raise Undefined
    return nanoseconds


def _format(argument: Time) -> str:
    nanoseconds, _, layout = _parts(argument)
    return format_time(_moment(argument), nanoseconds % SECOND, layout)


def _add_date(nanoseconds: int, years: int, months: int, days: int) -> int:
    """Overflow carries, so a month after 31 January is in March."""
    start = _at(_defined(nanoseconds) // SECOND, UTC)
    year, month = divmod((start.year + years) * 12 + start.month - 1 + months, 12)
    try:
        end = start.replace(year, month + 1, 1) + timedelta(start.day - 1 + days)
    except (ValueError, OverflowError):
        raise Undefined from None
    return _defined(int(end.timestamp()) * SECOND + nanoseconds % SECOND)


def _diff(one: Time, other: Time) -> list[int]:
    """Years down to seconds, by the first one's clock. A borrowed month is the earlier time's."""
    zone = _parts(one)[1]
    early, late = (_at(ns // SECOND, zone) for ns in sorted((_parts(one)[0], _parts(other)[0])))
    spans = [b - a for a, b in zip(early.timetuple()[:6], late.timetuple()[:6], strict=True)]
    sizes = (0, 12, calendar.monthrange(early.year, early.month)[1], 24, 60, 60)
    for place in range(5, 0, -1):
        if spans[place] < 0:
            spans[place] += sizes[place]
            spans[place - 1] -= 1
    return spans


HOST_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sprintf": _sprintf,
    READS_THE_CLOCK: lambda: NOW.get(time.time_ns()),
    "time.add_date": _add_date,
    "time.clock": lambda moment: list(_moment(moment).timetuple()[3:6]),
    "time.date": lambda moment: list(_moment(moment).timetuple()[:3]),
    "time.diff": _diff,
    "time.format": _format,
    "time.parse_duration_ns": lambda text: _defined(parse_duration(text)),
    "time.parse_ns": lambda layout, text: _defined(parse_time(layout, text)),
    "time.parse_rfc3339_ns": lambda text: _defined(parse_time("RFC3339", text)),
    "time.weekday": lambda moment: WEEKDAYS[_moment(moment).weekday()],
}
