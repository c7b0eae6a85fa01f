"""Secrets encrypted to the sidecar's public key, in libsodium's sealed box.

Anyone who has the public key can seal, so opening proves nothing of who did.
"""

import base64
import json
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Self

from nacl.exceptions import CryptoError
from nacl.public import PrivateKey, PublicKey, SealedBox

from policies.errors import ExeatError
from policies.hosts import HostPattern
from tokenizer.secret import unavailable

VERSION = 1

_KEY = re.compile(rb"[0-9a-fA-F]{64}")
_SEALED = re.compile(r"v([0-9]{1,4})\.([A-Za-z0-9_-]+)")
_SEAL_AGAIN = "seal it again with `exeat seal`"


class OpenKey:
    """An X25519 private key. It is kept as 64 hexadecimal digits, and so is its `seal_key`."""

    def __init__(self, text: bytes) -> None:
        if not _KEY.fullmatch(text):
            raise unavailable(
                "tokenizer.open_key is not 64 hexadecimal digits",
                "make one with `exeat seal --new-key FILE`",
            )
        key = PrivateKey(bytes.fromhex(text.decode()))
        self._box = SealedBox(key)
        self.seal_key = bytes(key.public_key).hex()

    def open(self, box: bytes) -> bytes | None:
        """None if it is damaged, or was sealed to another key."""
        try:
            return self._box.decrypt(box)
        except CryptoError:
            return None


def new_open_key() -> bytes:
    return bytes(PrivateKey.generate()).hex().encode()


def box(content: bytes, seal_key: str) -> bytes:
    try:
        if _KEY.fullmatch(seal_key.encode(errors="replace")):
            return SealedBox(PublicKey(bytes.fromhex(seal_key))).encrypt(content)
    except CryptoError:
        pass  # a point of small order, under which anyone could open it
    raise ExeatError(
        "that is not a seal key, which has 64 hexadecimal digits",
        "`exeat seal --show-key` prints the sidecar's",
    )


@dataclass(frozen=True, slots=True)
class Sealed:
    """What a `sealed:` source holds."""

    value: bytes = field(repr=False)
    hosts: tuple[str, ...]
    expires: int  # Unix time

    def seal(self, seal_key: str) -> str:
        """The text that follows `sealed:`."""
        content = {
            "version": VERSION,
            "value": base64.b64encode(self.value).decode(),
            "hosts": self.hosts,
            "expires": self.expires,
        }
        text = base64.urlsafe_b64encode(box(json.dumps(content).encode(), seal_key))
        return f"v{VERSION}.{text.decode().rstrip('=')}"

    @classmethod
    def open(cls, text: str, key: OpenKey) -> Self:
        """Raises `Refusal`. The result may have expired."""
        match = _SEALED.fullmatch(text)
        if match and int(match[1]) > VERSION:
            raise unavailable(f"it is sealed in format {match[1]}, a newer one", "upgrade exeat")
        if not match or len(match[2]) % 4 == 1:
            raise unavailable("it is not what `exeat seal` prints", "copy the whole line")
        opened = key.open(base64.urlsafe_b64decode(match[2] + "=="))
        if opened is None:
            raise unavailable("it is damaged, or was sealed to another key", _SEAL_AGAIN)
        try:
            match json.loads(opened):
                case {"version": 1, "value": str(value), "hosts": [*hosts], "expires": int(end)}:
                    patterns = (str(HostPattern.parse(str(host))) for host in hosts)
                    return cls(base64.b64decode(value), tuple(patterns), end)
        except (ValueError, RecursionError):
            pass
        raise unavailable("it was not sealed by `exeat seal`", _SEAL_AGAIN)

    def lifetime(self, now: float) -> float:
        """The seconds that are left. Raises `Refusal` if there are none."""
        if now >= self.expires:
            day = datetime.fromtimestamp(max(self.expires, 0), UTC)
            raise unavailable(f"its seal expired at {day:%Y-%m-%d %H:%M} UTC", _SEAL_AGAIN)
        return self.expires - now
