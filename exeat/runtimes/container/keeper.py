"""Starts the engine, finishes its container from outside, and keeps the guards."""

import fcntl
import os
import select
import signal
import socket
import struct
import subprocess
import tempfile
from contextlib import suppress
from typing import Any, NoReturn

from exeat.runtimes.container import OWN, SOCKET
from exeat.runtimes.namespace import init, linux
from exeat.runtimes.namespace.channel import Channel
from exeat.runtimes.namespace.command import KILLED
from exeat.runtimes.namespace.filesystem import Root
from exeat.runtimes.namespace.identity import Entered, lend, plain_trees
from exeat.runtimes.namespace.init import SetupError, stage
from exeat.runtimes.namespace.keeper import keep_guards, remove, serve
from exeat.runtimes.steps import Kind, Step

PATIENCE = 120  # seconds, for the engine to start a container

_NS_GET_USERNS = 0xB701
_NEW_MOUNTS = 0x20000


def main() -> NoReturn:
    serve(_keep)


def _keep(channel: Channel, steps: list[Step], orders: dict[str, Any]) -> int:
    engine, inside = _start_engine(orders)
    process, forbidden = None, []
    try:
        with stage("container", "enter the container"):
            # From the kernel, which knows who connected: nothing that the engine says is needed.
            peer = inside.connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            pid = struct.unpack("3i", peer)[0]
            process = linux.call("pidfd_open", pid)
        mounts = _finish(channel, inside, pid, steps, has_image=orders["has_image"])
        forbidden = [step.target for step in steps if step.kind == Kind.FORBID]
        keep_guards(steps, forbidden, mounts, process, channel)
    finally:
        inside.connection.close()  # init ends by itself, if it can't be killed from here
        if process is not None:
            with suppress(OSError):
                linux.call("pidfd_send_signal", process, signal.SIGKILL)
        code = engine.wait()  # it has removed the container by then
        if process is not None:
            select.select([process], [], [])  # readable once every process inside has gone
        remove(forbidden)
    channel.send("exited", code=code if code >= 0 else KILLED)
    return 0


def _start_engine(orders: dict[str, Any]) -> tuple[subprocess.Popen[bytes], Channel]:
    """Returns once init has called from inside."""
    with (
        stage("engine", f"start {orders['engine'][0]}"),
        tempfile.TemporaryDirectory(prefix="exeat-", dir=orders["temporary"]) as folder,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(path := f"{folder}/socket")
        listener.listen()
        loader, libraries = _own_libraries()
        shown = {f"/{OWN}{each}": each for each in sorted({*libraries, *orders["needed"]})}
        argv = list(orders["engine"])
        for target, source in (shown | {SOCKET: path}).items():
            argv += [word.format(source=source, target=target) for word in orders["mount"]]
        # Through the host's own loader, so that Python runs in any image, or in none.
        search = ":".join(f"/{OWN}{each}" for each in libraries)
        start = [f"/{OWN}{loader}", "--library-path", search] if loader else []
        start += orders["init"]
        argv += [*(word.replace("{init}", start[0]) for word in orders["start"]), *start[1:]]
        engine = subprocess.Popen(argv, env=orders["environment"])
        ended = linux.call("pidfd_open", engine.pid)
        if listener.fileno() in select.select([listener.fileno(), ended], [], [], PATIENCE)[0]:
            return engine, Channel(listener.accept()[0])
    if engine.poll() is None:
        engine.kill()
        raise SetupError("container", 0, f"{argv[0]} started no container in {PATIENCE} s")
    raise EOFError  # the launcher reports the engine's last words


def _own_libraries() -> tuple[str | None, list[str]]:
    """The loader, and the folders of this process's libraries. Init imports no more than it."""
    with open("/proc/self/maps") as maps:
        files = {row[5] for line in maps if (row := line.rstrip("\n").split(None, 5))[5:]}
    files = {path for path in files if ".so" in os.path.basename(path) and os.path.exists(path)}
    loader = next((path for path in files if os.path.basename(path).startswith("ld-")), None)
    return loader, sorted({os.path.dirname(path) for path in files})


def _finish(
    channel: Channel, inside: Channel, pid: int, steps: list[Step], *, has_image: bool
) -> int:
    """Give the container its network, files and command. Returns its open list of mounts."""
    umask = os.umask(0o022)
    warnings: list[str] = []
    with stage("container", "enter the container"):
        own = os.open("/proc/self", os.O_PATH)
        spaces = {name: _namespace(pid, name) for name in ("mnt", "net", "uts", "pid")}
        entered, user = _take_rights(spaces["mnt"], steps)
        linux.call("setns", spaces["net"])
        linux.call("setns", spaces["uts"])
    if [name for _, name in socket.if_nameindex() if name != "lo" and _is_up(name)]:
        raise SetupError("container", 0, "the engine gave the container a network")
    listeners = init.build_network(warnings)
    with stage("files", "mount the sandbox's /proc and /dev"):
        linux.call("setns", spaces["mnt"])
        mounts = os.open("mountinfo", os.O_RDONLY, dir_fd=own)
        proc = linux.clone_tree(linux.HERE, "/proc")
        if user is not None:  # so that what is made here is the sandbox's
            os.setgroups([])
            linux.call("setfsgid", user)
            linux.call("setfsuid", user)
        root = Root()
        if has_image:
            root.add_image([OWN], [step.target for step in steps if step.source])
        root.add_kernel_folders(proc)
    init.take_steps(root, steps, entered, warnings)
    ids = {"uid": user or os.getuid(), "gid": user or os.getgid()}
    init.announce(channel, listeners, root, warnings, init=pid, **ids)

    command, pipes = channel.receive()
    init.move_in(root, command)  # which moves init's root too: see pivot_root(2)
    orders = {"command": command | {"files": {}}, "sockets": init.lent_sockets(steps)}
    if user is not None:
        linux.call("setfsuid", 0)  # or a folder's mode could keep the guards out
    inside.send("run", [channel.fileno(), *pipes], user=user, umask=umask, **orders)
    for descriptor in (*pipes, *spaces.values(), own):
        os.close(descriptor)
    return mounts


def _namespace(pid: int, name: str) -> int:
    theirs = os.open(f"/proc/{pid}/ns/{name}", os.O_RDONLY)
    if os.path.samestat(os.fstat(theirs), os.stat(f"/proc/self/ns/{name}")):
        raise SetupError("container", 0, f"the container shares the host's {name} namespace")
    return theirs


def _is_up(interface: str) -> bool:
    """Some kernels put idle tunnel devices in every namespace."""
    with socket.socket() as probe:
        get_flags = 0x8913
        answer = fcntl.ioctl(probe, get_flags, struct.pack("40s", interface.encode()))
    return bool(struct.unpack_from("H", answer, 16)[0] & 1)


def _take_rights(mounts: int, steps: list[Step]) -> tuple[Entered, int | None]:
    """Root has them, and lends its trees to a spare user. Others own the container's users."""
    lent, spare = lend(steps)
    if spare is not None:
        return lent, spare
    owner = fcntl.ioctl(mounts, _NS_GET_USERNS)
    if not os.path.samestat(os.fstat(owner), os.stat("/proc/self/ns/user")):
        linux.call("setns", owner)
    linux.call("unshare", _NEW_MOUNTS)
    return Entered(plain_trees(steps), lent.still_root), None
