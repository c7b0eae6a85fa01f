"""From the bytes of a YAML file to plain data that remembers its lines.

Every scalar stays text, and the model decides what it means. So an agent may be called `no`, and
`1:30` is never quietly ninety: YAML 1.1's guesses are not made at all.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import yaml

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 32
MAX_VALUES = 500_000  # counted with aliases expanded, which is what stops an alias bomb

_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_CURLY_QUOTES = tuple("\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb")
_DASHES = ("\u2013", "\u2014", "\u2212", "\u2022")
# These end a line for YAML but not for an editor, or reorder what an editor shows. Either way a
# rule could hide from the person who reviews the file.
_HIDDEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ufffe\uffff]")

Location = tuple[str | int, ...]


class Problem(NamedTuple):
    line: int
    key: str
    text: str


class Unreadable(Exception):
    """The file can't be read beyond this problem."""

    def __init__(self, line: int, text: str) -> None:
        self.problem = Problem(line, "", text)


@dataclass(slots=True)
class Node:
    value: Any
    line: int
    size: int = 1
    children: dict[str | int, tuple[int, "Node"]] = field(default_factory=dict)
    """For each key or index, the line that it is written on and its value."""

    def locate(self, steps: Sequence[str | int]) -> tuple[int, Location]:
        """The line and the keys of a place, skipping steps that the file does not spell out."""
        node, line, found = self, self.line, []
        for step in steps:
            if step in node.children:
                line, node = node.children[step]
                found.append(step)
        return line, tuple(found)


def read(data: bytes) -> tuple[Node, list[Problem]]:
    """The file's one document, and the problems that did not stop the reading."""
    text = _decode(data)
    builder = _Builder(yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    try:
        return builder.document(), builder.problems
    except yaml.MarkedYAMLError as error:
        raise _syntax(error, text.split("\n")) from None


def key_path(location: Location) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in location)
    return "".join(steps).removeprefix(".")


def _decode(data: bytes) -> str:
    # JSON is YAML, and both tell UTF-8, -16 and -32 apart by the first four bytes. A byte of some
    # other encoding does no harm in a comment, and `_scalar` reports one anywhere else.
    text = data.decode(json.detect_encoding(data), errors="replace").lstrip("\ufeff")
    text = re.sub(r"\r+\n", "\n", text) if "\n" in text else text.replace("\r", "\n")
    text = text.replace("\u00a0", " ")  # as copied from a web page, and as it looks
    if hidden := _HIDDEN.search(text):
        raise Unreadable(
            text.count("\n", 0, hidden.start()) + 1,
            f"this line holds the invisible character U+{ord(hidden[0]):04X}; "
            "delete it, and save the file as plain UTF-8 text",
        )
    return text


class _Builder:
    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, Node] = {}
        self.problems: list[Problem] = []

    def document(self) -> Node:
        root = Node(None, 1)
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, ())
                if root.value is None:
                    root = node
                elif node.value is not None:
                    raise Unreadable(node.line, "a second document starts here; remove the ---")
        return root

    def _node(self, event: Any, at: Location) -> Node:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            # An anchor is known only once it is complete, so no value can contain itself.
            if event.anchor not in self._anchors:
                raise Unreadable(line, f"this alias has no anchor before it; {_QUOTE_STARS}")
            return self._anchors[event.anchor]
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise Unreadable(line, "YAML tags are not read; remove the word that starts with !")
        if len(at) > MAX_DEPTH:
            raise Unreadable(line, f"values are nested more than {MAX_DEPTH} deep")
        if isinstance(event, yaml.ScalarEvent):
            node = self._scalar(event, line, at)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = self._sequence(line, at)
        else:
            node = self._mapping(line, at)
        node.size += sum(child.size for _, child in node.children.values())
        if node.size > MAX_VALUES:
            raise Unreadable(line, f"with its aliases expanded this is over {MAX_VALUES:,} values")
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _scalar(self, event: yaml.ScalarEvent, line: int, at: Location) -> Node:
        text = event.value
        if not (text.isascii() and text.isprintable()) and (fault := _mistyped(text)):
            self.problems.append(Problem(line, key_path(at), fault))
        # A long text counts for more, or aliases of one could still take minutes to check.
        return Node(
            None if text in _NULLS and event.implicit[0] else text, line, 1 + len(text) // 64
        )

    def _sequence(self, line: int, at: Location) -> Node:
        node = Node([], line)
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            item = self._node(event, (*at, len(node.value)))
            node.children[len(node.value)] = (event.start_mark.line + 1, item)
            node.value.append(item.value)
        return node

    def _mapping(self, line: int, at: Location) -> Node:
        own: dict[str | int, tuple[int, Node]] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key_line = event.start_mark.line + 1
            if not isinstance(event, yaml.ScalarEvent):
                raise Unreadable(key_line, "a key must be a plain word; {{ }} is not filled in")
            self._scalar(event, key_line, at)
            key = event.value
            value = self._node(next(self._events), (*at, key))
            if key in own:
                text = f"this key is already on line {own[key][0]}; merge the two"
                self.problems.append(Problem(key_line, key_path((*at, key)), text))
            else:
                own[key] = (key_line, value)
        children = self._merged(*own.pop("<<")) | own if "<<" in own else own
        return Node({key: child.value for key, (_, child) in children.items()}, line, 1, children)

    def _merged(self, line: int, source: Node) -> dict[str | int, tuple[int, Node]]:
        """What `<<` brings in. Of several mappings, the first wins."""
        many = isinstance(source.value, list)
        merged: dict[str | int, tuple[int, Node]] = {}
        for node in reversed([item for _, item in source.children.values()] if many else [source]):
            if not isinstance(node.value, dict):
                raise Unreadable(line, "<< takes an alias of a mapping, or a list of them")
            merged |= node.children
        return merged


def _mistyped(text: str) -> str | None:
    if "\ufffd" in text:
        return "this is not valid UTF-8; save the file as UTF-8"
    if text.startswith(_CURLY_QUOTES) or text.endswith(_CURLY_QUOTES):
        return 'these are curly quotes, which YAML keeps as text; retype them as "'
    if text.startswith(_DASHES):
        return "this starts with a long dash or a bullet; retype it as -"
    if hidden := next((char for char in text if not char.isprintable() and char != "\n"), None):
        return f"this holds the invisible character U+{ord(hidden):04X}; retype it"
    return None


_QUOTE_STARS = 'a value that starts with * needs quotes, as in "*.example.com"'
_CAUSES = (
    (r"^ *(- +)*-?\t", "YAML does not indent with tabs; use spaces"),
    (r"^(<{7}|={7}|>{7})", "this is a merge conflict's marker; finish the merge"),
    (r"^\s*```", "this is a Markdown fence; delete the line"),
    (r"(^|[\s\[{,])\*(?!\w)", _QUOTE_STARS),
    (f"[{''.join(_CURLY_QUOTES)}]", 'curly quotes are not quotes to YAML; retype them as "'),
    (f"^ *[{''.join(_DASHES)}]", "this starts with a long dash or a bullet; retype it as -"),
    (r"\[[0-9a-fA-F:.]*:[0-9a-fA-F:.]*\]", 'an IPv6 host needs quotes, as in "[::1]:8080"'),
    (r"\[[^\]]*/[^\],]*[{?]", "inside [ ], a value that holds { or ? needs quotes"),
    (r"^\s*(- )?[\w-]+:[^\s/]", "a key's colon needs a space after it"),
)


def _syntax(error: yaml.MarkedYAMLError, lines: list[str]) -> Unreadable:
    """The parser's own message quotes the line, which may hold a secret, and names no cause."""
    marks = [mark for mark in (error.problem_mark, error.context_mark) if mark]
    numbers = [min(mark.line, len(lines) - 1) for mark in marks] or [0]
    for number in (*numbers, max(numbers[0] - 1, 0)):
        for pattern, cause in _CAUSES:
            if re.search(pattern, lines[number][:1000].partition("#")[0]):
                return Unreadable(number + 1, cause)
    context = error.context or ""
    if "flow" in context or "quoted" in context:
        closer = "]" if "sequence" in context else "}" if "mapping" in context else "quote"
        fix = f"look for a missing {closer}, a missing comma or a stray \\"
        return Unreadable(numbers[-1] + 1, f"this is not valid YAML ({error.problem}); {fix}")
    number = numbers[-1] if "simple key" in context else numbers[0]
    fix = "check the indentation, and that each key ends in a colon and a space"
    return Unreadable(number + 1, f"this is not valid YAML ({error.problem}); {fix}")
