"""What the monitor and the guest say to each other, over TCP connections that the guest opens.

A connection's first byte is its channel. A stream's channel then carries bare bytes. On the control
channel the monitor sends marshalled orders, and the guest sends events of exactly two bytes, so
that there is nothing in them to parse.

The guest imports this under emulation, where every further import is felt.
"""

import marshal
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

NETWORK, GATEWAY, ADDRESS = "169.254.200.0/24", "169.254.200.2", "169.254.200.15"
"""The gateway stands for the loopback interface of the sandbox around QEMU."""
PORT = 15003
FOLDER = "/dev/exeat"
"""Holds this package, on both sides. No part of the sandbox's /dev is shared with the guest."""

INPUT, OUTPUT, ERRORS, TERMINAL, CONTROL = range(5)
STOPPED, EXITED = range(2)

_CHUNK = 65536


def dial(port: int) -> socket.socket:
    connection = socket.socket()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.connect((GATEWAY, port))
    return connection


def accept(listener: socket.socket) -> socket.socket:
    connection = listener.accept()[0]
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def order(control: socket.socket, *words: object) -> None:
    body = marshal.dumps(words)  # type: ignore[arg-type]
    control.sendall(len(body).to_bytes(4) + body)


def read_exactly(connection: socket.socket, size: int) -> bytes:
    data = b""
    with suppress(ConnectionError):
        while len(data) < size and (more := connection.recv(size - len(data))):
            data += more
    if len(data) < size:
        raise EOFError
    return data


def carry_out(source: int, connection: socket.socket) -> threading.Thread:
    """Takes over both. Closing `source` tells its writer that the far reader has gone."""

    def carry() -> None:
        with suppress(OSError):
            while data := os.read(source, _CHUNK):
                connection.sendall(data)
        with suppress(OSError):
            connection.shutdown(socket.SHUT_WR)
        os.close(source)
        connection.close()

    return start(carry)


def carry_in(connection: socket.socket, sink: int) -> threading.Thread:
    """Takes over both."""

    def carry() -> None:
        with suppress(OSError):
            while data := connection.recv(_CHUNK):
                while data:
                    data = data[os.write(sink, data) :]
        os.close(sink)
        connection.close()

    return start(carry)


def start(function: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread
