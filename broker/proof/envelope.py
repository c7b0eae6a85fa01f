"""Lines between a signed opening and a signed seal: the form of bundles and checkpoints.

One is read as a stream and never unpacked, so a hostile one can name no file and fill no disk.
"""

import gzip
import io
import zlib
from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import Any, BinaryIO, Literal, cast

import orjson

from broker.database import NewerFormat
from broker.keyfiles import parse_public_keys, public_text
from broker.proof.archive import Archive
from broker.proof.keyring import PublicKeys, sign
from broker.records import MAX_LINE
from policies.errors import ExeatError

VERSION = 1
SEAL_TYPE = "exeat-seal+jwt"
_SEAL = b'{"seal":'

type Kind = Literal["bundle", "checkpoint"]


class Unproven(ExeatError):
    """It is of the right kind, but is not as a trusted key signed it."""


def line_of(members: Mapping[str, object]) -> bytes:
    return orjson.dumps(members, option=orjson.OPT_APPEND_NEWLINE)


class Sealer:
    """Pass everything through `add`, from `opening` on, and end with `seal`."""

    def __init__(self, archive: Archive, kind: Kind) -> None:
        self._archive = archive
        self._kind = kind
        self._key = archive.keys.signer()  # for both ends, though it be rotated between them
        self._digest = sha256()

    def opening(self, claims: Mapping[str, object]) -> bytes:
        keys = self._archive.keys
        about = {"v": VERSION, "iat": int(self._archive.clock())}
        trusted = {"keys": [public_text(key) for key in keys.public()]}
        token = sign(self._key, f"exeat-{self._kind}+jwt", {**about, **trusted, **claims})
        return self.add(line_of({"exeat": self._kind, "v": VERSION, "opening": token}))

    def add(self, data: bytes) -> bytes:
        self._digest.update(data)
        return data

    def seal(self, claims: Mapping[str, object]) -> bytes:
        about = {"v": VERSION, "sha256": self._digest.hexdigest()}
        return line_of({"seal": sign(self._key, SEAL_TYPE, {**about, **claims})})


class Envelope:
    """Iterating gives the lines inside, and raises `Unproven` at the end unless the seal holds."""

    def __init__(self, file: BinaryIO, kind: Kind, keys: PublicKeys) -> None:
        buffered = cast("io.BufferedReader", file)
        zipped = buffered.peek(1)[:1] == b"\x1f"
        self._file = gzip.GzipFile(fileobj=file, mode="rb") if zipped else file
        try:
            first = self._line()
            about = orjson.loads(first)
        except (Unproven, ValueError):
            about = None
        match about:
            case {"exeat": str(found), "v": int(version), "opening": str(token)} if found == kind:
                if version > VERSION:
                    raise NewerFormat(f"the {kind}", version, VERSION)
            case _:
                command = "export" if kind == "bundle" else kind
                raise ExeatError(f"that is not a {kind}", f"`exeat audit {command}` writes one")
        signer, opening = keys.signer_of(token), keys.claims(token, f"exeat-{kind}+jwt")
        if signer is None or opening is None:
            raise Unproven("it was not signed by the log's key")
        self.opening = opening
        # Or a stolen, retired key could put its own records behind a real opening.
        self._sealer = PublicKeys([signer])
        self.sealed: dict[str, Any] = {}
        # The present key vouches for those before it, so that a verifier needs only the one.
        vouched = (parse_public_keys(text.encode(), f"the {kind}") for text in opening["keys"])
        self.keys = PublicKeys([*keys.public(), *(key for found in vouched for key in found)])
        self._digest = sha256(first)

    def __iter__(self) -> Iterator[bytes]:
        while not (line := self._line()).startswith(_SEAL):
            if not line:
                raise Unproven("it breaks off before its seal")
            self._digest.update(line)
            yield line
        sealed = self._sealer.claims(line[len(_SEAL) + 1 : -3].decode("latin-1"), SEAL_TYPE)
        if sealed is None or sealed.get("sha256") != self._digest.hexdigest():
            raise Unproven("it was changed after it was sealed")
        if not line.endswith(b'"}\n') or self._line():
            raise Unproven("something follows its seal")
        self.sealed = sealed

    def _line(self) -> bytes:
        try:
            return self._file.readline(MAX_LINE)
        except (gzip.BadGzipFile, zlib.error, EOFError):
            raise Unproven("its compressed data is damaged or cut short") from None
