"""A credential's password: `exg1-`, its id, 128 random bits and a seal, all in hex.

The seal lets a gateway turn a made-up password away by itself, so that strangers can't make it
ask the broker anything. It admits nobody: only the stored hash does that.
"""

import hashlib
import hmac
import re
import secrets

from cryptography.hazmat.primitives import serialization

_FORM = re.compile(rb"(exg1-([0-9a-f]{16})-[0-9a-f]{32}-)([0-9a-f]{24})")


class Seal:
    """Made from the CA's key, which the broker and its gateways share, and nobody else has."""

    def __init__(self, ca: bytes) -> None:
        key = serialization.load_pem_private_key(ca, None).private_bytes(
            serialization.Encoding.DER,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        self._key = hmac.digest(key, b"exeat gateway seal 1", "sha256")
        self.id = hashlib.sha256(self._key).hexdigest()[:16]

    def new_password(self, id: str) -> str:
        start = f"exg1-{id}-{secrets.token_hex(16)}-".encode()
        return (start + self._on(start)).decode()

    def id_in(self, password: bytes) -> str | None:
        """None unless it was issued under this CA."""
        found = _FORM.fullmatch(password)
        sealed = found and hmac.compare_digest(found[3], self._on(found[1]))
        return found[2].decode() if found and sealed else None

    def _on(self, start: bytes) -> bytes:
        return hmac.digest(self._key, start, "sha256")[:12].hex().encode()


def digest(password: bytes) -> str:
    return hashlib.sha256(password).hexdigest()
