"""What a path passes through on the way to its file."""

import errno
import os
from collections.abc import Iterable
from pathlib import Path

MAX_LINKS = 40  # the kernel's own limit


def route(path: Path) -> list[Path]:
    """Each folder and symbolic link that the kernel visits, in order, and last the real path.

    Whoever can replace any one of them decides what `path` means.
    """
    visited: list[Path] = []
    here, links = Path("/"), 0
    ahead = list(reversed(path.absolute().parts))
    while ahead:
        name = ahead.pop()
        step = here.parent if name == ".." else here / name
        visited.append(step)
        if not os.path.islink(step):
            here = step
        elif (links := links + 1) > MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))
        else:
            ahead += reversed(step.readlink().parts)
    return visited if visited[-1] == here else [*visited, here]


def real(path: Path | str) -> Path:
    return Path(os.path.realpath(path))


def within(path: Path, folder: Path) -> bool:
    """`Path.is_relative_to`, which takes many times as long."""
    return f"{path}/".startswith(f"{str(folder).rstrip('/')}/")


def within_any(path: Path, folders: Iterable[Path]) -> bool:
    return any(within(path, folder) for folder in folders)
