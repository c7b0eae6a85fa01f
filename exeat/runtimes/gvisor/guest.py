"""Process 1 under gVisor. It is sent as text, after `namespace/command.py`."""

import os
import signal
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from exeat.runtimes.namespace.command import exit_code, given_environment, start


def main(to_process: list[int], to_group: list[int]) -> NoReturn:
    relayed = {*to_process, *to_group}
    signal.pthread_sigmask(signal.SIG_BLOCK, {*relayed, signal.SIGCHLD})
    command = {"argv": sys.argv[1:], "environment": given_environment()}
    streams = {number: os.dup(number) for number in range(3)}
    child = start(command, streams, 0 if os.isatty(0) else None)
    while True:
        if (number := signal.sigwait({*relayed, signal.SIGCHLD})) in relayed:
            with suppress(ProcessLookupError):
                os.kill(-child if number in to_group else child, number)
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            if reaped[0] == child:
                os._exit(exit_code(reaped[1]))
