"""The state folder, which several processes share, and files that appear in it whole."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from policies.errors import ExeatError


def private_folder(folder: Path) -> Path:
    """Make `folder` if need be, and close it to other users: it holds keys and the audit log."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder.stat().st_mode & 0o077:
            folder.chmod(0o700)
    except OSError as error:
        reason = f"cannot keep state in {folder}: {error.strerror}"
        raise ExeatError(reason, "set EXEAT_HOME to a folder that you own") from None
    return folder


def create_once(path: Path, content: bytes) -> None:
    """Of processes that race to create `path` one wins, and none sees it half written."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".new-") as draft:
        draft.write(content)
        draft.flush()
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, path)
    sync(path.parent)


def sync(path: Path) -> None:
    """Push a file, or the names in a folder, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
