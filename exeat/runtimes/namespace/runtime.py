"""The launcher's side of the namespace runtime."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from exeat.links import real
from exeat.runtimes.base import Command, SandboxSpec
from exeat.runtimes.namespace.channel import Channel
from exeat.runtimes.namespace.problems import explain, unsupported_platform
from exeat.runtimes.streams import Streams
from exeat.runtimes.view import plan_view
from policies.errors import ExeatError
from sidecar.listeners import Listeners

USER = "agent"
SHELL = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
PATIENCE = 60  # seconds, for the rest of a message

# -I and -S: nothing is imported from the working folder, a variable or a .pth file.
_KEEPER = (
    *("-I", "-S", "-X", "utf8", "-c"),
    "import sys; sys.path.append(sys.argv[1]); "
    "from exeat.runtimes.namespace.keeper import main; main()",
    str(Path(__file__).parents[3]),
)
# A terminal sends these to the whole job, and `kill` sends the others to one process.
_TO_GROUP = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)
_TO_COMMAND = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class NamespaceRuntime:
    name = "namespace"

    @staticmethod
    def problems() -> list[ExeatError]:
        """Builds an empty sandbox, which is the only sure test."""
        try:
            with (
                tempfile.TemporaryDirectory() as home,
                closing(NamespaceSandbox(SandboxSpec(real(home)))) as sandbox,
            ):
                for listener in sandbox.wait_until_ready():
                    listener.close()
                return [ExeatError(warning) for warning in sandbox.warnings]
        except ExeatError as error:
            return [error]

    def create(self, spec: SandboxSpec) -> "NamespaceSandbox":
        return NamespaceSandbox(spec)


class NamespaceSandbox:
    def __init__(self, spec: SandboxSpec) -> None:
        if problem := unsupported_platform():
            raise problem
        ours, theirs = socket.socketpair()
        ours.settimeout(PATIENCE)
        self._channel = Channel(ours)
        with theirs:
            # A new program and not a fork, so it has none of this process's memory or variables.
            self._keeper = subprocess.Popen(
                [sys.executable, *_KEEPER],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                cwd="/",
                env={k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH"},
                start_new_session=True,
            )
        try:
            self._view = plan_view(spec, os.environ)
        except BaseException:
            self.close()
            raise
        self._folder = spec.workspace.target if spec.workspace else self._view.home
        self._ids = (0, 0)
        self.warnings = self._view.warnings
        self._send("build", steps=self._view.steps)

    def wait_until_ready(self) -> list[socket.socket]:
        ready, descriptors = self._receive()
        self.warnings += ready["warnings"]
        self._ids = (ready["uid"], ready["gid"])
        return [socket.socket(fileno=descriptor) for descriptor in descriptors]

    async def listeners(self) -> Listeners:
        await self._readable()
        return Listeners(*self.wait_until_ready())

    async def run(self, command: Command) -> int:
        loop, streams = asyncio.get_running_loop(), Streams()
        try:
            loop.add_signal_handler(signal.SIGWINCH, streams.resize)
            for number in (*_TO_GROUP, *_TO_COMMAND):
                # As under nohup, where the command would have inherited the same.
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                    loop.add_signal_handler(number, self._signal, number)
            self._start(command, streams)
            return await self._wait(streams)
        finally:
            self._hang_up()
            for number in (signal.SIGWINCH, *_TO_GROUP, *_TO_COMMAND):
                loop.remove_signal_handler(number)
            streams.close()

    def close(self) -> None:
        self._hang_up()
        self._channel.connection.close()
        if self._keeper.returncode is None:
            self._keeper.communicate()

    def _start(self, command: Command, streams: Streams) -> None:
        home = str(self._view.home)
        own = {"HOME": home, "USER": USER, "LOGNAME": USER, "SHELL": SHELL}
        own["PWD"] = str(self._folder)
        files = {**_etc_files(*self._ids, home), **command.files}
        pipes = streams.open_pipes()
        self._send(
            "run",
            list(pipes.values()),
            piped=list(pipes),
            argv=list(command.argv),
            environment={**own, **self._view.variables, **command.environment},
            folder=str(self._folder),
            files={str(path): content.decode("latin-1") for path, content in files.items()},
        )
        for descriptor in pipes.values():
            os.close(descriptor)
        if streams.terminals:
            _, (master,) = self._receive()
            streams.attach_terminal(master)
            self._send("go")

    async def _wait(self, streams: Streams) -> int:
        while True:
            await self._readable()
            event, _ = self._receive()
            if event["kind"] == "exited":
                return int(event["code"])
            if event["kind"] == "stopped" and streams.is_interactive:
                streams.suspend()
                self._send("signal", signal=signal.SIGCONT, group=True)

    def _signal(self, number: int) -> None:
        self._send("signal", signal=number, group=number in _TO_GROUP)

    def _hang_up(self) -> None:
        """The keeper takes this as it takes the launcher's death, and ends the sandbox."""
        with suppress(OSError):
            self._channel.connection.shutdown(socket.SHUT_RDWR)

    def _send(self, kind: str, descriptors: Sequence[int] = (), **fields: Any) -> None:
        with suppress(ConnectionError):  # the next `_receive` says why
            self._channel.send(kind, descriptors, **fields)

    def _receive(self) -> tuple[dict[str, Any], list[int]]:
        try:
            message, descriptors = self._channel.receive()
        except EOFError:
            last_words = self._keeper.communicate()[1].decode(errors="replace").splitlines()
            why = last_words[-1] if last_words else f"status {self._keeper.returncode}"
            raise ExeatError(f"the sandbox ended unexpectedly: {why}") from None
        if message["kind"] == "failed":
            raise explain(message["stage"], message["errno"], message["reason"])
        return message, descriptors

    async def _readable(self) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._channel.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self._channel.fileno())


def _etc_files(uid: int, gid: int, home: str) -> dict[Path, bytes]:
    """The host's would name its users and hosts, and lead to services that aren't inside."""
    files = {
        "passwd": "root:x:0:0::/root:/bin/sh\n"
        f"{USER}:x:{uid}:{gid}::{home}:{SHELL}\n"
        "nobody:x:65534:65534::/:/bin/false\n",
        "group": f"root:x:0:\n{USER}:x:{gid}:\nnogroup:x:65534:\n",
        "hostname": "exeat\n",
        "hosts": "127.0.0.1 localhost exeat\n::1 localhost ip6-localhost\n",
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
        "resolv.conf": "nameserver 127.0.0.1\n",
    }
    return {Path("/etc", name): content.encode() for name, content in files.items()}
