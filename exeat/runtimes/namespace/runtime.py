"""The launcher's side of the namespace runtime."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from exeat.links import real
from exeat.runtimes.base import Command, Feature, Isolation, SandboxSpec, readable
from exeat.runtimes.namespace.channel import Channel
from exeat.runtimes.namespace.problems import explain, unsupported_platform
from exeat.runtimes.streams import RELAYED, TO_GROUP, Streams
from exeat.runtimes.view import View, plan_view, sibling_view
from policies.errors import ExeatError
from sidecar.listeners import Listeners

USER = "agent"
SHELL = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
PATIENCE = 60  # seconds, for the rest of a message

# -I and -S: nothing is imported from the working folder, a variable or a .pth file.
PYTHON_OPTIONS = ("-I", "-S", "-X", "utf8", "-c")
SOURCE = Path(__file__).parents[3]


def entry_arguments(module: str, source: Path = SOURCE) -> list[str]:
    """What makes a new interpreter run the `main` of one of exeat's modules."""
    start = f"import sys; sys.path.append(sys.argv[1]); from {module} import main; main()"
    return [*PYTHON_OPTIONS, start, str(source)]


def start_interpreter(module: str, channel: socket.socket, *words: str) -> subprocess.Popen[bytes]:
    """A new program and not a fork, so it has none of this process's memory or variables."""
    return subprocess.Popen(
        [sys.executable, *entry_arguments(module), *words],
        stdin=channel.fileno(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        cwd="/",
        env={k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH"},
        start_new_session=True,
    )


def try_out(
    create: Callable[[SandboxSpec], "NamespaceSandbox"], argv: Sequence[str] = ()
) -> list[ExeatError]:
    """Builds an empty sandbox, which is the only sure test, and runs `argv` if there is one."""
    try:
        with (
            tempfile.TemporaryDirectory() as home,
            closing(create(SandboxSpec(real(home)))) as sandbox,
        ):
            for listener in sandbox.wait_until_ready():
                listener.close()
            if argv:
                sandbox.check(argv)
            return [ExeatError(warning) for warning in sandbox.warnings]
    except ExeatError as error:
        return [error]


class NamespaceRuntime:
    name = "namespace"
    isolation = Isolation.PROCESS
    supports = frozenset({Feature.CAPTURE, Feature.HOST_TOOLS, Feature.SIBLINGS, Feature.LASTING})
    is_tried_out = True

    @staticmethod
    def problems() -> list[ExeatError]:
        return try_out(NamespaceSandbox)

    def create(self, spec: SandboxSpec) -> "NamespaceSandbox":
        return NamespaceSandbox(spec)


class NamespaceSandbox:
    """Other runtimes extend it, with a keeper of their own and `orders` for that."""

    keeper = "exeat.runtimes.namespace.keeper"
    is_detached = False
    """Whether init does not descend from the keeper, which alone can be measured at the end."""
    door: socket.socket
    credential: str | None = None

    def __init__(self, spec: SandboxSpec, view: View | None = None, **orders: Any) -> None:
        if problem := unsupported_platform():
            raise problem
        self._spec = spec
        self._owned = ExitStack()
        self._siblings: list[NamespaceSandbox] = []
        self._hung_up = False
        ours, theirs = socket.socketpair()
        ours.settimeout(PATIENCE)
        self._channel = Channel(ours)
        with theirs:
            start = spec.templates.fork if spec.templates else start_interpreter
            self._keeper = start(self.keeper, theirs)
        self.pid = self._keeper.pid
        try:
            spec.enrol(self.pid)
            self._view = view or plan_view(spec, os.environ)
        except BaseException:
            self.close()
            raise
        self._folder = spec.workspace.target if spec.workspace else self._view.home
        self._ids = (0, 0)
        self._listings: dict[str, list[str]] = {}
        self.warnings = self._view.warnings
        self._send("build", steps=self._view.steps, **orders)

    def wait_until_ready(self) -> list[socket.socket]:
        ready, (door, *descriptors) = self._receive()
        self.warnings += ready["warnings"]
        self._ids = (ready["uid"], ready["gid"])
        self._listings = ready["listings"]
        if self.is_detached:
            self.pid = ready["init"]
            self._spec.enrol(self.pid)
        self.door = self._owned.enter_context(socket.socket(fileno=door))
        return [socket.socket(fileno=descriptor) for descriptor in descriptors]

    def check(self, argv: Sequence[str]) -> None:
        """Run a trivial command, and raise with its last words if it fails."""
        with tempfile.TemporaryFile() as output:
            self._send_command(Command(argv, {}, {}), dict.fromkeys(range(3), output.fileno()))
            try:
                code = self._receive()[0].get("code")
            except TimeoutError:
                code = "none in time"
            output.seek(0)
            if code != 0:
                why = output.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise ExeatError(f"can't run a command: {why or f'status {code}'}")

    async def listeners(self) -> Listeners:
        await readable(self._channel.connection)
        return Listeners(*self.wait_until_ready())

    async def run(self, command: Command) -> int:
        def follow_stop() -> None:
            if streams.is_interactive:
                streams.suspend()
                self.signal(signal.SIGCONT)

        loop, streams = asyncio.get_running_loop(), Streams()
        try:
            loop.add_signal_handler(signal.SIGWINCH, streams.resize)
            for number in RELAYED:
                # As under nohup, where the command would have inherited the same.
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                    loop.add_signal_handler(number, self.signal, number)
            pipes = streams.open_pipes()
            self._send_command(command, pipes)
            for descriptor in pipes.values():
                os.close(descriptor)
            if streams.terminals:  # with no await, so that no signal is sent before `proceed`
                streams.attach_terminal(self._receive()[1][0])
                self.proceed()
            return await self.wait(follow_stop)
        finally:
            self._hang_up()
            for number in (signal.SIGWINCH, *RELAYED):
                loop.remove_signal_handler(number)
            # The command may have left its output at the door, where only the loop can close it.
            while not streams.drained(0.05):
                await asyncio.sleep(0.01)
            streams.close()

    def sibling(self, *, read_only: bool) -> "NamespaceSandbox":
        if self._hung_up:
            raise ExeatError("the parent's sandbox has ended")
        view = sibling_view(self._view, self._listings, read_only=read_only)
        self._siblings = [each for each in self._siblings if not each._hung_up]
        self._siblings.append(type(self)(self._spec, view))
        return self._siblings[-1]

    async def start(self, command: Command, pipes: Mapping[int, int]) -> int | None:
        self._send_command(command, pipes)
        if len(pipes) == 3:
            return None
        await readable(self._channel.connection)
        return self._receive()[1][0]

    def reside(self, files: Mapping[Path, bytes], pipes: Mapping[int, int]) -> None:
        """Given no command, init becomes the resident."""
        self._send_command(Command((), {}, files), pipes)
        self.door.close()  # nobody answers there

    def proceed(self) -> None:
        self._send("go")

    def signal(self, number: int) -> None:
        self._send("signal", signal=number, group=number in (*TO_GROUP, signal.SIGCONT))

    async def wait(self, on_stop: Callable[[], None]) -> int:
        while True:
            await readable(self._channel.connection)
            event, _ = self._receive()
            if event["kind"] == "exited":
                return int(event["code"])
            on_stop()

    def stop(self) -> None:
        with suppress(OSError):
            self._channel.connection.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._hang_up()
        self._channel.connection.close()
        self._owned.close()
        if self._keeper.returncode is None:
            self._keeper.communicate()

    def _send_command(self, command: Command, pipes: Mapping[int, int]) -> None:
        home = str(self._view.home)
        shell = "/bin/sh" if self._spec.image else SHELL
        own = {"HOME": home, "USER": USER, "LOGNAME": USER, "SHELL": shell}
        own["PWD"] = str(self._folder)
        files = {**_etc_files(*self._ids, home, shell), **command.files}
        self._send(
            "run",
            list(pipes.values()),
            piped=list(pipes),
            argv=list(command.argv),
            environment={**own, **self._view.variables, **command.environment},
            folder=str(self._folder),
            files={str(path): content.decode("latin-1") for path, content in files.items()},
        )

    def _hang_up(self) -> None:
        """The keeper takes this as it takes the launcher's death, and ends the sandbox."""
        self._hung_up = True
        for sibling in self._siblings:
            sibling._hang_up()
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


def _etc_files(uid: int, gid: int, home: str, shell: str) -> dict[Path, bytes]:
    """The host's would name its users and hosts, and lead to services that aren't inside."""
    files = {
        "passwd": "root:x:0:0::/root:/bin/sh\n"
        f"{USER}:x:{uid}:{gid}::{home}:{shell}\n"
        "nobody:x:65534:65534::/:/bin/false\n",
        "group": f"root:x:0:\n{USER}:x:{gid}:\nnogroup:x:65534:\n",
        "hostname": "exeat\n",
        "hosts": "127.0.0.1 localhost exeat\n::1 localhost ip6-localhost\n",
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
        "resolv.conf": "nameserver 127.0.0.1\n",
    }
    return {Path("/etc", name): content.encode() for name, content in files.items()}
