"""A fleet with an upstream, and sidecars that join it in the test's own loop.

async with site.sidecar("lead") as agent:
    assert (await agent.get("/x", token=True)).status == 200
"""

import asyncio
import http.client
import json
import socket
import ssl
import threading
import time
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from itertools import count
from typing import NamedTuple
from urllib.parse import urlsplit

from broker.remote.line import on_a_thread
from exeat.config import load
from exeat.identity import Identity
from exeat.station import Station
from sidecar.listeners import Listeners
from tests.support.ca import Ca
from tests.support.fleet import InProcess
from tests.support.upstream import Upstream, chunked_head
from tests.support.wire import chunk

REAL = "ghp_R3alR3alT0kenT0ken9x8y7z6w5v4u3t2s1Q"
OTHER = "sk-0therS3cretThatOnlyPayrollHas0123456789"


class Answer(NamedTuple):
    status: int
    code: str | None
    body: bytes


class Site(ExitStack):
    """`lead` and its child `reviewer` are team web's, and `payroll` is team money's."""

    def __init__(self, folder, more=None, kind=InProcess, **options):
        super().__init__()
        self.folder, self._numbers, self._changed = folder, count(1), False
        self.ca = Ca(folder / "upstream-ca")
        self.api = self.enter_context(Upstream(self.ca.server_context("api.test")))
        self.host = f"api.test:{self.api.port}"
        self.rule = {"host": self.host, "addresses": ["127.0.0.1/32"]}
        for name, value in (("token", REAL), ("other", OTHER)):
            (folder / name).write_text(value)
        self.config = self._config()
        self.config |= more(self) if callable(more) else more or {}
        self.fleet = self.enter_context(kind(folder / "fleet", self.config, **options))

    def _config(self):
        secrets = {
            name: {"source": f"file:{self.folder / name}", "env": name.upper(), "refresh": 1}
            | {"hosts": [self.host]}
            for name in ("token", "other")
        }
        return {
            "secrets": secrets,
            "agents": {
                "lead": {"allow": [self.rule], "secrets": ["token"]},
                "reviewer": {"parent": "lead", "allow": [self.rule | {"methods": ["GET"]}]},
                "payroll": {"allow": [self.rule], "secrets": ["other"]},
            },
            "teams": {"web": {"agents": ["lead"]}, "money": {"agents": ["payroll"]}},
            "identities": [
                {"tokens": ["web*"], "agents": ["lead"]},
                {"tokens": ["money*"], "agents": ["payroll"]},
                {"tokens": ["any*"], "agents": "*"},
            ],
            "upstream": {"ca_file": self.ca.file, "hosts": {"api.test": "127.0.0.1"}},
        }

    def change(self, **sections):
        """Reload the broker. The entries of a section that is a mapping are added to its own."""
        self._changed = True
        merged = {
            key: self.config.get(key, {}) | value if isinstance(value, dict) else value
            for key, value in sections.items()
        }
        self.fleet.reload(self.config | merged)

    def restore(self):
        if self._changed:
            self.fleet.reload(self.config)
        self._changed = False

    def stream(self, request, wire):
        """An upstream's answer that never ends."""
        wire.send(chunked_head())
        while True:
            wire.send(chunk(b"tick\n"))
            time.sleep(0.05)

    def machine(self, identity="web", config=None, url=None):
        config = dict(config or {})
        config["broker"] = config.get("broker", {}) | ({"url": url} if url else {})
        folder = self.folder / f"machine-{next(self._numbers)}"
        return self.fleet.joined(folder, self.fleet.enrolment(identity), config)

    @asynccontextmanager
    async def station(self, identity="web", engine="auto", **options):
        machine = await asyncio.to_thread(self.machine, identity, **options)
        async with Station.open(load(machine.file), engine=engine) as station:
            yield station

    @asynccontextmanager
    async def sidecar(self, agent="lead", task=None, identity="web", **options):
        async with self.station(identity, **options) as station:
            yield await self.seat(station, Identity.of(station.config, agent, task))

    async def seat(self, station, identity, **options):
        session = await station.admit(identity, **options)
        listener = socket.create_server(("127.0.0.1", 0))
        agent = Agent(self, session, listener.getsockname())
        await session.attach(Listeners(listener))
        return agent

    def rows(self, **wanted):
        query = "limit=1000&newest_first=false"
        page = self.fleet.ask("GET", f"/v1/audit/requests?{query}", self.fleet.admin).json
        assert page["cursor"] is None
        return _matching(page["rows"], wanted)

    def lines(self, words, **wanted):
        done = self.fleet.exeat(words, "--format", "jsonl")
        assert done.returncode == 0, done.stderr
        return _matching(map(json.loads, done.stdout.splitlines()), wanted)

    def revoke(self, agent):
        reply = self.fleet.ask("POST", "/v1/revocations", self.fleet.admin, {"agent": agent})
        assert reply.status == 200, reply.text

    def records(self, kind):
        """Straight from the archive of a broker that runs in this process."""
        archive = self.fleet.service.archive
        lines = (line for entry in archive.segments() for line in archive.lines(entry, 0))
        found = (json.loads(line) for line in lines)
        return [record for record in found if record.get("type") == kind]


def _matching(rows, wanted):
    return [row for row in rows if all(row[key] == value for key, value in wanted.items())]


class Agent:
    def __init__(self, site, session, address):
        self.site, self.session, self.address = site, session, address
        self.station, self.broker = session.station, session.station.broker

    def open(self, path="/", method="GET", token=None, headers=None):
        """Blocks, and gives the connection and its reply, of which only the head has been read."""
        context = ssl.create_default_context(cadata=self.session.ca_pem.decode())
        line = http.client.HTTPSConnection(*self.address, timeout=30, context=context)
        line.set_tunnel(*self.site.host.split(":")[:1], self.site.api.port)
        if token:
            headers = {"Authorization": f"Bearer {self.session.placeholders.of(token)}"}
        line.request(method, path, headers=headers or {})
        return line, line.getresponse()

    async def get(self, path="/", method="GET", token=None, headers=None):
        def ask():
            line, reply = self.open(path, method, token, headers)
            try:
                return Answer(reply.status, reply.headers["Exeat-Denied"], reply.read())
            finally:
                line.close()

        return await asyncio.to_thread(ask)

    async def streaming(self):
        """A future for the time at which an endless reply, now begun, is cut."""
        line, reply = await asyncio.to_thread(self.open, "/stream")
        assert reply.status == 200

        def read():
            with suppress(OSError, http.client.HTTPException), closing(line):
                while reply.read1():
                    pass
            return time.monotonic()

        return on_a_thread(read)

    async def until(self, code, **request):
        """Ask until the refusal has this code, or with None, until there is no refusal."""
        async with asyncio.timeout(30):
            while (answer := await self.get(**request)).code != code:
                await asyncio.sleep(0.05)
        return answer


class Switchboard:
    """Stands between sidecars and replicas, as a load balancer does, and can lose all packets."""

    def __init__(self, *urls):
        self.targets = list(urls)
        self.passing = threading.Event()
        self.passing.set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self.url = f"https://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._sockets.append(self._listener)
        self.hang_up()
        self.passing.set()

    def hang_up(self):
        sockets, self._sockets = self._sockets, []
        for sock in sockets:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            sock.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                self._sockets.append(near)
                for url in map(urlsplit, self.targets):
                    with suppress(OSError):
                        far = socket.create_connection((url.hostname, url.port), timeout=5)
                        far.settimeout(None)
                        self._sockets.append(far)
                        for ends in ((near, far), (far, near)):
                            threading.Thread(target=self._carry, args=ends, daemon=True).start()
                        break
                else:
                    near.close()

    def _carry(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                self.passing.wait()
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
