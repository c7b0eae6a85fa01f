"""What a token's processors work on, and what they have in common."""

import base64
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from policies.errors import Code, Refusal
from tokenizer.secret import Secret

MAX_BODY = 8 * 1024 * 1024  # that is signed or rewritten

type Parameters = Mapping[str, str]
type Reseal = Callable[[bytes], tuple[dict[str, Any], int]]
"""From a token endpoint's reply: the fields of the token to seal, and its life in seconds."""

Base64 = Annotated[bytes, BeforeValidator(lambda text: base64.b64decode(str(text), validate=True))]

_CONTROL = re.compile(rb"[\x00-\x1f\x7f]")


@dataclass(slots=True, repr=False)
class Rewrite:
    """A copy of a request, for processors to work on away from the event loop."""

    method: str
    target: bytes
    headers: list[tuple[bytes, bytes]]
    now: float
    body: bytes = b""  # empty unless a processor `reads_body`
    searchable: bool = True  # the body holds no value that the client's own text could find
    rewritten: bool = False  # the body was
    hidden: list[bytes] = field(default_factory=list)  # to be scrubbed from the reply
    reseal: Reseal | None = None

    def get(self, name: str) -> bytes:
        wanted = name.lower().encode()
        return next((value for each, value in self.headers if each.lower() == wanted), b"")

    def drop(self, name: str) -> None:
        self.headers = [each for each in self.headers if each[0].lower() != name.lower().encode()]

    def set(self, name: str, value: bytes) -> None:
        if _CONTROL.search(value):
            raise invalid("it would put a control character in a header")
        self.drop(name)
        self.headers.append((name.encode(), value.strip()))

    def set_body(self, body: bytes) -> None:
        self.body, self.rewritten = body, True
        self.set("Content-Length", b"%d" % len(body))

    def hide(self, text: str) -> bytes:
        """Every opened or derived value passes through here."""
        try:
            value = Secret("sealed", text.encode()).reveal()  # so it is one that can be scrubbed
        except Refusal as refusal:
            raise invalid(refusal.reason) from None
        self.hidden.append(value)
        return value


class Fields(BaseModel):
    """As Go writes them: null stands for a field that is not set."""

    # An unknown field may be a limit that would go unenforced.
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}

    def __repr_args__(self) -> tuple[()]:
        return ()


class Processor(Fields):
    def reads_body(self, request: Rewrite, parameters: Parameters) -> bool:
        """Whether the whole body must have come before `apply`."""
        return False

    def path(self) -> str | None:
        """Where the request goes instead. It is judged with this path."""
        return None

    def apply(self, request: Rewrite, parameters: Parameters) -> None:
        raise NotImplementedError


def invalid(why: str) -> Refusal:
    """`why` quotes nothing from inside the token."""
    return Refusal(Code.SEALED_TOKEN_INVALID, f"the sealed token can't be used: {why}")


def refused(reason: str, hint: str = "") -> Refusal:
    return Refusal(Code.SEALED_TOKEN_REFUSED, reason, hint)
