"""A parent's request for a sub-agent. An agent wrote it, so its size and cost are bounded."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from exeat.capabilities import catalogue
from exeat.config import Config, document
from policies.errors import Code, ExeatError, Refusal
from policies.grants import Grant
from policies.units import parse_duration

MAX_BYTES = 64 * 1024
MAX_CLAIMS = 2000  # pairs of a method and a path, or of a repository and a ref
MAX_COMPARISONS = 2_000_000  # of a grant's parts with those of the sub-agents above it


@dataclass(frozen=True, slots=True)
class Order:
    name: str
    keys: Mapping[str, Any]
    """The grant, as in `exeat.yaml`. With none, `name` is a configured child."""
    ttl: int | None = None

    @classmethod
    def read(cls, fields: object) -> Self:
        """From `name`, `ttl` and the grant's keys, which may also be nested under `grant`."""
        if not isinstance(fields, dict) or not isinstance(fields.get("name"), str):
            raise malformed("a sub-agent needs a name", 'as in {"name": "helper", "allow": [...]}')
        keys = dict(fields)
        nested = keys.pop("grant", {})
        if not isinstance(nested, dict) or nested.keys() & keys.keys():
            raise malformed("grant must be an object whose keys are not repeated beside it")
        keys |= nested
        # A template that left one blank would otherwise lift a limit.
        if blank := [key for key, value in keys.items() if value is None]:
            raise malformed(f"{blank[0][:80]} is empty", "fill it in or remove it")
        try:
            ttl = parse_duration(keys.pop("ttl")) if "ttl" in keys else None
        except ValueError as error:
            raise malformed(f"ttl: {error}") from None
        return cls(keys.pop("name"), keys, ttl)

    @classmethod
    def from_options(
        cls, name: str, file: str | None, options: Collection[tuple[str, list[str]]]
    ) -> Self:
        """From the text of a grant's file, and flags that add to its lists."""
        texts = [file or "", *(text for _, values in options for text in values)]
        if sum(map(len, texts)) > MAX_BYTES:
            raise too_large()
        keys = {} if file is None else _mapping(file, "--grant")
        for option, values in options:
            for text in values:
                value = _mapping(text, f"--{option}") if text.lstrip().startswith("{") else text
                if option == "ttl":
                    keys["ttl"] = value
                elif option == "budget":
                    keys["budget"] = value if isinstance(value, dict) else {"bytes": value}
                else:
                    named = option == "allow" and text in catalogue.names()
                    key = "capabilities" if named else option
                    written = keys.get(key) or []
                    keys[key] = [*(written if isinstance(written, list) else [written]), value]
        return cls.read(keys | {"name": name})

    def grant(self, config: Config, parent: Grant) -> Grant:
        try:
            return config.grant_from(self.keys, parent)
        except ExeatError as error:
            raise malformed(error.reason, error.hint) from None


def claimed(grant: Grant, parent: Grant) -> Grant:
    """The grant less the rules that it inherits, which are bounded as they were before."""
    inherits = grant.allow[: len(parent.allow)] == parent.allow
    rules = grant.allow[len(parent.allow) :] if inherits else grant.allow
    pairs = (
        (rule.git.repos, rule.git.push) if rule.git else (rule.methods, rule.paths)
        for rule in rules
    )
    if sum(len(one or "*") * len(other or "*") for one, other in pairs) > MAX_CLAIMS:
        reason = f"a grant may name {MAX_CLAIMS} pairs of method and path, or of repository and ref"
        raise malformed(reason, "use patterns")
    return grant.model_copy(update={"allow": rules})


def check_cost(grant: Grant, above: Iterable[Grant]) -> None:
    """Grants are compared part by part, on the loop that serves every request."""
    if _parts(grant) * sum(map(_parts, above)) > MAX_COMPARISONS:
        reason = "this grant and those of the sub-agents above it are too large to compare"
        raise malformed(reason, "use patterns, or allow: inherit")


def _parts(grant: Grant) -> int:
    texts = ((rule, rule.model_dump_json(exclude_defaults=True)) for rule in grant.allow)
    return sum(len(r.methods or "*") * (1 + text.count(",") + text.count("/")) for r, text in texts)


def malformed(reason: str, hint: str = "") -> Refusal:
    return Refusal(Code.MALFORMED_REQUEST, reason, hint or "http://exeat.internal/ has an example")


def too_large() -> Refusal:
    return malformed(f"a grant may take {MAX_BYTES} bytes", "use patterns, or allow: inherit")


def _mapping(text: str, source: str) -> dict[str, Any]:
    try:
        root, problems = document.read(os.fsencode(text))
    except document.Unreadable as error:
        raise malformed(f"{source}: {error.problem.text}") from None
    if problems:
        raise malformed(f"{source}: {problems[0].text}")
    if not isinstance(root.value, dict):
        raise malformed(f"{source} is not keys and values", "write it as an agent in exeat.yaml")
    return root.value
