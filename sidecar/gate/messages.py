"""The heads of requests and replies, as engines and the gate pass them to each other."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple

import orjson

from policies.errors import Code, Refusal

type Headers = list[tuple[bytes, bytes]]
type End = Sequence[tuple[bytes, bytes]] | None
"""None while more of a body may follow. Otherwise its trailers, usually none."""

# RFC 9110 section 7.6.1. Each hop writes its own.
HOP_BY_HOP = frozenset(
    {
        b"connection",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"transfer-encoding",
        b"upgrade",
    }
)
UPGRADE_TO_WEBSOCKET = ((b"Connection", b"Upgrade"), (b"Upgrade", b"websocket"))

_TOKEN = re.compile(rb"[\w!#$%&'*+.^`|~-]+")
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


@dataclass(slots=True)
class RequestHead:
    """As the client sent it. HTTP/2's `:authority` is given as one more Host header."""

    method: bytes
    target: bytes
    headers: Headers
    streamed: bool = False  # HTTP/2 only: a body follows, whether or not its length is declared


@dataclass(slots=True)
class Outgoing:
    """What was judged, with its secrets swapped in. Host is the first header."""

    method: bytes
    target: bytes
    headers: Headers
    length: int | None  # None: a body of undeclared length, which the engine must frame
    block: bytes  # `header_block(headers)`
    size: int  # of the head, as HTTP/1.1 writes it

    def __repr__(self) -> str:
        return f"Outgoing({self.method!r}, <redacted>)"


@dataclass(slots=True, repr=False)
class ReplyHead:
    status: int
    reason: bytes
    headers: Headers
    sized: bool = True
    """Set by the gate. False: a body of undeclared length follows, which the engine must frame."""
    closes: bool = False
    """Set by the gate. An HTTP/1 connection must carry no further request."""
    block: bytes = b""
    """`header_block(headers)`, where the gate has made it anyway."""


def header_block(headers: Sequence[tuple[bytes, bytes]]) -> bytes:
    """The header lines, with no line end after the last."""
    return b"\r\n".join(map(b": ".join, headers))


def tokens(value: bytes) -> list[bytes]:
    """The members of a comma-separated header, in lower case."""
    return [token for each in value.lower().split(b",") if (token := each.strip())]


def well_formed(headers: Sequence[tuple[bytes, bytes]]) -> bool:
    """RFC 9110 section 5, for an engine whose parser lets more through."""
    return all(_TOKEN.fullmatch(name) and not _CONTROL.search(value) for name, value in headers)


class Wording(NamedTuple):
    """A refusal in the terms of the client's own protocol."""

    status: int
    content_type: bytes
    body: bytes


type Phrasing = Callable[[Refusal], Wording]


class Worded(Refusal):
    """One request's own copy of a refusal, which many may share, with the id of its record."""

    def __init__(self, refusal: Refusal, decision_id: str, wording: Phrasing | None) -> None:
        reason, hint = _encodable(refusal.reason), _encodable(refusal.hint)
        super().__init__(refusal.code, reason, hint, retry_after=refusal.retry_after)
        self.decision_id = decision_id
        self.wording = wording


def refusal_fields(refusal: Refusal) -> dict[str, str]:
    return {
        "code": refusal.code,
        "reason": _encodable(refusal.reason),
        "hint": _encodable(refusal.hint),
        "decision_id": refusal.decision_id,
    }


def refusal_reply(refusal: Refusal) -> tuple[ReplyHead, bytes]:
    if isinstance(refusal, Worded) and refusal.wording:
        number, content_type, body = refusal.wording(refusal)
    else:
        number, content_type = refusal.code.status, b"application/json"
        body = orjson.dumps(refusal_fields(refusal), option=orjson.OPT_APPEND_NEWLINE)
    headers = [
        (b"Content-Type", content_type),
        (b"Content-Length", b"%d" % len(body)),
        (b"Cache-Control", b"no-store"),
        (b"Exeat-Denied", refusal.code.encode()),
    ]
    if refusal.retry_after:
        headers.append((b"Retry-After", b"%d" % refusal.retry_after))
    if refusal.code is Code.PROXY_AUTH_REQUIRED:
        headers.append((b"Proxy-Authenticate", b'Basic realm="exeat"'))
    status = HTTPStatus(number)
    malformed = refusal.code in (Code.MALFORMED_REQUEST, Code.HEADERS_TOO_LARGE)
    return ReplyHead(status.value, status.phrase.encode(), headers, closes=malformed), body


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
