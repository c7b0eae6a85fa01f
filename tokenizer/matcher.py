"""Searching bytes for many literals at once, at a cost that does not grow with their number."""

import math
import string
from collections.abc import Iterable

MAX_LITERAL = 512  # a longer one is sought in pieces, which bounds what a stream holds back

_TOKEN = (string.ascii_letters + string.digits + "-._~+/=%\\").encode()
_OTHER_KINDS = (string.punctuation.encode(), b" ", bytes(range(0x80, 0x100)))

type Span = tuple[int, int]


class Matcher:
    """Vectorscan, over a fixed set of literals. One thread at a time may use it."""

    def __init__(self, literals: Iterable[bytes]) -> None:
        pieces = list({piece for literal in literals for piece in _pieces(literal)})
        self._lengths = list(map(len, pieces))
        self._database = None
        self._characters = b""
        if pieces:
            import hyperscan

            self._database = hyperscan.Database()
            # Literals that share an id take quadratic time to compile.
            self._database.compile(pieces, ids=list(range(len(pieces))), literal=True)
            self._characters = _characters_like(pieces)

    def spans(self, data: bytes) -> list[Span]:
        """Every match, overlapping ones included."""
        matches: list[tuple[int, int]] = []
        if self._database is not None:
            self._database.scan(data, _note_match, 0, matches)
        return [(end - self._lengths[piece], end) for piece, end in matches] if matches else []

    def undecided(self, data: bytes) -> int:
        """How many bytes at the end might be the start of a match.

        This looks only at the kind of each character. Were it to compare them with the secret, an
        agent could guess a prefix, see whether it was delayed, and so learn a byte at a time.
        """
        end = data[1 - MAX_LITERAL :]
        return len(end) - len(end.rstrip(self._characters))


class Widened(Matcher):
    """Another matcher and a few more literals, each of which costs a pass over the data."""

    def __init__(self, base: Matcher, literals: Iterable[bytes]) -> None:
        self.base = base
        self._pieces = [piece for literal in literals for piece in _pieces(literal)]
        self._characters = base._characters + _characters_like(self._pieces)

    def spans(self, data: bytes) -> list[Span]:
        spans = self.base.spans(data)
        for piece in self._pieces:
            size, at = len(piece), data.find(piece)
            while at >= 0:
                spans.append((at, at + size))
                # Of the matches that overlap this one, the last covers all that the others do.
                last = data.rfind(piece, at + 1, at + 2 * size)
                at = last if last >= 0 else data.find(piece, at + size)
        return spans


def _characters_like(pieces: list[bytes]) -> bytes:
    unusual = set(b"".join(pieces).translate(None, _TOKEN))
    return _TOKEN + b"".join(kind for kind in _OTHER_KINDS if unusual & set(kind))


def _pieces(literal: bytes) -> list[bytes]:
    """Of equal length, since a short remainder would match innocent text."""
    size = len(literal)
    count = math.ceil(size / MAX_LITERAL)
    return [literal[size * n // count : size * (n + 1) // count] for n in range(count)]


def _note_match(piece: int, _start: int, end: int, _flags: int, matches: object) -> None:
    assert isinstance(matches, list)
    matches.append((piece, end))
