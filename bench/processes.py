"""Starting, weighing and stopping the programs under test."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from bench.errors import BenchError

ROOT = Path(__file__).resolve().parents[1]
PATH = os.pathsep.join(
    [str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath), "/usr/sbin"]
)
START_LIMIT = 60
STOP_LIMIT = 10

type Command = Sequence[str | Path]


def program(name: str) -> str:
    if found := shutil.which(name, path=PATH):
        return found
    raise BenchError(f"{name} is not installed; scripts/system-packages.sh names its package")


def output_of(command: Command, env: Mapping[str, str] | None = None, cwd: Path = ROOT) -> str:
    done = subprocess.run(
        command,
        env={"PATH": PATH, **(env or {})},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=START_LIMIT,
    )
    if done.returncode:
        raise BenchError(f"{' '.join(map(str, command))} failed:\n{done.stdout}")
    return done.stdout


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Process:
    """A server and its descendants. It runs in `folder`, and prints to a file there."""

    def __init__(
        self,
        command: Command,
        folder: Path,
        ready: Callable[[], bool],
        env: Mapping[str, str] | None = None,
        unprivileged: bool = False,
    ) -> None:
        self._log = folder / "output.log"
        # Started by root, nginx and Squid would each become a user that can't read its own files.
        owner = pwd.getpwnam("nobody") if unprivileged and os.geteuid() == 0 else None
        if owner:
            for path in (folder, *folder.iterdir()):
                os.chown(path, owner.pw_uid, owner.pw_gid)
        began = time.perf_counter()
        with self._log.open("wb") as log:
            self._child = subprocess.Popen(
                command,
                cwd=folder,
                env={"PATH": PATH, "HOME": str(folder), **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                user=owner.pw_uid if owner else None,
                group=owner.pw_gid if owner else None,
                start_new_session=True,  # Ctrl-C reaches us alone, and we stop each in order
            )
        try:
            while not ready():
                if self._child.poll() is not None or time.perf_counter() - began > START_LIMIT:
                    raise BenchError(f"{command[0]} did not start:\n{self.log()}")
                time.sleep(0.002)
        except BaseException:
            self.stop()
            raise
        self.seconds_to_start = time.perf_counter() - began

    def log(self) -> str:
        return self._log.read_text(errors="replace")[-2000:]

    def cpu_seconds(self) -> float:
        """User and system time of every thread and descendant, living or reaped."""
        ticks = sum(int(field) for stat in self._family().values() for field in stat[11:15])
        return ticks / os.sysconf("SC_CLK_TCK")

    def resident_bytes(self) -> int:
        return self._memory("VmRSS")

    def peak_bytes(self) -> int:
        return self._memory("VmHWM")

    def reset_peak(self) -> None:
        for pid in self._family():
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # proc(5)

    def stop(self) -> None:
        self._child.terminate()
        try:
            self._child.wait(STOP_LIMIT)
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait()

    def _memory(self, field: str) -> int:
        return sum(
            int(line.split()[1]) * 1024
            for pid in self._family()
            for line in Path(f"/proc/{pid}/status").read_text().splitlines()
            if line.startswith(f"{field}:")
        )

    def _family(self) -> dict[int, list[str]]:
        """For each process, the fields of /proc/PID/stat that follow its name."""
        stats = {}
        for path in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):  # it has just ended
                stats[int(path.parent.name)] = (
                    path.read_bytes().rpartition(b")")[2].decode().split()
                )
        family = [self._child.pid]
        for parent in family:
            family += [pid for pid, stat in stats.items() if int(stat[1]) == parent]
        return {pid: stats[pid] for pid in family if pid in stats}
