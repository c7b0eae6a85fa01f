"""As much of RFC 6455 as the tests speak."""

from tests.support.wire import head

TEXT, BINARY, CONTINUATION, CLOSE, PING = 1, 2, 0, 8, 9

OFFER = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "dGhlIHNhbXBsZSBub25jZQ==",
}


def switching(**more):
    accept = {"Sec-WebSocket-Accept": "s3pPLMBiTxaQ9kYGzzhZRbK+xOo="}  # section 1.3
    fields = {"Connection": "Upgrade", "Upgrade": "websocket"} | accept | more
    return head("HTTP/1.1 101 Switching Protocols", fields)


def frame(payload, kind=TEXT, *, final=True, masked=False):
    size = len(payload)
    short, extended = (size, b"") if size < 126 else (126, size.to_bytes(2))
    mask = b"\1\2\3\4" if masked else b""
    return bytes([final << 7 | kind, masked << 7 | short]) + extended + mask + _xor(payload, mask)


def read_frame(wire):
    """Its kind, its payload, and whether it ends a message."""
    first, second = wire.read(2)
    size = int.from_bytes(wire.read(2)) if second & 127 == 126 else second & 127
    mask = wire.read(4) if second & 128 else b""
    return first & 127, _xor(wire.read(size), mask), first > 127


def read_message(wire):
    _, payload, final = read_frame(wire)
    return payload if final else payload + read_message(wire)


def echo(_, wire):
    """An upstream's `answer`."""
    wire.send(switching())
    while True:
        wire.send(frame(read_message(wire), BINARY))


def _xor(payload, mask):
    return bytes(byte ^ mask[at % 4] for at, byte in enumerate(payload)) if mask else payload
