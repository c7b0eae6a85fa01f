"""SOCKS5's CONNECT (RFC 1928), with a user name and password (RFC 1929)."""

from ipaddress import ip_address

from policies.errors import Code, Refusal
from policies.hosts import Endpoint, canonical_host
from sidecar.entry import Entry, unidentified
from sidecar.gate.messages import ReplyHead
from sidecar.stream import Stream

VERSION = 5

_OPEN, _PASSWORD, _NO_METHOD = 0x00, 0x02, 0xFF
NO_WAY_IN = bytes([VERSION, _NO_METHOD])
_CONNECT = 1
_NAME = 3
_ADDRESS_SIZES = {1: 4, 4: 16}
_SUCCEEDED, _FAILED, _NOT_ALLOWED, _UNREACHABLE = 0, 1, 2, 4
_REPLIES = {200: _SUCCEEDED, 402: _NOT_ALLOWED, 403: _NOT_ALLOWED, 502: _UNREACHABLE}


async def log_in(stream: Stream, entry: Entry) -> Entry:
    """On a refusal the client has been told all that SOCKS can tell."""
    await stream.read(1)
    offered = await _counted(stream)
    if _PASSWORD in offered:
        stream.write(bytes([VERSION, _PASSWORD]))
        await stream.read(1)
        await _counted(stream)  # the user's name carries no meaning
        entry = entry.with_password(await _counted(stream))
        stream.write(bytes([1, bool(entry.keyring)]))
    else:
        entry = entry.with_password(b"") if _OPEN in offered else entry
        stream.write(bytes([VERSION, _NO_METHOD if entry.keyring else _OPEN]))
    if entry.keyring:
        raise unidentified()
    return entry


async def read_target(stream: Stream) -> Endpoint:
    version, command, _, kind = await stream.read(4)
    if version != VERSION or command != _CONNECT or kind not in (_NAME, *_ADDRESS_SIZES):
        raise Refusal(Code.MALFORMED_REQUEST, "of SOCKS5, only CONNECT is served: no BIND or UDP")
    if kind == _NAME:
        host = (await _counted(stream)).decode(errors="replace")
    else:
        host = str(ip_address(await stream.read(_ADDRESS_SIZES[kind])))
    port = int.from_bytes(await stream.read(2))
    if port == 0:
        raise Refusal(Code.BAD_HOST, "the port must be between 1 and 65535")
    return Endpoint(canonical_host(host), port)


def answer(stream: Stream, head: ReplyHead, body: bytes) -> None:
    stream.write(bytes([VERSION, _REPLIES.get(head.status, _FAILED), 0, 1]) + bytes(6))


async def _counted(stream: Stream) -> bytes:
    return await stream.read((await stream.read(1))[0])
