"""A user's desk: a folder with a configuration, a state folder, and a site to call."""

import json
import signal
import ssl
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from exeat.demo.site import Site
from sidecar.authority import Authority
from tests.support.programs import PATH, ROOT, wait_until

CONFIG = """\
version: 1
project: acme
secrets:
  github: {source: "env:REAL_TOKEN", env: GITHUB_TOKEN, hosts: HOST, git: true}
agents:
  lead:
    allow: [{host: HOST, addresses: 127.0.0.1}]
    deny: [{host: HOST, paths: /payroll/**}]
    secrets: github
    budget: {bytes: 5MB}
  reviewer:
    parent: lead
    allow: [{host: HOST, addresses: 127.0.0.1, methods: GET}]
    secrets: github
    budget: {bytes: 1MB}
    task_budget: {bytes: 100kB}
upstream:
  ca_file: ca.pem
  hosts: {api.example.test: 127.0.0.1}
"""


class Desk:
    token = "ghp_" + "R3alT0ken" * 4

    def __init__(self, folder, site):
        self.folder = folder / "app"
        self.home = folder / "state"
        self.site = site
        self.url = f"https://{site.authority}"
        self.environ = {
            "PATH": PATH,
            "PYTHONPATH": str(ROOT),
            "HOME": str(folder),
            "EXEAT_HOME": str(self.home),
            "REAL_TOKEN": self.token,
        }
        self.served = []
        self.folder.mkdir()
        self.config = self.folder / "exeat.yaml"
        self.config.write_text(CONFIG.replace("HOST", f'"{site.authority}"'))

    def edit(self, old, new):
        text = self.config.read_text()
        assert old in text
        self.config.write_text(text.replace(old, new))

    def start(self, *words, **options):
        options = {"cwd": self.folder, "env": self.environ, "text": True} | options
        return subprocess.Popen([sys.executable, "-m", "exeat", *words], **options)

    def exeat(self, *words, exits=0, **options):
        process = self.start(*words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
        try:
            out, err = process.communicate(timeout=60)
        finally:
            process.kill()
        assert process.returncode == exits, out + err
        assert "Traceback" not in err
        assert self.token not in out + err
        return subprocess.CompletedProcess(words, exits, out, err)

    def rows(self, *words, **options):
        lines = self.exeat(*words, "--format", "jsonl", **options).stdout.splitlines()
        return [json.loads(line) for line in lines]

    def serve(self, *words, agent="reviewer"):
        who = ("--agent", agent) if agent else ()
        self.served.append(served := Served(self, *who, *words))
        served.connect()
        return served


class Served:
    """`exeat serve`, and a client that knows only what its env file says."""

    def __init__(self, desk, *words):
        self.env_file = desk.folder.parent / f"agent-{len(desk.served)}.env"
        self._log = self.env_file.with_suffix(".log")
        self._url = desk.url
        with self._log.open("w") as log:
            self.process = desk.start("serve", "--env-file", self.env_file, *words, stderr=log)

    def connect(self):
        wait_until(lambda: self.env_file.exists() or self.process.poll() is not None, "serve")
        assert self.process.poll() is None, self.log
        self.client = self.new_client(self.env["HTTPS_PROXY"])

    def new_client(self, proxy):
        trust = ssl.create_default_context(cafile=self.env["SSL_CERT_FILE"])
        return httpx.Client(base_url=self._url, proxy=proxy, verify=trust, trust_env=False)

    @property
    def env(self):
        return dict(line.split("=", 1) for line in self.env_file.read_text().splitlines())

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, text, times=1):
        wait_until(lambda: self.log.count(text) >= times, f"{text!r} in the log", 15)

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(20) == 0, self.log
        assert "Traceback" not in self.log


@pytest.fixture
def desk(tmp_path: Path):
    authority = Authority.open(tmp_path / "site-ca")
    site = Site("api.example.test", authority.server_context("api.example.test"), lambda: 0)
    desk = Desk(tmp_path, site)
    (desk.folder / "ca.pem").write_bytes(authority.certificate_pem)
    yield desk
    for served in desk.served:
        served.process.kill()
        served.process.wait()
    site.shutdown()
    site.server_close()
