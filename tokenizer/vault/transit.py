"""An Ed25519 key that never leaves Vault's Transit engine."""

import base64
import math
import time
from collections.abc import Callable

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from policies.errors import Code, ExeatError, Refusal
from tokenizer.vault.client import Vault
from tokenizer.vault.transport import Json, Rejected, member

REFRESH = 30  # seconds for which the public keys are not asked for again
STALE = 300  # and for which they serve through an outage


class TransitKey:
    def __init__(
        self, vault: Vault, mount: str, name: str, clock: Callable[[], float] = time.time
    ) -> None:
        self._vault = vault
        self._mount = mount
        self._name = name
        self._clock = clock
        self._versions: dict[int, Ed25519PublicKey] = {}
        self._read_at = -math.inf

    def public_keys(self) -> list[Ed25519PublicKey]:
        """Newest first, down to the key's `min_decryption_version`."""
        return list(self._current().values())

    def newest(self) -> "TransitVersion":
        return TransitVersion(self, *next(iter(self._current().items())))

    def call(self, method: str, action: str, body: Json | None = None) -> Json:
        path = f"{self._mount}/{action}/{self._name}"
        try:
            return member(self._vault.call(method, path, body), "data")
        except Rejected as rejected:
            reason = f"the issuer's key can't be used: Vault answered {rejected.status} for {path}"
            hint = "the key must exist, and the login needs read on keys/ and update on sign/"
            raise Refusal(rejected.code, reason, hint) from None
        except Refusal as refusal:
            reason = f"the issuer's key can't be used: {refusal.reason}"
            raise Refusal(refusal.code, reason, refusal.hint) from None

    def _current(self) -> dict[int, Ed25519PublicKey]:
        now = self._clock()
        if now >= self._read_at + REFRESH:
            try:
                self._versions, self._read_at = self._read(), now
            except Refusal as refusal:
                if refusal.code is Code.SECRET_UNAVAILABLE or now >= self._read_at + STALE:
                    raise
        return self._versions

    def _read(self) -> dict[int, Ed25519PublicKey]:
        key = self.call("GET", "keys")
        if key["type"] != "ed25519" or key["derived"]:
            raise ExeatError(
                f"the Transit key {self._name} is not a plain Ed25519 key",
                f"make one with `vault write {self._mount}/keys/NAME type=ed25519`",
            )
        encoded = {int(version): each["public_key"] for version, each in key["keys"].items()}
        return {
            version: Ed25519PublicKey.from_public_bytes(base64.b64decode(encoded[version]))
            for version in sorted(encoded, reverse=True)
            if version >= key["min_decryption_version"]
        }


class TransitVersion:
    """Pinned, so that a rotation can't come between naming the key and signing with it."""

    def __init__(self, key: TransitKey, version: int, public: Ed25519PublicKey) -> None:
        self._key = key
        self._version = version
        self._public = public

    def public_key(self) -> Ed25519PublicKey:
        return self._public

    def sign(self, data: bytes, /) -> bytes:
        body = {"input": base64.b64encode(data).decode(), "key_version": self._version}
        signature = self._key.call("POST", "sign", body)["signature"]  # vault:v1:BASE64
        return base64.b64decode(signature.rpartition(":")[2])
