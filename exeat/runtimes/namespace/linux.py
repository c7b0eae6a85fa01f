"""The system calls that the standard library lacks, or that some builds of Python do.

A mount is held as a descriptor.
"""

import ctypes
import os
import struct

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long

MACHINE = os.uname().machine
MACHINES = ("x86_64", "aarch64")

# The numbers on each of MACHINES. From 424 on, they are the same everywhere.
_NUMBERS = {
    "add_key": (248, 217),
    "capset": (126, 91),
    "chmod": (90, None),
    "clone": (56, 220),
    "clone3": (435, 435),
    "creat": (85, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "fsconfig": (431, 431),
    "fsmount": (432, 432),
    "fsopen": (430, 430),
    "io_uring_setup": (425, 425),
    "keyctl": (250, 219),
    "landlock_add_rule": (445, 445),
    "landlock_create_ruleset": (444, 444),
    "landlock_restrict_self": (446, 446),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "mount": (165, 40),
    "mount_setattr": (442, 442),
    "move_mount": (429, 429),
    "open": (2, None),
    "open_tree": (428, 428),
    "openat": (257, 56),
    "openat2": (437, 437),
    "pidfd_open": (434, 434),
    "pidfd_send_signal": (424, 424),
    "pivot_root": (155, 41),
    "prctl": (157, 167),
    "request_key": (249, 218),
    "setfsgid": (123, 152),
    "setfsuid": (122, 151),
    "setns": (308, 268),
    "socket": (41, 198),
    "statx": (332, 291),
    "syncfs": (306, 267),
    "umount2": (166, 39),
    "unshare": (272, 97),
}

READ_ONLY, NO_SETUID, NO_DEVICES, _ID_MAPPED = 0x1, 0x2, 0x4, 0x100000
FOLLOWER, SHARED = 1 << 19, 1 << 20  # MS_SLAVE and MS_SHARED
HERE = -100  # AT_FDCWD

_AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH, _AT_RECURSIVE = 0x100, 0x1000, 0x8000
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_EMPTY_PATHS = 0x44
_FSCONFIG_SET_STRING, _FSCONFIG_CMD_CREATE = 1, 6
_FS_CLOEXEC = 1
_MS_RECURSIVE, _MS_PRIVATE = 1 << 14, 1 << 18
_MNT_DETACH = 2
_STATX_ATTR_MOUNT_ROOT = 0x2000


def number(name: str) -> int | None:
    return _NUMBERS[name][MACHINES.index(MACHINE)]


def call(name: str, *args: int | str | bytes | ctypes.Array[ctypes.c_char]) -> int:
    words = [
        ctypes.c_long(arg)
        if isinstance(arg, int)
        else os.fsencode(arg)
        if type(arg) is str
        else arg
        for arg in (*args, *[0] * (6 - len(args)))
    ]
    result: int = _libc.syscall(ctypes.c_long(number(name) or -1), *words)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def clone_tree(folder: int, path: str = "") -> int:
    """A detached copy of the mounts at `path`. A final symbolic link is not followed."""
    flags = _OPEN_TREE_CLONE | os.O_CLOEXEC | _AT_RECURSIVE | _AT_SYMLINK_NOFOLLOW | _AT_EMPTY_PATH
    return call("open_tree", folder, path, flags)


def new_filesystem(kind: str, attributes: int = NO_SETUID | NO_DEVICES, **options: str) -> int:
    context = call("fsopen", kind, _FS_CLOEXEC)
    try:
        for key, value in {"source": kind, **options}.items():
            call("fsconfig", context, _FSCONFIG_SET_STRING, key, value)
        call("fsconfig", context, _FSCONFIG_CMD_CREATE)
        return call("fsmount", context, _FS_CLOEXEC, attributes)
    finally:
        os.close(context)


def restrict(tree: int, attributes: int, *, recursive: bool = True, ids: int | None = None) -> None:
    """Add `attributes`, and cut the tree off from the host's later mounts, and theirs from its."""
    attributes |= 0 if ids is None else _ID_MAPPED
    request = struct.pack("4Q", attributes, 0, _MS_PRIVATE, ids or 0)
    flags = _AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
    call("mount_setattr", tree, "", flags, request, len(request))


def propagate(path: str, direction: int) -> None:
    call("mount", 0, path, 0, _MS_RECURSIVE | direction, 0)


def detach(path: str) -> None:
    call("umount2", path, _MNT_DETACH)


def attach(tree: int, target: int) -> None:
    call("move_mount", tree, "", target, "", _MOVE_MOUNT_EMPTY_PATHS)


def is_mount(path: str) -> bool:
    status = ctypes.create_string_buffer(256)
    try:
        call("statx", HERE, path, _AT_SYMLINK_NOFOLLOW, 0, status)
    except FileNotFoundError:
        return False
    return bool(struct.unpack_from("Q", status, 8)[0] & _STATX_ATTR_MOUNT_ROOT)


def switch_root(root: int) -> None:
    """See pivot_root(2) on using "." twice. Nothing of the old root stays in the namespace."""
    os.fchdir(root)
    call("pivot_root", ".", ".")
    detach(".")
    os.chdir("/")


def trim_heap() -> None:
    """Give freed memory back to the kernel, which glibc does only when asked."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def write_setting(path: str, value: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(value.encode())
