"""Compile the built-in Rego into the Wasm that ships. A test checks that the two agree."""

import subprocess
import tarfile
import tempfile
from pathlib import Path

POLICIES = Path(__file__).resolve().parent.parent / "policies"


def build(opa: str = "opa") -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch, "bundle.tar.gz")
        # A relative path, because the module holds its sources' names.
        command = [opa, "build", "-t", "wasm", "-o", str(bundle), "exeat/chain/chain.rego"]
        subprocess.run(command, check=True, cwd=POLICIES / "rego")
        with tarfile.open(bundle) as archive:
            module = archive.extractfile("/policy.wasm")
            assert module is not None
            return module.read()


if __name__ == "__main__":
    (POLICIES / "builtin.wasm").write_bytes(build())
