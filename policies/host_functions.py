"""Rego built-ins that OPA leaves out of Wasm, for the host to supply.

`Undefined` stands for OPA's own answer to a bad argument. Any other exception fails the decision:
a form that is not supported here must never quietly switch a deny rule off.
"""

import json
import re
import time
from collections.abc import Callable
from datetime import UTC, datetime, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

READS_THE_CLOCK = "time.now_ns"

_VERB = re.compile(r"%([-+0 ]*)([0-9]{0,3})(\.[0-9]{1,2})?(.?)", re.DOTALL)
_RFC_3339 = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d+))?(Z|[+-]\d\d:\d\d)", re.ASCII)
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


class Undefined(Exception):
    pass


def _sprintf(template: str, values: list[Any]) -> str:
    remaining = iter(values)

    def fill(match: re.Match[str]) -> str:
        flags, width, precision, verb = match.groups("")
        if verb == "%":
            return "%"
        for value in remaining:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            if verb in ("v", "s"):
                return f"%{flags}{width}{precision}s" % text
            if verb == "q":
                return json.dumps(text, ensure_ascii=False)
            if verb and verb in {int: "dxXo", float: "feE"}.get(type(value), ""):
                return str(match[0] % value)
            raise ValueError(f"{match[0]} can't format {text}; use %v")
        return f"%!{verb}(MISSING)"

    return _VERB.sub(fill, template)


def _moment(argument: int | list[Any]) -> datetime:
    """`ns`, or `[ns, zone]`."""
    nanoseconds, name = argument[:2] if isinstance(argument, list) else (argument, "")
    zone: tzinfo | None = None if name == "Local" else ZoneInfo(name) if name else UTC
    return datetime.fromtimestamp(nanoseconds // 10**9, zone)


def _parse_rfc3339_ns(text: str) -> int:
    match = _RFC_3339.fullmatch(text)
    if not match:
        raise Undefined
    try:
        seconds = int(datetime.fromisoformat(match[1] + match[3]).timestamp())
    except ValueError:
        raise Undefined from None
    return seconds * 10**9 + int((match[2] or "").ljust(9, "0")[:9])


HOST_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sprintf": _sprintf,
    READS_THE_CLOCK: time.time_ns,
    "time.date": lambda moment: list(_moment(moment).timetuple()[:3]),
    "time.clock": lambda moment: list(_moment(moment).timetuple()[3:6]),
    "time.weekday": lambda moment: _WEEKDAYS[_moment(moment).weekday()],
    "time.parse_rfc3339_ns": _parse_rfc3339_ns,
}
