"""This machine's end of a copy. What comes out of a sandbox is hostile. All of it blocks."""

import os
import stat
import tarfile
import tempfile
from itertools import takewhile
from pathlib import Path
from typing import IO

from exeat.home import state_home
from exeat.sandboxes import transfer
from exeat.sandboxes.trees import Quota
from exeat.trust import sandbox_may_write
from policies.errors import ExeatError

MAX_BYTES, MAX_FILES = 2**40, 10**7  # the manager's own limits are lower
_SAFE_MODE = 0o755  # nothing that others could write


def packed(source: Path) -> tuple[IO[bytes], int | None]:
    """A file and its mode, or else an archive of a folder, whose links stay links."""
    mode = source.stat().st_mode
    if stat.S_ISREG(mode):
        return source.open("rb"), mode & 0o777
    if not stat.S_ISDIR(mode):
        raise ExeatError(f"{source} is neither a file nor a folder")
    archive = spool()
    try:
        transfer.pack(source.resolve(), "", archive, _quota())
        archive.flush()
    except BaseException:
        archive.close()
        raise
    return archive, None


def spool() -> IO[bytes]:
    return tempfile.TemporaryFile()


def place_file(content: IO[bytes], target: Path, mode: int) -> None:
    """A link that is at `target` is replaced, and not written through."""
    content.seek(0)
    target.parent.mkdir(parents=True, exist_ok=True)
    folder = target.parent.resolve()
    # So that a configuration which came this way waits for `exeat trust`.
    with sandbox_may_write([folder / target.name], state_home()):
        transfer.write_file(folder, target.name, content, mode & _SAFE_MODE)


def place_folder(archive: IO[bytes], target: Path) -> list[str]:
    """Returns the links that were left out because they lead out of the folder."""
    left_out: list[str] = []

    def admit(names: list[str], member: tarfile.TarInfo) -> bool:
        member.mode &= _SAFE_MODE
        if member.issym() and not _stays_within(member.linkname, len(names) - 1):
            left_out.append("/".join(names))
            return False
        return True

    archive.flush()
    target.mkdir(parents=True, exist_ok=True)
    with sandbox_may_write([folder := target.resolve()], state_home()):
        transfer.unpack(folder, "", archive, _quota(), admit)
    return left_out


def _stays_within(link: str, depth: int) -> bool:
    """A `..` after a name could climb out of another link, so only leading ones will do."""
    steps = [step for step in link.split("/") if step not in ("", ".")]
    climbs = len([*takewhile(os.pardir.__eq__, steps)])
    return not link.startswith("/") and climbs <= depth and os.pardir not in steps[climbs:]


def _quota() -> Quota:
    return Quota(MAX_BYTES, MAX_FILES, "max_transfer")
