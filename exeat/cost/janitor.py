"""Removes cgroups. It is also run as a program, with no other module, if a launcher is killed."""

import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

GRACE = 10.0  # seconds in which a runtime may end its sandbox in its own way
_AFTER_KILLING = 10.0


def remove(folders: Sequence[str], grace: float) -> None:
    """With every cgroup below them. Processes that are still there after `grace` are killed."""
    start = time.monotonic()
    while left := remove_empty(folders):
        waited = time.monotonic() - start
        if waited > grace + _AFTER_KILLING:
            return
        if waited > grace:
            for folder in left:
                _kill_members(folder)
        time.sleep(min(0.1, 0.001 + waited / 4))


def remove_empty(folders: Sequence[str]) -> list[str]:
    """Returns the cgroups that remain."""
    left = []
    for top in folders:
        for folder, _, _ in os.walk(top, topdown=False):
            try:
                os.rmdir(folder)
            except OSError:
                left.append(folder)
    return left


def _kill_members(folder: str) -> None:
    with suppress(OSError), open(os.path.join(folder, "cgroup.procs")) as members:
        for pid in filter(None, map(int, members)):  # one of another namespace reads as 0
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    remove(sys.argv[1:], GRACE)
