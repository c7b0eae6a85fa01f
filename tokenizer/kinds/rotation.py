"""Keeping a refresh token that the server replaces each time it is used (RFC 9700, 4.14.2).

The newest is kept in the state folder or a broker's stores, encrypted under the one that the source
gives. Using a replaced token can revoke the whole grant, so processes take turns, and share the
access token too.
"""

import fcntl
import hmac
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from tokenizer.context import Shelf
from tokenizer.secret import unavailable

VERSION = 1
FOLDER = "refresh-tokens"
_NONCE = 12


@dataclass(frozen=True, slots=True, repr=False)
class Kept:
    refresh_token: str
    access_token: str = ""
    request: str = ""
    """What the access token was asked for with."""
    issued_at: float = 0
    expires_at: float = 0


class FolderShelf:
    def __init__(self, home: Path) -> None:
        self._home, self._folder = home, home / FOLDER

    @contextmanager
    def turn(self, name: str) -> Iterator[None]:
        self._home.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        with (self._folder / f"{name}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def read(self, name: str) -> bytes | None:
        try:
            return (self._folder / name).read_bytes()
        except FileNotFoundError:
            return None

    def write(self, name: str, data: bytes) -> None:
        draft = self._folder / f"{name}.new"
        with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._folder / name)
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class Keeper:
    """`first` is the source's token. A new one there starts a new record."""

    def __init__(self, shelf: Shelf, first: str) -> None:
        self._first = first
        self._shelf = shelf
        self._key = hmac.digest(first.encode(), b"exeat refresh token key", "sha256")
        self._name = hmac.digest(first.encode(), b"exeat refresh token name", "sha256").hex()[:32]
        self._unsaved: Kept | None = None

    @contextmanager
    def turn(self) -> Iterator[Kept]:
        try:
            with self._shelf.turn(self._name):
                kept = self._unsaved or self._load()
                self.save(kept)  # a token is spent only if its successor is likely to be saved
                yield kept
        except OSError as error:
            raise unavailable(f"its refresh token can't be saved: {error.strerror}") from None

    def save(self, kept: Kept) -> None:
        """If this raises, the token is still in memory, and the next turn saves it."""
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self._unsaved = kept
        version, nonce = bytes([VERSION]), os.urandom(_NONCE)
        sealed = AESGCM(self._key).encrypt(nonce, json.dumps(asdict(kept)).encode(), version)
        self._shelf.write(self._name, version + nonce + sealed)
        self._unsaved = None

    def _load(self) -> Kept:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        if (data := self._shelf.read(self._name)) is None:
            return Kept(self._first)
        version, nonce, sealed = data[:1], data[1 : 1 + _NONCE], data[1 + _NONCE :]
        if version > bytes([VERSION]):
            raise unavailable("its refresh token was saved by a newer exeat", "upgrade exeat")
        try:
            return Kept(**json.loads(AESGCM(self._key).decrypt(nonce, sealed, version)))
        except (InvalidTag, ValueError):
            hint = "authorise the client again, and put the new refresh token in its source"
            raise unavailable("its saved refresh token is damaged", hint) from None
