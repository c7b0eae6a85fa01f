"""Signing with a private key that an agent may have made up.

OpenSSL tests a key's primes as it loads it, and holds the interpreter's lock meanwhile: half a
second for an honest RSA key, and far longer for a crafted one. So only keys that can be loaded
without that are taken, and plain arithmetic checks them.
"""

import base64
import re
from typing import Any

import jwt
from cryptography.exceptions import InternalError, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from tokenizer.fly.steps import invalid

MAX_RSA_BITS = 4096
MAX_PEM = 4096

_CURVES = {"secp256r1": "ES256", "secp384r1": "ES384", "secp521r1": "ES512"}
_PEM = re.compile(
    rb"-----BEGIN ((?:RSA |EC )?)PRIVATE KEY-----([A-Za-z0-9+/=\s]+)-----END \1PRIVATE KEY-----"
)
# RFC 5958: a sequence, its version, and then the identifier of RSA, EC or Ed25519.
_PKCS8 = re.compile(
    rb"(?s)\x30(?:[\x00-\x7f]|\x81.|\x82..)\x02\x01[\x00\x01]\x30[\x00-\x7f]\x06"
    rb"(?:\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01\x01|\x07\x2a\x86\x48\xce\x3d\x02\x01|\x03\x2b\x65\x70)"
)


def signed(claims: dict[str, Any], pem: bytes, *, rsa_only: bool = False) -> str:
    """A JWT."""
    try:
        key = _load(pem)
        if isinstance(key, rsa.RSAPrivateKey) and _adds_up(key.private_numbers()):
            return jwt.encode(claims, key, "RS256")
        if not rsa_only:
            if isinstance(key, ec.EllipticCurvePrivateKey) and key.curve.name in _CURVES:
                return jwt.encode(claims, key, _CURVES[key.curve.name])
            if isinstance(key, ed25519.Ed25519PrivateKey):
                return jwt.encode(claims, key, "EdDSA")
    except (ValueError, TypeError, UnsupportedAlgorithm, InternalError, jwt.PyJWTError):
        pass
    kinds = "" if rsa_only else "ECDSA, Ed25519, or "
    raise invalid(f"its private_key is not PEM for {kinds}RSA of up to {MAX_RSA_BITS} bits")


def _load(pem: bytes) -> object:
    block = _PEM.search(pem) if len(pem) <= MAX_PEM else None
    if block and (block[1] or _PKCS8.match(base64.b64decode(block[2]))):
        return load_pem_private_key(block[0], None, unsafe_skip_rsa_key_validation=True)
    return None


def _adds_up(key: rsa.RSAPrivateNumbers) -> bool:
    """RFC 8017 section 3.2, but for the primality. Without that, a signature is merely wrong."""
    n, e, p, q = key.public_numbers.n, key.public_numbers.e, key.p, key.q
    return (
        n.bit_length() <= MAX_RSA_BITS
        and (p * q, n % 2) == (n, 1)
        and min(p, q, e) > 2
        and max(key.d, key.iqmp) < n
        and e < 2**64
        and (key.dmp1, key.dmq1) == (key.d % (p - 1), key.d % (q - 1))
        and e * key.dmp1 % (p - 1) == e * key.dmq1 % (q - 1) == key.iqmp * q % p == 1
    )
