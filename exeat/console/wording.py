"""How values read on a page. Each function returns plain text, which the template escapes."""

import re
import time
from datetime import UTC, datetime

from markupsafe import Markup
from pydantic import ValidationError

from broker.search.terms import LinkSeen
from exeat.rights import written
from exeat.terminal import printable
from policies.grants import AllowRule
from policies.units import format_duration

# Letters and marks that draw nothing, though Python calls them printable.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\U000e0100-\U000e01ef]"
)
_LAST = datetime(9999, 1, 1, tzinfo=UTC).timestamp()

FINDINGS = {
    "placeholder_misuse": "Placeholder sent to the wrong host",
    "foreign_credential": "Somebody else's key",
    "secret_echoed": "Secret echoed, and scrubbed",
    "refusal_burst": "Burst of refusals",
    "new_host": "First-seen host",
    "large_upload": "Unusually large upload",
}


def visible(value: object) -> object:
    """Every value passes through this, so that no text can hide a part or reorder a line."""
    if value is None:
        return ""
    if isinstance(value, Markup | int | float):
        return value
    text = printable(str(value))
    return text if text.isascii() else _BLANK.sub(lambda found: ascii(found[0])[1:-1], text)


def seconds_of(moment: str | float) -> float:
    """A sandbox's host gives its own times, and no number of its may break everybody's page."""
    if isinstance(moment, str):
        return datetime.fromisoformat(moment).timestamp()
    return min(moment, _LAST) if moment > 0 else 0


def stamp(moment: str | float) -> str:
    return f"{datetime.fromtimestamp(seconds_of(moment), UTC):%Y-%m-%d %H:%M:%S}"


def brief(moment: str | float) -> str:
    """As short as leaves no doubt."""
    then, now = datetime.fromtimestamp(seconds_of(moment), UTC), datetime.now(UTC)
    if then.year != now.year:
        return stamp(moment)
    return f"{then:%H:%M:%S}" if then.date() == now.date() else f"{then:%b %d, %H:%M:%S}"


def remaining(moment: float) -> str:
    left = max(0, round(seconds_of(moment) - time.time()))
    return format_duration(left - left % (3600 if left > 86400 else 60 if left > 600 else 1))


def number(amount: float) -> str:
    return f"{amount:,}"


def percent(part: float, whole: float) -> str:
    share = 100 * part / whole if whole else 0
    return "<0.1%" if 0 < share < 0.1 else f"{share:.1f}".removesuffix(".0") + "%"


def rule_of(link: LinkSeen) -> object:
    """A rule as the configuration writes it; as it was recorded, if it is no rule of today's."""
    try:
        return written(AllowRule.model_validate(link.rule))
    except ValidationError:
        return link.rule
