"""An allowed request on its way out, as a kind that signs or edits it sees it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Protocol

from policies.errors import Code, Refusal
from policies.hosts import Endpoint
from tokenizer.secret import Secret

MAX_WHOLE_BODY = 8 * 1024 * 1024  # of a request that must be read before it is sent

type BodyEdit = Callable[[bytes, bool], bytes]
"""Given each piece of the body, and whether it is the last. It may raise `Refusal`."""
type ReplyEdit = Callable[[int, bytes], bytes]
"""Given the status and the whole body, before it is scrubbed. It may raise `Refusal`."""


@dataclass(slots=True, repr=False)
class Draft:
    """Its placeholders are already swapped. Its host was judged, and is not to be changed."""

    method: str
    endpoint: Endpoint
    path: bytes
    query: bytes | None
    headers: list[tuple[bytes, bytes]]  # Host is the first
    length: int | None  # of the body; None if it is not declared
    prefix: Callable[[int], Awaitable[bytes]]
    """The start of the body as the client sent it: at least so many bytes, or all there are."""
    body_edits: list[BodyEdit] = field(default_factory=list)
    reply_edits: list[ReplyEdit] = field(default_factory=list)
    hidden: list[bytes] = field(default_factory=list)
    """Scrubbed from this request's reply: a signature, say."""
    certificate: Secret | None = None
    """To show the upstream: its fields are `certificate` and `private_key`."""
    _body: bytes | None = None

    def header(self, name: bytes) -> bytes | None:
        name = name.lower()
        values = [value.strip() for each, value in self.headers if each.lower() == name]
        return b",".join(values) if values else None

    def set_header(self, name: bytes, value: bytes | None) -> None:
        """In place of any that the client sent. None removes them."""
        self.headers = [each for each in self.headers if each[0].lower() != name.lower()]
        if value is not None:
            self.headers.append((name, value))

    async def body(self) -> bytes:
        """All of it, as it would be sent now."""
        if self._body is not None:
            return self._body
        too_long = (self.length or 0) > MAX_WHOLE_BODY
        if too_long or len(body := await self.prefix(MAX_WHOLE_BODY + 1)) > MAX_WHOLE_BODY:
            raise Refusal(
                Code.UNINSPECTABLE_BODY,
                f"this credential needs the whole body, which is over {MAX_WHOLE_BODY} bytes",
                "send it in smaller parts",
            )
        return body

    def set_body(self, body: bytes) -> None:
        """What the client sends is read to its end, and dropped."""
        self._body, self.length = body, len(body)
        self.body_edits = [lambda _, last: body if last else b""]
        self.set_header(b"Content-Length", b"%d" % len(body))

    def edit_reply(self, edit: ReplyEdit) -> None:
        self.reply_edits.append(edit)
        self.set_header(b"Accept-Encoding", b"identity")
        self.set_header(b"Range", None)  # a part of a reply could hide what it is a part of


class Actor(Protocol):
    """Has a turn at the draft, on behalf of one secret."""

    async def apply(self, secret: Secret, draft: Draft) -> None: ...


class Carried(Protocol):
    """A credential that came sealed in the request itself."""

    @property
    def name(self) -> str:
        """For the record. It tells nothing of the value."""

    async def apply(self, draft: Draft) -> None: ...
