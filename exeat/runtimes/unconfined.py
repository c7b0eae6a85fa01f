"""The runtime `none`: proxy variables, and no enforcement. It makes no call that only Linux has."""

import asyncio
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from exeat.runtimes.base import Command, Feature, SandboxSpec
from exeat.runtimes.namespace.command import NOT_EXECUTABLE, NOT_FOUND
from exeat.runtimes.streams import RELAYED
from policies.errors import ExeatError
from sidecar.listeners import Listeners

WARNING = (
    "the runtime is `none`, so nothing is enforced: the command can go round the proxy, "
    "and read whatever you can, secrets included"
)
_KEYS = (signal.SIGINT, signal.SIGQUIT)


class NoRuntime:
    name = "none"
    isolation = None
    supports = frozenset({Feature.HOST_TOOLS})

    @staticmethod
    def problems() -> list[ExeatError]:
        return []

    def create(self, spec: SandboxSpec) -> "Unconfined":
        return Unconfined(spec)


class Unconfined:
    def __init__(self, spec: SandboxSpec) -> None:
        self.warnings = [WARNING]
        self.pid = os.getpid()  # the command is a plain child of the launcher
        # Every user of this machine can reach a port on its loopback interface.
        self.credential: str | None = secrets.token_hex(24)
        self._spec = spec
        self._owned = ExitStack()
        self._address = ""
        self._process: subprocess.Popen[bytes] | None = None

    async def listeners(self) -> Listeners:
        proxy = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self._address = "{}:{}".format(*proxy.getsockname())
        return Listeners(proxy)

    async def run(self, command: Command) -> int:
        loop = asyncio.get_running_loop()
        relayed = [number for number in RELAYED if signal.getsignal(number) != signal.SIG_IGN]
        for number in relayed:  # first, or a signal could end the launcher and leave the command
            loop.add_signal_handler(number, self._relay, number)
        try:
            code = await asyncio.to_thread(self._start(command).wait)
        except OSError as error:
            print(f"exeat: can't run {command.argv[0]!r}: {error.strerror}", file=sys.stderr)
            return NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_EXECUTABLE
        finally:
            self.stop()
            for number in relayed:
                loop.remove_signal_handler(number)
        return code if code >= 0 else 128 - code

    def stop(self) -> None:
        if self._process:
            self._process.kill()

    def close(self) -> None:
        self.stop()
        if self._process:
            self._process.wait()
        self._owned.close()

    def _start(self, command: Command) -> subprocess.Popen[bytes]:
        spec = self._spec
        folder = spec.workspace.source if spec.workspace else spec.home
        self._process = subprocess.Popen(command.argv, cwd=folder, env=self._environment(command))
        with suppress(ExeatError):  # it may have ended already
            spec.enrol(self._process.pid)
        return self._process

    def _environment(self, command: Command) -> dict[str, str]:
        """No file can be laid where a variable expects it, so the variable follows the file."""
        folder = Path(self._owned.enter_context(tempfile.TemporaryDirectory(prefix="exeat-")))
        changes = {f"://{self._address}": f"://exeat:{self.credential}@{self._address}"}
        for number, (path, content) in enumerate(command.files.items()):
            if any(str(path) in value for value in command.environment.values()):
                (copy := folder / f"{number}{path.suffix}").write_bytes(content)
                changes[str(path)] = str(copy)
        variables = {name: os.environ[name] for name in ("USER", "SHELL") if name in os.environ}
        variables["HOME"] = str(self._spec.home)
        variables["PATH"] = os.pathsep.join(map(str, self._spec.search_path)) or os.defpath
        for name, value in command.environment.items():
            for old, new in changes.items():
                value = value.replace(old, new)
            variables[name] = value
        return variables

    def _relay(self, number: int) -> None:
        with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
            if number in _KEYS and os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
                return  # the terminal has sent it to the whole job
        if self._process:
            self._process.send_signal(number)
