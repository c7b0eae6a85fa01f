"""A team's Rego as an OPA bundle: read from disk, or built from source with `opa`."""

import hashlib
import io
import shutil
import subprocess
import tarfile
import tempfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import orjson

from policies.errors import ExeatError
from policies.wasm import keep

ENTRYPOINT = "exeat/org"
MAX_BUNDLE = 64 * 2**20  # unpacked
BUILD_SECONDS = 120

_DATA_FILES = ("data.json", "data.yaml", "data.yml")
_BUILD = f"opa build -t wasm -e {ENTRYPOINT} FOLDER"


@dataclass(frozen=True, slots=True)
class Bundle:
    wasm: bytes
    data: Any
    sources: tuple[str, ...]

    @classmethod
    def load(cls, paths: Sequence[Path], cache: Path | None) -> Self:
        """`paths` are Rego files and folders, or one built bundle."""
        try:
            if not any(path.name.endswith((".tar.gz", ".tgz")) for path in paths):
                return cls._unpack(_build(paths, cache), "the compiled Rego")
            if len(paths) > 1:
                raise ExeatError(
                    "policy.rego mixes a bundle with other policy", "build them as one"
                )
            return cls._unpack(_read(paths[0]), str(paths[0]))
        except OSError as error:
            raise ExeatError(f"can't read the policy {error.filename}: {error.strerror}") from None

    @classmethod
    def _unpack(cls, archive: bytes, origin: str) -> Self:
        files: dict[str, bytes] = {}
        room = MAX_BUNDLE
        try:
            with tarfile.open(fileobj=io.BytesIO(archive), mode="r:gz") as members:
                for member in members:
                    room -= member.size + tarfile.BLOCKSIZE
                    if room < 0:
                        raise ExeatError(f"{origin} unpacks to more than {MAX_BUNDLE} bytes")
                    if member.isfile() and (content := members.extractfile(member)):
                        files[member.name.removeprefix(".").lstrip("/")] = content.read()
            data = orjson.loads(files.get("data.json", b"{}"))
        except (tarfile.TarError, EOFError, OSError, zlib.error, ValueError) as error:
            raise ExeatError(f"{origin} is not an OPA bundle: {error}", f"run {_BUILD}") from None
        if "policy.wasm" not in files:
            raise ExeatError(f"{origin} holds no Wasm", f"run {_BUILD}")
        sources = [text.decode(errors="replace") for name, text in files.items() if _is_rule(name)]
        return cls(files["policy.wasm"], data, tuple(sources))


def policy_files(path: Path) -> list[Path]:
    """The files below `path` that make up a policy: Rego other than tests, and data documents."""
    if not path.is_dir():
        return [path]
    return sorted(
        file
        for file in path.rglob("*")
        # Kubernetes keeps a second copy of a mounted ConfigMap in a hidden folder.
        if not any(part.startswith(".") for part in file.relative_to(path).parts)
        and (_is_rule(file.name) or file.name in _DATA_FILES)
    )


def _is_rule(name: str) -> bool:
    return name.endswith(".rego") and not name.endswith("_test.rego")


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(MAX_BUNDLE + 1)
    if len(content) > MAX_BUNDLE:
        raise ExeatError(f"{path} is larger than {MAX_BUNDLE} bytes")
    return content


def _build(paths: Sequence[Path], cache: Path | None) -> bytes:
    """Compile a copy of the sources, so that the cache's key is exactly what was compiled."""
    sources: dict[str, bytes] = {}
    folders: dict[str, Path] = {}
    for number, path in enumerate(paths):
        files = policy_files(path)
        if not files:
            raise ExeatError(
                f"{path} holds no Rego", "add a .rego file, or drop it from policy.rego"
            )
        folder = folders[f"policy-{number}"] = path if path.is_dir() else path.parent
        for file in files:
            text = _read(file).removeprefix(b"\xef\xbb\xbf")
            sources[f"policy-{number}/{file.relative_to(folder)}"] = text

    digest = hashlib.sha256(repr(sources).encode()).hexdigest()
    kept = cache and cache / f"{digest}.tar.gz"
    if kept and kept.exists():
        return kept.read_bytes()
    archive = _opa_build(sources, folders)
    if kept:
        keep(kept, archive)
    return archive


def _opa_build(sources: dict[str, bytes], folders: dict[str, Path]) -> bytes:
    opa = shutil.which("opa")
    if not opa:
        raise ExeatError(
            "compiling policy.rego needs the opa program, which is not on PATH",
            f"install OPA, or point policy.rego at a bundle made elsewhere with {_BUILD}",
        )
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in sources.items():
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).write_bytes(text)
        command = [opa, "build", "-t", "wasm", "-e", ENTRYPOINT, *folders]
        try:
            done = subprocess.run(
                command, cwd=scratch, capture_output=True, text=True, timeout=BUILD_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise ExeatError(f"opa did not compile the Rego within {BUILD_SECONDS}s") from None
        if done.returncode == 0:
            return Path(scratch, "bundle.tar.gz").read_bytes()
    message = (done.stdout + done.stderr).strip().removeprefix("error: ")
    for name, folder in folders.items():
        message = message.replace(f"{name}/", f"{folder}/")
    hint = "the team's rules go in `package exeat.org`" if "entrypoint" in message else ""
    raise ExeatError(f"the Rego does not compile: {message}", hint)
