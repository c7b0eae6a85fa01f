"""A whole fleet of real processes, and the clients that an operator would point at it."""

import http.client
import json
import os
import signal
import ssl
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import count
from pathlib import Path

from tests.support.ca import Ca
from tests.support.fleet import Fleet
from tests.support.joined import REAL, Switchboard
from tests.support.programs import wait_until
from tests.support.stores import StoreServers
from tests.support.upstream import Upstream, chunked_head, reply
from tests.support.vault import VaultServer
from tests.support.wire import chunk

CAP = 12_000_000  # of bytes sent, which the tasks of `racer` share
PATIENCE = 90  # seconds
BROKEN = (OSError, http.client.HTTPException)


class RoundRobin(Switchboard):
    @property
    def targets(self):
        self._urls.append(self._urls.pop(0))
        return list(self._urls)

    @targets.setter
    def targets(self, urls):
        self._urls = urls


class Rig(ExitStack):
    """Vault, Redis, PostgreSQL, an upstream, and two replicas behind `address`."""

    def open(self, folder):
        self.folder, self._numbers, self.started = folder, count(1), []
        ca = Ca(folder / "upstream")
        self.api = self.enter_context(Upstream(ca.server_context("api.test")))
        self.api.answer = _answer
        self.servers = self.enter_context(StoreServers())
        self.vault = self.enter_context(VaultServer(folder / "vault"))
        self.vault.put("secret/api", token=REAL)
        self.vault_token = self.vault.token_for("secret/data/api")
        host = f"api.test:{self.api.port}"
        agent = {
            "allow": [{"host": host, "addresses": ["127.0.0.1/32"]}],
            "deny": [{"host": host, "paths": ["/denied/**"]}],
            "secrets": ["token"],
        }
        secret = {"source": "vault:secret/api#token", "env": "TOKEN", "hosts": [host], "refresh": 1}
        self.config = {
            "secrets": {"token": secret},
            "agents": {
                "lead": agent,
                "racer": agent | {"budget": {"bytes_sent": CAP, "per": "total"}},
            },
            "identities": [{"tokens": ["hosts*"], "agents": "*", "gateway": True}],
            "upstream": {"ca_file": ca.file, "hosts": {"api.test": "127.0.0.1"}},
            "stores": self.servers.section,
            "service": {"report": 1},
        }
        env = self.vault.environ | {"VAULT_TOKEN": self.vault_token}
        self.fleet = self.enter_context(Fleet(folder / "fleet", self.config, env))
        self.replicas = [self.fleet, self.enter_context(self.fleet.replica())]
        self.address = self.enter_context(RoundRobin(*(each.url for each in self.replicas))).url
        return self

    def machine(self, url=None):
        folder, link = self.folder / f"host-{next(self._numbers)}", {"url": url or self.address}
        return self.fleet.joined(folder, self.fleet.enrolment("hosts"), {"broker": link})

    def sidecars(self, agent, *tasks, **where):
        """An `exeat serve` for each task, on a machine of its own. They last as long as the rig."""

        def start(machine, task):
            served = machine.serve(agent, "--task", task, "--admin", "127.0.0.1:0")
            self.started.append(self.enter_context(served))
            return Sandbox(self.api, served)

        with ThreadPoolExecutor(2) as pool:  # more at once would time out on a busy machine
            return list(pool.map(start, [self.machine(**where) for _ in tasks], tasks))

    def exeat(self, words, *options):
        done = self.fleet.exeat(words, *options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def lines(self, words, *options):
        return list(map(json.loads, self.exeat(words, "--format", "jsonl", *options).splitlines()))

    def account(self, agent):
        accounts = self.fleet.client().get("/v1/accounts", list[dict])
        return next(each for each in accounts if each["agent"] == agent)

    def seen(self, prefix):
        """The paths that reached the upstream."""
        paths = (each.target for each in list(self.api.requests))
        return sorted(path for path in paths if path.startswith(prefix))

    def logged(self, prefix, last):
        """The allowed requests in the broker's log, once those for the paths `last` have ended."""

        def rows():
            found = [row for row in self.lines("audit") if (row["path"] or "").startswith(prefix)]
            return set(last) <= {row["path"] for row in found if row["outcome"] != "open"} and found

        found = wait_until(rows, "the log to be whole", PATIENCE)
        return sorted(row["path"] for row in found if row["decision"] == "allow")

    def await_ready(self):
        def ready():
            return all(each.ask("GET", "/readyz").status == 200 for each in self.replicas)

        wait_until(ready, "the replicas to be ready", PATIENCE)

    def kill_postgres(self):
        """SIGKILL for the server and each of its backends, in the middle of whatever they do."""
        postgres = self.servers.postgres
        first = int((postgres.folder / "data/postmaster.pid").read_text().split()[0])
        os.kill(first, signal.SIGSTOP)
        family = [*(pid for pid, parent in _living().items() if parent == first), first]
        for pid in family:
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not _living().keys() & family, "PostgreSQL to die")
        postgres.kill()


class Sandbox:
    """A client that has only what a sidecar's env file says."""

    def __init__(self, api, served):
        self.served, self._port = served, api.port
        self._trust = ssl.create_default_context(cafile=served.env["SSL_CERT_FILE"])

    def connect(self):
        line = http.client.HTTPSConnection(*self.served.proxy, timeout=60, context=self._trust)
        line.set_tunnel("api.test", self._port)
        return line

    def send(self, line, path, size=0):
        headers = {"Authorization": f"Bearer {self.served.env['TOKEN']}"}
        line.request("POST", path, b"x" * size, headers)
        return line.getresponse()

    def ask(self, path, size=0, line=None):
        """`ok`, a refusal's code, or `cut`. It keeps `line` open while that works."""
        if line is None:
            with closing(self.connect()) as line:
                return self.ask(path, size, line)
        try:
            with self.send(line, path, size) as answer:
                whole = answer.read() == b"ok"
                return "ok" if whole else answer.headers["Exeat-Denied"] or str(answer.status)
        except BROKEN:
            line.close()
            return "cut"

    def until(self, wanted, path="/until", size=0):
        wait_until(lambda: self.ask(path, size) == wanted, f"the answer {wanted}", PATIENCE)

    def stream(self):
        """An event that is set when an endless reply, now begun, is cut."""
        line, cut = self.connect(), threading.Event()
        answer = self.send(line, "/stream")
        assert answer.status == 200

        def read():
            with suppress(*BROKEN), closing(line), answer:
                while answer.read1():
                    pass
            cut.set()

        threading.Thread(target=read, daemon=True).start()
        return cut


class Load:
    """One connection's requests, each for a path of its own. `answers` has each path's."""

    def __init__(self, sandbox, prefix, size=0, pause=0.0):
        self.answers, self._stop = {}, threading.Event()
        self._thread = threading.Thread(target=self._run, args=(sandbox, prefix, size, pause))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def await_more(self, number, answer=""):
        """Until so many more answers start with this."""

        def so_far():
            return sum(each.startswith(answer) for each in list(self.answers.values()))

        wanted = so_far() + number
        with suppress(AssertionError):
            wait_until(lambda: so_far() >= wanted, "answers", PATIENCE)
        assert so_far() >= wanted, f"too few of {answer}: {Counter(list(self.answers.values()))}"

    def _run(self, sandbox, prefix, size, pause):
        with closing(sandbox.connect()) as line:
            while not self._stop.wait(pause):
                path = f"{prefix}/{len(self.answers)}"
                self.answers[path] = sandbox.ask(path, size, line)


@contextmanager
def loads(sandboxes, prefix, **how):
    with ExitStack() as stack:
        yield [
            stack.enter_context(Load(sandbox, f"{prefix}/{number}", **how))
            for number, sandbox in enumerate(sandboxes)
        ]


def _answer(request, wire):
    if request.target != "/stream":
        return reply(b"ok")
    wire.send(chunked_head())
    while True:
        wire.send(chunk(b"tick\n"))
        time.sleep(0.05)


def _living():
    """Each process's parent."""
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, ValueError):
            state, parent, *_ = path.read_bytes().rpartition(b")")[2].split()
            if state != b"Z":
                parents[int(path.parent.name)] = int(parent)
    return parents
