"""A small root file system, made of this machine's own programs, to stand for an image."""

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.support.programs import ROOT

PROGRAMS = (
    *("bash", "sh", "cat", "chmod", "curl", "env", "getent", "grep", "id", "ln", "ls", "mkdir"),
    *("mv", "rm", "setsid", "sleep", "stty", "touch", "true", "unshare"),
)


def root_file_system():
    programs = [shutil.which(name, path="/usr/bin:/bin") for name in PROGRAMS]
    key = hashlib.sha256(repr([(p, os.stat(p).st_mtime) for p in programs]).encode())
    root = ROOT / f".tools/rootfs-{key.hexdigest()[:12]}"
    if not root.exists():
        root.parent.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=root.parent, prefix="rootfs-"))
        _fill(draft, programs)
        with suppress(OSError):  # another process may have been quicker
            draft.rename(root)
        shutil.rmtree(draft, ignore_errors=True)
    return root


def _fill(root, programs):
    root.chmod(0o755)
    for name in ("bin", "lib", "lib64"):
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    (root / "etc").mkdir()
    (root / "etc/os-release").write_text("ID=exeat-test\n")
    linked = subprocess.check_output(["ldd", *programs], text=True)
    for path in {*programs, *re.findall(r"(/\S+) \(0x", linked)}:
        copy = root / path.lstrip("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
