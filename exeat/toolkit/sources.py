"""The team's Rego as `opa` is shown it: a copy of just the files that the sidecar would compile."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exeat.home import state_home
from exeat.trust import guarded_disk
from policies.config import Source
from policies.disk import Disk
from policies.errors import ExeatError

OPA_SECONDS = 300


def local_sources(policy: Source) -> tuple[Path, ...]:
    """A built bundle is not source: it was tested and linted where it was built."""
    return () if policy.bundle_file else policy.rego


def careful_disk() -> Disk:
    """Runs no `opa` that a sandbox could have written. With no state, no sandbox has run."""
    home = state_home()
    return guarded_disk(home) if home.exists() else Disk()


def shown(path: Path) -> Path:
    """From the working folder if it lies below it."""
    path, here = path.absolute(), Path.cwd()
    return path.relative_to(here) if path.is_relative_to(here) else path


@dataclass(frozen=True, slots=True)
class Sources:
    program: str
    folder: Path
    originals: dict[str, Path]
    """Each copy's name in `folder`, and where it came from."""

    @property
    def roots(self) -> list[str]:
        return sorted({name.partition("/")[0] for name in self.originals})

    def opa(self, *words: str) -> subprocess.CompletedProcess[str]:
        """Rego can read the environment, so it gets only what a version manager's shim needs."""
        try:
            return subprocess.run(
                [self.program, *words],
                cwd=self.folder,
                env={name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=OPA_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise ExeatError(f"opa {words[0]} did not end within {OPA_SECONDS}s") from None

    def json(self, *words: str) -> Any:
        done = self.opa(*words)
        try:
            return json.loads(done.stdout)
        except ValueError:
            raise self.failure(done.stdout + done.stderr) from None

    def in_own_names(self, text: str) -> str:
        for name, original in self.originals.items():
            text = text.replace(name, str(original))
        return text.strip()

    def failure(self, output: str) -> ExeatError:
        return ExeatError(f"the Rego does not compile: {self.in_own_names(output)}")


@contextmanager
def copied(paths: Sequence[Path], tests: Sequence[Path] = ()) -> Iterator[Sources]:
    """Given the folders themselves, `opa` would also load any YAML in them as data."""
    disk = careful_disk()
    originals: dict[str, Path] = {}
    for number, path in enumerate(paths):
        top = path.absolute() if path.is_dir() else path.absolute().parent
        if not (files := disk.files(path)):
            raise ExeatError(f"{shown(path)} holds no Rego", "add a .rego file, or leave it out")
        originals |= {f"policy-{number}/{file.relative_to(top)}": shown(file) for file in files}
    originals |= {f"tests/{number}-{file.name}": shown(file) for number, file in enumerate(tests)}
    with tempfile.TemporaryDirectory() as scratch:
        for name, original in originals.items():
            copy = Path(scratch, name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(disk.read(original).removeprefix(b"\xef\xbb\xbf"))
        yield Sources(disk.opa(), Path(scratch), originals)
