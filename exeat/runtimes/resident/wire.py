"""The frames between a manager and a resident. Both are always of one release.

The resident's hold only bytes and numbers, so that there is nothing in them to parse.
"""

import struct

HEAD = struct.Struct("!BII")  # kind, the command's number, the body's length
CHUNK = 65536
WINDOW = 4 * CHUNK  # of each command's input and output, how much may be unacknowledged

# To the resident. INPUT with no body ends the input.
PREPARE, START, INPUT, SIGNAL, RESIZE, KILL = range(6)
# From it. EXITED follows the last output. GONE says that all the command's processes have ended.
READY, STDOUT, STDERR, EXITED, GONE = range(6, 11)
# Either way: so many bytes have been passed on.
TAKEN = 11


def frame(kind: int, number: int = 0, body: bytes = b"") -> bytes:
    return HEAD.pack(kind, number, len(body)) + body


def take_frame(buffer: bytearray) -> tuple[int, int, bytes] | None:
    """Removes the first frame from `buffer`, once it is whole."""
    if len(buffer) < HEAD.size:
        return None
    kind, number, length = HEAD.unpack_from(buffer)
    if len(buffer) < (end := HEAD.size + length):
        return None
    body = bytes(buffer[HEAD.size : end])
    del buffer[:end]
    return kind, number, body
