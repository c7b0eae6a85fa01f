"""A real secret. Search for `reveal` to find every use of its value."""

import re
from typing import NoReturn

from policies.errors import Code, Refusal

MIN_SECRET = 8  # bytes; a shorter value turns up in innocent replies, and could be found by trial
MAX_SECRET = 8192  # most servers refuse a longer header


class Secret:
    """A value that is safe in a header and can be scrubbed. It never prints, pickles or copies."""

    __slots__ = ("_value", "name", "source", "version")

    def __init__(self, name: str, value: bytes, source: str = "", version: str = "") -> None:
        _check(value)
        self._value = value
        self.name = name
        self.source = source
        self.version = version

    def reveal(self) -> bytes:
        return self._value

    def __repr__(self) -> str:
        return f"<Secret {self.name}: redacted>"

    def __getstate__(self) -> NoReturn:
        raise TypeError("a Secret can't be pickled or copied")


def unavailable(reason: str, hint: str = "") -> Refusal:
    """A fault that waiting will not mend."""
    return Refusal(Code.SECRET_UNAVAILABLE, reason, hint)


def _check(value: bytes) -> None:
    if not value:
        raise unavailable("its value is empty")
    if len(value) > MAX_SECRET:
        raise unavailable(f"its value is longer than {MAX_SECRET} bytes")
    if re.search(rb"[\x00-\x1f\x7f]", value):
        raise unavailable(
            "its value holds a line break or a control character, which no header can carry",
            "store the token alone, on one line, as UTF-8",
        )
    # A server trims a header, and would echo a value that the scrubber does not know.
    if value != value.strip():
        raise unavailable("its value starts or ends with a space", "store the token alone")
    if value.decode(errors="ignore").encode() != value:
        raise unavailable("its value is not UTF-8 text")
    if len(value) < MIN_SECRET:
        raise unavailable(f"its value is under {MIN_SECRET} bytes, too short to scrub from replies")
