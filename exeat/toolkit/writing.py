"""Rules as YAML for a person to review. Whatever a text holds, it is read back as that text."""

import json
import re
from collections.abc import Mapping
from typing import Any

from policies.grants import Rule

WIDTH = 100

_PLAIN = re.compile(r"[A-Za-z_/][\w/.@%+*-]*(:[0-9]+)?", re.ASCII)
_KEYWORDS = re.compile(r"(?i)null|true|false|yes|no|on|off|y|n")


def plain_data(rule: Rule) -> dict[str, Any]:
    return rule.model_dump(mode="json", exclude_defaults=True)


def flow(value: Any) -> str:
    """On one line."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(flow, value)) + "]"
    if isinstance(value, str) and _PLAIN.fullmatch(value) and not _KEYWORDS.fullmatch(value):
        return value
    return json.dumps(value)


def item_lines(rule: Any, indent: str) -> list[str]:
    """One item of a block sequence, spread over lines only where it is long."""
    if len(line := f"{indent}- {flow(rule)}") <= WIDTH or not isinstance(rule, Mapping):
        return [line]
    lines: list[str] = []
    for key, value in rule.items():
        start = f"{indent}{' ' if lines else '-'} {key}:"
        if len(line := f"{start} {flow(value)}") > WIDTH and isinstance(value, list):
            lines += [start, *(f"{indent}    - {flow(item)}" for item in value)]
        else:
            lines.append(line)
    return lines
