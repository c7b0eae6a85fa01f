"""HTTP's CONNECT (RFC 9110 section 9.3.6)."""

from dataclasses import replace

from policies.errors import Code, Refusal
from policies.hosts import parse_endpoint
from sidecar.entry import AUTHORIZATION, Entry, unidentified
from sidecar.gate.messages import Headers, ReplyHead, header_block, refusal_reply
from sidecar.gate.phases import Gate
from sidecar.handshakes import read_request_head
from sidecar.stream import Stream

MAX_CHALLENGES = 3

_METHOD = b"CONNECT "


async def read_target(gate: Gate, stream: Stream, entry: Entry) -> Entry | None:
    """Who asks to go where, or None if the request is not a CONNECT, and is still unread."""
    challenges = 0
    while await _is_connect(stream):
        try:
            head = await read_request_head(stream)
        except ConnectionAbortedError as error:
            raise Refusal(Code.MALFORMED_REQUEST, str(error)) from None
        if not (named := entry.named_by(head.headers)).keyring:
            target = parse_endpoint(head.target.decode(errors="replace"))
            return replace(named, target=target, sealed=_sealed(head.headers))
        if (challenges := challenges + 1) > MAX_CHALLENGES:
            raise unidentified()
        # Many clients send their credential only when asked, and on the same connection.
        answer(stream, *refusal_reply(gate.refuse(entry, unidentified(), head)))
    return None


def answer(stream: Stream, head: ReplyHead, body: bytes) -> None:
    fields = header_block(head.headers) + b"\r\n" if head.headers else b""
    stream.write(b"HTTP/1.1 %d %b\r\n%b\r\n%b" % (head.status, head.reason, fields, body))


def _sealed(headers: Headers) -> Headers:
    tokens = [each for each in headers if each[0].lower() == b"proxy-tokenizer"]
    return tokens and tokens + [each for each in headers if each[0].lower() == AUTHORIZATION]


async def _is_connect(stream: Stream) -> bool:
    while len(stream.unread) < len(_METHOD) and _METHOD.startswith(stream.unread):
        await stream.fill()
    return stream.unread.startswith(_METHOD)
