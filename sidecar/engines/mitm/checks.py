"""What mitmproxy's parsers let through, and the gate counts on an engine to have refused."""

import re
from collections.abc import Sequence

from mitmproxy.proxy.layers.http._http2 import split_pseudo_headers

from policies.errors import Code, Refusal
from sidecar.gate.messages import Headers, ReplyHead, RequestHead, well_formed

REQUEST_LINE = re.compile(rb"([A-Z_-]+) ([!-~]+) HTTP/1\.[01]\r\n")
STATUS_LINE = re.compile(rb"HTTP/1\.[01] [1-9]\d\d(?: .*)?\r\n")

_PATH = re.compile(rb"/[!-~]*")
_STATUS = re.compile(rb"[1-9]\d\d")
_REQUIRED = {b":method", b":scheme", b":path"}
# RFC 9113 section 8.2.2.
_ONLY_HTTP1 = {b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade"}


class Unfit(Exception):
    """What is wrong with a message, in words of ours that quote none of it."""

    def of_request(self) -> Refusal:
        return Refusal(Code.MALFORMED_REQUEST, f"the request {self}")

    def of_reply(self) -> Refusal:
        return Refusal(Code.UPSTREAM_PROTOCOL, f"the upstream's reply {self}")


class TooLarge(Unfit):
    """Each end has its own limit, and its own refusal."""


def check_fields(fields: Sequence[tuple[bytes, bytes]]) -> None:
    if not well_formed(fields):
        raise Unfit("has a header with a forbidden character")


def declared_length(headers: Headers) -> int | None:
    """RFC 9112 section 6.3: one length, or chunked alone, or neither."""
    framing = [
        (lowered, value)
        for name, value in headers
        if (lowered := name.lower()) in (b"content-length", b"transfer-encoding")
    ]
    match framing:
        case []:
            return None
        case [(b"transfer-encoding", coding)] if coding.lower() == b"chunked":
            return None
        case [(b"content-length", length)] if length.isdigit() and len(length) <= 18:
            return int(length)
    raise Unfit("has ambiguous framing: it needs one length, or chunked alone")


def check_http2_fields(fields: Sequence[tuple[bytes, bytes]]) -> None:
    """RFC 9113 section 8.2. HPACK can carry any byte, such as a line end bound for HTTP/1."""
    check_fields(fields)
    for name, _ in fields:
        if name in _ONLY_HTTP1 or name != name.lower():
            raise Unfit("has a header that HTTP/2 forbids")


def http2_request(block: Headers, tls: bool, streamed: bool) -> RequestHead:
    pseudo, headers = _split(block)
    if pseudo.keys() - {b":authority"} != _REQUIRED:
        raise Unfit("needs :method, :scheme and :path, and no other pseudo-header but :authority")
    if not _PATH.fullmatch(pseudo[b":path"]):
        raise Unfit("has a :path that is not a path")
    if pseudo[b":scheme"] != (b"https" if tls else b"http"):
        raise Refusal(Code.HOST_MISMATCH, "the request's :scheme is not that of its connection")

    # RFC 9113 section 8.2.3. Joined here, so that the cookie that is judged is the one sent.
    if len(crumbs := [value for name, value in headers if name == b"cookie"]) > 1:
        headers = [field for field in headers if field[0] != b"cookie"]
        headers.append((b"cookie", b"; ".join(crumbs)))
    if b":authority" in pseudo and (host := (b"host", pseudo[b":authority"])) not in headers:
        check_fields([host])
        headers.insert(0, host)
    return RequestHead(pseudo[b":method"], pseudo[b":path"], headers, streamed)


def http2_reply(block: Headers) -> ReplyHead:
    pseudo, headers = _split(block)
    if len(pseudo) != 1 or not _STATUS.fullmatch(pseudo.get(b":status", b"")):
        raise Unfit("has no valid status")
    return ReplyHead(int(pseudo[b":status"]), b"", headers)


def _split(block: Headers) -> tuple[dict[bytes, bytes], Headers]:
    try:
        pseudo, headers = split_pseudo_headers(block)
    except ValueError:
        raise Unfit("repeats a pseudo-header") from None
    check_http2_fields(headers.fields)
    return pseudo, [(name, value.strip()) for name, value in headers.fields]
