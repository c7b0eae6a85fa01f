"""A broker for tests, with TLS on loopback.

with Fleet(tmp_path, {"agents": ..., "teams": ..., "identities": ...}) as fleet:
    fleet.client("auditor", teams=["web"]).get("/v1/accounts", list[Account])
    assert fleet.ask("GET", "/v1/accounts", fleet.enrolment("ci")).status == 403
    sidecar = fleet.joined(tmp_path / "host", fleet.enrolment("ci"))  # a serve.Project
    fleet.exeat("budget", "--format", "jsonl", token=fleet.token("auditor"))

`Fleet` is a real `exeat broker` process. `InProcess` is the same service on a thread, which starts
faster and has `.service`. For Redis and PostgreSQL, put `"stores": servers.fresh()` in the config.
"""

import asyncio
import copy
import hashlib
import http.client
import json
import re
import secrets
import signal
import subprocess
import threading
from concurrent.futures import Future
from itertools import count
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from exeat.config import load
from exeat.office.client import BrokerClient
from exeat.service.keys import make_missing
from tests.support.ca import Ca
from tests.support.serve import EXEAT, Project, Running


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def text(self):
        return self.body.decode()


class Fleet:
    """`project` holds the broker's own file and state, and `admin` is the first admin's token."""

    def __init__(self, folder, config=None, env=None, *, tls=True):
        self.folder = Path(folder)
        self.ca = Ca(self.folder / "tls")
        self.admin = secrets.token_urlsafe(32)
        self.keys = self.folder / "keys"
        make_missing(self.keys)
        self._service = {
            "listen": "127.0.0.1:0",
            "keys": self.keys,
            "admin_token_sha256": hashlib.sha256(self.admin.encode()).hexdigest(),
            "drain": "1s",
        }
        if tls:
            files = self.ca.issue("localhost", "127.0.0.1")
            self._service["tls"] = dict(zip(("cert_file", "key_file"), files, strict=True))
        self.project = Project(self.folder / "broker", self._whole(config or {}), env)
        self.url = None
        self._tokens, self._numbers = {}, count(1)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        """Again after `stop` or `kill`, on the same port."""
        listen = ("--listen", urlsplit(self.url).netloc) if self.url else ()
        self.running = Running(self.project, self.project.command("broker", *listen))
        try:
            said = re.compile(r"broker of \S+ on (\S+): ")
            self.url = self.running.wait_for(lambda: said.search(self.log), "the broker")[1]
        except BaseException:
            self.kill()
            raise

    def stop(self):
        return self.running.stop()

    def kill(self):
        self.running.process.kill()
        self.running.process.wait()

    @property
    def log(self):
        return self.running.log

    def replica(self):
        """Another, not yet started. On embedded stores it shares the state folder."""
        other = copy.copy(self)
        other.url, other.project = None, copy.copy(self.project)
        if self.project.config.get("stores"):
            other.project.home = self.folder / f"replica-{next(self._numbers)}"
            other.project.env = self.project.env | {"EXEAT_HOME": str(other.project.home)}
        return other

    def reload(self, config):
        """Save `config`, and return the line that says how the reload went."""
        seen = len(self.log)
        self.project.write(self._whole(config))
        self.running.process.send_signal(signal.SIGHUP)
        verdict = re.compile(r"reload(ed| failed).*\n")
        return self.running.wait_for(lambda: verdict.search(self.log, seen), "the reload")[0]

    def token(self, *roles, teams=("*",), name=None):
        """An API token. The log calls its holder `token:NAME`."""
        key = roles, tuple(teams), name
        if key not in self._tokens:
            name = name or f"{roles[0]}-{next(self._numbers)}"
            self._tokens[key] = self._issue(name=name, roles=roles, teams=teams)
        return self._tokens[key]

    def enrolment(self, name="sidecar", teams=("*",)):
        """A sidecar's token, which `identities:` knows by `name`."""
        if name not in self._tokens:
            self._tokens[name] = self._issue(name=name, enrolment=True, teams=teams)
        return self._tokens[name]

    def client(self, *roles, teams=("*",), token=None):
        """With no role and no token, the first admin's."""
        if token is None:
            token = self.token(*roles, teams=teams) if roles else self.admin
        return BrokerClient(self.url, token, self.ca.file)

    def ask(self, method, path, token=None, body=None, headers=None):
        """One request, whatever its status. `body` is bytes, or is sent as JSON."""
        url, headers = urlsplit(self.url), dict(headers or {})
        if url.scheme == "https":
            context = self.ca.client_context()
            line = http.client.HTTPSConnection(url.hostname, url.port, timeout=60, context=context)
        else:
            line = http.client.HTTPConnection(url.hostname, url.port, timeout=60)
        if token:
            headers["Authorization"] = f"Bearer {token}"
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        try:
            line.request(method, path, body, headers)
            reply = line.getresponse()
            return Reply(reply.status, reply.headers, reply.read())
        finally:
            line.close()

    def environ(self, token=None):
        """What points a command at this broker, as the first admin by default."""
        return {
            "EXEAT_BROKER": self.url,
            "EXEAT_BROKER_CA": str(self.ca.file),
            "EXEAT_TOKEN": self.admin if token is None else token,
        }

    def exeat(self, words, *options, token=None):
        """Run a command as a person elsewhere would: with no configuration, and no state."""
        desk = self.folder / "desk"
        desk.mkdir(exist_ok=True)
        env = {name: self.project.env[name] for name in ("PATH", "PYTHONPATH")}
        return subprocess.run(
            [*EXEAT, *words.split(), *map(str, options)],
            cwd=desk,
            env=env | {"HOME": str(desk)} | self.environ(token),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def joined(self, folder, token, config=None, env=None):
        """Another machine, whose exeat.yaml joins this broker with `token`."""
        file = Path(folder) / "token"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(token)
        config = config or {}
        link = {"url": self.url, "token": f"file:{file}", "ca_file": self.ca.file}
        own = {"project": self.project.name, "broker": link | config.get("broker", {})}
        return Project(folder, config | own, env)

    def _issue(self, **order):
        return self.client().post("/v1/tokens", dict, order)["token"]

    def _whole(self, config):
        return config | {"service": self._service | config.get("service", {})}


class InProcess(Fleet):
    """Its secrets' `env:` sources are this process's. With `face="console"`, a local console."""

    def __init__(self, folder, config=None, *, tls=True, face="broker"):
        super().__init__(folder, config, tls=tls and face == "broker")
        self._face = face

    def start(self):
        from exeat.service.serving import serving

        async def serve():
            config, home = load(self.project.file), self.project.home
            listen = urlsplit(self.url).netloc if self.url else None
            self.loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
            async with serving(config, home, face=self._face, listen=listen) as service:
                started.set_result(service)
                await self._stop.wait()

        def run():
            try:
                asyncio.run(serve())
            except Exception as error:
                if started.done():
                    raise
                started.set_exception(error)

        started, self._thread = Future(), threading.Thread(target=run, daemon=True)
        self._thread.start()
        self.service = started.result(120)
        self.url = self.service.address

    def stop(self):
        if self._thread.is_alive():
            self.loop.call_soon_threadsafe(self._stop.set)
            self._thread.join(60)

    def reload(self, config):
        """Raises if it is refused."""
        from exeat.service.reloading import Reloader

        self.project.write(self._whole(config))
        reloading = Reloader(self.service).reload(load(self.project.file))
        asyncio.run_coroutine_threadsafe(reloading, self.loop).result(60)


TWO_TEAMS = {
    "secrets": {
        name: {"source": f"env:{name.upper()}_KEY", "env": name.upper(), "hosts": f"{name}.test"}
        for name in ("shop", "lake")
    },
    "agents": {
        "web": {"allow": ["shop.test"], "secrets": ["shop"], "budget": {"bytes": "5MB"}},
        "tests": {
            "parent": "web",
            "allow": [{"host": "shop.test", "methods": ["GET"]}],
            "budget": {"bytes": "1MB"},
        },
        "data": {"allow": ["lake.test"], "secrets": ["lake"], "budget": {"bytes": "9MB"}},
    },
    "teams": {"web": {"agents": ["web"]}, "data": {"agents": ["data"]}},
    "identities": [
        {"tokens": ["web-*"], "agents": ["web"]},
        {"tokens": ["any-*"], "agents": "*", "gateway": True},
    ],
}
