"""What lint reports. Each id has a test, and an entry in `docs/policy-guide.md`."""

import json
import re
from collections.abc import Iterable
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

from exeat.toolkit.places import Place

_IGNORE = re.compile(r"#\s*exeat-lint:\s*ignore\s+([a-z-]+(?:\s*,\s*[a-z-]+)*)")


class Check(StrEnum):
    UNKNOWN_FIELD = "unknown-field"
    WRONG_TYPE = "wrong-type"
    IMPOSSIBLE_VALUE = "impossible-value"
    GLOB_MATCH = "glob-match"
    UNREACHABLE_RULE = "unreachable-rule"
    BEYOND_PARENT = "beyond-parent"
    SHADOWED_RULE = "shadowed-rule"
    IDLE_ASK = "idle-ask"
    DEFEATED_RESTRICTION = "defeated-restriction"
    UNUSABLE_SECRET = "unusable-secret"
    PUBLIC_SUFFIX = "public-suffix"
    OPEN_HOST = "open-host"


class Finding(NamedTuple):
    place: Place
    check: Check
    message: str
    fix: str


def unsilenced(findings: Iterable[Finding]) -> list[Finding]:
    """In file order, less those that a comment on their line, or just above it, ignores."""

    @cache
    def lines_of(file: Path) -> list[str]:
        data = file.read_bytes()
        return re.split(r"\r*\n|\r", data.decode(json.detect_encoding(data), errors="replace"))

    def is_silenced(finding: Finding) -> bool:
        *above, own = lines_of(finding.place.file)[: finding.place.line]
        while above and above[-1].lstrip().startswith("#"):
            own += "\n" + above.pop()
        return any(finding.check in re.split(r"[\s,]+", ids) for ids in _IGNORE.findall(own))

    return [finding for finding in sorted(set(findings)) if not is_silenced(finding)]
