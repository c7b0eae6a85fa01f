"""Times as people type them. One that names no zone is in UTC, as the log's own times are."""

import re
import time
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, tzinfo

from policies.errors import ExeatError
from policies.units import parse_duration

type Moment = str | float | date | timedelta

_HINT = "write it like 7d, yesterday, monday, 2026-03-01, '1 March 14:30' or '09:00 Europe/Paris'"
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_ZONE = re.compile(r"(?:^|\s)(local|utc|gmt|[a-z_]+(?:/[a-z_+-][\w+-]*)+)$", re.I)
_CLOCK = re.compile(r"(?:^|[\st])(\d\d?)(?::(\d\d)(?::(\d\d))?\s*([ap]m)?|\s*([ap]m))$")
_DAY = timedelta(days=1)


def span(
    since: Moment | None, until: Moment | None, now: float | None = None
) -> tuple[float | None, float | None]:
    """In seconds since 1970. An `until` that names a day or a month takes in all of it."""
    now = time.time() if now is None else now
    start = None if since is None else _seconds(since, now, end=False)
    end = None if until is None else _seconds(until, now, end=True)
    if start is not None and end is not None and start > end:
        raise ExeatError(f"{in_utc(start)} is after {in_utc(end)}", "swap --since and --until")
    return start, end


def in_utc(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _seconds(moment: Moment, now: float, end: bool) -> float:
    with suppress(ValueError, OverflowError, OSError):
        match moment:
            case datetime():
                seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
            case timedelta():
                seconds = now - moment.total_seconds()
            case int() | float():
                seconds = moment
            case _:
                seconds = _parse(" ".join(str(moment)[:100].split()), now, end)
        if seconds < 2**37:
            return max(0, seconds)
    raise ExeatError(f"{moment!r} is not a time", _HINT)


def _parse(text: str, now: float, end: bool) -> float:
    words = text.lower()
    if words == "now":
        return now
    if re.fullmatch(r"@\d+(\.\d+)?|\d{10}(\.\d+)?", words):
        return float(words.lstrip("@"))
    if not words.isdigit():  # which could be days, seconds or a year
        with suppress(ValueError):
            ago = re.sub(r"^(last|past|an?) (?=[a-z])", "1", words.removesuffix(" ago"))
            return now - parse_duration(re.sub(r"^(last |past |-)", "", ago))

    zone: tzinfo | None = UTC
    if named := _ZONE.search(text):
        zone, text = _zone(named[1]), text[: named.start()]
    with suppress(ValueError):
        if ":" in text:
            exact = datetime.fromisoformat(re.sub(r" (?=[+-]\d|Z$)", "", text.upper()))
            return exact.replace(tzinfo=exact.tzinfo or zone).timestamp()

    words, clock = text.lower().replace(" at ", " "), None
    words = re.sub(r"\bnoon$", "12pm", re.sub(r"\bmidnight$", "12am", words))
    if found := _CLOCK.search(words):
        words, clock = words[: found.start()], _clock(*found.groups())
    first, after = _days(words, datetime.fromtimestamp(now, zone).date(), bool(clock))
    day = after if end and not clock else first
    return datetime(day.year, day.month, day.day, *(clock or (0, 0, 0)), tzinfo=zone).timestamp()


def _zone(name: str) -> tzinfo | None:
    """None is this machine's."""
    if "/" not in name:
        return None if name.lower() == "local" else UTC
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

    try:
        return ZoneInfo(name)
    except ZoneInfoNotFoundError:
        hint = "write it like Europe/Paris, UTC or local, or as in 2026-03-01T14:30+01:00"
        raise ExeatError(f"this machine knows no time zone {name!r}", hint) from None


def _clock(*parts: str | None) -> tuple[int, int, int]:
    hour, minute, second = (int(part or 0) for part in parts[:3])
    if half := parts[3] or parts[4]:
        if not 1 <= hour <= 12:
            raise ValueError
        hour = hour % 12 + (12 if half == "pm" else 0)
    return hour, minute, second


def _days(words: str, today: date, has_clock: bool) -> tuple[date, date]:
    """The first day that `words` name, and the day after the last."""
    words = re.sub(r"(?<=\d)(st|nd|rd|th)\b|,", " ", words).strip()
    if words == "this week":
        return (monday := today - _DAY * today.weekday()), monday + 7 * _DAY
    if words in ("this month", "last month"):
        within = today if words == "this month" else today.replace(day=1) - _DAY
        words = f"{within:%Y-%m}"
    if words == "today" or (has_clock and not words):
        day = today
    elif words == "yesterday":
        day = today - _DAY
    elif weekday := _place(words.removeprefix("last "), _WEEKDAYS):
        back = (today.isoweekday() - weekday) % 7
        day = today - _DAY * (back or (7 if words.startswith("last ") else 0))
    else:
        year, month, number = _calendar(words)
        day = date(year or today.year, month, number or 1)
        if not year and day > today:  # a log holds only the past
            day = day.replace(year=day.year - 1)
        if not number:
            return day, (day + 31 * _DAY).replace(day=1)
    return day, day + _DAY


def _calendar(words: str) -> tuple[int, int, int]:
    """Year, month and day; 0 for one that is left out. 01/03/2026 has two readings, so none."""
    if digits := re.fullmatch(r"(\d{4})[-/.]([01]?\d)(?:[-/.](0?[1-9]|[1-3]\d))?", words):
        return int(digits[1]), int(digits[2]), int(digits[3] or 0)
    parts = re.findall(r"[a-z]+|\d+|[^\s./-]", words)
    [name] = [part for part in parts if not part.isdigit()]
    [year] = [int(part) for part in parts if part.isdigit() and len(part) > 2] or [0]
    [day] = [int(part) for part in parts if part.isdigit() and len(part) <= 2] or [0]
    return year, _place(name, _MONTHS), day


def _place(word: str, names: tuple[str, ...]) -> int:
    """From 1, or 0. Three letters are enough."""
    return next(
        (n for n, name in enumerate(names, 1) if len(word) > 2 and name.startswith(word)), 0
    )
