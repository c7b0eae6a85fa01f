"""Writing to a terminal. Text that an agent chose must not move the cursor or reorder a line."""

import os
import sys
from typing import Literal, TextIO

from policies.errors import ExeatError

Style = Literal["bold", "dim", "red", "green", "yellow", "cyan"]
_SGR: dict[Style, int] = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}


def printable(text: str) -> str:
    """Control, bidi and other invisible characters, line ends included, become escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def paint(text: str, style: Style, stream: TextIO | None = None) -> str:
    """Colour for a terminal; plain for a pipe, or under NO_COLOR."""
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    if plain or not (stream or sys.stdout).isatty():
        return text
    return f"\x1b[{_SGR[style]}m{text}\x1b[0m"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def note(text: str) -> None:
    """One line about exeat's own work, on standard error, apart from any command's output."""
    print(f"exeat: {printable(text)}", file=sys.stderr, flush=True)


def report(error: ExeatError) -> None:
    """The cause, and under it the fix."""
    text = f"{error.reason}\n  fix: {error.hint}" if error.hint else error.reason
    lines = "\n".join(map(printable, text.split("\n")))
    print(paint("exeat:", "red", sys.stderr), lines, file=sys.stderr, flush=True)
