"""A sidecar on a thread of the tests' own process, whose DNS, network and clock are faked.

This is the only place where a test may name a public, private or metadata address.
"""

import asyncio
import queue
import socket
import threading
import time

import uvloop

import sidecar.dialler
from exeat.config import load
from exeat.session import Session
from policies.hosts import Endpoint
from sidecar.listeners import Listeners


class Embedded:
    """`answers` holds, for each name, what its next look-ups give; the last is repeated.

    Whatever address is dialled, the connection goes to the upstream with that port, or else to
    the first. An address in `dead` refuses it.
    """

    def __init__(self, project, upstreams, engine, monkeypatch):
        self.project, self.answers, self.dead = project, {}, set()
        self.looked_up, self.dialled = [], []
        self.ours = [Endpoint(each.address, each.port) for each in upstreams]
        self._skipped = 0
        self._connect = sidecar.dialler.connect_to
        for name, value in project.env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(sidecar.dialler, "look_up", self._look_up)
        monkeypatch.setattr(sidecar.dialler, "connect_to", self._connect_to)
        ready = queue.Queue()
        self._thread = threading.Thread(target=self._run, args=(engine, ready))
        self._thread.start()
        if error := ready.get():
            raise error

    def now(self):
        return time.time() + self._skipped

    def skip(self, seconds):
        self._skipped += seconds

    def stop(self):
        self._loop.call_soon_threadsafe(self._stopped.set)
        self._thread.join()

    def _look_up(self, host):
        self.looked_up.append(host)
        answers = self.answers.get(host) or [socket.gaierror(socket.EAI_NONAME, "not known")]
        answer = answers.pop(0) if len(answers) > 1 else answers[0]
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def _connect_to(self, address):
        self.dialled.append(address)
        if address.host in self.dead:
            raise ConnectionRefusedError
        same_port = [each for each in self.ours if each.port == address.port]
        return await self._connect((same_port or self.ours)[0])

    def _run(self, engine, ready):
        ours = self.ours

        class Fenced(uvloop.Loop):
            """Should the sidecar ever go round its dialler, it still reaches nothing else."""

            async def create_connection(self, factory, *address, **options):
                assert address in ours
                return await super().create_connection(factory, *address, **options)

        try:
            asyncio.run(self._serve(engine, ready), loop_factory=Fenced)
        except Exception as error:
            ready.put(error)

    async def _serve(self, engine, ready):
        self._loop, self._stopped = asyncio.get_running_loop(), asyncio.Event()
        async with Session.open(load(self.project.file), agent="worker", engine=engine) as session:
            session.sidecar._gate.clock = session.sidecar._terminator._authority.clock = self.now
            listener = socket.create_server(("127.0.0.1", 0))
            self.proxy = listener.getsockname()
            await session.attach(Listeners(proxy=listener))
            (ca_file := self.project.folder / "ca.pem").write_bytes(session.ca_pem)
            self.env = {"SSL_CERT_FILE": str(ca_file), **session.placeholders.environment()}
            ready.put(None)
            await self._stopped.wait()
