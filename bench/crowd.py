"""Many sandboxes in one process. curl can't keep a connection for each of many proxy passwords."""

import asyncio
import ssl
import time
from collections.abc import Coroutine, Iterable
from typing import Any

import uvloop

from bench.errors import BenchError
from bench.origin import BASE, HOST, REPLY_SIZE, Origin
from exeat.gateway.terms import Issued

PATIENCE = 600  # seconds


class Crowd:
    def __init__(self, origin: Origin, port: int) -> None:
        self._host, self._port = f"{HOST}:{origin.port}", port
        self._loop = uvloop.new_event_loop()
        self._lines: list[tuple[asyncio.StreamReader, asyncio.StreamWriter, bytes]] = []

    def __len__(self) -> int:
        return len(self._lines)

    def enter(self, credentials: list[Issued]) -> None:
        trust = ssl.create_default_context(cadata=credentials[0].ca_pem)
        self._run(self._connect(each, trust) for each in credentials)

    def ask(self, each: int) -> float:
        """The seconds in which all have had so many replies, one after another."""
        began = time.perf_counter()
        self._run(_ask(*line, each) for line in self._lines)
        return time.perf_counter() - began

    def leave(self) -> None:
        while self._lines:
            self._lines.pop()[1].transport.abort()
        self._loop.run_until_complete(asyncio.sleep(0.01))

    def close(self) -> None:
        self.leave()
        self._loop.close()

    def _run(self, work: Iterable[Coroutine[Any, Any, None]]) -> None:
        async def together() -> None:
            async with asyncio.timeout(PATIENCE), asyncio.TaskGroup() as group:
                for each in work:
                    group.create_task(each)

        try:
            self._loop.run_until_complete(together())
        except ExceptionGroup as errors:
            raise BenchError(repr(errors.exceptions[0])) from None

    async def _connect(self, issued: Issued, trust: ssl.SSLContext) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port, ssl=trust)
        login = f"Proxy-Authorization: Bearer {issued.password}"
        writer.write(f"CONNECT {self._host} HTTP/1.1\r\n{login}\r\n\r\n".encode())
        await _expect_200(reader)
        await writer.start_tls(trust, server_hostname=HOST)
        token = f"Authorization: Bearer {issued.environment['TOKEN_0']}"
        request = f"GET {BASE}/issues/1 HTTP/1.1\r\nHost: {self._host}\r\n{token}\r\n\r\n"
        self._lines.append((reader, writer, request.encode()))


async def _ask(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, request: bytes, times: int
) -> None:
    for _ in range(times):
        writer.write(request)
        await _expect_200(reader)  # which the origin gives only to the real token
        await reader.readexactly(REPLY_SIZE)


async def _expect_200(reader: asyncio.StreamReader) -> None:
    if not (head := await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200 "):
        raise BenchError(f"a wrong reply: {head!r}")
