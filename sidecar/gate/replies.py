"""What comes back: each reply's head is rewritten for its last hop, and all of it is scrubbed."""

from collections.abc import Sequence

from policies.errors import Code, Refusal
from sidecar.gate.frames import FramedScrubber, grpc_frame, websocket_frame
from sidecar.gate.judging import Allowed
from sidecar.gate.messages import (
    HOP_BY_HOP,
    UPGRADE_TO_WEBSOCKET,
    End,
    Headers,
    ReplyHead,
    header_block,
    tokens,
)
from sidecar.gate.tool_lists import ToolListFilter
from tokenizer.draft import Draft, ReplyEdit
from tokenizer.scrub import BodyScrubber, Scrubber

MAX_REPLY_HEAD = 256 * 1024
MAX_EDITED = 1024 * 1024  # of a reply that may hold a new token

# Alt-Svc would send the client round the sidecar, where there is no network. Exeat-Denied is ours.
_DROPPED = HOP_BY_HOP | {b"alt-svc", b"exeat-denied"}
_NOTED = _DROPPED | {
    b"content-length",
    b"content-encoding",
    b"content-type",
    b"sec-websocket-extensions",
}
_GRPC = (b"application/grpc", b"application/connect+")


class ReplyFilter:
    """For one request. Each method raises a `Refusal` at what it can't make safe."""

    __slots__ = ("_allowed", "_body", "_edits", "_matched", "_request", "_scrubber")

    def __init__(self, allowed: Allowed, scrubber: Scrubber, draft: Draft | None = None) -> None:
        self._allowed = allowed
        self._request = allowed.request
        self._scrubber = _widened(scrubber, draft, len(allowed.request.carried))
        self._edits = draft.reply_edits if draft else ()
        self._body: BodyScrubber | None = None
        self._matched = False

    @property
    def scrubbed(self) -> bool:
        return self._matched or (self._body is not None and self._body.matched)

    def head(self, head: ReplyHead) -> int:
        """Rewrite `head` in place, and return the size that it had."""
        kept: Headers = []
        noted: dict[bytes, bytes] = {}
        size = 19  # the version, the status, and the ends of the first, last and blank lines
        for header in head.headers:
            name = header[0].lower()
            if name in _NOTED:
                noted[name] = noted[name] + b"," + header[1] if name in noted else header[1]
                if name in _DROPPED:
                    size += len(name) + len(header[1]) + 4
                    continue
            kept.append(header)
        head.headers, head.block = kept, header_block(kept)

        text = head.reason + b"\n" + head.block
        size += len(text) - (1 if kept else 3)
        if size > MAX_REPLY_HEAD:
            raise head_too_large()
        if self._scrubber.scrub(text) is not text:
            head.reason = self._scrubber.scrub(head.reason)
            head.headers, head.block = self._scrub_fields(kept), b""

        if head.status == 101:
            self._upgrade(head, noted)
        elif head.status >= 200:
            self._expect_body(head, noted)
        return size

    def body(self, data: bytes, last: bool) -> bytes:
        if self._body is not None:
            return self._body.feed(data, last)
        if data:
            raise _unfit("sent a body where there can be none")
        return data

    def trailers(self, end: End) -> End:
        if end and self._scrubber.scrub(block := header_block(end)) is not block:
            end = self._scrub_fields(list(end))
        return end and [field for field in end if field[0].lower() not in _NOTED]

    def _expect_body(self, head: ReplyHead, noted: dict[bytes, bytes]) -> None:
        if head.status in (204, 304) or self._request.methods[0] == "HEAD":
            return
        head.sized = b"content-length" in noted
        framing = noted.get(b"transfer-encoding")
        if framing is not None and (head.sized or tokens(framing) != [b"chunked"]):
            raise _unfit("framed its reply in a way that is ambiguous or can't be scanned")
        encoding = noted.get(b"content-encoding", b"")
        kind = noted.get(b"content-type", b"").lower()
        if kind.startswith(_GRPC) and not encoding and b"-text" not in kind:
            self._body = FramedScrubber(self._scrubber, grpc_frame)
        else:
            self._body = self._scrubber.body(encoding)
        if self._request.intent and self._allowed.lists_tools and not encoding:
            events = kind.startswith(b"text/event-stream")
            self._body = ToolListFilter(self._body, self._allowed.may_call, events)
            _unsize(head)
        if self._edits:
            if encoding.strip().lower() not in (b"", b"identity"):
                raise Refusal(Code.UNSCANNABLE_REPLY, "a reply that may hold a token is compressed")
            self._body = _Edited(self._body, head.status, self._edits)
            _unsize(head)

    def _upgrade(self, head: ReplyHead, noted: dict[bytes, bytes]) -> None:
        if not self._request.websocket or tokens(noted.get(b"upgrade", b"")) != [b"websocket"]:
            raise _unfit("switched to a protocol that was not asked for")
        if b"sec-websocket-extensions" in noted:
            raise Refusal(Code.UNSCANNABLE_REPLY, "the upstream chose a WebSocket extension")
        head.headers, head.block = [*head.headers, *UPGRADE_TO_WEBSOCKET], b""
        self._body = FramedScrubber(self._scrubber, websocket_frame)

    def _scrub_fields(self, fields: Headers) -> Headers:
        self._matched = True
        scrub = self._scrubber.scrub
        fields = [(scrub(name), scrub(value)) for name, value in fields]
        if scrub(block := header_block(fields)) is not block:
            raise Refusal(Code.SECRET_ECHOED, "the upstream echoed a secret across its headers")
        return fields


class _Edited:
    """Holds the whole body back, so that none of a new token leaves before it is replaced."""

    def __init__(self, then: BodyScrubber, status: int, edits: Sequence[ReplyEdit]) -> None:
        self.matched = False
        self._then = then
        self._status = status
        self._edits = edits
        self._held = bytearray()

    def feed(self, chunk: bytes, last: bool = False) -> bytes:
        self._held += chunk
        if len(self._held) > MAX_EDITED:
            raise Refusal(
                Code.UNSCANNABLE_REPLY, f"a reply that may hold a token is over {MAX_EDITED} bytes"
            )
        if not last:
            return b""
        body = bytes(self._held)
        for edit in self._edits:
            body = edit(self._status, body)
        body = self._then.feed(body, True)
        self.matched = self._then.matched
        return body


def _unsize(head: ReplyHead) -> None:
    head.headers = [each for each in head.headers if each[0].lower() != b"content-length"]
    head.sized, head.block = False, b""


def _widened(scrubber: Scrubber, draft: Draft | None, tokens: int) -> Scrubber:
    """An agent can seal a guess at a value, and its mask would show whether the guess was right.

    So with a sealed token, an echo of any value from elsewhere ends the reply.
    """
    if not (draft and draft.hidden):
        return scrubber
    if tokens > 1:
        return scrubber.also(draft.hidden).refusing()
    return (scrubber.refusing() if tokens else scrubber).also(draft.hidden)


def head_too_large() -> Refusal:
    return _unfit(f"sent more than {MAX_REPLY_HEAD} bytes of headers")


def _unfit(what: str) -> Refusal:
    return Refusal(Code.UPSTREAM_PROTOCOL, f"the upstream {what}")
