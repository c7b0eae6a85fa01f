"""The caps that a grant may put on what its holder spends, and on how fast."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BeforeValidator, model_validator

from policies.model import LOWER_CASE, Model, Size
from policies.units import format_duration, format_size, parse_duration, parse_size

COMPUTE_METERS = ("cpu_seconds", "memory_hours", "cost")
METERS = ("bytes", "bytes_sent", "requests", *COMPUTE_METERS)
"""What is counted. Each is also the key of its cap."""

SCALE = 10**6  # the ledger keeps whole numbers, so it counts a compute meter in millionths

PACED_BY = {"bytes": "bandwidth", "requests": "rate"}
"""The key that limits how fast a meter may run."""

WARN_AT = 80  # per cent of a cap


class Pace(NamedTuple):
    """A token bucket that holds `amount`, and fills from empty in `seconds`."""

    amount: int
    seconds: int

    @property
    def per_second(self) -> float:
        return self.amount / self.seconds

    @property
    def period(self) -> str:
        return re.sub(r"^1(?=[a-z]$)", "", format_duration(self.seconds))


def parse_count(value: object) -> int:
    """`5000`, `5k` or `1.5M`."""
    text = str(value).strip().lower()
    match = re.fullmatch(r"([0-9]{1,18}|[0-9]{1,9}(?:\.[0-9]{1,3})?[km])\s*(req|requests?)?", text)
    if not match:
        raise ValueError(f"{value!r} is not a count; write it like 5000 or 5k, with no comma")
    return parse_size(match[1])


def _parse_pace(value: object, parse_amount: Callable[[object], int], like: str) -> Pace:
    try:
        amount, period = map(str.strip, re.split(r"/|\bper\b", str(value).lower()))
        seconds = parse_duration(period if period[0].isdigit() else f"1{period}")
        pace = Pace(parse_amount(amount), seconds)
    except (ValueError, IndexError):
        raise ValueError(f"{value!r} is not an amount for a time; write it like {like}") from None
    if not pace.amount:
        raise ValueError(f"{value!r} lets nothing pass; write it like {like}")
    return pace


def _spelling(value: object, parse_amount: Callable[[object], int], like: str) -> str:
    pace = _parse_pace(value, parse_amount, like)
    return f"{pace.amount}/{pace.period}"


def parse_quantity(value: object) -> float:
    """`600` or `0.25`."""
    text = str(value).strip()
    if not re.fullmatch(r"[0-9]{0,12}\.?[0-9]{1,20}(e-[0-9]{1,2})?", text) or float(text) > 10**12:
        raise ValueError(f"{value!r} is not a number; write it like 600 or 0.25, with no unit")
    return float(text)


Quantity = Annotated[float, BeforeValidator(parse_quantity)]
Window = Annotated[Literal["hour", "day", "month", "total"], LOWER_CASE]
Count = Annotated[int, BeforeValidator(parse_count)]
Rate = Annotated[
    str, BeforeValidator(partial(_spelling, parse_amount=parse_count, like="10/s or 600/min"))
]
Bandwidth = Annotated[
    str, BeforeValidator(partial(_spelling, parse_amount=parse_size, like="5MB/s"))
]


class Budget(Model):
    """Caps for each UTC calendar window, and limits on speed."""

    bytes: Size | None = None
    """In both directions."""
    bytes_sent: Size | None = None
    requests: Count | None = None
    cpu_seconds: Quantity | None = None
    """A cap on the CPU time of its sandboxes, as in 600."""
    memory_hours: Quantity | None = None
    """A cap on its sandboxes' memory, in GB held for an hour, as in 2.5."""
    cost: Quantity | None = None
    """A cap on CPU and memory together, at the configuration's prices."""
    per: Window = "day"
    rate: Rate | None = None
    """Of requests. Those beyond it are refused."""
    bandwidth: Bandwidth | None = None
    """In both directions. Streams are slowed to it."""

    @model_validator(mode="after")
    def _caps_something(self) -> Self:
        if all(self.cap(meter) is None and not self.pace(meter) for meter in METERS):
            raise ValueError("a budget needs a cap, as in {bytes: 500MB}")
        return self

    def cap(self, meter: str) -> int | None:
        """As the ledger counts it."""
        cap: float | None = getattr(self, meter)
        return None if cap is None else as_counted(meter, cap)

    def pace(self, meter: str) -> Pace | None:
        text = getattr(self, PACED_BY[meter]) if meter in PACED_BY else None
        return _parse_pace(text, parse_size, "") if text else None


def caps_compute(budgets: Iterable[Budget | None]) -> bool:
    return any(each.cap(m) is not None for each in budgets if each for m in COMPUTE_METERS)


def as_counted(meter: str, amount: float) -> int:
    return round(amount * SCALE if meter in COMPUTE_METERS else amount)


def in_units(meter: str, counted: int) -> float:
    """As a budget is written."""
    return counted / SCALE if meter in COMPUTE_METERS else counted


def format_quantity(amount: float) -> str:
    return f"{amount:,.{2 if amount >= 1 else 6}f}".rstrip("0").removesuffix(".")


def format_amount(meter: str, amount: int) -> str:
    if meter in COMPUTE_METERS:
        unit = {"cpu_seconds": "CPU-seconds", "memory_hours": "GB-hours", "cost": "in cost"}[meter]
        return f"{format_quantity(amount / SCALE)} {unit}"
    if meter == "requests":
        return f"{amount:,} request{'' if amount == 1 else 's'}"
    return format_size(amount) + (" sent" if meter == "bytes_sent" else "")


def format_cap(meter: str, cap: int, per: str) -> str:
    return f"{format_amount(meter, cap)} {'in total' if per == 'total' else f'per {per}'}"


def format_pace(meter: str, pace: Pace) -> str:
    return f"{format_amount(meter, pace.amount)}/{pace.period}"
