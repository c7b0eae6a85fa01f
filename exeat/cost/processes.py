"""Process accounting: what `/proc` says of a sandbox's processes. It needs no privilege."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

FRESH = 0.25  # seconds for which one listing serves every sandbox of a launcher

_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")


class Process(NamedTuple):
    pid: int
    parent: int
    started: int
    cpu: float  # its own seconds
    reaped_cpu: float  # those of the descendants that it has waited for
    memory: int  # resident bytes


def has_proc() -> bool:
    return os.path.exists("/proc/self/stat")


def read_process(pid: int) -> Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            # A process chooses its name, which ends at the last bracket (proc_pid_stat(5)).
            fields = file.read(4096).rpartition(b")")[2].split()
        own, reaped = (int(fields[at]) + int(fields[at + 1]) for at in (11, 13))
        parent, started, pages = (int(fields[at]) for at in (1, 19, 21))
    except (OSError, IndexError):
        return None
    return Process(pid, parent, started, own / _TICKS, reaped / _TICKS, pages * _PAGE)


class ProcessTable:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._read_at = -FRESH
        self._children: Mapping[int, list[Process]] = {}

    def tree(self, root: int, fresh: float = FRESH) -> list[Process]:
        """`root` and all its descendants, parents first."""
        with self._lock:
            if time.monotonic() - self._read_at >= fresh:
                self._children, self._read_at = _list_children(), time.monotonic()
            children = self._children
        found = [each for group in children.values() for each in group if each.pid == root]
        for process in found:
            found += [child for child in children.get(process.pid, ()) if child.pid != root]
        return found


class ProcessGauge:
    """It misses a process that lives between two readings and that nothing waits for."""

    method = "processes"

    def __init__(self, root: int, table: ProcessTable) -> None:
        self._root = root
        self._table = table
        self._alive: dict[tuple[int, int], float] = {}
        self._departed = 0.0
        self._cpu = 0.0

    def read(self) -> tuple[float, int]:
        """CPU-seconds so far, and bytes of memory now."""
        tree = self._table.tree(self._root)
        alive = {(each.pid, each.started): each.cpu for each in tree}
        self._departed += sum(cpu for key, cpu in self._alive.items() if key not in alive)
        self._alive = alive
        # Each sum is a lower bound. A parent that ignores SIGCHLD is not told its children's time.
        reaped = sum(each.reaped_cpu for each in tree)
        self._cpu = max(self._cpu, sum(alive.values()) + max(reaped, self._departed))
        return self._cpu, sum(each.memory for each in tree)

    def final_cpu(self) -> float:
        """By now the first process has waited for the rest, so there is no need to list them."""
        root = read_process(self._root)
        return max(self._cpu, root.cpu + root.reaped_cpu if root else 0.0)


def _list_children() -> Mapping[int, list[Process]]:
    children = defaultdict(list)
    with suppress(FileNotFoundError):
        for name in filter(str.isdigit, os.listdir("/proc")):
            if process := read_process(int(name)):
                children[process.parent].append(process)
    return children
