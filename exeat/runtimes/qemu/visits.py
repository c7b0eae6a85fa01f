"""Carries `exeat run` inside the guest to the launcher's door, and its streams with it.

Descriptors can't leave a machine. So the monitor hands the launcher pipes of its own, the guest
hands its caller a terminal of its own, and each is joined to its twin by a connection. The door's
packets pass unread: the launcher trusts them no more than those of any other sandbox.
"""

import fcntl
import os
import select
import socket
import termios
import threading
import tty
from collections.abc import Callable
from contextlib import ExitStack, suppress

from exeat.runtimes.namespace import DOOR
from exeat.runtimes.qemu import wire

PORT = 15004
MAX_VISITS, MAX_FRAME = 64, 1 << 18

# A frame is its kind, three bytes of length, and a body.
PACKET, STREAMS, PORT_FOR_STREAMS, TERMINAL, MODES, SIZE = range(6)
_MODES_LENGTH, _SIZE_LENGTH = 36, 8  # the kernel's termios and winsize
_ENDS_A_VISIT = (EOFError, OSError, RuntimeError, termios.error)  # RuntimeError: out of threads
_PATIENCE = 60  # seconds
_GLANCE = 0.2  # seconds; only a terminal's foreground job is told of a new size


def open_guests_door() -> socket.socket:
    door = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    door.bind(DOOR)
    door.listen(MAX_VISITS)
    return door


def serve(listener: socket.socket, visit: Callable[[socket.socket, ExitStack], None]) -> None:
    places = threading.Semaphore(MAX_VISITS)

    def attend(caller: socket.socket) -> None:
        with suppress(*_ENDS_A_VISIT), caller, ExitStack() as owned:
            owned.callback(places.release)
            visit(caller, owned)

    def accept() -> None:
        while places.acquire():
            try:
                wire.start(attend, listener.accept()[0])
            except (OSError, RuntimeError):  # out of descriptors or threads
                places.release()
                select.select([], [], [], _GLANCE)

    wire.start(accept)


def in_guest(caller: socket.socket, owned: ExitStack) -> None:
    with ExitStack() as handed:
        request, pipes = _take(caller, handed)
        link = owned.enter_context(wire.dial(PORT))
        by_pipe: dict[int, int] = {}  # 2>&1 is one pipe, and stays one
        channels = []
        for pipe in pipes:
            reads = fcntl.fcntl(pipe, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            unused = wire.ERRORS if wire.OUTPUT in channels else wire.OUTPUT
            inode = os.fstat(pipe).st_ino
            channels.append(by_pipe.setdefault(inode, wire.INPUT if reads else unused))
        send(link, STREAMS, bytes(channels))
        port = int.from_bytes(receive(link)[1])
        for channel, pipe in sorted(dict(zip(channels, pipes, strict=True)).items()):
            if channel == wire.INPUT:
                wire.carry_out(os.dup(pipe), wire.dial(port))
            else:
                wire.carry_in(wire.dial(port), os.dup(pipe))
    send(link, PACKET, request)
    while True:
        if caller in select.select([caller, link], [], [])[0]:
            send(link, PACKET, _take(caller, owned)[0])
        elif (frame := receive(link))[0] == PACKET:
            caller.send(frame[1])
        else:
            _lend_terminal(caller, link, owned.enter_context(wire.dial(port)), frame[1], owned)


def _lend_terminal(
    caller: socket.socket, link: socket.socket, far: socket.socket, offer: bytes, owned: ExitStack
) -> None:
    """The rest of a visit. The caller's modes go to the sibling's terminal, and this one is raw."""
    master, terminal = os.openpty()
    owned.callback(os.close, terminal)
    try:
        socket.send_fds(caller, [offer], [master])
    finally:
        os.close(master)
    while b'"go"' not in (packet := _take(caller, owned)[0]):
        send(link, PACKET, packet)
    send(link, MODES, fcntl.ioctl(terminal, termios.TCGETS, bytes(_MODES_LENGTH)))
    send(link, SIZE, size := _size(terminal))
    tty.setraw(terminal, termios.TCSANOW)
    wire.carry_in(far.dup(), os.dup(terminal))
    send(link, PACKET, packet)
    while True:
        ready = select.select([caller.fileno(), link.fileno(), terminal], [], [], _GLANCE)[0]
        if size != (size := _size(terminal)):
            send(link, SIZE, size)
        if link.fileno() in ready:
            caller.send(receive(link)[1])
        if caller.fileno() in ready:
            send(link, PACKET, _take(caller, owned)[0])
        if terminal in ready:
            far.sendall(os.read(terminal, 4096))


def in_monitor(link: socket.socket, owned: ExitStack) -> None:
    """Everything that arrives on `link` is the guest's word. What makes no sense ends the visit."""
    link.settimeout(_PATIENCE)
    kind, channels = receive(link)
    if kind != STREAMS or len(channels) > 3 or any(each > wire.ERRORS for each in channels):
        return
    listener = owned.enter_context(socket.create_server(("127.0.0.1", 0)))
    listener.settimeout(_PATIENCE)
    send(link, PORT_FOR_STREAMS, listener.getsockname()[1].to_bytes(2))
    launcher = owned.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    with ExitStack() as handed:
        theirs = {}
        for channel in sorted(set(channels)):
            connection = wire.accept(listener)
            reader, writer = os.pipe()
            theirs[channel] = reader if channel == wire.INPUT else writer
            handed.callback(os.close, theirs[channel])
            if channel == wire.INPUT:
                wire.carry_in(connection, writer)
            else:
                wire.carry_out(reader, connection)
        launcher.connect(DOOR)
        socket.send_fds(launcher, [receive(link)[1]], [theirs[each] for each in channels])
    master = None
    while True:
        if launcher in select.select([launcher, link], [], [])[0]:
            packet, masters = _take(launcher, owned)
            send(link, TERMINAL if masters else PACKET, packet)
            for master in masters:
                connection = wire.accept(listener)
                wire.carry_out(os.dup(master), connection.dup())
                wire.carry_in(connection, os.dup(master))
            continue
        kind, body = receive(link)
        if kind == PACKET:
            launcher.send(body)
        elif master is not None and (kind, len(body)) == (MODES, _MODES_LENGTH):
            fcntl.ioctl(master, termios.TCSETS, body)
        elif master is not None and (kind, len(body)) == (SIZE, _SIZE_LENGTH):
            fcntl.ioctl(master, termios.TIOCSWINSZ, body)
        else:
            return


def send(link: socket.socket, kind: int, body: bytes) -> None:
    link.sendall(bytes([kind]) + len(body).to_bytes(3) + body)


def receive(link: socket.socket) -> tuple[int, bytes]:
    head = wire.read_exactly(link, 4)
    if (length := int.from_bytes(head[1:])) > MAX_FRAME:
        raise EOFError
    return head[0], wire.read_exactly(link, length)


def _take(door: socket.socket, owned: ExitStack) -> tuple[bytes, list[int]]:
    packet, descriptors, _, _ = socket.recv_fds(door, MAX_FRAME, 3)
    for descriptor in descriptors:
        owned.callback(os.close, descriptor)
    if not packet:
        raise EOFError
    return packet, descriptors


def _size(terminal: int) -> bytes:
    return fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(_SIZE_LENGTH))
