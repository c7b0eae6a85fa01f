"""The guest's init. It runs the command as an ordinary user, and relays for it.

Nothing here is a guard: all that the guest can reach is decided outside the machine.
"""

import errno
import fcntl
import marshal
import os
import resource
import select
import signal
import socket
import struct
import termios
import threading
import time
from contextlib import suppress

from exeat.runtimes.qemu import visits, wire

TYPE_CHECKING = False  # importing `typing` is slow under emulation
if TYPE_CHECKING:
    from typing import Any, NoReturn

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127
_OPEN_FILES = 65536


def main() -> None:
    # A job whose parent is process 1 counts as orphaned, and would ignore Ctrl-Z.
    if supervisor := os.fork():
        while os.wait()[0] != supervisor:
            pass
        return
    os.setsid()
    control = _dial(wire.CONTROL)
    command, now = _next_order(control)
    time.clock_settime(time.CLOCK_REALTIME, now)  # the emulated clock chip has only seconds
    _route_to_sidecar(command["ports"])
    door = visits.open_guests_door()
    child, outputs, terminal = _start(command)
    visits.serve(door, visits.in_guest)
    code = _supervise(control, child, terminal)
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)
    for output in outputs:
        output.join()
    os.sync()
    control.sendall(bytes([wire.EXITED, code]))
    time.sleep(3600)  # the monitor ends the machine, once it has heard everything


def _dial(channel: int) -> socket.socket:
    connection = wire.dial(wire.PORT)
    connection.sendall(bytes([channel]))
    return connection


def _next_order(control: socket.socket) -> "Any":
    size = int.from_bytes(wire.read_exactly(control, 4))
    return marshal.loads(wire.read_exactly(control, size))


def _route_to_sidecar(ports: list[int]) -> None:
    """In ip-rule(8)'s words, so that the sidecar has the address that it has in any sandbox:

    10:   to 127.0.0.1 dport PORT lookup main
    100:  lookup local
    200:  ipproto udp prohibit
    """
    add, delete, main, local, lookup, prohibit = 32, 33, 254, 255, 1, 8
    destination, priority, protocol, port_range = 1, 6, 22, 24  # linux/fib_rules.h

    def rule(change: int, rank: int, action: int, table: int, match: dict[int, bytes]) -> None:
        prefix = 32 if destination in match else 0
        body = struct.pack("8BI", socket.AF_INET, prefix, 0, 0, table, 0, 0, action, 0)
        for kind, value in {priority: struct.pack("I", rank), **match}.items():
            body += struct.pack("HH4s", 4 + len(value), kind, value)
        kernel.send(struct.pack("IHHII", 16 + len(body), change, 0x5, 0, 0) + body)  # with an ack
        if error := struct.unpack_from("16xi", kernel.recv(4096))[0]:
            raise OSError(-error, f"can't add a routing rule: {os.strerror(-error)}")

    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        loopback = socket.inet_aton("127.0.0.1")
        for port in ports:
            match = {destination: loopback, port_range: struct.pack("HH", port, port)}
            rule(add, 10, lookup, main, match)
        rule(add, 100, lookup, local, {})
        rule(delete, 0, lookup, local, {})
        rule(add, 200, prohibit, 0, {protocol: bytes([socket.IPPROTO_UDP])})


def _start(command: "dict[str, Any]") -> tuple[int, list[threading.Thread], int | None]:
    """The command's process, the threads that carry its output, and its terminal's master."""
    ours, theirs = {}, {}
    for channel in set(command["channels"]):
        if channel == wire.TERMINAL:
            ours[channel], theirs[channel] = os.openpty()
            fcntl.ioctl(theirs[channel], termios.TIOCSCTTY, 0)
            termios.tcsetattr(theirs[channel], termios.TCSANOW, command["modes"])
            termios.tcsetwinsize(theirs[channel], command["size"])
        elif channel == wire.INPUT:
            theirs[channel], ours[channel] = os.pipe()
        else:
            ours[channel], theirs[channel] = os.pipe()
        os.fchown(theirs[channel], *command["ids"])  # `> /dev/stderr` opens it afresh
    started, tell_started = os.pipe()
    if (child := os.fork()) == 0:
        _become(command, theirs)
    for descriptor in (tell_started, *theirs.values()):
        os.close(descriptor)
    outputs = []
    for channel, descriptor in ours.items():
        with _dial(channel) as connection:
            if channel != wire.INPUT:
                outputs.append(wire.carry_out(_own(channel, descriptor), connection.dup()))
            if channel in (wire.INPUT, wire.TERMINAL):
                wire.carry_in(connection.dup(), _own(channel, descriptor))
    os.read(started, 1)  # closed by exec; a signal sent sooner would find no process group
    return child, outputs, ours.get(wire.TERMINAL)


def _own(channel: int, descriptor: int) -> int:
    return os.dup(descriptor) if channel == wire.TERMINAL else descriptor


def _supervise(control: socket.socket, child: int, terminal: int | None) -> int:
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        reaped, status = os.waitpid(child, os.WNOHANG | os.WUNTRACED)
        if reaped and os.WIFSTOPPED(status):
            control.sendall(bytes([wire.STOPPED, 0]))
        elif reaped:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
        elif woken in select.select([control.fileno(), woken], [], [])[0]:
            os.read(woken, 4096)
        else:
            match _next_order(control):
                case "signal", number, to_group:
                    with suppress(ProcessLookupError):
                        os.kill(-child if to_group else child, number)
                case "resize", size if terminal is not None:
                    termios.tcsetwinsize(terminal, size)


def _become(command: "dict[str, Any]", ends: dict[int, int]) -> "NoReturn":
    argv, code = command["argv"], _NOT_EXECUTABLE
    try:
        os.setpgid(0, 0)
        if wire.TERMINAL in ends:
            signal.signal(signal.SIGTTOU, signal.SIG_IGN)
            os.tcsetpgrp(ends[wire.TERMINAL], os.getpid())
        for number, channel in enumerate(command["channels"]):
            os.dup2(ends[channel], number)
        for ignored in (signal.SIGTTOU, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES, _OPEN_FILES))
        if command["processes"]:
            resource.setrlimit(resource.RLIMIT_NPROC, (command["processes"],) * 2)
        uid, gid = command["ids"]
        os.setgroups([])
        os.setgid(gid)
        os.setuid(uid)
        os.umask(command["umask"])
        os.chdir(command["folder"])
        _execute(argv, command["environment"])
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        if isinstance(error, FileNotFoundError):
            code, why = _NOT_FOUND, "not found in the sandbox; --mount lets a folder in"
        os.write(2, f"exeat: can't run {argv[0]!r}: {why}\n".encode())
    finally:
        os._exit(code)


def _execute(argv: list[str], environment: dict[str, str]) -> None:
    """As execvp(3) does, which unlike `os.execvpe` runs a script with no #! line."""
    folders = [""] if "/" in argv[0] else environment["PATH"].split(":")
    failure: OSError = FileNotFoundError()
    for path in filter(os.path.exists, (os.path.join(folder, argv[0]) for folder in folders)):
        try:
            os.execve(path, argv, environment)
        except OSError as error:
            if error.errno == errno.ENOEXEC:
                os.execve("/bin/sh", ["sh", path, *argv[1:]], environment)
            failure = error
    raise failure
