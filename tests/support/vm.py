"""Where the tests' virtual machines get their kernel."""

import os

from exeat.runtimes.qemu import image
from policies.errors import ExeatError
from tests.support.programs import ROOT, program, unavailable

UNPACKED = ROOT / ".tools/vm"


def vm_environment():
    """Names the packages that the setup unpacked, else those that are installed."""
    program(image.QEMU)
    found = {image.KERNEL_VARIABLE: "boot/vmlinuz-*", image.BUSYBOX_VARIABLE: "**/bin/busybox"}
    environ = {name: str(path) for name, glob in found.items() for path in UNPACKED.glob(glob)}
    environ |= os.environ
    try:
        kernel, busybox = image.find_kernel(environ), image.find_busybox(environ)
    except ExeatError as error:
        unavailable(error.reason)
    return {image.KERNEL_VARIABLE: str(kernel.path), image.BUSYBOX_VARIABLE: str(busybox)}
