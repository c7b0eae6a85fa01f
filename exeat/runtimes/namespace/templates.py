"""The launcher's side of `template.py`."""

import os
import socket
import subprocess
import threading
from contextlib import suppress

from exeat.runtimes.namespace.command import KILLED
from exeat.runtimes.namespace.runtime import PATIENCE, start_interpreter
from policies.errors import ExeatError


class ForkedKeeper:
    """Stands for a `subprocess.Popen`, though it is the template's child."""

    def __init__(self, pid: int, errors: int) -> None:
        self.pid = pid
        self.returncode: int | None = None
        self._errors = errors

    def communicate(self) -> tuple[bytes, bytes]:
        if self.returncode is not None:
            return b"", b""
        self.returncode = KILLED  # one that ends in any other way says why
        with open(self._errors, "rb") as errors:
            return b"", errors.read()


class Templates:
    """One for each kind of keeper, started when first needed. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: dict[str, tuple[subprocess.Popen[bytes], socket.socket]] = {}

    def fork(self, module: str, channel: socket.socket) -> ForkedKeeper:
        errors, its_errors = os.pipe()
        try:
            with self._lock:
                for _ in range(2):  # the template may have been killed since it was last used
                    with suppress(OSError):
                        connection = self._connection(module)
                        socket.send_fds(connection, [b"!"], [channel.fileno(), its_errors])
                        if pid := connection.recv(4):
                            return ForkedKeeper(int.from_bytes(pid), errors)
                    why = self._end(module)
            os.close(errors)
            raise ExeatError(f"can't start a sandbox's first process: {why}")
        finally:
            os.close(its_errors)

    def close(self) -> None:
        with self._lock:
            for module in list(self._running):
                self._end(module)

    def _connection(self, module: str) -> socket.socket:
        if module not in self._running:
            ours, theirs = socket.socketpair()
            ours.settimeout(PATIENCE)
            with theirs:
                process = start_interpreter("exeat.runtimes.namespace.template", theirs, module)
            self._running[module] = process, ours
        return self._running[module][1]

    def _end(self, module: str) -> str:
        """Returns its last words."""
        if module not in self._running:
            return "no interpreter could be started"
        process, connection = self._running.pop(module)
        connection.close()
        process.kill()
        return process.communicate()[1].decode(errors="replace").strip().rpartition("\n")[2]
