"""Sizes and durations as people write them."""

import re
from decimal import Decimal

MAX_SIZE = 2**62  # fits a signed 64-bit column, with room to add
MAX_DURATION = 3650 * 86400

_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1}
for _power, _letter in enumerate("kmgtp", start=1):
    _BYTES |= dict.fromkeys((_letter, f"{_letter}b"), 1000**_power)
    _BYTES |= dict.fromkeys((f"{_letter}i", f"{_letter}ib"), 1024**_power)

_SECONDS = {
    name: seconds
    for seconds, names in (
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
        (604800, "w week weeks"),
    )
    for name in names.split()
}
_AMOUNT = r"([0-9]{1,20}(?:\.[0-9]{1,9})?)\s*([a-z]*)\s*"


def parse_size(value: object) -> int:
    """`500MB`, `50 mb`, `1.5GiB` or a number of bytes. MB is 10^6 and MiB is 2^20."""
    match = re.fullmatch(_AMOUNT, str(value).strip().lower())
    if not match or match[2] not in _BYTES:
        raise ValueError(f"{value!r} is not a size; write it like 500MB or 1.5GiB, with no comma")
    size = int(Decimal(match[1]) * _BYTES[match[2]])
    if size > MAX_SIZE:
        raise ValueError(f"{value!r} is above the largest size, {format_size(MAX_SIZE)}")
    return size


def parse_duration(value: object) -> int:
    """`8h`, `90 minutes`, `1h30m` or a number of seconds."""
    text = str(value).strip().lower()
    text += "s" if text.isdigit() else ""
    parts = re.findall(_AMOUNT, text)
    if (
        len(text) > 40
        or not parts
        or re.sub(_AMOUNT, "", text)
        or any(unit not in _SECONDS for _, unit in parts)
    ):
        raise ValueError(f"{value!r} is not a duration; write it like 8h, 30m or 1h30m")
    seconds = int(sum(Decimal(amount) * _SECONDS[unit] for amount, unit in parts))
    if not 1 <= seconds <= MAX_DURATION:
        raise ValueError(f"{value!r} must be between a second and ten years")
    return seconds


def format_size(size: int) -> str:
    for unit in ("PB", "TB", "GB", "MB", "kB"):
        if size >= _BYTES[unit.lower()]:
            return f"{size / _BYTES[unit.lower()]:.1f}".removesuffix(".0") + f" {unit}"
    return f"{size} B"


def format_duration(seconds: int) -> str:
    parts = []
    for unit in "dhms":
        amount, seconds = divmod(seconds, _SECONDS[unit])
        if amount:
            parts.append(f"{amount}{unit}")
    return "".join(parts) or "0s"
