"""Enters the namespaces, as a user with no more rights than the sandbox should have.

An ordinary user stays who they are. Root must not: even with no capabilities, it owns
`/etc/shadow`. It becomes a user who owns nothing, and the folders that it lends are mounted with
their owner's id mapped to that user's.
"""

import os
from collections.abc import Callable
from typing import NamedTuple

from exeat.runtimes.namespace import linux
from exeat.runtimes.steps import Kind, Step

INSIDE_ID = 1000  # what root is called inside; tools behave differently for uid 0
# One that no distribution assigns, else `nobody`, for containers that have only 65,536.
_SPARE_IDS = (0x7FFD_E8EA, 65534)
_USER, _MOUNT, _NET, _PID, _IPC, _UTS, _CGROUP = (1 << bit for bit in (28, 17, 30, 29, 27, 26, 25))
_NAMESPACES = _MOUNT | _NET | _PID | _IPC | _UTS | _CGROUP


class Entered(NamedTuple):
    trees: dict[Step, int]
    """A detached mount for each step that shows something of the host."""
    still_root: str = ""
    """Why the sandbox owns root's files after all, if it does."""


def enter_namespaces(steps: list[Step], *, as_root: bool = False) -> Entered:
    """Afterwards this process has every capability inside, and its next child is process 1.

    With `as_root` its user is called root inside, and so keeps the capabilities across exec.
    """
    lent, spare = lend(steps)
    if spare is not None:
        inside = 0 if as_root else INSIDE_ID
        os.setgroups([])
        linux.call("setns", _user_namespace(inside, inside, spare), _USER)
        linux.call("unshare", _NAMESPACES)
        os.setresgid(inside, inside, inside)
        os.setresuid(inside, inside, inside)
        return lent
    uid, gid = os.geteuid(), os.getegid()
    linux.call("unshare", _USER | _NAMESPACES)
    linux.write_setting("/proc/self/setgroups", "deny")
    for table, own in (("uid_map", uid), ("gid_map", gid)):
        linux.write_setting(f"/proc/self/{table}", f"{0 if as_root else own or INSIDE_ID} {own} 1")
    return Entered(plain_trees(steps), lent.still_root)


def lend(steps: list[Step]) -> tuple[Entered, int | None]:
    """Root's trees, and the user to whom they are lent. For anyone else, none of either."""
    if os.geteuid() != 0:
        return Entered({}), None
    try:
        spare = _spare_id()
        return Entered(_lend_trees(steps, spare)), spare
    except OSError as error:
        # Inside another user namespace, "root" may be an ordinary user already.
        return Entered({}, str(error.strerror) if os.stat("/etc").st_uid == 0 else ""), None


def plain_trees(steps: list[Step]) -> dict[Step, int]:
    return {step: _tree(step) for step in steps if step.kind in (Kind.SHOW, Kind.LEND)}


def open_exactly(folder: int, path: str, create: Callable[[int, str], None] | None = None) -> int:
    """Open `path` below `folder`, following no link: a sandbox may have made any of them."""
    here = os.dup(folder)
    names = [name for name in path.split("/") if name]
    for position, name in enumerate(names, 1):
        last = position == len(names)
        try:
            if create and not _exists(here, name):
                create(here, name) if last else make_folder(here, name)
            flags = os.O_PATH | os.O_NOFOLLOW | (0 if last else os.O_DIRECTORY)
            below = os.open(name, flags, dir_fd=here)
        finally:
            os.close(here)
        here = below
    return here


def make_folder(folder: int, name: str) -> None:
    os.mkdir(name, 0o755, dir_fd=folder)


def _exists(folder: int, name: str) -> bool:
    return os.access(name, os.F_OK, dir_fd=folder, follow_symlinks=False, effective_ids=True)


def _tree(step: Step) -> int:
    root = os.open("/", os.O_PATH)
    try:
        source = open_exactly(root, step.source)
    except OSError as error:
        raise OSError(error.errno, error.strerror, step.source) from None
    finally:
        os.close(root)
    tree = linux.clone_tree(source)
    os.close(source)
    access = 0 if step.writable else linux.READ_ONLY
    linux.restrict(tree, access | linux.NO_SETUID | linux.NO_DEVICES)
    return tree


def _lend_trees(steps: list[Step], spare: int) -> dict[Step, int]:
    trees = plain_trees(steps)
    mappings: dict[tuple[int, int], int] = {}
    for step, tree in trees.items():
        if step.kind == Kind.LEND:
            status = os.fstat(tree)
            owner = (status.st_uid, status.st_gid)
            if owner not in mappings:
                mappings[owner] = _user_namespace(*owner, spare)
            try:
                linux.restrict(tree, 0, ids=mappings[owner])
            except OSError as error:
                reason = f"the file system of {step.source} can't map ids"
                raise OSError(error.errno, reason) from None
    for mapping in mappings.values():
        os.close(mapping)
    return trees


def _spare_id() -> int:
    def is_mapped(wanted: int, table: str) -> bool:
        with open(table, "rb") as rows:
            ranges = [[int(number) for number in row.split()] for row in rows]
        return any(first <= wanted < first + count for first, _, count in ranges)

    for spare in _SPARE_IDS:
        if is_mapped(spare, "/proc/self/uid_map") and is_mapped(spare, "/proc/self/gid_map"):
            return spare
    raise OSError(0, "this user namespace has no other user")


def _user_namespace(uid: int, gid: int, spare: int) -> int:
    """A namespace in which `uid` and `gid` stand for `spare`. It takes a process to make one."""
    (ready, tell_ready), (done, tell_done) = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.close(tell_done)
            linux.call("unshare", _USER)
            os.close(tell_ready)
            os.read(done, 1)
        except OSError as error:
            os.write(tell_ready, bytes([error.errno or 1]))
        finally:
            os._exit(0)
    os.close(tell_ready)
    try:
        if failure := os.read(ready, 1):
            raise OSError(failure[0], os.strerror(failure[0]))
        linux.write_setting(f"/proc/{child}/uid_map", f"{uid} {spare} 1")
        linux.write_setting(f"/proc/{child}/gid_map", f"{gid} {spare} 1")
        return os.open(f"/proc/{child}/ns/user", os.O_RDONLY)
    finally:
        for descriptor in (ready, done, tell_done):
            os.close(descriptor)
        os.waitpid(child, 0)
