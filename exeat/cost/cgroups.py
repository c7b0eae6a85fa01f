"""One sandbox's cgroups, in version 1, version 2 or a mixture.

exeat-sandbox-ID/         the limits, which also bind the siblings below
    own/                  the sandbox's processes: this is what is measured
    exeat-sandbox-ID/     a sibling's, laid out the same way
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from exeat.cost import janitor
from exeat.cost.hierarchies import enable_controllers, is_unified, usable_folders
from exeat.cost.processes import read_process
from exeat.runtimes.base import Limits
from policies.errors import ExeatError

PREFIX = "exeat-sandbox-"
PERIOD = 100_000  # microseconds, over which `cpus` is kept
STALE = 60  # seconds, after which an empty cgroup belongs to no launcher
GRACE = 2.0  # seconds, for processes that outlive their sandbox

_CONTROLLER_OF = {"cpus": "cpu", "memory": "memory", "processes": "pids"}
_FIX = (
    "give exeat a cgroup of its own, as with `systemd-run --user --scope -p Delegate=yes exeat run "
    "…`; under cgroups v1, run it as root; or take the limit out of the profile"
)


class Cgroup:
    method = "cgroups"

    def __init__(self, above: Mapping[str, Path], limits: Limits) -> None:
        name = PREFIX + os.urandom(6).hex()
        self._folders = {controller: folder / name for controller, folder in above.items()}
        self._tops = list(dict.fromkeys(self._folders.values()))
        self._janitor: subprocess.Popen[bytes] | None = None
        self.limits = limits
        self.leaves = tuple(top / "own" for top in self._tops)

    @classmethod
    def make(cls, limits: Limits, parent: "Cgroup | None" = None) -> "Cgroup | None":
        """None if this process can't make one. Raises if that would leave a limit unenforced."""
        above = parent._folders if parent else usable_folders()
        asked = [key for key in _CONTROLLER_OF if getattr(limits, key) is not None]
        if missing := [key for key in asked if _CONTROLLER_OF[key] not in above]:
            reason = f"the limit on {missing[0]} needs a cgroup that this user can't make here"
            raise ExeatError(reason, _FIX)
        if "cpuacct" not in above and not asked:
            return None
        if parent and parent.limits.cpus:  # version 1 refuses a share above the parent's
            cpus = min(limits.cpus or parent.limits.cpus, parent.limits.cpus)
            limits = Limits(cpus, limits.memory, limits.processes)
        group = cls(above, limits)
        try:
            if parent is None:
                _sweep(set(above.values()))
                group._hire_janitor()
            group._build()
        except OSError as error:
            group.close()
            if asked or parent:
                raise ExeatError(f"can't set up the sandbox's cgroup: {error}", _FIX) from None
            return None
        return group

    @property
    def measures(self) -> bool:
        return "cpuacct" in self._folders

    def adopt(self, pids: Iterable[int]) -> None:
        """For processes that were started elsewhere, and have run nothing of the agent's."""
        for pid in pids:
            for leaf in self.leaves:
                with suppress(ProcessLookupError):
                    (leaf / "cgroup.procs").write_text(str(pid))

    def read(self) -> tuple[float, int]:
        """CPU-seconds so far, and bytes of memory now, without the page cache."""
        if folder := self._folders.get("memory"):
            stat = _numbers(folder / "own" / "memory.stat")
            kinds = ("anon", "shmem") if is_unified(folder) else ("total_rss", "total_shmem")
            return self.final_cpu(), sum(stat.get(kind, 0) for kind in kinds)
        pids = map(int, (self.leaves[0] / "cgroup.procs").read_text().split())
        return self.final_cpu(), sum(each.memory for each in map(read_process, pids) if each)

    def final_cpu(self) -> float:
        leaf = self._folders["cpuacct"] / "own"
        if is_unified(leaf):
            return _numbers(leaf / "cpu.stat")["usage_usec"] / 1e6
        return int((leaf / "cpuacct.usage").read_text()) / 1e9

    def killed_for_memory(self) -> bool:
        with suppress(OSError, KeyError):
            leaf = self._folders["memory"] / "own"
            events = "memory.events" if is_unified(leaf) else "memory.oom_control"
            return _numbers(leaf / events)["oom_kill"] > 0
        return False

    def ran_out_of_processes(self) -> bool:
        """Kernels differ in whether they count a refusal where it fell or where the limit is."""
        with suppress(OSError, KeyError):
            top = self._folders["pids"]
            return any(_numbers(folder / "pids.events")["max"] for folder in (top, top / "own"))
        return False

    def close(self) -> None:
        janitor.remove([str(top) for top in self._tops], GRACE)
        if self._janitor:
            self._janitor.communicate(b"\n")
            self._janitor = None

    def _hire_janitor(self) -> None:
        """A shell that waits on a pipe. Only the launcher's death closes that with nothing said."""
        cleaning = [sys.executable, "-I", "-S", janitor.__file__, *map(str, self._tops)]
        self._janitor = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r _ || exec "$@"', "exeat-janitor", *cleaning],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH"},
            start_new_session=True,
        )

    def _build(self) -> None:
        for top in self._tops:
            top.mkdir()
            if is_unified(top):
                enable_controllers(top)
            (top / "own").mkdir()
        for key, controller in _CONTROLLER_OF.items():
            if (limit := getattr(self.limits, key)) is not None:
                folder = self._folders[controller]
                for name, value in settings(key, limit, is_unified(folder)).items():
                    if "sw" not in name or (folder / name).exists():  # swap may be compiled out
                        (folder / name).write_text(value)


def settings(key: str, limit: float, unified: bool) -> dict[str, str]:
    """The files that hold one limit, in the order in which they must be written."""
    if key == "processes":
        return {"pids.max": str(limit)}
    if key == "memory":
        if unified:
            return {"memory.max": str(limit), "memory.swap.max": "0"}
        return {"memory.limit_in_bytes": str(limit), "memory.memsw.limit_in_bytes": str(limit)}
    quota = round(limit * PERIOD)
    if unified:
        return {"cpu.max": f"{quota} {PERIOD}"}
    return {"cpu.cfs_period_us": str(PERIOD), "cpu.cfs_quota_us": str(quota)}


def _numbers(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}


def _sweep(folders: Iterable[Path]) -> None:
    """What is left when a launcher and its janitor were both killed."""
    for folder in folders:
        for top in folder.glob(f"{PREFIX}*"):
            with suppress(OSError):
                is_old = time.time() - top.stat().st_mtime > STALE
                if is_old and not (top / "own" / "cgroup.procs").read_text():
                    janitor.remove_empty([str(top)])
