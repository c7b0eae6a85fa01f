"""Phase 1: whose connection this is. The listener names a caller; a password may name another."""

import base64
import binascii
import hashlib
import secrets
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal
from urllib.parse import unquote_to_bytes

from policies.errors import Code, Refusal
from policies.hosts import Endpoint
from sidecar.caller import Caller
from sidecar.gate.messages import Headers
from sidecar.nobody import is_nobody

if TYPE_CHECKING:
    from sidecar.gate.precedent import Precedent

AUTHORIZATION = b"proxy-authorization"

_DELEGATED = "sub-"


class Keyring:
    """The callers of one listener. Passwords are kept hashed, so a lookup's time tells nothing."""

    def __init__(self, default: Caller, password: str | None) -> None:
        self.default = default
        """Whom the listener's own password names or, if it has none, whatever names no other."""
        self._own = None if password is None else _digest(password.encode())
        self._callers: dict[bytes, Caller] = {}

    def issue(self, caller: Caller) -> str:
        password = _DELEGATED + secrets.token_hex(24)
        self._callers[_digest(password.encode())] = caller
        return password

    def withdraw(self, caller: Caller) -> None:
        self._callers = {key: each for key, each in self._callers.items() if each is not caller}

    def recognises(self, password: bytes) -> bool:
        return password.startswith(_DELEGATED.encode()) or _digest(password) == self._own

    def named(self, password: bytes) -> Caller | None:
        if password.startswith(_DELEGATED.encode()):
            # A sub-agent that has been ended must not fall back on its parent's rights.
            return self._callers.get(_digest(password))
        if self._own is not None:
            return self.default if _digest(password) == self._own else None
        # Where only a password leads to an agent, a client that waits to be asked must be.
        return None if self._callers and is_nobody(self.default.chain) else self.default


@dataclass(slots=True)
class Entry:
    """What the edge has learnt of a connection by the time that an engine gets it."""

    caller: Caller
    keyring: Keyring | None = None
    """Set until the client is identified. Till then `caller` is only the listener's owner."""
    target: Endpoint | None = None  # None: each request names its own, by a full URL
    tls: bool = False
    server_name: str | None = None
    tunnel: Literal["tcp", "tls"] | None = None
    sealed: Headers = field(default_factory=list, repr=False)
    """What a CONNECT with a sealed token says for each request inside it."""
    last: "Precedent | None" = field(default=None, init=False)

    def with_password(self, password: bytes) -> "Entry":
        """The entry of the caller that is named or, if none is, this one."""
        caller = self.keyring and self.keyring.named(password)
        return Entry(caller) if caller else self

    def named_by(self, headers: Headers) -> "Entry":
        """A sealed token's password may come beside ours, before it or after."""
        ours = filter(self.keyring.recognises, passwords_in(headers)) if self.keyring else iter(())
        return self.with_password(next(ours, b""))


def passwords_in(headers: Headers) -> list[bytes]:
    return [_password(value) for name, value in headers if name.lower() == AUTHORIZATION]


def unidentified() -> Refusal:
    return Refusal(
        Code.PROXY_AUTH_REQUIRED,
        "the proxy credential is missing or wrong",
        "use the proxy URL from HTTPS_PROXY, with its user and password",
    )


def _digest(password: bytes) -> bytes:
    return hashlib.sha256(password).digest()


def _password(authorization: bytes) -> bytes:
    scheme, _, value = authorization.strip().partition(b" ")
    if scheme.lower() != b"basic":
        return value.strip() if scheme.lower() == b"bearer" else b""
    try:
        return unquote_to_bytes(base64.b64decode(value).partition(b":")[2])
    except binascii.Error:
        return b""
