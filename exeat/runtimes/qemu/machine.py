"""The machine: QEMU's arguments, and the script that gives the guest this sandbox's files."""

import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from exeat.runtimes.qemu import cpio, wire

IMAGE = Path(wire.FOLDER, "image")
LIBRARY = Path(wire.FOLDER, "lib")
PLAN = Path(wire.FOLDER, "plan.json")
KVM_DESCRIPTOR = 100  # the sandbox's /dev/kvm is a link to it

# Never shared. Through this sandbox's /proc, the guest's kernel could write QEMU's memory.
_KERNEL_FOLDERS = ("/proc", "/sys", "/dev")
# In the guest's own memory, which is faster than 9p and has no quirks.
_SCRATCH = ("/tmp", "/var/tmp", "/run", "/dev/shm")
_MAX_SHARES = 28  # each takes one of the 32 slots on the PCI bus

_KERNEL_OPTIONS = (
    *("console=ttyS0", "quiet", "panic=-1"),
    *("no_timer_check", "tsc=reliable"),  # a busy host fails these checks of the timers
    "cryptomgr.notests",
)
_PREPARE = f"""\
#!/busybox sh
set -e
/busybox mkdir -p /proc /new
/busybox mount -t proc proc /proc
for module in /modules/*; do insmod $module; done
ip link set lo up
ip address add {wire.ADDRESS}/24 dev eth0
ip link set eth0 up
ip route add default via {wire.GATEWAY}
cd /proc/sys
echo 1 >net/ipv4/conf/eth0/route_localnet
echo 1 >net/ipv4/conf/eth0/accept_local
echo 0 >net/ipv4/ip_unprivileged_port_start
echo exeat >kernel/hostname
mount -t tmpfs -o mode=755 root /new
cd /new
mkdir proc sys dev
mount -t proc proc proc
mount -t sysfs sysfs sys
mount -t devtmpfs dev dev
mkdir dev/pts
mount -t devpts devpts dev/pts
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
cp -r {wire.FOLDER} dev
"""


def python_command(python: str, module: str) -> list[str]:
    start = f"import sys; sys.path.append('{LIBRARY}'); from {__package__}.{module} import main"
    return [python, "-ISB", "-X", "utf8", "-c", f"{start}; main()"]


class MachineError(Exception):
    pass


class Machine:
    def __init__(self, qemu: str, cpus: int, memory: int, live: Sequence[str]) -> None:
        """`live` are the paths that may change during the run, which the guest must not cache."""
        self._qemu, self._cpus, self._memory, self._live = qemu, cpus, memory, live
        self._shares: list[str] = []
        script = _PREPARE + "".join(f"{shlex.join(line)}\n" for line in self._boot())
        files = {str(path)[1:]: path.read_bytes() for path in LIBRARY.rglob("*.py")}
        self.initramfs = os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600)
        with open(self.initramfs, "wb", closefd=False) as file:
            file.write((IMAGE / "initramfs").read_bytes())
            file.write(cpio.archive({"init": os.fsencode(script), **files}))

    def arguments(self, *, kvm: bool) -> list[str]:
        # Not QEMU's `microvm` board: it has no timer against which a busy host can calibrate.
        options = [
            ("-machine", "q35,sata=off,smbus=off,i8042=off,vmport=off,smm=off"),
            ("-accel", "kvm" if kvm else "tcg,tb-size=96"),
            ("-cpu", "host" if kvm else "max,la57=off"),
            ("-smp", str(self._cpus)),
            ("-m", f"{self._memory >> 20}M"),
            ("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
            ("-display", "none"),
            ("-serial", "stdio"),
            ("-bios", "qboot.rom"),
            ("-kernel", str(IMAGE / "kernel")),
            ("-initrd", f"/proc/self/fd/{self.initramfs}"),
            ("-append", " ".join(_KERNEL_OPTIONS)),
            ("-netdev", f"user,id=net,net={wire.NETWORK},host={wire.GATEWAY},ipv6=off"),
            ("-device", "virtio-net-pci,netdev=net,romfile="),
        ]
        for number, folder in enumerate(self._shares):
            path, tag = folder.replace(",", ",,"), f"share{number}"
            options += [
                ("-fsdev", f"local,id={tag},path={path},security_model=none,multidevs=remap"),
                ("-device", f"virtio-9p-pci,fsdev={tag},mount_tag={tag}"),
            ]
        words = [word for option in options for word in option]
        return [self._qemu, "-nodefaults", "-no-user-config", "-no-reboot", *words]

    def _boot(self) -> Iterator[Sequence[str]]:
        """The commands that follow `_PREPARE`."""
        for entry in sorted(Path("/").iterdir()):
            if entry.is_symlink():
                yield "ln", "-s", os.readlink(entry), f"/new{entry}"
            elif not entry.is_dir():
                raise MachineError(
                    f"a virtual machine can't have the file {entry}: mount it deeper"
                )
            elif str(entry) not in (*_KERNEL_FOLDERS, *_SCRATCH):
                yield from self._share(str(entry), f"/new{entry}")
        for folder in _SCRATCH:
            yield "mkdir", "-p", f"/new{folder}"
            yield "mount", "-t", "tmpfs", "-o", "nosuid,nodev", "scratch", f"/new{folder}"
            if entries := sorted(Path(folder).iterdir()):
                yield from self._share(folder, f"/host{folder}")
            for entry in entries:
                if entry.is_symlink():
                    yield "ln", "-s", os.readlink(entry), f"/new{entry}"
                else:
                    yield "mkdir" if entry.is_dir() else "touch", f"/new{entry}"
                    yield "mount", "--bind", f"/host{entry}", f"/new{entry}"
        python = python_command(sys.executable, "guest")
        if libraries := os.environ.get("LD_LIBRARY_PATH"):
            yield "export", f"LD_LIBRARY_PATH={libraries}"
        yield "exec", "setpriv", "--nnp", "/busybox", "switch_root", "/new", *python

    def _share(self, folder: str, target: str) -> Iterator[Sequence[str]]:
        if len(self._shares) == _MAX_SHARES:
            raise MachineError(
                f"a virtual machine can have {_MAX_SHARES} top-level folders at most"
            )
        is_live = any(Path(path).is_relative_to(folder) for path in self._live)
        cache = "mmap" if is_live else "loose"
        options = f"trans=virtio,version=9p2000.L,msize=262144,nosuid,nodev,cache={cache}"
        yield "mkdir", "-p", target
        yield "mount", "-t", "9p", "-o", options, f"share{len(self._shares)}", target
        self._shares.append(folder)
