"""Ed25519 keys: their text form, their ids, and the ones kept in the state folder."""

import base64
import hashlib
from pathlib import Path
from typing import Literal, Protocol

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from broker.home import create_once, private_folder
from policies.errors import ExeatError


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


def local_key(home: Path, role: Literal["issuer", "journal", "holder"]) -> Ed25519PrivateKey:
    """The machine's key for `role`, made on first use."""
    path = private_folder(private_folder(home) / "keys") / f"{role}.pem"
    try:
        if not path.exists():
            create_once(path, private_pem(Ed25519PrivateKey.generate()))
        key = serialization.load_pem_private_key(path.read_bytes(), password=None)
    except OSError as error:
        raise ExeatError(f"cannot use the {role} key {path}: {error.strerror}") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        reason = f"{path} is not an Ed25519 private key"
        raise ExeatError(reason, "restore it from a backup, or remove it to get a new one")
    return key


def private_pem(key: Ed25519PrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
