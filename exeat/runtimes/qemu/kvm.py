"""Whether to try KVM, and a way to it for a QEMU that has no devices."""

import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path

from exeat.runtimes.namespace import linux
from policies.errors import ExeatError

VARIABLE = "EXEAT_VM_KVM"
DEVICE = "/dev/kvm"


def is_worth_trying(environ: Mapping[str, str], cpuinfo: Path = Path("/proc/cpuinfo")) -> bool:
    """A /dev/kvm without the processor's help runs only kernels that were built for it."""
    match environ.get(VARIABLE, ""):
        case "":
            return re.search(r"^flags.*\b(vmx|svm)\b", cpuinfo.read_text(), re.M) is not None
        case "0" | "1" as choice:
            return choice == "1"
    raise ExeatError(f"{VARIABLE} must be 0 or 1", "0 always emulates, and 1 always tries KVM")


def open_device() -> int:
    """A descriptor that the sandbox's user may open afresh, as QEMU will."""
    device = os.open(DEVICE, os.O_RDWR)
    if os.geteuid() != 0:
        return device
    # Root's sandbox is a user who owns nothing. It gets a node of its own, on no path.
    number = os.fstat(device).st_rdev
    os.close(device)
    folder = linux.new_filesystem("tmpfs", linux.NO_SETUID)
    try:
        os.mknod("kvm", stat.S_IFCHR, number, dir_fd=folder)
        os.chmod("kvm", 0o666, dir_fd=folder)
        return os.open("kvm", os.O_RDWR, dir_fd=folder)
    finally:
        os.close(folder)
