"""The parts of a rule that read what a request means, where reads and writes share one URL."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator

from policies.model import LOWER_CASE, ONE_OR_MANY, Model
from policies.paths import path_pattern
from policies.patterns import check_pattern


def _repository(text: str) -> str:
    if ":" in text:
        raise ValueError("a repository is its path on the host, like acme/app, and not a URL")
    return path_pattern("/" + text.strip("/").removesuffix(".git"))[1:]


def _ref(text: str) -> str:
    if not text.startswith("refs/"):
        raise ValueError(f"{text!r} must be a full ref, like refs/heads/{text}")
    return check_pattern(text)


def _name(text: str) -> str:
    if not re.fullmatch(r"[^\s,]+", text):
        raise ValueError(f"{text!r} is not one name; write a list like [search, read_*]")
    return check_pattern(text)


Names = Annotated[tuple[Annotated[str, AfterValidator(_name)], ...], ONE_OR_MANY]
Action = Annotated[Literal["create", "update", "delete"], LOWER_CASE]
Operation = Annotated[Literal["query", "mutation", "subscription"], LOWER_CASE]


class GitRule(Model):
    """git over HTTPS. An allow rule grants fetch, and push to the refs in `push`.

    A deny or ask rule with `push` covers those refs, and one without covers the repositories whole.
    """

    repos: Annotated[tuple[Annotated[str, AfterValidator(_repository)], ...], ONE_OR_MANY]
    push: Annotated[tuple[Annotated[str, AfterValidator(_ref)], ...], ONE_OR_MANY] = ()
    actions: Annotated[tuple[Action, ...] | None, ONE_OR_MANY] = None
    """What a push may do to those refs. Omitted: anything."""


class GraphqlRule(Model):
    operations: Annotated[tuple[Operation, ...], ONE_OR_MANY]
    fields: Annotated[Names | None, ONE_OR_MANY] = None
    """At the root of an operation. Omitted: any."""


class JsonRpcRule(Model):
    methods: Names


class McpRule(Model):
    """An allow rule also grants the messages that any session needs, such as `tools/list`."""

    tools: Names = ()
    methods: Names = ()
    """Other than `tools/call`, such as `resources/*`."""
