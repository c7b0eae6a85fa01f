"""A real secret. Search for `reveal` to find every use of its value."""

import re
from collections.abc import Hashable, Iterable, Mapping
from typing import NoReturn

from policies.errors import Code, Refusal

MIN_SECRET = 8  # bytes; a shorter value turns up in innocent replies, and could be found by trial
MAX_SECRET = 8192  # most servers refuse a longer header


class Secret:
    """A value that is safe in a header and can be scrubbed. It never prints, pickles or copies.

    One that has `fields`, such as a key and its certificate, need have no value.
    """

    __slots__ = ("_fields", "_hidden", "_value", "hosts", "name", "slot", "source", "version")

    def __init__(
        self,
        name: str,
        value: bytes,
        source: str = "",
        version: str = "",
        *,
        fields: Mapping[str, bytes] | None = None,
        hidden: Iterable[bytes] = (),
        hosts: tuple[str, ...] | None = None,
        slot: Hashable = None,
    ) -> None:
        if value or not fields:
            _check(value)
        self._value = value
        self._fields = fields or {}
        self._hidden = tuple(hidden)
        self.name = name
        self.source = source
        self.version = version
        self.hosts = hosts  # a bound that its source sets, beside the configuration's
        self.slot = slot or name  # shared with the values that it replaces

    def reveal(self, field: str = "") -> bytes:
        """The value, or a field, which is empty if there is none of that name."""
        return self._fields.get(field, b"") if field else self._value

    def reveal_all(self) -> tuple[bytes, ...]:
        """For the scrubber."""
        pieces = [piece for text in self._hidden for piece in scrubbable(text)]
        return tuple(dict.fromkeys([self._value, *pieces] if self._value else pieces))

    def reveal_fields(self) -> dict[str, tuple[bytes, bool]]:
        """For a broker to pass on: each, and whether to scrub it. Not what it was made from."""
        return {name: (value, value in self._hidden) for name, value in self._fields.items()}

    def __repr__(self) -> str:
        return f"<Secret {self.name}: redacted>"

    def __getstate__(self) -> NoReturn:
        raise TypeError("a Secret can't be pickled or copied")


def unavailable(reason: str, hint: str = "") -> Refusal:
    """A fault that waiting will not mend."""
    return Refusal(Code.SECRET_UNAVAILABLE, reason, hint)


def scrubbable(text: bytes) -> list[bytes]:
    """What to look for in replies: a line of text, or the lines of a PEM key. Of JSON, nothing."""
    if b"PRIVATE KEY-----" in text:
        keys = re.findall(rb"(?s)PRIVATE KEY-----(.*?)-----END", text.replace(b"\\n", b"\n"))
        # The first line is much the same in every key.
        return [line for key in keys for line in key.split()[1:] if len(line) >= 2 * MIN_SECRET]
    try:
        _check(text)
    except Refusal:
        return []
    return [] if text.startswith(b'{"') and text.endswith(b"}") else [text]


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
