"""Where this process may make cgroups: only below its own, so that its own limits still bind."""

import errno
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

CONTROLLERS = ("cpuacct", "cpu", "memory", "pids")


@cache  # this process may move, in `_hand_down`
def usable_folders() -> Mapping[str, Path]:
    """By controller. In version 2 they share one folder, which always accounts for CPU time."""
    try:
        texts = (Path("/proc/self", name).read_text() for name in ("cgroup", "mountinfo"))
        own = own_folders(*texts)
    except OSError:
        return {}
    own = {name: folder for name, folder in own.items() if os.access(folder, os.W_OK)}
    found = {name: own[name] for name in CONTROLLERS if name in own}
    if (unified := own.get("")) and len(found) < len(CONTROLLERS):
        found = dict.fromkeys(("cpuacct", *_hand_down(unified)), unified) | found
    return found


def own_folders(memberships: str, mounts: str) -> dict[str, Path]:
    """By version 1 controller, and under "" for version 2. See cgroups(7)."""
    paths = {
        name: Path(path)
        for _, names, path in (line.split(":", 2) for line in memberships.splitlines())
        for name in names.split(",")
    }
    folders: dict[str, Path] = {}
    for line in mounts.splitlines():
        fields = line.split()
        root, point, kind, options = fields[3], fields[4], fields[-3], fields[-1]
        for name in {"cgroup": options.split(","), "cgroup2": [""]}.get(kind, ()):
            path = paths.get(name)
            if path and path.is_relative_to(root) and ".." not in path.parts:
                folders.setdefault(name, point / path.relative_to(root))
    return folders


def is_unified(folder: Path) -> bool:
    return (folder / "cgroup.controllers").exists()


def enable_controllers(folder: Path) -> list[str]:
    """For the cgroups below a version 2 folder. Raises `OSError` if it holds a process."""
    names = [
        name for name in (folder / "cgroup.controllers").read_text().split() if name in CONTROLLERS
    ]
    if "memory" not in names:  # the others alone would turn the folder into one for threads
        return []
    (folder / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in names))
    return names


def _hand_down(folder: Path) -> list[str]:
    """A cgroup can't both hold a process and hand controllers down. If alone, this one moves."""
    with suppress(OSError):
        try:
            return enable_controllers(folder)
        except OSError as error:
            members = (folder / "cgroup.procs").read_text().split()
            if error.errno != errno.EBUSY or members != [str(os.getpid())]:
                raise
        (folder / "launcher").mkdir(exist_ok=True)
        (folder / "launcher" / "cgroup.procs").write_text("0")
        return enable_controllers(folder)
    return []
