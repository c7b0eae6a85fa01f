"""Times as Go reads and writes them, since Rego's `time.*` functions are Go's.

A layout shows how one particular moment would be written: Mon Jan 2 15:04:05 MST 2006.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime
from fractions import Fraction

SECOND = 10**9
WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")

_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_NAMED = {
    "ANSIC": "Mon Jan _2 15:04:05 2006",
    "UnixDate": "Mon Jan _2 15:04:05 MST 2006",
    "RubyDate": "Mon Jan 02 15:04:05 -0700 2006",
    "RFC822": "02 Jan 06 15:04 MST",
    "RFC822Z": "02 Jan 06 15:04 -0700",
    "RFC850": "Monday, 02-Jan-06 15:04:05 MST",
    "RFC1123": "Mon, 02 Jan 2006 15:04:05 MST",
    "RFC1123Z": "Mon, 02 Jan 2006 15:04:05 -0700",
    "RFC3339": "2006-01-02T15:04:05Z07:00",
    "RFC3339Nano": "2006-01-02T15:04:05.999999999Z07:00",
}
_FIELD = re.compile(
    r"(January|Monday|(?:Jan|Mon)(?![a-z])|MST|2006|002|__2|0[1-6]|15|_2(?!006)|[1-5]|PM|pm"
    r"|[-Z]07(?:0000|:00:00|:?00)?|[.,](?:0+|9+)(?![0-9]))"
)
_NUMBERS = {"1": "month", "2": "day", "3": "hour", "15": "hour", "4": "minute", "5": "second"}
_UNITS = {"ns": 1, "us": 10**3, "\xb5s": 10**3, "\u03bcs": 10**3, "ms": 10**6, "s": SECOND}
_UNITS |= {"m": 60 * SECOND, "h": 3600 * SECOND, "d": 86400 * SECOND}
_UNITS |= {"w": 7 * _UNITS["d"], "y": 365 * _UNITS["d"]}
_SPAN = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNITS)})"


def format_time(moment: datetime, nanoseconds: int, layout: str) -> str:
    layout = _NAMED.get(layout or "RFC3339Nano", layout)
    return _FIELD.sub(lambda field: _written(field[0], moment, nanoseconds), layout)


def parse_time(layout: str, text: str) -> int | None:
    """Nanoseconds since 1970, or None if `text` does not fit."""
    parts = _FIELD.split(_NAMED.get(layout, layout))
    fields, pattern = parts[1::2], ""
    for place, part in enumerate(parts):
        if place % 2 == 0:
            pattern += " +".join(map(re.escape, re.split(" +", part)))
            continue
        # Seconds may have a fraction even where the layout shows none.
        loose = part in ("5", "05") and not any(field[0] in ".," for field in fields)
        pattern += f"({_expected(part)}{'(?:[.,][0-9]++)?' if loose else ''})"
    if match := re.fullmatch(pattern, text, re.ASCII):
        with suppress(ValueError):
            return _assembled(dict(zip(fields, match.groups(), strict=True)))
    return None


def parse_duration(text: str) -> int | None:
    if not re.fullmatch(rf"[-+]?(?:0|(?:{_SPAN})+)", text):
        return None
    total = sum(int(Fraction(number) * _UNITS[unit]) for number, unit in re.findall(_SPAN, text))
    return -total if text[0] == "-" else total


def _written(field: str, moment: datetime, nanoseconds: int) -> str:
    if field[0] in ".,":
        fraction = field[0] + f"{nanoseconds:09}"[: len(field) - 1]
        return fraction if field[1] == "0" else fraction.rstrip("0").rstrip(".,")
    if field[0] in "-Z":
        offset = moment.strftime("%z").ljust(7, "0")
        if field[0] == "Z" and not moment.utcoffset():
            return "Z"
        pairs = re.findall("[0-9]{2}", offset)[: len(re.findall("[0-9]{2}", field))]
        return offset[0] + (":" if ":" in field else "").join(pairs)
    if (plain := field.lstrip("0_")) in _NUMBERS:
        number = getattr(moment, _NUMBERS[plain]) if len(field) < 3 else moment.timetuple().tm_yday
        number = (number % 12 or 12) if plain == "3" else number
        return str(number).rjust(len(field), " " if field[0] == "_" else "0")
    month, weekday = _MONTHS[moment.month - 1], WEEKDAYS[moment.weekday()]
    half = "PM" if moment.hour >= 12 else "AM"
    words = {"January": month, "Jan": month[:3], "Monday": weekday, "Mon": weekday[:3]}
    words |= {"2006": f"{moment.year:04}", "06": f"{moment.year % 100:02}"}
    return (words | {"PM": half, "pm": half.lower(), "MST": moment.tzname() or ""})[field]


def _expected(field: str) -> str:
    if field in ("002", "__2"):
        raise ValueError("a layout with the day of the year can't be parsed here")
    if field[0] in ".,":
        return f"[.,][0-9]{{{len(field) - 1}}}" if field[1] == "0" else "(?:[.,][0-9]++)?"
    if field[0] in "-Z":
        return ("Z|" if field[0] == "Z" else "") + "[-+]" + re.sub("[0-9]", "[0-9]", field[1:])
    if field.startswith(("Jan", "Mon")):
        names = _MONTHS if field[0] == "J" else WEEKDAYS
        return f"(?i:{'|'.join(name[:3] if len(field) == 3 else name for name in names)})"
    others = {"2006": "[0-9]{4}", "_2": " ?[0-9]{1,2}+", "PM": "[AP]M", "pm": "[ap]m"}
    others["MST"] = "[A-Z]{3,4}T|[A-Z]{3}"  # Go too takes a name that it doesn't know for UTC
    return others.get(field, "[0-9]{2}" if field[0] == "0" else "[0-9]{1,2}+")


def _assembled(found: dict[str, str]) -> int:
    values, fraction, offset = {"year": 1, "month": 1, "day": 1, "hour": 0}, "", 0
    for field, text in found.items():
        plain = field.lstrip("0_")
        if field[0] in ".,":
            fraction = text[1:]
        elif field[0] in "-Z" and text != "Z":
            hours, minutes, seconds, *_ = (*map(int, re.findall("[0-9]{2}", text)), 0, 0)
            if hours > 24 or max(minutes, seconds) > 60:
                raise ValueError
            offset = (hours * 3600 + minutes * 60 + seconds) * (-1 if text[0] == "-" else 1)
        elif plain in _NUMBERS:
            whole, *rest = re.split("[.,]", text)
            if plain == "3" and int(whole) > 12:
                raise ValueError
            values[_NUMBERS[plain]], fraction = int(whole), rest[0] if rest else fraction
        elif field.startswith("Jan"):
            values["month"] = [name[:3] for name in _MONTHS].index(text[:3].title()) + 1
        elif field in ("2006", "06"):
            values["year"] = int(text) + (0 if field == "2006" else 1900 if text >= "69" else 2000)
    half = (found.get("PM") or found.get("pm") or "").upper()
    if half == "PM" and values["hour"] < 12:
        values["hour"] += 12
    elif half == "AM" and values["hour"] == 12:
        values["hour"] = 0
    seconds = int(datetime(**values, tzinfo=UTC).timestamp()) - offset
    return seconds * SECOND + int(fraction.ljust(9, "0")[:9])
