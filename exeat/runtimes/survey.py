"""What lies in the shared folders that a sandbox must not use or change."""

import os
import re
import stat
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

MAX_ENTRIES = 10_000  # looked at in each shared folder, nearest the top first
MAX_GIT_CONFIG = 2**20


def survey(folder: Path) -> tuple[list[Path], list[Path]]:
    """The sockets and named pipes in `folder`, and the `.git` files of its submodules."""
    sockets, pointers = [], []
    for entry in islice(_walk(folder, skip=(".git", "node_modules", "site-packages")), MAX_ENTRIES):
        if entry.name == ".git" and entry.is_file():
            pointers.append(Path(entry))
        elif not (
            entry.is_file(follow_symlinks=False)
            or entry.is_dir(follow_symlinks=False)
            or entry.is_symlink()
        ):
            sockets.append(Path(entry))
    return sockets, pointers if os.path.isdir(folder / ".git/modules") else []


def bound_sockets() -> list[Path]:
    """The sockets that the host's programs listen on, wherever they lie."""
    paths = set()
    with suppress(OSError), open("/proc/net/unix", "rb") as table:
        paths = {row[7] for line in table if (row := line.rstrip(b"\n").split(None, 7))[7:]}
    names = (os.path.realpath(os.fsdecode(path)) for path in paths if path.startswith(b"/"))
    return [Path(name) for name in names if is_socket(name)]


def is_socket(path: Path | str) -> bool:
    try:
        return stat.S_ISSOCK(os.lstat(path).st_mode)
    except OSError:
        return False


def other_names(files: Iterable[Path], folders: Iterable[Path]) -> list[Path]:
    """The hard links to `files` in `folders`. A mount guards a name, not the file behind it."""
    linked = {}
    for path in files:
        with suppress(OSError):
            if stat.S_ISREG((status := path.stat()).st_mode) and status.st_nlink > 1:
                linked[status.st_ino] = status
    if not linked:
        return []
    return [
        Path(entry)
        for folder in folders
        for entry in _walk(folder)
        if entry.inode() in linked
        and os.path.samestat(entry.stat(follow_symlinks=False), linked[entry.inode()])
    ]


def git_controls(git: Path) -> list[Path]:
    """The files through which a repository makes the user's own git run a program."""
    if not os.path.isdir(git):
        return [git]  # at most, a worktree's pointer to the real folder
    controls = []
    for folder in _git_folders(git):
        with suppress(OSError):
            (folder / "hooks").mkdir()  # what isn't there can't be made read-only
            os.lchown(folder / "hooks", folder.stat().st_uid, folder.stat().st_gid)
        controls += [folder / "hooks", folder / "config", folder / "config.worktree"]
        controls += folder.glob("worktrees/*/commondir")
    if os.path.isfile(git / "config"):
        with suppress(OSError), (git / "config").open("rb") as config:
            pattern = rb'^\s*hookspath\s*=\s*"?([^"\n\0]*[^"\s\0])'
            found = re.findall(pattern, config.read(MAX_GIT_CONFIG), re.I | re.M)
            controls += [git.parent / os.fsdecode(path) for path in found]
    return [path for path in controls if os.path.exists(path)]


def git_redirects(git: Path) -> list[Path]:
    """Where a new file would send git to another folder for its hooks and configuration."""
    paths = (folder / "commondir" for folder in _git_folders(git))
    return [path for path in paths if not os.path.lexists(path)]


def _git_folders(git: Path) -> Iterator[Path]:
    """A repository's own folder, and those of its submodules, whose names may hold slashes."""
    ahead = deque([git])
    for _ in range(MAX_ENTRIES):
        if not ahead:
            return
        # A sandbox can move HEAD aside and bring it back in its next run, but not `config`.
        folder = ahead.popleft()
        if os.path.exists(folder / "HEAD") or os.path.isfile(folder / "config"):
            yield folder
            if not os.path.islink(folder / "modules"):
                ahead.append(folder / "modules")
        else:
            with suppress(OSError), os.scandir(folder) as entries:
                ahead += [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)]


def _walk(top: Path, skip: tuple[str, ...] = ()) -> Iterator[os.DirEntry[str]]:
    ahead = deque([str(top)])
    while ahead:
        with suppress(OSError), os.scandir(ahead.popleft()) as entries:
            for entry in entries:
                yield entry
                if entry.name not in skip and entry.is_dir(follow_symlinks=False):
                    ahead.append(entry.path)
