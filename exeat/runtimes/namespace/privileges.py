"""Gives up, for good, all that the namespaces alone would leave to the sandbox."""

import ctypes
import errno
import os
import socket
import stat
import struct
from collections.abc import Iterable
from contextlib import suppress

from exeat.runtimes.namespace import linux

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_SECCOMP = 1, 4, 22
_PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 24, 38
_CAPABILITY_VERSION_3 = 0x20080522
_KEYCTL_JOIN_SESSION_KEYRING = 1

_LANDLOCK_REFER, _LANDLOCK_RESOLVE_UNIX = 1 << 13, 1 << 16
_LANDLOCK_WITH_SOCKETS = 9  # the first version of the interface that has RESOLVE_UNIX

_AUDIT_ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_X32_CALLS = 0x40000000
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000

# Keyrings have no namespace. A filter can't see what io_uring, openat2 and clone3 are asked to do.
_ABSENT = ("add_key", "keyctl", "request_key", "io_uring_setup", "openat2", "clone3")
_NEW_USER_NAMESPACE = 0x10000000
# Other families, such as AF_VSOCK, ignore the network namespace.
_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
# A set-user-ID file left in the working folder would be live on the host. Which argument is a mode:
_MODES = {"chmod": 1, "fchmod": 1, "fchmodat": 2, "fchmodat2": 2, "creat": 1, "mknod": 1}
_MODES |= {"mknodat": 2, "open": 2, "openat": 3}


def die_with_parent(signal: int) -> None:
    linux.call("prctl", _PR_SET_PDEATHSIG, signal)


def forbid_user_namespaces() -> None:
    """In a new one, a process would have every capability again."""
    linux.write_setting("/proc/sys/user/max_user_namespaces", "0")


def drop_privileges(allowed_sockets: Iterable[str], user: int | None = None) -> None:
    with suppress(OSError):  # a kernel without keyrings
        linux.call("keyctl", _KEYCTL_JOIN_SESSION_KEYRING)
    with open("/proc/sys/kernel/cap_last_cap", "rb") as last:
        for capability in range(int(last.read()) + 1):
            linux.call("prctl", _PR_CAPBSET_DROP, capability)
    if user is not None:
        os.setgroups([])
        os.setresgid(user, user, user)
        os.setresuid(user, user, user)
    linux.call("prctl", _PR_SET_NO_NEW_PRIVS, 1)
    _refuse_host_sockets(allowed_sockets)
    linux.call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))
    filter_system_calls()


def filter_system_calls() -> None:
    linux.call("prctl", _PR_SET_NO_NEW_PRIVS, 1)
    # The command is the same user, and could otherwise trace this process or take its channel.
    linux.call("prctl", _PR_SET_DUMPABLE, 0)
    code = b"".join(_system_call_filter())
    program = ctypes.create_string_buffer(code)
    header = struct.pack("HP", len(code) // 8, ctypes.addressof(program))
    linux.call("prctl", _PR_SET_SECCOMP, 2, header)  # 2: SECCOMP_MODE_FILTER


def _refuse_host_sockets(allowed: Iterable[str]) -> None:
    """Where Landlock can, refuse every socket file made outside, even one that appears later."""
    try:
        version = linux.call("landlock_create_ruleset", 0, 0, 1)
    except OSError:
        return
    if version < _LANDLOCK_WITH_SOCKETS:
        return
    handled = struct.pack("Q", _LANDLOCK_RESOLVE_UNIX | _LANDLOCK_REFER)
    rules = linux.call("landlock_create_ruleset", handled, len(handled))
    # Any rule set forbids moving files between folders unless it says otherwise.
    rights = {"/": _LANDLOCK_REFER} | dict.fromkeys(allowed, _LANDLOCK_RESOLVE_UNIX)
    for path, right in rights.items():
        target = os.open(path, os.O_PATH)
        linux.call("landlock_add_rule", rules, 1, struct.pack("=Qi", right, target))
        os.close(target)
    linux.call("landlock_restrict_self", rules)
    os.close(rules)


def _system_call_filter() -> list[bytes]:
    """Classic BPF over `struct seccomp_data`. A jump counts the instructions that it skips."""

    def do(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
        return struct.pack("HBBI", code, if_true, if_false, value)

    def on(name: str, *body: bytes) -> list[bytes]:
        number = linux.number(name)
        return [] if number is None else [do(_IF_EQUAL, number, 0, len(body)), *body]

    def argument(position: int) -> bytes:
        return do(_LOAD, 16 + 8 * position)

    allow, absent = do(_RETURN, _ALLOW), do(_RETURN, _FAIL | errno.ENOSYS)
    # The 32-bit interfaces number their calls differently, so they would slip past the rest.
    code = [do(_LOAD, 4), do(_IF_EQUAL, _AUDIT_ARCH[linux.MACHINE], 1), absent]
    code += [do(_LOAD, 0), do(_IF_AT_LEAST, _X32_CALLS, 0, 1), absent]
    for name in _ABSENT:
        code += on(name, absent)
    for name in ("clone", "unshare"):  # for a container, whose limit on them is the host's
        refuse = do(_RETURN, _FAIL | errno.EPERM)
        code += on(name, argument(0), do(_IF_ANY_BIT, _NEW_USER_NAMESPACE, 0, 1), refuse, allow)
    known = [do(_IF_EQUAL, family, len(_FAMILIES) - n) for n, family in enumerate(_FAMILIES)]
    code += on("socket", argument(0), *known, do(_RETURN, _FAIL | errno.EAFNOSUPPORT), allow)
    for name, position in _MODES.items():
        test = [argument(position), do(_IF_ANY_BIT, stat.S_ISUID, 0, 1)]
        if name.startswith("open"):  # the mode is junk unless the flags ask for a new file
            creates = os.O_CREAT | (os.O_TMPFILE & ~os.O_DIRECTORY)
            test = [argument(position - 1), do(_IF_ANY_BIT, creates, 0, 3), *test]
        code += on(name, *test, do(_RETURN, _FAIL | errno.EPERM), allow)
    return [*code, allow]
