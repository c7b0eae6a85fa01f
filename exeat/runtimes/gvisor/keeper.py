"""The namespace runtime's keeper, with an init that hands the command to runsc."""

import json
import os
import signal
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from exeat.runtimes.namespace import init, linux, privileges
from exeat.runtimes.namespace.channel import Channel
from exeat.runtimes.namespace.command import exit_code, wake_on
from exeat.runtimes.namespace.identity import Entered
from exeat.runtimes.namespace.init import SetupError, stage
from exeat.runtimes.namespace.keeper import keep, serve
from exeat.runtimes.steps import Step

_BUNDLE = "/dev/shm/runsc"  # gVisor has a /dev of its own, so this is out of its sight
_FLAGS = (
    *(f"--root={_BUNDLE}/state", f"--log={_BUNDLE}/log", "--ignore-cgroups"),
    "--network=host",  # that of the sandbox around it, with the sidecar's listeners
    *("--file-access=shared", "--overlay2=none"),  # the host and the command see the same files
)
_FROM_THE_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH)


def main() -> NoReturn:
    serve(lambda channel, steps, orders: keep(channel, steps, orders, partial(_init, orders)))


def _init(
    orders: dict[str, Any], channel: Channel, steps: list[Step], entered: Entered, keeper: int
) -> int:
    command, pipes = init.build(channel, steps, entered, keeper)
    streams, terminal = init.open_streams(channel, command, pipes)
    with stage("engine", "start runsc"):
        # Told of a terminal, runsc takes it for all three streams.
        _write_bundle(command, has_terminal=not streams)
        privileges.filter_system_calls()  # runsc's own file server makes no set-user-ID file then
        woken = wake_on(signal.SIGCHLD)
        kernel = _start(orders["runsc"], {n: streams.get(n, terminal or 0) for n in range(3)})
    for descriptor in pipes:
        os.close(descriptor)

    def relay(number: int, _: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(kernel, number)  # gVisor hands it to the command

    for number in _FROM_THE_TERMINAL:
        signal.signal(number, relay)
    return init.follow(channel, kernel, woken)


def _write_bundle(command: dict[str, Any], *, has_terminal: bool) -> None:
    root = f"{_BUNDLE}/root"
    os.makedirs(root)
    # The copy follows this root, so that a guard which the keeper puts back reaches gVisor too.
    linux.propagate("/", linux.SHARED)
    linux.restrict(os.open("/dev/shm", os.O_PATH), 0)
    linux.attach(linux.clone_tree(linux.HERE, "/"), os.open(root, os.O_PATH))
    linux.propagate(root, linux.FOLLOWER)
    for name in ("proc", "dev/shm", "dev/pts"):
        linux.detach(f"{root}/{name}")
    process = {
        "terminal": has_terminal,
        "user": {"uid": 0, "gid": 0},
        "args": command["argv"],
        "env": [f"{name}={value}" for name, value in command["environment"].items()],
        "cwd": command["folder"],
        "capabilities": {},
        "noNewPrivileges": True,
    }
    mounts = [{"destination": "/dev/shm", "type": "tmpfs", "source": "tmpfs"}]
    config = {"ociVersion": "1.0.0", "root": {"path": root}, "process": process, "mounts": mounts}
    with open(f"{_BUNDLE}/config.json", "w") as file:
        json.dump(config | {"hostname": init.HOSTNAME, "linux": {}}, file)


def _start(runsc: str, streams: dict[int, int]) -> int:
    """Returns the id of gVisor's kernel, which this process inherits as its child."""
    argv = [runsc, *_FLAGS, "run", "--detach", f"--bundle={_BUNDLE}", f"--pid-file={_BUNDLE}/pid"]
    actions = [(os.POSIX_SPAWN_DUP2, descriptor, n) for n, descriptor in streams.items()]
    # In a group of its own, or Ctrl-C would kill its file server.
    starter = os.posix_spawn(runsc, [*argv, "exeat"], {}, file_actions=actions, setpgroup=0)
    if code := exit_code(os.waitpid(starter, 0)[1]):
        raise SetupError("engine", 0, f"runsc failed: {_last_error() or f'status {code}'}")
    with open(f"{_BUNDLE}/pid") as file:
        return int(file.read())


def _last_error() -> str:
    with suppress(OSError, ValueError, LookupError), open(f"{_BUNDLE}/log") as log:
        return str(json.loads(log.readlines()[-1])["msg"])
    return ""
