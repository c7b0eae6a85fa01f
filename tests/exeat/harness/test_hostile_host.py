"""The client, which the broker uses too, against a host that misbehaves."""

import asyncio
import socket

import pytest

from exeat.sandboxes.client.connection import Exchange
from exeat.sandboxes.client.pace import Awaiting

HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


class Flood(socket.socket):
    """It always has more, and fails the test after far too much."""

    def __init__(self, first, more):
        super().__init__(socket.AF_UNIX)
        self.pieces = [more] * 1000 + [HEAD + first]

    def recv(self, size):
        assert self.pieces, "it was read without end"
        return self.pieces.pop()


async def drain(connection):
    with connection:
        await (exchange := Exchange("", connection, Awaiting())).head()
        while await exchange.piece():
            pass


async def test_a_trailer_has_a_limit():
    with pytest.raises(ConnectionError, match="too long"):
        await drain(Flood(b"0\r\nA: ", b"a" * 1000))


async def test_a_host_that_never_pauses_can_be_timed_out():
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await drain(Flood(b"", b"1\r\na\r\n"))
