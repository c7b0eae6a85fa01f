"""Messages, with descriptors, between the launcher and the processes that build its sandbox."""

import json
import os
import socket
from collections.abc import Sequence
from typing import Any

_MAX_DESCRIPTORS = 8


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, kind: str, descriptors: Sequence[int] = (), **fields: Any) -> None:
        body = json.dumps({"kind": kind, **fields}).encode()
        message = len(body).to_bytes(4) + body
        sent = socket.send_fds(self.connection, [message], descriptors)
        if sent < len(message):
            self.connection.sendall(message[sent:])

    def receive(self) -> tuple[dict[str, Any], list[int]]:
        """Raises `EOFError` once the other side has gone."""
        try:
            head, descriptors, _, _ = socket.recv_fds(self.connection, 4, _MAX_DESCRIPTORS)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            return json.loads(self._read(int.from_bytes(self._read(4, head)))), descriptors
        except ConnectionResetError:
            raise EOFError from None

    def _read(self, size: int, data: bytes = b"") -> bytes:
        while len(data) < size:
            if not (more := self.connection.recv(size - len(data))):
                raise EOFError
            data += more
        return data
