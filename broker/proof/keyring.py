"""The key that signs the log, and the public halves of those that signed it before."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jwt
import orjson
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from broker import keyfiles
from broker.heads import Head, verify_head
from broker.home import create_once, sync
from broker.keys import key_id, local_key, private_pem


class PublicKeys:
    def __init__(self, keys: Iterable[Ed25519PublicKey] = ()) -> None:
        self._keys = {key_id(key): key for key in keys}

    def public(self) -> list[Ed25519PublicKey]:
        return list(self._keys.values())

    def head(self, token: str, number: int) -> Head | None:
        """None unless one of these keys signed `token` as the head of segment `number`."""
        key = self._signer_of(token)
        return verify_head(token, number, key) if key else None

    def claims(self, token: str, kind: str) -> dict[str, Any] | None:
        """None unless one of these keys signed `token` as a statement of this kind."""
        if (key := self._signer_of(token)) is None:
            return None
        try:
            signed = jwt.PyJWS().decode_complete(token, key, algorithms=["EdDSA"])
            return (
                dict(orjson.loads(signed["payload"])) if signed["header"]["typ"] == kind else None
            )
        except (jwt.PyJWTError, ValueError, TypeError, KeyError):
            return None

    def _signer_of(self, token: str) -> Ed25519PublicKey | None:
        try:
            return self._named(jwt.get_unverified_header(token).get("kid", ""))
        except (jwt.PyJWTError, ValueError, RecursionError):
            return None

    def _named(self, kid: str) -> Ed25519PublicKey | None:
        return self._keys.get(kid)


class Keyring(PublicKeys):
    """`keys/journal.pem` and `keys/journal-*.pub`. It follows a rotation with no restart."""

    def __init__(self, home: Path) -> None:
        super().__init__()
        self._home = home
        self._path = home / "keys" / "journal.pem"
        self._signer: tuple[tuple[int, int], Ed25519PrivateKey] | None = None

    def exists(self) -> bool:
        return self._path.exists()

    def signer(self) -> Ed25519PrivateKey:
        """Made on first use. Once it exists nothing is written, so the folder may be read-only."""
        if not self.exists():
            local_key(self._home, "journal")
        status = self._path.stat()
        stamp = status.st_ino, status.st_mtime_ns
        if self._signer is None or self._signer[0] != stamp:
            self._signer = stamp, keyfiles.read_private_key(self._path)
        return self._signer[1]

    def sign(self, kind: str, claims: Mapping[str, object]) -> str:
        key = self.signer()
        headers = {"typ": kind, "kid": key_id(key.public_key())}
        return jwt.encode(dict(claims), key, algorithm="EdDSA", headers=headers)

    def public(self) -> list[Ed25519PublicKey]:
        """The present one first."""
        keys = [self.signer().public_key()] if self.exists() else []
        for path in sorted(self._path.parent.glob("journal-*.pub")):
            keys += keyfiles.read_public_keys(path)
        self._keys = {key_id(key): key for key in keys}
        return super().public()

    def rotate(self) -> Ed25519PublicKey:
        """Replace the private key. What the old one signed still verifies."""
        old, new = self.signer().public_key(), Ed25519PrivateKey.generate()
        # The new one too: while replicas change over, each must know what the others sign with.
        for key in (old, new.public_key()):
            path = self._path.with_name(f"journal-{key_id(key)}.pub")
            create_once(path, keyfiles.public_pem(key).encode())
        with tempfile.NamedTemporaryFile(dir=self._path.parent, prefix=".", delete=False) as draft:
            draft.write(private_pem(new))
            draft.flush()
            os.fsync(draft.fileno())
        Path(draft.name).replace(self._path)
        sync(self._path.parent)
        return new.public_key()

    def _named(self, kid: str) -> Ed25519PublicKey | None:
        if kid not in self._keys:
            self.public()
        return self._keys.get(kid)
