import json
import ssl
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import pytest

from exeat.cli import main
from tests.support.ca import Ca
from tests.support.stage import LOOPBACK, TOKEN
from tests.support.upstream import Upstream, reply


class World:
    """Two sites, and a configuration in which `lead` and `data` may reach both."""

    env = {"REAL_TOKEN": TOKEN}

    def __init__(self, ca, api, files):
        self.site = api
        self.api, self.files = f"https://api.test:{api.port}", f"https://files.test:{files.port}"
        hosts = [url.removeprefix("https://") for url in (self.api, self.files)]
        rights = {
            "allow": [{"host": host, "addresses": LOOPBACK} for host in hosts],
            "secrets": ["github"],
        }
        self.config = {
            "secrets": {"github": {"source": "env:REAL_TOKEN", "env": "TOKEN", "hosts": hosts[:1]}},
            "agents": {"lead": rights, "reviewer": rights | {"parent": "lead"}, "data": rights},
            "upstream": {
                "ca_file": ca.file,
                "hosts": dict.fromkeys(("api.test", "files.test"), "127.0.0.1"),
            },
        }
        api.answer = self._answer

    @staticmethod
    def _answer(request, wire):
        if "/endless" in request.target:
            wire.send(reply(bytes(2_000_000))[:-1])
            return None
        return reply(request["Authorization"] if "/echo" in request.target else b"ok")

    @contextmanager
    def agent(self, project, name):
        """A real sidecar, and a client that has its placeholder in `signed`."""
        with project.serve(name) as served:
            trust = ssl.create_default_context(cafile=served.env["SSL_CERT_FILE"])
            proxy = served.env["HTTPS_PROXY"]
            with httpx.Client(proxy=proxy, verify=trust, trust_env=False, timeout=30) as client:
                client.signed = {"Authorization": f"Bearer {served.env['TOKEN']}"}
                client.sidecar = served.process
                yield client


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    ca = Ca(tmp_path_factory.mktemp("ca"))
    with (
        Upstream(ca.server_context("api.test")) as api,
        Upstream(ca.server_context("files.test")) as files,
    ):
        yield World(ca, api, files)


@pytest.fixture
def ask(capfd, monkeypatch, tmp_path):
    """Runs `exeat audit ...` in this process, with no configuration."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("EXEAT_BROKER", raising=False)
    monkeypatch.setenv("EXEAT_HOME", str(tmp_path / "state"))

    def run(words, *more, exits=0):
        capfd.readouterr()
        code = main(["audit", *words.split(), *map(str, more)])
        out, err = capfd.readouterr()
        assert code == exits, out + err
        return SimpleNamespace(out=out, err=err)

    def rows(words, *more, exits=0):
        out = run(words, *more, "--format", "jsonl", exits=exits).out
        return [json.loads(line) for line in out.splitlines()]

    run.rows = rows
    return run
