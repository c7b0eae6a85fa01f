"""The policy's one way to the file system, which a sandbox may have had a hand in."""

import hashlib
import os
import shutil
import ssl
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from policies.config import Token
from policies.errors import ExeatError

MAX_FILE = 64 * 2**20
DATA_FILES = ("data.json", "data.yaml", "data.yml")


@dataclass(frozen=True, slots=True)
class Disk:
    vetted: Mapping[Path, str] | None = None
    """The SHA-256 of each file as it was when found trustworthy. Nothing else is then read."""
    exposed: Callable[[Path], bool] = lambda path: False
    """Whether a sandbox could write at a path."""

    def read(self, path: Path) -> bytes:
        try:
            with path.open("rb") as file:
                content = file.read(MAX_FILE + 1)
        except OSError as error:
            raise ExeatError(f"can't read the policy's {path}: {error.strerror}") from None
        if len(content) > MAX_FILE:
            raise ExeatError(f"{path} is larger than {MAX_FILE} bytes")
        digest = hashlib.sha256(content).hexdigest()
        if self.vetted is not None and self.vetted.get(path.absolute()) != digest:
            raise ExeatError(f"{path} changed while the policy was loading", "try again")
        return content

    def files(self, path: Path) -> list[Path]:
        """As `policy_files`, with any that has gone since it was vetted: reading that one fails."""
        root = path.absolute()
        try:
            found = set(policy_files(root))
        except OSError as error:
            raise ExeatError(
                f"can't read the policy's {error.filename}: {error.strerror}"
            ) from None
        below = (file for file in self.vetted or () if root in file.parents)
        return sorted(found | {file for file in below if _is_policy(file.relative_to(root))})

    def opa(self) -> str:
        """The program runs outside any sandbox, so it must not be one that a sandbox put there."""
        hint = "install OPA, or use a bundle that `exeat policy build` made elsewhere"
        for folder in os.get_exec_path():
            if program := shutil.which("opa", path=folder or "."):
                if os.path.isabs(program) and not self.exposed(Path(program)):
                    return program
                hint = f"{program} is where a sandbox could write; install OPA outside the project"
        raise ExeatError("compiling Rego needs the opa program, which is not on PATH", hint)

    def tls(self, ca_file: Path | None) -> ssl.SSLContext:
        """Trusts `ca_file` alone, or else the system's roots."""
        if not ca_file:
            return ssl.create_default_context()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            context.load_verify_locations(cadata=self.read(ca_file).decode("ascii", "ignore"))
        except (ssl.SSLError, ValueError):
            raise ExeatError(f"{ca_file} holds no PEM certificate") from None
        return context


def authorization(token: Token | None) -> dict[str, str]:
    """The header, read afresh each time, since token files are rotated."""
    if not token:
        return {}
    text = Disk().read(token.file).decode("latin-1") if token.file else os.getenv(token.env or "")
    text = (text or "").strip()
    if not (text and text.isascii() and text.isprintable()):
        raise ExeatError(f"{token.file or token.env} does not hold a token on one line")
    return {"Authorization": f"Bearer {text}"}


def policy_files(path: Path) -> list[Path]:
    """The files below `path` that make up a policy: Rego other than tests, and data documents."""
    return sorted(_walk(path, ())) if path.is_dir() else [path]


def is_rule(name: str) -> bool:
    return name.endswith(".rego") and not name.endswith("_test.rego")


def _walk(folder: Path, above: tuple[str, ...]) -> Iterator[Path]:
    """Follows links, as a ConfigMap's folders are. One that can't be listed is an error."""
    if (real := os.path.realpath(folder)) not in above:
        for entry in folder.iterdir():
            if not entry.name.startswith(".") and entry.is_dir():
                yield from _walk(entry, (*above, real))
            elif _is_policy(Path(entry.name)):
                yield entry


def _is_policy(relative: Path) -> bool:
    # Kubernetes keeps a second copy of a mounted ConfigMap in a hidden folder.
    hidden = any(part.startswith(".") for part in relative.parts)
    return not hidden and (is_rule(relative.name) or relative.name in DATA_FILES)
