"""The guest's kernel and initramfs, made once from the host's own packages."""

import hashlib
import os
import re
import shutil
import struct
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from exeat.links import real
from exeat.runtimes.qemu import cpio
from exeat.runtimes.view import SYSTEM_PATH
from policies.errors import ExeatError

KERNEL_VARIABLE, BUSYBOX_VARIABLE = "EXEAT_VM_KERNEL", "EXEAT_VM_BUSYBOX"
QEMU = "qemu-system-x86_64"

_VERSION = 1  # of what is built, and part of its name
DRIVERS = ("virtio_pci", "virtio_net", "9pnet_virtio", "9p")
_GET_A_KERNEL = (
    "install linux-image-amd64 (Debian; the cloud kernel has no 9p), or set "
    f"{KERNEL_VARIABLE} to the boot/vmlinuz-VERSION of an unpacked kernel package"
)
_XZ, _ZSTD = b"\xfd7zXZ\0", b"\x28\xb5\x2f\xfd"


def find_qemu() -> str:
    """Not on PATH, which may hold a folder that a sandbox can write."""
    if os.uname().machine != "x86_64":
        raise ExeatError("the qemu runtime needs Linux on x86-64")
    if found := shutil.which(QEMU, path=os.pathsep.join(map(str, SYSTEM_PATH))):
        return found
    raise ExeatError(f"{QEMU} is not installed", "install qemu-system-x86")


def find_busybox(environ: Mapping[str, str]) -> Path:
    named = environ.get(BUSYBOX_VARIABLE)
    places = [folder / name for name in ("busybox", "busybox.static") for folder in SYSTEM_PATH]
    for path in [Path(named)] if named else places:
        with suppress(OSError, struct.error):
            if _is_static(path.read_bytes()):
                return path
    raise ExeatError(
        f"{named} is not a static busybox" if named else "there is no static busybox",
        f"install busybox-static, or set {BUSYBOX_VARIABLE} to one",
    )


@dataclass(frozen=True, slots=True)
class Kernel:
    path: Path
    modules: list[Path]
    """Those that the guest needs, each after those that it depends on."""


def find_kernel(environ: Mapping[str, str], boot: Path = Path("/boot")) -> Kernel:
    """The one that is named, else the newest that will do."""
    named = environ.get(KERNEL_VARIABLE)
    installed = sorted(
        boot.glob("vmlinuz-*"), key=lambda p: [*map(int, re.findall(r"\d+", p.name))]
    )
    reasons = []
    for path in [real(named)] if named else reversed(installed):
        try:
            path.open("rb").close()
            return Kernel(path, _modules(path))
        except OSError as error:
            reasons.append(f"can't read {error.filename}: {error.strerror}")
        except ExeatError as error:
            reasons.append(error.reason)
    raise ExeatError("; ".join(reasons) or f"there is no kernel in {boot}", _GET_A_KERNEL)


def build(kernel: Kernel, busybox: Path, cache: Path) -> Path:
    """A folder in `cache` that holds `kernel` and `initramfs`. Several launchers may race."""
    parts = [(str(p), p.stat().st_size, p.stat().st_ctime_ns) for p in (kernel.path, busybox)]
    image = cache / f"vm-{_VERSION}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}"
    if image.is_dir():
        return image
    files = {f"modules/{n:02}.ko": _unpack(p.read_bytes()) for n, p in enumerate(kernel.modules)}
    contents = {
        "kernel": _quick_to_boot(kernel.path.read_bytes()),
        "initramfs": cpio.archive({"busybox": busybox.read_bytes(), **files}),
    }
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        (draft := Path(scratch, "image")).mkdir()
        draft.chmod(0o755)  # QEMU may be another user
        for name, content in contents.items():
            with (draft / name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fchmod(file.fileno(), 0o644)
                os.fsync(file.fileno())
        try:
            draft.rename(image)
        except OSError:
            if not image.is_dir():
                raise
    return image


def _modules(kernel: Path) -> list[Path]:
    """Dependencies are read from the modules, since an unpacked package has no modules.dep."""
    version, root = kernel.name.removeprefix("vmlinuz-"), kernel.parent.parent
    folder = root / "usr/lib/modules" / version
    folder = folder if folder.is_dir() else root / "lib/modules" / version
    present = {_name(path) for path in (folder / "modules.builtin").read_text().split()}
    available = {_name(path): path for path in folder.rglob("*.ko*")}
    ordered = []

    def add(name: str) -> None:
        if name in present:
            return
        if name not in available:
            raise ExeatError(f"{kernel} has no {name} driver")
        present.add(name)
        found = re.search(rb"\0depends=([\w,-]+)\0", _unpack(available[name].read_bytes()))
        for other in found[1].decode().split(",") if found else ():
            add(_name(other))
        ordered.append(available[name])

    for driver in DRIVERS:
        add(driver)
    return ordered


def _name(module: Path | str) -> str:
    return os.path.basename(module).partition(".")[0].replace("-", "_")


def _unpack(data: bytes) -> bytes:
    """Whatever follows the compressed stream is dropped."""
    if data.startswith(_XZ):
        import lzma

        try:
            return lzma.LZMADecompressor().decompress(data)
        except lzma.LZMAError as error:
            raise ExeatError(f"the kernel or one of its modules is damaged: {error}") from None
    if data.startswith(_ZSTD):
        import zstandard

        return zstandard.ZstdDecompressor().decompressobj().decompress(data)
    return data


def _quick_to_boot(kernel: bytes) -> bytes:
    """The bare kernel, if it has a PVH entry point. Unpacking itself takes an emulated one long.

    The offsets are those of the kernel's Documentation/arch/x86/boot.rst.
    """
    if kernel[0x202:0x206] != b"HdrS":
        return kernel
    start = (kernel[0x1F1] + 1) * 512 + int.from_bytes(kernel[0x248:0x24C], "little")
    bare = _unpack(kernel[start:])
    entry_note = re.compile(rb"\x04\0\0\0[\x04\x08]\0\0\0\x12\0\0\0Xen\0")  # PHYS32_ENTRY
    return bare if bare.startswith(b"\x7fELF") and entry_note.search(bare) else kernel


def _is_static(program: bytes) -> bool:
    """An x86-64 ELF file that names no interpreter."""
    if not program.startswith(b"\x7fELF\x02") or program[18:20] != b"\x3e\0":
        return False
    table, size, count = struct.unpack_from("<32xQ14xHH", program)
    interpreter = (3,)
    return all(
        struct.unpack_from("<I", program, table + n * size) != interpreter for n in range(count)
    )
