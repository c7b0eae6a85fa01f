"""The released code, from git's history. Without that, as in a shallow clone, these tests skip.

A state folder holds private keys and this machine's paths, so none is kept as a fixture.
"""

import subprocess
import tarfile
from io import BytesIO

import pytest

from tests.support.programs import ROOT, program

RELEASE = "1976d1f"
PACKAGES = ("exeat", "sidecar", "broker", "tokenizer", "policies")


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A folder for PYTHONPATH."""
    command = [program("git"), "archive", RELEASE, *PACKAGES]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=60)
    if done.returncode:
        pytest.skip(f"this clone lacks {RELEASE}; `git fetch --unshallow` brings it")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder
