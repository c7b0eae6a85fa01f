"""A refusal in gRPC's terms. Its clients ignore a reply's body, and show `grpc-message`."""

from urllib.parse import quote

import orjson

from sidecar.gate.messages import Headers, ReplyHead

MAX_MESSAGE = 1000  # bytes, before escaping: clients refuse 8 KiB of metadata

_INVALID_ARGUMENT, _PERMISSION_DENIED, _RESOURCE_EXHAUSTED, _UNAVAILABLE = b"3", b"7", b"8", b"14"
_STATUSES = {
    400: _INVALID_ARGUMENT,
    402: _RESOURCE_EXHAUSTED,
    403: _PERMISSION_DENIED,
    429: _RESOURCE_EXHAUSTED,
}
_UNESCAPED = bytes(range(0x20, 0x7F)).translate(None, b'%"\\')


def _is_grpc(request: Headers) -> bool:
    return any(
        name == b"content-type" and value.partition(b"+")[0] == b"application/grpc"
        for name, value in request
    )


def grpc_refusal(request: Headers, head: ReplyHead, body: bytes) -> ReplyHead | None:
    """A "trailers-only" reply, from what `refusal_reply` made. None unless both sides fit."""
    if not (_is_grpc(request) and body.startswith(b'{"code":')):
        return None
    told = orjson.loads(body)
    hint = f" ({told['hint']})" if told["hint"] else ""
    message = f"exeat: {told['code']}: {told['reason']}{hint}".encode()[:MAX_MESSAGE]
    escaped = quote(message.strip(), _UNESCAPED).encode()
    kind = b"application/grpc"
    if any(name == b"user-agent" and b"grpc-go/" in value for name, value in request):
        # Go's client ignores grpc-message unless the status is 200, but quotes an unexpected type.
        kind = b'text/plain; refusal="%b"' % escaped
    headers = [field for field in head.headers if not field[0].startswith(b"Content-")]
    headers += [
        (b"content-type", kind),
        (b"grpc-status", _STATUSES.get(head.status, _UNAVAILABLE)),
        (b"grpc-message", escaped),
        (b"exeat-decision-id", told["decision_id"].encode()),
    ]
    return ReplyHead(head.status, head.reason, headers)
