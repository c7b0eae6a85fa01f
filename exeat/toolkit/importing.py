"""What the importers share: the rules so far, and each place where they differ from the source."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pydantic import ValidationError

from exeat.config.model import VERSION
from exeat.terminal import printable
from exeat.toolkit.writing import flow, item_lines, plain_data
from policies.errors import ExeatError
from policies.grants import MAX_RULES, AllowRule, DenyRule

type Effect = Literal["wider", "narrower", "left out", "not converted"]


class Inexpressible(Exception):
    """The argument says what exeat has no way to write."""


class Remark(NamedTuple):
    effect: Effect
    where: str
    text: str

    def __str__(self) -> str:
        return f"{self.effect}: {self.where[:200]}: {self.text[:400]}"


@dataclass(slots=True)
class Imported:
    allow: dict[AllowRule, None] = field(default_factory=dict)
    deny: dict[DenyRule, None] = field(default_factory=dict)
    remarks: dict[Remark, None] = field(default_factory=dict)

    def remark(self, effect: Effect, where: str, text: str) -> None:
        self.remarks[Remark(effect, where, text)] = None

    def configuration(self, agent: str) -> str:
        """A whole exeat.yaml, which opens with the remarks so that they reach its reviewer."""
        if max(len(self.allow), len(self.deny)) > MAX_RULES:
            reason = f"that makes more than {MAX_RULES} rules, the limit for one agent"
            raise ExeatError(reason, "split the list, or cover many names with .example.com")
        lines = [f"# {printable(str(remark))}" for remark in self.remarks]
        lines += [f"version: {VERSION}", "agents:", f"  {flow(agent)}:"]
        lines.append("    allow:" if self.allow else "    allow: []")
        lines += [line for rule in self.allow for line in item_lines(plain_data(rule), " " * 6)]
        lines += ["    deny:"] * bool(self.deny)
        lines += [line for rule in self.deny for line in item_lines(plain_data(rule), " " * 6)]
        return "\n".join(lines) + "\n"


def checked[R: (AllowRule, DenyRule)](kind: type[R], data: dict[str, Any]) -> R:
    try:
        rule = kind.model_validate({key: value for key, value in data.items() if value is not None})
    except ValidationError as error:
        raise Inexpressible(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
    if "\\u" in flow(plain_data(rule)):
        raise Inexpressible("a name holds a special character")
    return rule


def decoded(data: bytes) -> str:
    """UTF-8, -16 or -32, with or without a mark. Any other byte spoils only its own line."""
    return data.decode(json.detect_encoding(data), errors="replace").replace("\ufeff", "")
