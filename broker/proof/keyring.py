"""The key that signs the log, and the public halves of all that ever did."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jwt
import orjson
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from broker.heads import Head, verify_head
from broker.keyfiles import read_public_keys
from broker.keys import key_folder, key_id, local_key, read_key, retired


def sign(key: Ed25519PrivateKey, kind: str, claims: Mapping[str, object]) -> str:
    headers = {"typ": kind, "kid": key_id(key.public_key())}
    return jwt.encode(dict(claims), key, algorithm="EdDSA", headers=headers)


class PublicKeys:
    def __init__(self, keys: Iterable[Ed25519PublicKey] = ()) -> None:
        self._keys = {key_id(key): key for key in keys}

    def public(self) -> list[Ed25519PublicKey]:
        return list(self._keys.values())

    def head(self, token: str, number: int) -> Head | None:
        """None unless one of these keys signed `token` as the head of segment `number`."""
        key = self.signer_of(token)
        return verify_head(token, number, key) if key else None

    def claims(self, token: str, kind: str) -> dict[str, Any] | None:
        """None unless one of these keys signed `token` as a statement of this kind."""
        if (key := self.signer_of(token)) is None:
            return None
        try:
            signed = jwt.PyJWS().decode_complete(token, key, algorithms=["EdDSA"])
            claims = dict(orjson.loads(signed["payload"]))
        except (jwt.PyJWTError, ValueError, TypeError):
            return None
        return claims if signed["header"].get("typ") == kind else None

    def signer_of(self, token: str) -> Ed25519PublicKey | None:
        try:
            return self._named(jwt.get_unverified_header(token).get("kid", ""))
        except (jwt.PyJWTError, ValueError, RecursionError):
            return None

    def _named(self, kid: str) -> Ed25519PublicKey | None:
        return self._keys.get(kid)


class JournalKeys(PublicKeys):
    """Those of a state folder or a broker. It follows a rotation with no restart."""

    def __init__(self, home: Path) -> None:
        super().__init__()
        self._home = home
        self._signer: tuple[tuple[int, int], Ed25519PrivateKey] | None = None

    def signer(self) -> Ed25519PrivateKey:
        """Made on first use. Once it exists nothing is written, so the folder may be read-only."""
        folder = key_folder(self._home)
        if not (folder / "journal.pem").exists():
            local_key(self._home, "journal")
        status = (folder / "journal.pem").stat()
        stamp = status.st_ino, status.st_mtime_ns
        if self._signer is None or self._signer[0] != stamp:
            self._signer = stamp, read_key(folder, "journal")
        return self._signer[1]

    def public(self) -> list[Ed25519PublicKey]:
        """The present one first. A broker's folder may be another than its local writers use."""
        keys = []
        for folder in dict.fromkeys((key_folder(self._home), self._home / "keys")):
            if (folder / "journal.pem").exists():
                keys.append(read_key(folder, "journal").public_key())
            keys += [key for path in retired(folder, "journal") for key in read_public_keys(path)]
        self._keys = {key_id(key): key for key in keys}
        return super().public()

    def _named(self, kid: str) -> Ed25519PublicKey | None:
        if kid not in self._keys:
            self.public()
        return self._keys.get(kid)
