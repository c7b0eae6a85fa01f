"""From Rego sources to a bundle, by the `opa` program."""

import hashlib
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from policies.bundles import ENTRYPOINT, Bundle
from policies.disk import Disk
from policies.errors import ExeatError
from policies.wasm import keep

BUILD_SECONDS = 120

_ORIGIN = "the compiled Rego"


def compile_rego(paths: Sequence[Path], cache: Path | None, disk: Disk) -> Bundle:
    """Compiles a copy of the sources, so that what was read is exactly what is compiled."""
    sources: dict[str, bytes] = {}
    folders: dict[str, Path] = {}
    for number, path in enumerate(map(Path.absolute, paths)):
        files = disk.files(path)
        if not files:
            raise ExeatError(
                f"{path} holds no Rego", "add a .rego file, or drop it from policy.rego"
            )
        folder = folders[f"policy-{number}"] = path.parent if files == [path] else path
        for file in files:
            text = disk.read(file).removeprefix(b"\xef\xbb\xbf")
            sources[f"policy-{number}/{file.relative_to(folder)}"] = text

    digest = hashlib.sha256(repr(sources).encode()).hexdigest()
    kept = cache and cache / f"{digest}.tar.gz"
    if kept:
        with suppress(OSError, ExeatError):  # absent, or damaged
            return Bundle.unpack(kept.read_bytes(), _ORIGIN)
    archive = _opa_build(disk.opa(), sources, folders)
    if kept:
        keep(kept, archive)
    return Bundle.unpack(archive, _ORIGIN)


def _opa_build(opa: str, sources: dict[str, bytes], folders: dict[str, Path]) -> bytes:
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
        except OSError as error:
            raise ExeatError(f"can't run {opa}: {error.strerror}") from None
        if done.returncode == 0:
            return Path(scratch, "bundle.tar.gz").read_bytes()
    message = (done.stdout + done.stderr).strip().removeprefix("error: ")
    for name, folder in folders.items():
        message = message.replace(f"{name}/", f"{folder}/")
    hint = "the team's rules go in `package exeat.org`" if "entrypoint" in message else ""
    raise ExeatError(f"the Rego does not compile: {message}", hint)
