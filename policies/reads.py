"""What a team's Rego can read, found from its text, so that no `opa` is needed.

It errs one way only: where the use of a value can't be followed, all of it counts as read.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

INPUT_SCHEMA = Path(__file__).with_name("input.schema.json")

_OPENING = re.compile(r"""#.*|"(?:\\.|[^"\\])*"|`[^`]*`|\$["`]|[{}]""")
_TEMPLATE_TEXT = {'"': re.compile(r'(?:\\.|[^"\\{])*'), "`": re.compile(r"(?:\\\{|[^`{])*")}
_STEPS = r"""(?:\.\w+|\["\w+"\])*"""
_IMPORT = re.compile(rf"\bimport\s+input\b({_STEPS})(?:\s+as\s+(\w+))?")


@dataclass(frozen=True, slots=True)
class Reads:
    fields: frozenset[str] = frozenset()
    """Of `input`, like `request.path`. Each stands for all below it, and `""` for the whole."""
    clock: bool = False

    def touches(self, field: str) -> bool:
        """Whether the Rego may read `field`, or any part of it."""
        return any(
            not read or f"{field}.".startswith(f"{read}.") or read.startswith(f"{field}.")
            for read in self.fields
        )


def input_fields(sources: Iterable[str]) -> frozenset[str]:
    """With no source to go by, that is the whole of `input`."""
    modules = [set(_fields(source)) for source in sources]
    return frozenset().union(*modules) if modules else frozenset([""])


def code_of(source: str) -> str:
    """`source` with its comments and the text of its strings blanked, and all else in its place."""
    code, at = list(source), 0
    nesting: list[str] = []  # for each open brace, the quote of the template that it interrupts

    def blank(start: int, end: int) -> None:
        code[start:end] = " " * (end - start)

    while token := _OPENING.search(source, at):
        text, at, quote = token[0], token.end(), ""
        if text == "{":
            nesting.append("")
        elif text == "}":
            quote = nesting.pop() if nesting else ""
        elif text[0] == "$":
            quote = text[1]
        else:
            blank(token.start(), at)
        if quote and (literal := _TEMPLATE_TEXT[quote].match(source, at)):
            blank(at, literal.end())
            at = literal.end() + 1
            if source[at - 1 : at] == "{":
                nesting.append(quote)
    return "".join(code)


def uses(name: str, code: str) -> Iterator[re.Match[str]]:
    """Where a variable is named, as against a field of that name."""
    return re.finditer(rf"(?<![\w.]){name}\b", code)


def _fields(source: str) -> Iterator[str]:
    code = code_of(source)
    roots: list[tuple[str, list[str]]] = [("input", [])]
    for keyword in uses("import", code):
        if imported := _IMPORT.match(source, keyword.start()):
            steps = re.findall(r"\w+", imported[1])
            roots.append((imported[2] or ["input", *steps][-1], steps))
            code = code[: imported.start()].ljust(imported.end()) + code[imported.end() :]
    for name, steps in roots:
        for use in uses(name, code):
            if further := re.compile(_STEPS).match(source, use.end()):
                yield ".".join(steps + re.findall(r"\w+", further[0]))
