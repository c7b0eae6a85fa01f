"""Reading a body to judge it. Whatever a server might read differently is `Unreadable`."""

import json
import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeGuard
from urllib.parse import parse_qsl

from sidecar.gate.parse import Request

MAX_BODY = 1024 * 1024
MAX_CALLS = 100
MAX_NAME = 256

type Prefix = Callable[[int], Awaitable[bytes]]
"""The start of the request's body: at least so many bytes, or all that there are."""

_JSON_TYPE = re.compile(r"application/(?:[\w.-]+\+)?json|application/json-rpc")
_NAME = re.compile(rf"[!-~]{{1,{MAX_NAME}}}")
_UTF_8 = re.compile(r'\s*charset\s*=\s*"?utf-?8"?\s*')


class Unreadable(Exception):
    """Its text says why, and quotes nothing from the body."""


class Members(list[tuple[str, Any]]):
    """A JSON object as it was written, repeated keys and all."""


async def whole_body(request: Request, prefix: Prefix) -> str:
    if request.websocket:
        raise Unreadable("what is sent over a WebSocket can't be judged")
    if request.content_encoding.lower() not in (b"", b"identity"):
        raise Unreadable("it is compressed")
    if (request.length or 0) > MAX_BODY or len(body := await prefix(MAX_BODY + 1)) > MAX_BODY:
        raise Unreadable(f"it is larger than {MAX_BODY} bytes")
    try:
        return body.decode()
    except UnicodeDecodeError:
        raise Unreadable("it is not UTF-8") from None


def media_type(request: Request) -> str:
    kinds = request.header(b"content-type")
    if len(kinds) != 1:
        raise Unreadable("it needs exactly one Content-Type")
    kind, *parameters = kinds[0].decode("latin-1").lower().split(";")
    if not all(map(_UTF_8.fullmatch, parameters)):
        raise Unreadable("its Content-Type may have no parameter but charset=utf-8")
    return kind.strip()


def read_json(request: Request, body: str) -> Any:
    """The same bytes can be valid as JSON and as a form, so the declared type matters."""
    if not _JSON_TYPE.fullmatch(media_type(request)):
        raise Unreadable("its Content-Type is not JSON")
    return parse_json(body)


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=Members)
    except (ValueError, RecursionError):
        raise Unreadable("it is not JSON") from None


def members(value: Any, significant: tuple[str, ...]) -> dict[str, Any]:
    """Parsers differ on which of two keys wins, and Go's takes `Method` for `method`."""
    if not isinstance(value, Members):
        raise Unreadable("it is not a JSON object")
    spellings = {key.casefold(): key for key in significant}
    keys = [key for key, _ in value]
    if len(set(keys)) < len(keys) or any(spellings.get(key.casefold(), key) != key for key in keys):
        raise Unreadable("a key is repeated, or is in the wrong case")
    # Some parsers end a key at a NUL, and some drop half of a surrogate pair.
    if not all(map(str.isprintable, keys)):
        raise Unreadable("a key holds a character that is not printable")
    return dict(value)


def batch(document: Any) -> list[Any]:
    messages = document if type(document) is list else [document]
    if not 0 < len(messages) <= MAX_CALLS:
        raise Unreadable(f"a batch has 1 to {MAX_CALLS} members")
    return messages


def parameters(request: Request) -> Members:
    query = (request.query or b"").decode("latin-1")
    if ";" in query or not query.isascii():
        raise Unreadable("its query can be split in two ways")
    try:
        return Members(parse_qsl(query, keep_blank_values=True, errors="strict"))
    except ValueError:
        raise Unreadable("its query is not UTF-8") from None


def is_name(value: Any) -> TypeGuard[str]:
    return isinstance(value, str) and _NAME.fullmatch(value) is not None


def name(value: Any, what: str) -> str:
    if not is_name(value):
        raise Unreadable(f"{what} must be 1 to {MAX_NAME} characters of ASCII, with no space")
    return value
