"""One end of a connection, blocking, that keeps every byte and reads HTTP/1.1 with no leniency."""

import json
import re
import socket
import struct
from contextlib import suppress
from dataclasses import dataclass, field

PATIENCE = 30  # seconds; only a failing test waits this long


@dataclass
class Message:
    """A request or a reply. Text is Latin-1, so it is the bytes that were sent."""

    head: bytes
    body: bytes = b""
    trailers: list = field(default_factory=list)
    complete: bool = False

    def __post_init__(self):
        first, *lines = self.head.decode("latin-1").split("\r\n")[:-2]
        self.line = first.split(" ", 2)
        self.headers = [_field(line) for line in lines]

    method = property(lambda self: self.line[0])
    target = property(lambda self: self.line[1])
    status = property(lambda self: int(self.line[1]))

    def all(self, name):
        return [value for key, value in self.headers if key.lower() == name.lower()]

    def __getitem__(self, name):
        """A header's one value, or None."""
        values = self.all(name)
        assert len(values) <= 1, f"{name} came {len(values)} times"
        return values[0] if values else None

    def json(self):
        return json.loads(self.body)


class Wire:
    """Reading past the end raises `EOFError`. `received` is all that has come, inside any TLS."""

    def __init__(self, sock):
        self.sock = sock
        self.received = bytearray()
        self.sent = 0
        self._at = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def send(self, data):
        self.sent += len(data)
        self.sock.sendall(data.encode("latin-1") if isinstance(data, str) else data)

    def read(self, count):
        while len(self.received) - self._at < count:
            self._fill()
        self._at += count
        return bytes(self.received[self._at - count : self._at])

    def read_some(self):
        if self._at == len(self.received):
            self._fill()
        return self.read(len(self.received) - self._at)

    def read_until(self, mark):
        while (end := self.received.find(mark, self._at)) < 0:
            self._fill()
        return self.read(end + len(mark) - self._at)

    def read_to_end(self):
        with suppress(EOFError):
            while True:
                self._fill()
        return self.read(len(self.received) - self._at)

    def read_head(self):
        return Message(self.read_until(b"\r\n\r\n"))

    def read_body(self, message, *, until_close=False):
        """If the connection ends early, `message` holds what came and is not complete."""
        body = bytearray()
        with suppress(EOFError):
            for piece in self.pieces(message, until_close=until_close):
                body += piece
            message.complete = True
        message.body += body
        return message

    def finish_sending(self):
        socket.socket.shutdown(self.sock, socket.SHUT_WR)

    def reset(self):
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()

    def close(self):
        self.sock.close()

    def pieces(self, message, *, until_close=False):
        """The body of `message`, as it comes."""
        if message["Transfer-Encoding"]:
            assert message["Content-Length"] is None, "two framings"
            while size := int(self.read_until(b"\r\n").partition(b";")[0], 16):
                yield from self._exactly(size)
                assert self.read(2) == b"\r\n"
            while line := self.read_until(b"\r\n")[:-2]:
                message.trailers.append(_field(line.decode("latin-1")))
        elif message["Content-Length"]:
            yield from self._exactly(int(message["Content-Length"]))
        elif until_close:
            try:
                while True:
                    yield self.read_some()
            except EOFError as end:
                if end.__cause__:  # a reset is how a body with no length says that it was cut
                    raise

    def _exactly(self, count):
        while count:
            if self._at == len(self.received):
                self._fill()
            piece = self.read(min(count, len(self.received) - self._at))
            count -= len(piece)
            yield piece

    def _fill(self):
        try:
            data = self.sock.recv(1 << 18)
        except TimeoutError:
            raise
        except OSError as error:
            raise EOFError from error
        if not data:
            raise EOFError
        self.received += data


def head(line, headers):
    """`headers` is a dict, or pairs where a name comes twice."""
    pairs = headers.items() if isinstance(headers, dict) else headers
    text = "".join(f"{name}: {value}\r\n" for name, value in pairs)
    return f"{line}\r\n{text}\r\n".encode("latin-1")


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def _field(line):
    match = re.fullmatch(r"([^\s:]+):[ \t]*([^\r\n]*?)[ \t]*", line)
    assert match, f"not a header: {line!r}"
    return match[1], match[2]
