"""What is the qemu runtime's own. The contract is in test_contract.py. Boots are few."""

import json
import os
import pty
import re
import select
import socket
import subprocess
import sys
import termios
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from exeat.runtimes.base import Limits, Mount, SandboxSpec
from exeat.runtimes.qemu import image, kvm, visits
from exeat.runtimes.qemu.monitor import last_words
from exeat.runtimes.qemu.runtime import OVERHEAD, QemuRuntime, size
from policies.errors import ExeatError
from tests.support.vm import vm_environment

MIB = 1 << 20

# A launcher with no sidecar.
LAUNCHER = """
import asyncio, contextlib, json, pathlib, sys
from exeat.runtimes.base import Command, Limits, Mount, SandboxSpec
from exeat.runtimes.qemu.runtime import QemuRuntime

async def run(sandbox):
    await sandbox.listeners()
    return await sandbox.run(Command(["bash", "-c", script], variables, {}))

script, variables, limits = json.loads(sys.argv[1])
work = pathlib.Path.cwd()
spec = SandboxSpec(work.parent / "home", Mount(work, work, True), limits=Limits(**limits))
with contextlib.closing(QemuRuntime().create(spec)) as sandbox:
    sys.exit(asyncio.run(run(sandbox)))
"""
TOUR = """
    echo early >late; cat late >/dev/null; echo ready >/dev/stderr
    read -r; date +%s.%N >time; cat late >seen; echo timed >&2
    uname -r >kernel; nproc >cpus; grep MemTotal /proc/meminfo >memory; ulimit -u >processes
    cat /proc/self/status >status; env >variables
    (echo >/dev/udp/192.0.2.1/9) 2>udp
    cat
"""


def descendants(pid):
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parents[path.parent.name] = path.read_text().rpartition(")")[2].split()[1]
    found = [str(pid)]
    for parent in found:
        found += [child for child in parents if parents[child] == parent]
    return [Path("/proc", pid) for pid in found]


@pytest.fixture(scope="module")
def tour(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vm").resolve()
    for name in ("work", "home"):
        (folder / name).mkdir()
    work, payload = folder / "work", os.urandom(3 * MIB)
    (work / "qboot.rom").write_text("QEMU would run this, if it looked here")
    job = [TOUR, {"CHOSEN": "by-the-parent"}, {"cpus": 0.5, "memory": 512 * MIB, "processes": 40}]
    with subprocess.Popen(
        [sys.executable, "-c", LAUNCHER, json.dumps(job)],
        cwd=work,
        env=os.environ | vm_environment() | {"EXEAT_HOME": str(folder / "state")},
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
    ) as process:
        try:
            assert process.stderr.readline() == b"ready\n"
            *_, monitor, qemu = descendants(process.pid)
            outside = SimpleNamespace(
                arguments=(qemu / "cmdline").read_text().split("\0"),
                status=(qemu / "status").read_text(),
                monitors_status=(monitor / "status").read_text(),
                variables=(qemu / "environ").read_text() + (monitor / "environ").read_text(),
                network=(qemu / "net/dev").read_text(),
            )
            (work / "late").write_text("written meanwhile")
            before = time.time()
            os.write(process.stdin.fileno(), b"\n")
            assert process.stderr.readline() == b"timed\n"
            after = time.time()
            output, errors = process.communicate(payload, timeout=150)
        finally:
            process.kill()
    assert (process.returncode, errors) == (0, b"")
    return SimpleNamespace(
        said={path.name: path.read_text() for path in work.iterdir()},
        outside=outside,
        echoed=output == payload,
        between=(before, after),
    )


def field(text, name):
    return re.search(rf"^{name}:\s*(\S+)", text, re.M)[1]


@pytest.mark.slow
class TestAMachine:
    def test_has_its_own_kernel_and_an_ordinary_user(self, tour):
        kernel = vm_environment()[image.KERNEL_VARIABLE]
        assert kernel.endswith(f"vmlinuz-{tour.said['kernel'].strip()}")
        assert field(tour.said["status"], "Uid") != "0"
        assert int(field(tour.said["status"], "CapPrm"), 16) == 0
        assert field(tour.said["status"], "NoNewPrivs") == "1"

    def test_is_sized_by_the_limits(self, tour):
        assert (tour.said["cpus"], tour.said["processes"]) == ("1\n", "40\n")
        assert 150 * MIB < int(field(tour.said["memory"], "MemTotal")) * 1024 < 256 * MIB

    def test_knows_the_time(self, tour):
        before, after = tour.between
        assert before - 2 < float(tour.said["time"]) < after + 2

    def test_passes_any_bytes(self, tour):
        assert tour.echoed

    def test_sees_what_the_host_writes_meanwhile(self, tour):
        assert tour.said["seen"] == "written meanwhile"

    def test_fails_other_udp_at_once(self, tour):
        assert "Permission denied" in tour.said["udp"]

    def test_runs_in_a_qemu_with_no_network_and_a_filter_of_its_own(self, tour):
        outside = tour.outside
        assert re.findall(r"^ *(\w+):", outside.network, re.M) == ["lo"]
        filters = [field(s, "Seccomp_filters") for s in (outside.status, outside.monitors_status)]
        assert int(filters[0]) == int(filters[1]) + 1

    def test_is_not_given_qemus_own_processes_or_devices(self, tour):
        shared = re.findall(r",path=([^,]*)", " ".join(tour.outside.arguments))
        assert "/usr" in shared
        assert not {"/", "/proc", "/sys", "/dev"} & {*shared}

    def test_alone_gets_the_commands_variables(self, tour):
        assert "CHOSEN=by-the-parent\n" in tour.said["variables"]
        assert "CHOSEN" not in tour.outside.variables


@pytest.mark.slow
def test_a_sibling_is_a_machine_too_with_a_terminal_and_pipes(ground_of):
    def read_until(pattern):
        seen = b""
        while not re.search(pattern, seen):
            assert select.select([master], [], [], 150)[0], seen
            try:
                seen += os.read(master, 4096)
            except OSError:
                pytest.fail(f"it ended, after {seen}")

    ground = ground_of("qemu")
    api = ground.site("api.test")
    ground.write(
        "child.sh",
        f"""cat /proc/sys/kernel/random/boot_id >child
        curl -sS {api.url}/child >&2; stty size; read line; echo "read $line"
        trap 'stty size' WINCH; trap 'exit 9' INT; echo waiting; while :; do sleep 0.2; done""",
    )
    script = """cat /proc/sys/kernel/random/boot_id >parent
        trap : INT; exeat run --agent helper --allow inherit -- bash child.sh 2>errors"""
    master, terminal = pty.openpty()
    ground.callback(os.close, master)
    termios.tcsetwinsize(master, (31, 97))
    options = {"cwd": ground.work, "env": ground.project.env}
    with subprocess.Popen(
        ground.command(script), preexec_fn=lambda: os.login_tty(terminal), **options
    ) as process:
        try:
            os.close(terminal)
            read_until(rb"31 97\r\n")
            os.write(master, b"this\r")
            read_until(rb"^this\r\nread this\r\nwaiting")
            termios.tcsetwinsize(master, (40, 120))
            read_until(rb"40 120")
            os.write(master, b"\x03")
            assert process.wait(60) == 9
        finally:
            process.kill()
    said = {name: (ground.work / name).read_text() for name in ("parent", "child")}
    hosts = Path("/proc/sys/kernel/random/boot_id").read_text()
    assert len({said["parent"], said["child"], hosts}) == 3
    assert (ground.work / "errors").read_text() == "ok"
    assert ground.project.row(path="/child").agent == "client/helper"


@pytest.mark.slow
def test_a_kernel_that_does_not_boot_is_an_error(ground_of):
    ground = ground_of("qemu")
    kernel = unpack(ground.folder / "package", "6.1.0", built_in=image.DRIVERS)
    ground.project.env[image.KERNEL_VARIABLE] = str(kernel)
    process = ground.start("touch ran")
    assert process.wait(60) == 2
    assert "the virtual machine did not start: qemu" in process.stderr.read()
    assert not (ground.work / "ran").exists()


def test_the_guests_last_words_stay_text():
    console = [b"a", b"b", b"\x1b]0;title\x07\xc2\x9b", b"Kernel panic", b"Call Trace:"]
    assert last_words(console) == "b; ?]0;title???; Kernel panic"


@pytest.mark.parametrize(
    "said",
    [
        bytes([visits.STREAMS]) + (visits.MAX_FRAME + 1).to_bytes(3),
        bytes([visits.STREAMS, 0, 0, 4, 0, 1, 2, 2]),
        bytes([visits.STREAMS, 0, 0, 1, 200]),
        bytes([visits.MODES, 0, 0, 0]),
    ],
    ids=["too long", "four streams", "no such stream", "out of turn"],
)
def test_nonsense_from_the_guest_ends_its_visit(said):
    guest, link = socket.socketpair()
    with guest:
        guest.sendall(said)
        with link, ExitStack() as owned, suppress(EOFError):
            visits.in_monitor(link, owned)
        assert guest.recv(1) == b""


def unpack(root, version, built_in=(), **modules):
    """A kernel package. Each module is given with what it depends on."""
    folder = root / "lib/modules" / version
    folder.mkdir(parents=True)
    (folder / "modules.builtin").write_text("".join(f"kernel/{name}.ko\n" for name in built_in))
    for name, depends in modules.items():
        (folder / f"{name}.ko").write_text(f"\0depends={depends}\0")
    (root / "boot").mkdir(exist_ok=True)
    (kernel := root / f"boot/vmlinuz-{version}").write_text("not a kernel")
    return kernel


def test_the_newest_kernel_that_has_the_drivers_is_chosen(tmp_path):
    unpack(tmp_path, "6.9.0", built_in=image.DRIVERS)
    modules = {"9p": "9pnet,netfs", "9pnet_virtio": "9pnet", "9pnet": "", "netfs": "", "ext4": ""}
    newer = unpack(tmp_path, "6.10.0", built_in=("virtio_pci", "virtio-net"), **modules)
    unpack(tmp_path, "6.11.0-cloud", built_in=("virtio_pci", "virtio_net"))
    kernel = image.find_kernel({}, tmp_path / "boot")
    assert kernel.path == newer
    assert [path.stem for path in kernel.modules] == ["9pnet", "9pnet_virtio", "netfs", "9p"]


def test_what_is_missing_is_named_with_its_package(tmp_path, monkeypatch):
    kernel = unpack(tmp_path, "6.1.0-cloud", built_in=("virtio_pci", "virtio_net"))
    monkeypatch.setenv(image.KERNEL_VARIABLE, str(kernel))
    monkeypatch.setenv(image.BUSYBOX_VARIABLE, "/bin/sh")
    monkeypatch.setattr(image, "SYSTEM_PATH", (tmp_path,))
    qemu, kernel, busybox = QemuRuntime.problems()[-3:]
    assert "qemu-system-x86" in qemu.hint
    assert "has no 9pnet_virtio driver" in kernel.reason
    assert "linux-image-amd64" in kernel.hint
    assert "/bin/sh is not a static busybox" in busybox.reason


def test_qemu_is_not_taken_from_the_path(tmp_path, monkeypatch):
    vm_environment()
    (tmp_path / image.QEMU).touch(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert not Path(image.find_qemu()).is_relative_to(tmp_path)


def test_the_image_is_built_once_and_again_for_a_new_kernel(tmp_path):
    kernel = image.Kernel(unpack(tmp_path, "6.1.0"), [])
    first = image.build(kernel, Path("/bin/sh"), tmp_path / "cache")
    inode = (first / "kernel").stat().st_ino
    assert image.build(kernel, Path("/bin/sh"), tmp_path / "cache") == first
    assert (first / "kernel").stat().st_ino == inode
    kernel.path.write_text("another")
    second = image.build(kernel, Path("/bin/sh"), tmp_path / "cache")
    assert (second / "kernel").read_text() == "another"


def test_limits_size_the_machine_or_are_refused():
    assert size(Limits(memory=1024 * MIB)) == {"cpus": 1, "memory": 1024 * MIB - OVERHEAD}
    assert size(Limits(cpus=10_000))["cpus"] == os.cpu_count()
    with pytest.raises(ExeatError, match="needs 448MiB"):
        size(Limits(memory=256 * MIB))
    with pytest.raises(ExeatError, match="needs 32 processes"):
        size(Limits(processes=8))


def test_a_socket_cannot_be_mounted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("s")
    spec = SandboxSpec(tmp_path, mounts=(Mount(tmp_path / "s", Path("/run/s")),))
    with pytest.raises(ExeatError, match="is a socket"):
        QemuRuntime().create(spec)


@pytest.mark.parametrize(
    ("choice", "flag", "tried"),
    [
        ("", "vmx", True),
        ("", "svm", True),
        ("", "sse", False),
        ("0", "vmx", False),
        ("1", "", True),
    ],
)
def test_kvm_is_tried_where_the_processor_helps(tmp_path, choice, flag, tried):
    (cpuinfo := tmp_path / "cpuinfo").write_text(f"processor\t: 0\nflags\t\t: fpu {flag} nx\n")
    assert kvm.is_worth_trying({kvm.VARIABLE: choice}, cpuinfo) is tried
