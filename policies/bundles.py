"""A team's policy as an OPA bundle: Wasm, data, sources and a manifest, in a gzipped tar."""

import gzip
import hashlib
import io
import json
import re
import tarfile
import zlib
from collections.abc import Mapping
from typing import Any, Self

import orjson

from policies.disk import DATA_FILES, is_rule
from policies.errors import ExeatError

ENTRYPOINT = "exeat/org"
VERSION = 1  # of `metadata.exeat` in the manifest
MAX_BUNDLE = 64 * 2**20  # packed or unpacked
LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")

MANIFEST, SIGNATURES, DATA, WASM = ".manifest", ".signatures.json", "data.json", "policy.wasm"

_BUILD = "make it with `exeat policy build`"


class Bundle:
    """Well formed, which is not to say verified. `origin` names it in messages."""

    def __init__(self, files: Mapping[str, bytes], origin: str) -> None:
        self.files, self.origin = files, origin
        if WASM not in files:
            raise ExeatError(f"{origin} holds no Wasm", _BUILD)
        if any(name != DATA and name.rpartition("/")[2] in DATA_FILES for name in files):
            raise ExeatError(f"{origin} holds data outside {DATA}, which would go unread", _BUILD)
        self.wasm = files[WASM]
        self.sources = [
            text.decode(errors="replace") for name, text in files.items() if is_rule(name)
        ]
        try:
            self.data: Any = orjson.loads(files.get(DATA, b"{}"))
            self._manifest: dict[str, Any] = orjson.loads(files.get(MANIFEST, b"{}"))
            self.hashes = {name: _hash(name, files[name]) for name in files if name != SIGNATURES}
            ours = self._manifest.get("metadata", {}).get("exeat", {})
            if ours.get("version", VERSION) > VERSION:
                raise ExeatError(f"{origin} was built by a newer exeat", "upgrade exeat")
            self.serial = int(ours.get("serial", 0))
            """Rises with each build, so that an old bundle can be told from a new one."""
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise ExeatError(f"{origin} has malformed data or a malformed manifest") from None
        self.label = "-".join(LABEL.findall(str(self._manifest.get("revision") or "")))[:64]
        self.digest = hashlib.sha256(repr(sorted(self.hashes.items())).encode()).hexdigest()

    @classmethod
    def unpack(cls, archive: bytes, origin: str) -> Self:
        files: dict[str, bytes] = {}
        try:
            plain = gzip.GzipFile(fileobj=io.BytesIO(archive)).read(MAX_BUNDLE + 1)
            if len(plain) > MAX_BUNDLE:
                raise ExeatError(f"{origin} unpacks to more than {MAX_BUNDLE} bytes")
            with tarfile.open(fileobj=io.BytesIO(plain), mode="r:") as members:
                for member in (each for each in members if not each.isdir()):
                    name = member.name.removeprefix("./").lstrip("/")
                    if name in files or not member.isfile() or member.issparse():
                        raise ValueError(f"{name[:100]!r} is there twice, or is not a plain file")
                    files[name] = plain[member.offset_data : member.offset_data + member.size]
        except (tarfile.TarError, EOFError, OSError, zlib.error, ValueError) as error:
            raise ExeatError(f"{origin} is not an OPA bundle: {error}", _BUILD) from None
        except RecursionError:  # tarfile follows each extended header with a call
            raise ExeatError(f"{origin} is not an OPA bundle: too many headers", _BUILD) from None
        return cls(files, origin)

    def pack(self) -> bytes:
        """The same files always give the same archive."""
        plain = io.BytesIO()
        with tarfile.open(fileobj=plain, mode="w") as archive:
            for name, content in sorted(self.files.items()):
                member = tarfile.TarInfo(f"/{name}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        return gzip.compress(plain.getvalue(), 6, mtime=0)

    def released(self, label: str, serial: int) -> "Bundle":
        # Without the `wasm` entry an OPA server runs the sources, and so has all its built-ins.
        manifest = {key: value for key, value in self._manifest.items() if key != "wasm"}
        metadata = {"exeat": {"version": VERSION, "serial": serial}}
        return self.adding(
            MANIFEST, orjson.dumps(manifest | {"revision": label, "metadata": metadata})
        )

    def adding(self, name: str, content: bytes) -> "Bundle":
        return Bundle({**self.files, name: content}, self.origin)


def _hash(name: str, content: bytes) -> str:
    """As OPA signs it. JSON is first made compact, with keys sorted and numbers as written."""
    if name in (DATA, MANIFEST):
        value = json.loads(content, parse_int=orjson.Fragment, parse_float=orjson.Fragment)
        content = orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
        content = content.replace(b"\xe2\x80\xa8", rb"\u2028").replace(b"\xe2\x80\xa9", rb"\u2029")
    return hashlib.sha256(content).hexdigest()
