"""The socket between `exeat run` in a sandbox and the launcher outside it.

    inside                                   launcher
    run (pipes)                       ─▶
                                      ◀─     terminal (its master), if a stream is a terminal
    go                                ─▶
    signal, at any time               ─▶
                                      ◀─     stopped, at any time
                                      ◀─     exited, or failed

A message is one packet of JSON, so the launcher never waits for the rest of one.
"""

import json
import os
import socket
from collections.abc import Sequence
from typing import Any

MAX_MESSAGE = 200_000  # under the kernel's default for one packet
_MAX_DESCRIPTORS = 3


def send(door: socket.socket, kind: str, descriptors: Sequence[int] = (), **fields: Any) -> None:
    """Raises `ValueError` if it is too long."""
    text = json.dumps({"kind": kind, **fields}, ensure_ascii=False)
    if len(packet := text.encode(errors="surrogatepass")) > MAX_MESSAGE:
        raise ValueError("too long")
    socket.send_fds(door, [packet], descriptors)


def receive(door: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """Raises `EOFError` once the other side has gone, or has sent what is not a message."""
    try:
        packet, descriptors, _, _ = socket.recv_fds(door, MAX_MESSAGE, _MAX_DESCRIPTORS)
    except ConnectionError:
        raise EOFError from None
    try:
        message = json.loads(packet)
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict) or "kind" not in message:
        close_all(descriptors)
        raise EOFError
    return message, descriptors


def close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())
