"""A broker with its stores, whose costs can be read at any moment, and agents that join it."""

import asyncio
import hashlib
import json
import os
import secrets
import socket
import ssl
import time
from collections import Counter
from contextlib import AsyncExitStack, ExitStack, suppress

import psycopg
from redis import Redis

from bench.certificates import Authority
from bench.chain import AGENTS
from bench.errors import BenchError
from bench.gateways import _configuration, _exeat, _stores
from bench.lab import Lab
from bench.origin import BASE, HOST, REPLY_SIZE
from bench.processes import Process, free_port
from exeat.config import load
from exeat.identity import Identity
from exeat.office.client import BrokerClient
from exeat.service.keys import make_missing
from exeat.station import Station
from sidecar.listeners import Listeners

CATCH_UP = 120  # seconds for the index to hold every request

type Reading = dict[str, float]


class Metered:
    def __init__(self, lab: Lab, stack: ExitStack) -> None:
        folder, port, admin = lab.folder(), free_port(), secrets.token_urlsafe(32)
        section, stores = _stores(lab, stack)
        authority, self._ca_file = Authority("bench broker"), folder / "ca.pem"
        self._ca_file.write_bytes(authority.certificate)
        (folder / "server.pem").write_bytes(authority.issue(HOST))
        make_missing(folder / "keys")
        config = _configuration(lab) | {
            "stores": section,
            "identities": [{"tokens": "hosts", "agents": "*"}],
            "service": {
                "listen": f"127.0.0.1:{port}",
                "tls": {"cert_file": "server.pem", "key_file": "server.pem"},
                "keys": "keys",
                "admin_token_sha256": hashlib.sha256(admin.encode()).hexdigest(),
            },
        }
        self._servers = {"broker": _exeat(stack, folder, config, "broker of", "broker"), **stores}
        self._lab, self._tally = lab, Counter[str]()
        self._client = BrokerClient(f"https://{HOST}:{port}", admin, self._ca_file)
        enrolment = {"name": "hosts", "enrolment": True, "teams": ["*"]}
        self._token = self._client.post("/v1/tokens", dict, enrolment)["token"]
        self._redis = stack.enter_context(Redis.from_url(section["redis"], socket_timeout=10))
        self._postgres = stack.enter_context(
            psycopg.connect(section["postgres"], autocommit=True, connect_timeout=10)
        )

    def read(self) -> Reading:
        """Each server's CPU seconds, and sizes in bytes."""
        keys = self._redis.scan_iter()
        return {name: self._cpu(server) for name, server in self._servers.items()} | {
            "time": time.perf_counter(),
            "broker memory": self._servers["broker"].resident_bytes(),
            "Redis memory": sum(self._redis.memory_usage(key, samples=0) or 0 for key in keys),
            "stored": self._number("pg_database_size(current_database())"),
            "WAL": self._number("pg_current_wal_lsn() - '0/0'"),
        }

    async def settled(self) -> None:
        """Until every request so far has been shipped and indexed."""
        deadline = time.perf_counter() + CATCH_UP
        while self._number("count(*) FROM search_requests") < self._tally["requests"]:
            if time.perf_counter() > deadline:
                raise BenchError("some requests never reached the log")
            await asyncio.sleep(0.5)

    async def station(self, stack: AsyncExitStack) -> Station:
        """With connections of its own, so that the broker can't tell it from a process."""
        folder = self._lab.folder()
        (folder / "token").write_text(self._token)
        link = {"url": self._client.url, "token": f"file:{folder}/token", "ca_file": self._ca_file}
        (folder / "exeat.yaml").write_text(json.dumps({"version": 1, "broker": link}, default=str))
        return await stack.enter_async_context(Station.open(load(folder / "exeat.yaml")))

    async def bind(self, station: Station, task: str) -> "Agent":
        session = await station.admit(Identity.of(station.config, AGENTS[-1], task))
        listener = socket.create_server(("127.0.0.1", 0))
        trust = ssl.create_default_context(cadata=session.ca_pem.decode())
        host, token = f"{HOST}:{self._lab.origin.port}", session.placeholders.of("token0")
        agent = Agent(task, listener.getsockname()[1], host, trust, token, self._tally)
        await session.attach(Listeners(listener))
        return agent

    async def revoke(self, agent: "Agent") -> float:
        """The seconds from the call until an upload that is under way has been cut."""
        reader, writer = await agent.connect()
        writer.write(agent.head("PUT", "uploads/1000", "Content-Length: 1000\r\n") + b"x")
        ending = asyncio.create_task(_ended(reader))
        await asyncio.sleep(0.05)
        if ending.done():
            raise BenchError("an upload ended before its agent was revoked")
        began, target = time.perf_counter(), {"agent": AGENTS[-1], "task": agent.task}
        await asyncio.to_thread(self._client.post, "/v1/revocations", dict, target)
        ended = await asyncio.wait_for(ending, 20)
        writer.transport.abort()
        return ended - began

    def _cpu(self, server: Process) -> float:
        """From each process's own clock, since /proc's ticks are too coarse for an idle one."""
        total = 0.0
        for pid, stat in server._family().items():
            if pid != self._postgres.info.backend_pid:  # which serves these readings
                with suppress(OSError):
                    total += time.clock_gettime(~pid << 3 | 2)  # as clock_getcpuclockid(3) has it
                total += sum(map(int, stat[13:15])) / os.sysconf("SC_CLK_TCK")  # reaped children
        return total

    def _number(self, expression: str) -> float:
        [(number,)] = self._postgres.execute(f"SELECT {expression}".encode()).fetchall()
        return float(number)


class Agent:
    def __init__(
        self,
        task: str,
        port: int,
        host: str,
        trust: ssl.SSLContext,
        token: str,
        tally: Counter[str],
    ) -> None:
        self.task = task
        self._port, self._host, self._trust, self._token = port, host, trust, token
        self._tally = tally

    async def connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        writer.write(f"CONNECT {self._host} HTTP/1.1\r\n\r\n".encode())
        await reader.readuntil(b"\r\n\r\n")
        await writer.start_tls(self._trust, server_hostname=HOST)
        return reader, writer

    def head(self, method: str, path: str, more: str = "") -> bytes:
        fields = f"Host: {self._host}\r\nAuthorization: Bearer {self._token}\r\n{more}"
        return f"{method} {BASE}/{path} HTTP/1.1\r\n{fields}\r\n".encode()

    async def ask(self, times: int, every: float = 0, after: float = 0) -> None:
        await asyncio.sleep(after)
        reader, writer = await self.connect()
        began = time.perf_counter()
        for number in range(times):
            self._tally["requests"] += 1
            writer.write(self.head("GET", f"issues/{self._tally['requests']}"))
            if not (head := await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200 "):
                raise BenchError(f"a wrong reply: {head!r}")  # the origin wants the real token
            await reader.readexactly(REPLY_SIZE)
            if every:
                await asyncio.sleep(began + every * (number + 1) - time.perf_counter())
        writer.transport.abort()


async def _ended(reader: asyncio.StreamReader) -> float:
    with suppress(OSError):
        await reader.read(1)
    return time.perf_counter()
