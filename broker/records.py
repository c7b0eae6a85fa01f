"""The journal's lines: one JSON record each, ending in a hash that covers all before it."""

from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

import orjson

VERSION = 1
MAX_LINE = 4 * 1024 * 1024  # a context record holds a whole chain
CLIP_ABOVE = 4096  # a decision that is larger has its fields cut to the sizes below
MAX_PATH = 2048
MAX_TEXT = 256
MAX_ITEMS = 32
MAX_DETAIL = 8192
CLIPPED = "…"  # the last item of a list that was cut

_SEAL = b'%b,"hash":"%b"}\n'
_SEAL_SIZE = len(_SEAL % (b"", b"0" * 64))


class Position(NamedTuple):
    """The end of a record in a segment."""

    records: int = 0
    size: int = 0
    hash: bytes = b""  # in hex


def seal(bodies: list[bytes], after: Position) -> tuple[bytes, Position]:
    """The lines for JSON objects that follow `after`, and where they end."""
    digest, lines = after.hash, []
    for body in bodies:
        digest = sha256(digest + body).hexdigest().encode()
        lines.append(_SEAL % (body[:-1], digest))
    data = b"".join(lines)
    return data, Position(after.records + len(lines), after.size + len(data), digest)


def follow(file: BinaryIO, start: Position) -> Iterator[Position]:
    """The end of each record after `start`, up to the first line whose hash is not right."""
    file.seek(start.size)
    for line in lines(file):
        if (end := extend(start, line)) is None:
            return
        yield (start := end)


def extend(before: Position, line: bytes) -> Position | None:
    """Where `line` ends, or None unless its hash is that of a record that follows `before`."""
    records, size, digest = before
    members = line[:-_SEAL_SIZE]
    digest = sha256(digest + members + b"}").hexdigest().encode()
    if line != _SEAL % (members, digest):
        return None
    return Position(records + 1, size + len(line), digest)


def lines(file: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: file.readline(MAX_LINE), b"")


def clipped(record: Mapping[str, Any]) -> bytes:
    """The slow way to encode a record, for one that is too large or is not plain JSON."""
    plain = {key: _plain(value, 6) for key, value in record.items()}
    if isinstance(path := record.get("path"), str):
        plain["path"] = _text(path, MAX_PATH)
    if isinstance(detail := plain.get("detail"), dict):
        plain["detail"] = dict(_that_fit(detail.items(), MAX_DETAIL))
    return orjson.dumps(plain | {"clipped": True})


def encode(record: Mapping[str, Any]) -> bytes:
    """For records that no agent wrote, and that are never cut."""
    try:
        return orjson.dumps(record)
    except TypeError:  # a user or a folder whose name is not UTF-8
        texts = {key: value for key, value in record.items() if isinstance(value, str)}
        return orjson.dumps({**record, **{key: _text(texts[key], MAX_PATH) for key in texts}})


def _plain(value: object, depth: int) -> object:
    if value is None or isinstance(value, float):
        return value
    if isinstance(value, int):
        return value if abs(value) < 2**63 else "…"
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        if not depth:
            return "…"
        if isinstance(value, Mapping):
            pairs = islice(value.items(), MAX_ITEMS)
            return {_text(str(key), MAX_TEXT): _plain(item, depth - 1) for key, item in pairs}
        items = [_plain(item, depth - 1) for item in islice(value, MAX_ITEMS)]
        return [*items, CLIPPED] if len(value) > MAX_ITEMS else items
    return _text(str(value), MAX_TEXT)


def _text(text: str, limit: int) -> str:
    escaped = text[: limit + 1].encode(errors="backslashreplace").decode()  # lone surrogates
    return escaped if len(escaped) <= limit else escaped[: limit - 1] + "…"


def _that_fit(pairs: Iterable[tuple[str, object]], room: int) -> Iterator[tuple[str, object]]:
    """The smallest first, so that an agent's long text can't crowd out who approved it."""
    for pair in sorted(pairs, key=lambda pair: len(orjson.dumps(pair))):
        if (size := len(orjson.dumps(pair))) <= room:
            room -= size
            yield pair
