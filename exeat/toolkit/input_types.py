"""What each part of `input` can hold, from its JSON Schema."""

import json
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from exeat.spelling import suggest
from policies.reads import INPUT_SCHEMA

# Of fields whose values are open-ended, but always spelt in one way.
_SPELLINGS = {
    "input.request.method": (r"[A-Z_-]*", "a method is in upper case"),
    "input.request.host": (
        r"[a-z0-9_.-]*[a-z0-9_-]|[0-9a-f]*:[0-9a-f]*:[0-9a-f:]*",
        "a host is in lower case, with no scheme, port, wildcard or final dot",
    ),
    "input.request.path": (r"(?s)(/.*)?", "a path starts with a slash"),
    "input.agent.trust": (r"(un)?verified", "the values are verified and unverified"),
}


@cache
def _schema() -> dict[str, Any]:
    return dict(json.loads(INPUT_SCHEMA.read_bytes()))


@dataclass(frozen=True, slots=True)
class Part:
    """A place in `input`."""

    name: str
    schema: dict[str, Any]

    @staticmethod
    def whole() -> "Part":
        return Part("input", _schema())

    @property
    def fields(self) -> list[str]:
        return list(self.schema.get("properties", ()))

    def below(self, key: str | None) -> "Part | None":
        """A field by name, or with no name any item of a list."""
        if key is None:
            name, schema = f"{self.name}[_]", self.schema.get("items")
        else:
            name, schema = f"{self.name}.{key}", self.schema.get("properties", {}).get(key)
        if schema and "$ref" in schema:
            schema = _schema()["definitions"][schema["$ref"].rpartition("/")[2]]
        return Part(name, schema) if schema else None

    def objection(self, value: str) -> str | None:
        """Why this part never equals `value`."""
        if "enum" in self.schema and value not in self.schema["enum"]:
            return suggest(value, map(str, self.schema["enum"]), "values")
        pattern, rule = _SPELLINGS.get(self.name, ("(?s).*", ""))
        return None if re.fullmatch(pattern, value) else rule
