"""Ed25519 keys: their text form, their ids, and the ones kept in the state folder."""

import base64
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, Protocol

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from broker.home import create_once, private_folder
from policies.errors import ExeatError

type Role = Literal["issuer", "journal", "holder"]

_elsewhere: dict[Path, Path | None] = {}


class Signer(Protocol):
    """An Ed25519 private key, here or elsewhere."""

    def public_key(self) -> Ed25519PublicKey: ...

    def sign(self, data: bytes, /) -> bytes: ...


def encode(raw: bytes) -> str:
    """base64url without padding (RFC 7515 section 2)."""
    return base64.urlsafe_b64encode(raw).rstrip(b"=").decode()


def decode(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "=" * (-len(text) % 4))


def to_jwk(key: Ed25519PublicKey) -> dict[str, str]:
    """RFC 8037 section 2."""
    return {"crv": "Ed25519", "kty": "OKP", "x": encode(key.public_bytes_raw())}


def key_id(key: Ed25519PublicKey) -> str:
    """The JWK thumbprint (RFC 7638)."""
    members = ",".join(f'"{name}":"{value}"' for name, value in to_jwk(key).items())
    return encode(hashlib.sha256(f"{{{members}}}".encode()).digest())


@contextmanager
def kept_in(home: Path, folder: Path) -> Iterator[None]:
    """Meanwhile `home` has the issuer and journal keys in `folder`, which is only ever read."""
    before = _elsewhere.get(home)
    _elsewhere[home] = folder
    try:
        yield
    finally:
        _elsewhere[home] = before


def key_folder(home: Path) -> Path:
    return _elsewhere.get(home) or home / "keys"


def local_key(home: Path, role: Role) -> Ed25519PrivateKey:
    """The machine's key for `role`, made on first use."""
    if role != "holder" and (folder := _elsewhere.get(home)):
        return read_key(folder, role)
    folder = private_folder(private_folder(home) / "keys")
    try:
        if not (folder / f"{role}.pem").exists():
            create_once(folder / f"{role}.pem", private_pem(Ed25519PrivateKey.generate()))
    except OSError as error:
        raise ExeatError(
            f"cannot use the {role} key {folder}/{role}.pem: {error.strerror}"
        ) from None
    return read_key(folder, role)


def read_key(folder: Path, role: Role) -> Ed25519PrivateKey:
    path = folder / f"{role}.pem"
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), password=None)
    except OSError as error:
        raise ExeatError(f"cannot use the {role} key {path}: {error.strerror}") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        reason = f"{path} is not an Ed25519 private key"
        raise ExeatError(reason, "restore it from a backup, or remove it to get a new one")
    return key


def public_keys(home: Path, role: Role) -> list[Ed25519PublicKey]:
    """The present key, and then those that it replaced and that are still trusted."""
    found = [local_key(home, role).public_key()]
    for path in retired(key_folder(home), role):
        try:
            key = serialization.load_pem_public_key(path.read_bytes())
        except (OSError, ValueError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PublicKey):
            raise ExeatError(f"{path} is not an Ed25519 public key", "restore it, or remove it")
        found += [] if key in found else [key]
    return found


def retired(folder: Path, name: str) -> list[Path]:
    return sorted(folder.glob(f"{name}-*.pub"))


def private_pem(key: Ed25519PrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
