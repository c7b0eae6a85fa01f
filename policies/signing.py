"""OPA's bundle signature: one JWT, in `.signatures.json`, that lists every file with its hash."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jwt
import orjson
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from policies.bundles import SIGNATURES, Bundle
from policies.errors import ExeatError

type PublicKey = rsa.RSAPublicKey | ec.EllipticCurvePublicKey | ed25519.Ed25519PublicKey

_BAD_KEY = (ValueError, TypeError, UnsupportedAlgorithm)
_KINDS = "RSA of 2048 bits or more, P-256 or Ed25519"


def new_key() -> tuple[bytes, bytes]:
    """The private and the public PEM. RSA, which every OPA verifies with no further option."""
    key, pem = rsa.generate_private_key(65537, 3072), serialization.Encoding.PEM
    return (
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo),
    )


def public_key(pem: bytes, path: Path) -> PublicKey:
    if b"PRIVATE KEY" in pem:
        raise ExeatError(f"{path} is a private key", "a sidecar needs only the public half")
    try:
        key: Any = serialization.load_pem_public_key(pem)
        _algorithm(key)
    except _BAD_KEY:
        raise ExeatError(f"{path} is not a PEM public key: {_KINDS}") from None
    checked: PublicKey = key
    return checked


def signatures(bundle: Bundle, pem: bytes, path: Path) -> bytes:
    """The content of `.signatures.json`."""
    try:
        key: Any = serialization.load_pem_private_key(pem, password=None)
        algorithm = _algorithm(key.public_key())
    except _BAD_KEY:
        raise ExeatError(f"{path} is not an unencrypted PEM private key: {_KINDS}") from None
    files = [
        {"name": name, "hash": digest, "algorithm": "SHA-256"}
        for name, digest in bundle.hashes.items()
    ]
    token = jwt.encode({"files": files}, key, algorithm, headers={"kid": "default"})
    return orjson.dumps({"signatures": [token]})


def verify(bundle: Bundle, keys: Sequence[PublicKey]) -> None:
    """Raises unless one of `keys` signed exactly these files."""
    if SIGNATURES not in bundle.files:
        raise ExeatError(f"{bundle.origin} is not signed", "build it with --key")
    try:
        (token,) = json.loads(bundle.files[SIGNATURES])["signatures"]
        claims = _claims(token, keys, bundle.origin)
        signed = {file["name"].lstrip("/"): file["hash"] for file in claims["files"]}
    except (jwt.PyJWTError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ExeatError(f"{bundle.origin} has a malformed or expired signature") from None
    if claims.get("scope"):
        raise ExeatError(f"{bundle.origin} is signed for a scope", "sign it without one")
    for name in sorted(signed.keys() | bundle.hashes.keys()):
        if signed.get(name) != bundle.hashes.get(name):
            what = "added" if name not in signed else "changed or removed"
            raise ExeatError(f"{name[:100]!r} was {what} after {bundle.origin} was signed")


def _claims(token: str, keys: Sequence[PublicKey], origin: str) -> Mapping[str, Any]:
    for key in keys:
        try:
            # The key decides the algorithm, and never the token (RFC 8725 section 3.1).
            return jwt.decode(token, key, [_algorithm(key)])
        except (jwt.InvalidSignatureError, jwt.InvalidAlgorithmError):
            continue
    raise ExeatError(f"{origin} is not signed by any key in bundle_keys")


def _algorithm(key: object) -> str:
    if isinstance(key, rsa.RSAPublicKey) and key.key_size >= 2048:
        return "RS256"
    if isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name == "secp256r1":
        return "ES256"
    if isinstance(key, ed25519.Ed25519PublicKey):
        return "EdDSA"
    raise TypeError
