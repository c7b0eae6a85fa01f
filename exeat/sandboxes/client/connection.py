"""One HTTP/1.1 connection to a manager, and those that are kept for the next request."""

import atexit
import os
import select
import socket
import sys
import time
from collections import deque
from contextlib import suppress

import httptools

from exeat.sandboxes.client.pace import Pace

KEPT_SECONDS = 20  # less than the manager waits for a first request
MAX_KEPT = 16  # to each manager
MAX_HEAD = 1 << 16
CHUNK = 1 << 18

_READ = 1 << 16  # a larger buffer would be mapped afresh for each read
_kept: dict[str, deque[tuple[float, socket.socket]]] = {}


class Exchange:
    """One request and its reply. Each method raises `OSError` if the connection fails."""

    def __init__(self, address: str, connection: socket.socket, pace: Pace) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self._address, self._pace = address, pace
        self._connection: socket.socket | None = connection
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._pieces: deque[bytes] = deque()
        self._is_whole = self._is_waiting = False
        self._pid = os.getpid()
        self.may_keep = True

    async def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self._open().send(rest[:CHUNK]) :]
            except OSError as error:
                await self._wait_after(error, writing=True)

    async def head(self) -> None:
        size = 0
        while not self.status:
            if size > MAX_HEAD:
                raise ConnectionError("its headers are too long")
            size += await self._receive()

    async def piece(self) -> bytes:
        """Of the body. It is empty at the end."""
        size = 0
        while not (self._pieces or self._is_whole):
            if size > MAX_HEAD:  # the parser would keep all of a trailer
                raise ConnectionError("its trailers are too long")
            size += await self._receive()
        return self._pieces.popleft() if self._pieces else b""

    def close(self) -> None:
        if (connection := self._connection) is None:
            return
        if (self._is_waiting or not self._is_whole) and self._pid == os.getpid():
            with suppress(OSError):  # since a forked child may have the descriptor too
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
        if self._is_waiting:  # the task or thread that reads is woken, and closes it
            return
        self._connection = self._parser = None
        kept = _kept.setdefault(self._address, deque())
        if self._is_whole and self.may_keep and self._pid == os.getpid() and len(kept) < MAX_KEPT:
            kept.append((time.monotonic() + KEPT_SECONDS, connection))
        else:
            connection.close()

    async def _receive(self) -> int:
        await self._pace.give_way()
        while True:
            try:
                data = self._open().recv(_READ)
                break
            except OSError as error:
                await self._wait_after(error, writing=False)
        if not (data and self._parser):
            raise ConnectionError("it closed the connection")
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise ConnectionError("its answer is not HTTP") from None
        return len(data)

    async def _wait_after(self, error: OSError, *, writing: bool) -> None:
        ssl = sys.modules.get("ssl")  # which only a `Remote` loads
        if ssl and isinstance(error, ssl.SSLWantReadError | ssl.SSLWantWriteError):
            writing = isinstance(error, ssl.SSLWantWriteError)
        elif not isinstance(error, BlockingIOError):
            raise error
        self._is_waiting = True
        try:
            await self._pace.wait(self._open().fileno(), writing=writing)
        finally:
            self._is_waiting = False

    def _open(self) -> socket.socket:
        if self._connection is None:
            raise ConnectionError("the connection has been closed")
        return self._connection

    # What the parser calls.

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        assert self._parser
        self.status = self._parser.get_status_code()
        self.may_keep &= self._parser.should_keep_alive()

    def on_body(self, data: bytes) -> None:
        self._pieces.append(data)

    def on_message_complete(self) -> None:
        self._is_whole = True


def kept_connection(address: str) -> socket.socket | None:
    """One that is still open. A request is never sent twice, so that is seen to beforehand."""
    with suppress(IndexError, KeyError):
        while True:
            until, connection = _kept[address].pop()
            poll = select.poll()
            poll.register(connection, select.POLLIN)
            if time.monotonic() < until and not poll.poll(0):
                return connection
            connection.close()
    return None


def _forget() -> None:
    while _kept:
        for _, connection in _kept.popitem()[1]:
            connection.close()


os.register_at_fork(after_in_child=_forget)
atexit.register(_forget)
