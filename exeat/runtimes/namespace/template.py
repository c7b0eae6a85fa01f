"""A process that has imported a keeper, and forks one for each sandbox, so they share its memory.

It is handed only descriptors, so no sandbox finds anything of another's in what it inherits.
"""

import gc
import importlib
import os
import signal
import socket
import sys

from exeat.runtimes.namespace import linux


def main() -> None:
    keeper = importlib.import_module(sys.argv[2])
    for name in ("array", "exeat.runtimes.resident.loop"):  # out of sight, once inside
        importlib.import_module(name)
    launcher = socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps them
    gc.collect()
    gc.freeze()  # a collection would write to every page
    linux.trim_heap()
    while descriptors := socket.recv_fds(launcher, 1, 2)[1]:
        if (pid := os.fork()) == 0:
            launcher.detach()
            os.setsid()
            for descriptor, number in zip(descriptors, (0, 2), strict=True):
                os.dup2(descriptor, number)
                os.close(descriptor)
            keeper.main()
        for descriptor in descriptors:
            os.close(descriptor)
        launcher.send(pid.to_bytes(4))
