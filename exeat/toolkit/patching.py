"""Changing agents' `allow` lists in the text of a configuration, and in nothing else of it."""

import copy
import difflib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import yaml

from exeat.config import document
from exeat.toolkit.writing import flow, item_lines
from policies.errors import ExeatError


class Edit(NamedTuple):
    rules: list[dict[str, Any]]
    replace: bool


@dataclass(slots=True)
class _Span:
    """Where a value is written. It ends with its last character, before any comment."""

    start: int
    end: int
    style: str  # scalar, alias, flow or block
    parts: list["_Span"] = field(default_factory=list)  # items, or keys and values in turn
    text: str = ""

    def entry(self, key: str) -> "tuple[_Span, _Span] | None":
        pairs = zip(self.parts[::2], self.parts[1::2], strict=False)
        return next((pair for pair in pairs if pair[0].text == key), None)


def written_rules(data: bytes) -> dict[str, list[Any]]:
    """Each agent's `allow` as the file has it, before inheritance and capabilities."""
    agents = document.read(data)[0].value.get("agents") or {}
    return {name: _listed(agent.get("allow")) for name, agent in agents.items()}


def patched(data: bytes, edits: Mapping[str, Edit]) -> bytes:
    """Raises `ExeatError` unless the result reads as the old file with just these edits."""
    for agent, edit in edits.items():
        expected = copy.deepcopy(document.read(data)[0].value)
        old = written_rules(data)[agent]
        rules = edit.rules if edit.replace else old + edit.rules
        # A new mapping, since an alias may share the old one with another agent.
        expected["agents"][agent] = expected["agents"][agent] | {"allow": _as_text(rules)}
        try:
            text = _edited(data.decode(errors="surrogateescape"), agent, edit, rules)
            data = text.encode(errors="surrogateescape")
            root, problems = document.read(data)
            if problems or root.value != expected:
                raise ValueError(agent)
        except (ValueError, yaml.YAMLError, document.Unreadable):
            raise ExeatError(
                f"can't change the rules of {agent} alone: the file shares them through an anchor, "
                "or is not UTF-8",
                f"{'put in their place' if edit.replace else 'add'} by hand: {flow(edit.rules)}",
            ) from None
    return data


def unified_diff(old: bytes | None, new: bytes, name: bytes) -> bytes:
    """For `git apply` and `patch -p1`. With no `old`, it creates the file."""
    name += b"\t" * (b" " in name)
    names = b"/dev/null" if old is None else b"a/" + name, b"b/" + name
    before, after = (re.findall(rb"[^\n]*\n|[^\n]+", each) for each in (old or b"", new))
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
        for line in difflib.diff_bytes(difflib.unified_diff, before, after, *names)
    )


def _edited(text: str, agent: str, edit: Edit, rules: list[Any]) -> str:
    """`rules` is the whole new list, for where the old one can't simply be added to."""
    newline = "\r\n" if "\r\n" in text else "\n"

    def with_lines(start: int, end: int, instead: str, lines: list[str]) -> str:
        stop = end + len(re.split(r"[\r\n]", text[end:], maxsplit=1)[0])
        added = "".join(newline + line for line in lines)
        return text[:start] + instead + text[end:stop] + added + text[stop:]

    def items(listed: list[Any], indent: str) -> list[str]:
        return [line for rule in listed for line in item_lines(rule, indent)]

    def column(at: int) -> str:
        return " " * (at - text.rfind("\n", 0, at) - 1)

    holder = _spans(text)
    for name in ("agents", agent):
        if not (found := holder.entry(name)):
            raise ValueError(name)
        holder = found[1]
    key, value = holder.entry("allow") or (None, None)

    if not (key and value):
        if holder.style == "block":
            indent = column(holder.parts[0].start)
            lines = [f"{indent}allow:", *items(rules, indent + "  ")]
            return with_lines(holder.end, holder.end, "", lines)
        at = text.index("{", holder.start, holder.end) + 1
        return f"{text[:at]}allow: {flow(rules)}{', ' * bool(holder.parts)}{text[at:]}"
    if not edit.replace and value.text == "[" and value.parts:
        last = value.parts[-1]
        if value.style == "flow":
            joint = f",{newline}{column(value.parts[0].start)}"
            added = "".join(joint + flow(rule) for rule in edit.rules)
            return text[: last.end] + added + text[last.end :]
        indent = re.findall(r"(?m)^( *)-", text[: last.start])[-1]
        return with_lines(last.end, last.end, "", items(edit.rules, indent))
    if holder.style == "flow":
        return f"{text[: key.end]}: {flow(rules)}{text[value.end :]}"
    # A comment beside `allow:` stays. Those among the old rules go with them.
    start, end, instead = key.end, value.end, ":"
    if first_line := re.match(r"\s*:\s*?( #[^\r\n]*)?(?=\r?\n)", text[key.end : value.start]):
        start, instead = key.end + first_line.end(), ""
        end += len(re.split(r"[\r\n]", text[end:], maxsplit=1)[0])
    return with_lines(start, end, instead, items(rules, column(key.start) + "  "))


def _spans(text: str) -> _Span:
    # The same length, so that positions hold. A byte that is not UTF-8 can only be in a comment.
    readable = re.sub("[\udc80-\udcff]", "?", text).replace("\u00a0", " ")
    events = yaml.parse(readable, Loader=yaml.SafeLoader)
    spans = [_span(event, events) for event in events if isinstance(event, yaml.NodeEvent)]
    return max(spans, key=lambda span: len(span.parts))  # any other document is empty


def _span(event: Any, events: Iterator[Any]) -> _Span:
    start, end = event.start_mark.index, event.end_mark.index
    if isinstance(event, yaml.ScalarEvent):
        return _Span(start, end, "scalar", text=event.value)
    if isinstance(event, yaml.AliasEvent):
        return _Span(start, end, "alias")
    opening = "[" if isinstance(event, yaml.SequenceStartEvent) else "{"
    span = _Span(start, end, "flow" if event.flow_style else "block", text=opening)
    while not isinstance(event := next(events), yaml.CollectionEndEvent):
        span.parts.append(_span(event, events))
    closing: Any = event
    span.end = closing.end_mark.index if span.style == "flow" else span.parts[-1].end
    return span


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _as_text(value: Any) -> Any:
    """As `document.read` returns it, which leaves every scalar text."""
    if isinstance(value, dict):
        return {key: _as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_text(item) for item in value]
    return flow(value) if isinstance(value, bool) else value
