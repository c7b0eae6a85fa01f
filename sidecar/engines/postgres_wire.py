"""PostgreSQL's messages, as far as logging in needs them: version 3 of its protocol."""

from collections.abc import Mapping

from policies.errors import Code, Refusal
from sidecar.gate.frames import Frame
from sidecar.stream import Stream

MAX_LOGIN_MESSAGE = 10_000  # the server's own limit on a startup packet

# A connection's first packets have no type, and these in place of a version.
CANCEL, WANTS_TLS, WANTS_GSS = (b"\x04\xd2\x16" + bytes([last]) for last in (0x2E, 0x2F, 0x30))
VERSION_3 = b"\x00\x03"

# What an authentication message asks for.
OK, CLEARTEXT, MD5, SASL, SASL_CONTINUE, SASL_FINAL = (
    number.to_bytes(4) for number in (0, 3, 5, 10, 11, 12)
)

type Parameters = Mapping[bytes, bytes]


def is_opening(data: bytes) -> bool:
    """Whether a connection that starts with these eight bytes is a PostgreSQL client's."""
    code = data[4:8]
    known = code in (CANCEL, WANTS_TLS, WANTS_GSS) or (len(code) == 4 and code[:2] == VERSION_3)
    return known and 8 <= int.from_bytes(data[:4]) <= MAX_LOGIN_MESSAGE


def message(kind: bytes, body: bytes) -> bytes:
    """With an empty `kind`, one of the first packets."""
    return kind + (len(body) + 4).to_bytes(4) + body


def startup(version: bytes, parameters: Parameters) -> bytes:
    pairs = b"".join(b"%b\0%b\0" % pair for pair in parameters.items())
    return message(b"", version + pairs + b"\0")


def read_parameters(data: bytes) -> Parameters:
    """Of a startup packet. Of two with one name the last counts, and only it is sent on."""
    words = data.split(b"\0")
    names, values = words[:-2:2], words[1:-2:2]
    if len(words) % 2 or words[-2:] != [b"", b""] or not all(names):
        raise Refusal(Code.MALFORMED_REQUEST, "the startup packet is not pairs of names and values")
    return dict(zip(names, values, strict=True))


def fatal(state: str, reason: str, detail: str, hint: str) -> bytes:
    """An ErrorResponse. `state` is its SQLSTATE."""
    fields = {"S": "FATAL", "V": "FATAL", "C": state, "M": reason, "D": detail, "H": hint}
    texts = (key + text.replace("\0", "") for key, text in fields.items() if text)
    return message(b"E", "\0".join((*texts, "\0")).encode(errors="replace"))


def error_field(body: bytes, key: bytes) -> bytes:
    return next((field[1:] for field in body.split(b"\0") if field[:1] == key), b"")


async def read_packet(stream: Stream, fault: Code) -> bytes:
    """A length, which counts itself, and the body that is returned."""
    size = int.from_bytes(await stream.read(4))
    if not 4 <= size <= MAX_LOGIN_MESSAGE:
        raise Refusal(fault, f"a login message of PostgreSQL has 4 to {MAX_LOGIN_MESSAGE} bytes")
    return await stream.read(size - 4)


def server_frame(data: bytearray) -> Frame | None:
    if len(data) < 5:
        return None
    if (size := int.from_bytes(data[1:5])) < 4:
        raise Refusal(Code.UPSTREAM_PROTOCOL, "the upstream sent a message of no length")
    return Frame(5, size - 4, True)
