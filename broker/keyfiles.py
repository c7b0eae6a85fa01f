"""Keys and chains as files that people hand to each other."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from broker import keys
from broker.chains import MAX_CHAIN_BYTES
from broker.database import NewerFormat
from policies.errors import ExeatError

CHAIN_FILE_VERSION = 1
MAX_KEY_BYTES = 256 * 1024
MAX_KEYS = 64
PREFIX = "ed25519:"

_RAW = re.compile(r"[A-Za-z0-9_-]{43}")
_BAD_KEY = (ValueError, TypeError, UnsupportedAlgorithm)


def public_text(key: Ed25519PublicKey) -> str:
    """One word, to paste into a command or a configuration."""
    return PREFIX + keys.encode(key.public_bytes_raw())


def public_pem(key: Ed25519PublicKey) -> str:
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    return key.public_bytes(serialization.Encoding.PEM, form).decode()


def to_jwks(public: Iterable[Ed25519PublicKey]) -> dict[str, Any]:
    """RFC 7517 section 5."""
    about = {"alg": "EdDSA", "use": "sig"}
    return {"keys": [keys.to_jwk(key) | about | {"kid": keys.key_id(key)} for key in public]}


def parse_public_keys(data: bytes, source: str) -> list[Ed25519PublicKey]:
    """From `ed25519:…`, PEM, OpenSSH, a JWK or a JWKS. A JWKS may hold none that is of use."""
    data = data.strip()
    if b"PRIVATE KEY" in data:
        raise ExeatError(f"{source} is a private key", "`exeat key show` prints its public half")
    key: object = None
    try:
        if data.startswith(b"{"):
            return _from_json(json.loads(data), source)
        if data.startswith(PREFIX.encode()):
            key = _from_raw(data.decode().removeprefix(PREFIX))
        elif data.startswith(b"ssh-"):
            key = serialization.load_ssh_public_key(data)
        elif data.count(b"-----BEGIN") > 1:
            raise ExeatError(f"{source} holds several keys", "give each a file, or use a JWKS")
        else:
            key = serialization.load_pem_public_key(data)
    except (*_BAD_KEY, RecursionError):
        pass
    if not isinstance(key, Ed25519PublicKey):
        raise ExeatError(f"{source} is not an Ed25519 public key", "`exeat key show` prints one")
    return [key]


def read_public_keys(path: Path) -> list[Ed25519PublicKey]:
    return parse_public_keys(read_file(path, "public key", MAX_KEY_BYTES), str(path))


def read_private_key(path: Path) -> Ed25519PrivateKey:
    return parse_private_key(read_file(path, "private key", MAX_KEY_BYTES), str(path))


def parse_private_key(data: bytes, source: str) -> Ed25519PrivateKey:
    key: object
    try:
        if b"OPENSSH PRIVATE KEY" in data:
            key = serialization.load_ssh_private_key(data, password=None)
        else:
            key = serialization.load_pem_private_key(data, password=None)
    except _BAD_KEY:
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        reason = f"{source} is not an unencrypted Ed25519 private key"
        raise ExeatError(reason, "give the file that `exeat key new` wrote, not its .pub")
    return key


def chain_text(links: Sequence[str]) -> str:
    return json.dumps({"version": CHAIN_FILE_VERSION, "links": links}, indent=2) + "\n"


def read_unverified_links(path: Path) -> list[str]:
    try:
        content = json.loads(read_file(path, "chain", 2 * MAX_CHAIN_BYTES))
    except (ValueError, RecursionError):
        content = None
    match content:
        case {"version": int(version)} if version > CHAIN_FILE_VERSION:
            raise NewerFormat(str(path), version, CHAIN_FILE_VERSION)
        case {"version": 1, "links": [_, *_] as links} if all(map(_is_token, links)):
            return list(links)
    raise ExeatError(f"{path} is not a chain file", "`exeat delegate` writes one")


def read_file(path: Path, what: str, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ExeatError(f"can't read the {what} {path}: {error.strerror}") from None
    if len(data) > limit:
        raise ExeatError(f"{path} is over {limit:,} bytes, the limit for a {what}")
    return data


def _is_token(value: object) -> bool:
    return isinstance(value, str) and value.isascii() and value.count(".") == 2


def _from_json(content: dict[str, Any], source: str) -> list[Ed25519PublicKey]:
    listed = [content] if "kty" in content else content.get("keys")
    if not isinstance(listed, list) or not all(isinstance(jwk, dict) for jwk in listed):
        raise ExeatError(f"{source} is neither a JWK nor a JWKS")
    if any("d" in jwk for jwk in listed):
        raise ExeatError(f"{source} holds a private key", "replace that key: others may have it")
    # RFC 7517 section 5: keys of other kinds are passed over.
    ours = [jwk for jwk in listed if (jwk.get("kty"), jwk.get("crv")) == ("OKP", "Ed25519")]
    if len(ours) > MAX_KEYS:
        raise ExeatError(f"{source} holds more than {MAX_KEYS} Ed25519 keys")
    return [_from_raw(jwk.get("x", "")) for jwk in ours if jwk.get("use", "sig") == "sig"]


def _from_raw(text: str) -> Ed25519PublicKey:
    if not _RAW.fullmatch(text):
        raise ValueError
    return Ed25519PublicKey.from_public_bytes(keys.decode(text))
