"""When something that the sidecar needs fails: a 503 that names it, nothing sent, no restart."""

import errno
import http.client
import json
import sqlite3
import ssl
import subprocess
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path

import pytest

from tests.support.ca import Ca
from tests.support.programs import program, unavailable, wait_until
from tests.support.serve import Project
from tests.support.upstream import Upstream
from tests.support.vault import VaultServer

pytestmark = pytest.mark.slow

REAL = "ghp_" + "R3al" * 9
ENDLESS = """
package exeat.org

deny contains "never" if {
    input.request.method == "DELETE"
    many := {n | some n in numbers.range(1, 1000)}
    some a in many
    some b in many
    some c in many
    some d in many
    d == input.request.path
}
"""


@pytest.fixture
def ca(tmp_path):
    return Ca(tmp_path / "ca")


@pytest.fixture
def api(ca):
    with Upstream(ca.server_context("api.test")) as api:
        yield api


@pytest.fixture
def config(ca, api):
    rule = {"host": f"api.test:{api.port}", "addresses": ["127.0.0.1/32"]}
    return {
        "agents": {"lead": {"allow": [rule], "budget": {"bytes": "1GB"}}},
        "upstream": {"ca_file": ca.file, "hosts": {"api.test": "127.0.0.1"}},
    }


class Agent:
    """Each request has a path of its own, by which the upstream and the journal know it."""

    def __init__(self, served, api):
        self.served, self.api = served, api
        self.answered, self.refused = [], {}
        self._paths = (f"/request/{number}" for number in count())
        self._tls = ssl.create_default_context(cafile=served.env["SSL_CERT_FILE"])

    def ask(self, method="GET", headers=None):
        """The status, and the refusal's code if there is one."""
        path = next(self._paths)
        proxy = http.client.HTTPSConnection(*self.served.proxy, timeout=30, context=self._tls)
        with closing(proxy):
            proxy.set_tunnel("api.test", self.api.port)
            proxy.request(method, path, headers=headers or {})
            reply = proxy.getresponse()
            body = reply.read()
        code = reply.getheader("Exeat-Denied")
        if code:
            assert json.loads(body)["code"] == code
            assert REAL.encode() not in body
            self.refused[path] = code
        else:
            self.answered.append(path)
        return reply.status, code

    def ask_until(self, outcome, **request):
        wait_until(lambda: self.ask(**request) == outcome, f"{outcome}, after {self.refused}")

    def is_ready(self):
        with closing(http.client.HTTPConnection(*self.served.admin, timeout=10)) as admin:
            admin.request("GET", "/readyz")
            return admin.getresponse().status == 200


@contextmanager
def agent_of(project, api):
    """On the way out: only what was answered left, and the journal tells the same story."""
    with project.serve("lead", "--admin", "127.0.0.1:0") as served:
        yield (agent := Agent(served, api))
        assert served.stop() == 0, served.log
    assert "Traceback" not in served.log
    assert REAL not in served.log
    assert [request.target for request in api.requests] == agent.answered
    rows = map(json.loads, project.exeat("audit", "--format", "jsonl").stdout.splitlines())
    assert {row["path"]: (row["decision"], row["code"]) for row in rows} == {
        **dict.fromkeys(agent.answered, ("allow", None)),
        **{path: ("deny", code) for path, code in agent.refused.items()},
    }
    assert project.exeat("audit verify").returncode == 0


OK = (200, None)


def test_vault_sealed_slow_and_down(tmp_path, config, api):
    config["agents"]["lead"]["secrets"] = ["github"]
    secret = {"source": "vault:secret/github#token", "env": "TOKEN", "refresh": 1}
    config["secrets"] = {"github": secret | {"hosts": [f"api.test:{api.port}"]}}
    with VaultServer(tmp_path / "vault") as vault:
        vault.put("secret/github", token=REAL)
        project = Project(tmp_path, config, vault.environ | {"VAULT_CLIENT_TIMEOUT": "1s"})
        with agent_of(project, api) as agent:
            token = {"Authorization": f"Bearer {agent.served.env['TOKEN']}"}

            vault.seal()
            assert agent.ask(headers=token) == OK  # the last value serves for three refreshes
            agent.ask_until((503, "vault_sealed"), headers=token)
            assert agent.ask() == OK  # a request with no secret is not held up
            vault.unseal()
            agent.ask_until(OK, headers=token)

            with vault.frozen():
                agent.ask_until((503, "vault_timeout"), headers=token)
                assert agent.ask() == OK
            agent.ask_until(OK, headers=token)

            vault.stop()
            agent.ask_until((503, "vault_unreachable"), headers=token)
            vault.start()
            assert agent.ask(headers=token) == (503, "secret_unavailable")  # it is back, but empty
            vault.put("secret/github", token=REAL + "2")
            agent.ask_until(OK, headers=token)
            assert api.requests[-1]["Authorization"] == f"Bearer {REAL}2"


def test_a_policy_that_never_ends(tmp_path, config, api):
    (tmp_path / "org.rego").write_text(ENDLESS)
    project = Project(tmp_path, config | {"policy": {"rego": tmp_path / "org.rego"}})
    with agent_of(project, api) as agent:
        assert agent.ask("DELETE") == (503, "policy_timeout")
        assert not api.connections
        assert agent.ask() == OK


def test_a_broken_ledger(tmp_path, config, api):
    project = Project(tmp_path, config)
    with (
        agent_of(project, api) as agent,
        closing(sqlite3.connect(project.home / "ledger.db", isolation_level=None)) as ledger,
    ):
        ledger.execute("ALTER TABLE accounts RENAME TO elsewhere")
        assert agent.ask() == (503, "ledger_failed")
        assert not api.connections
        assert not agent.is_ready()

        ledger.execute("ALTER TABLE elsewhere RENAME TO accounts")
        wait_until(agent.is_ready, "readiness")  # with no request, as none comes until it is ready
        assert agent.ask() == OK


class OnASmallDisk(Project):
    """Its commands run in a mount namespace where the state folder is a small tmpfs."""

    def __enter__(self):
        self.home.mkdir(exist_ok=True)
        script = 'mount -t tmpfs -o size=16m,mode=700 small "$0" && echo mounted && exec cat'
        command = [program("unshare"), "--map-root-user", "--mount", "sh", "-c", script, self.home]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not self._holder.stdout.readline():
            unavailable("a tmpfs can't be mounted in a user namespace")
        return self

    def __exit__(self, *_):
        self._holder.communicate(timeout=10)

    def command(self, words, *options):
        enter = ("--target", str(self._holder.pid), "--user", "--mount", "--preserve-credentials")
        return [program("nsenter"), *enter, *super().command(words, *options)]

    @contextmanager
    def full(self):
        filler = Path(f"/proc/{self._holder.pid}/root{self.home}/filler")
        with pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC):
            filler.write_bytes(bytes(17 << 20))
        yield
        filler.unlink()


def test_a_full_disk(tmp_path, config, api):
    with OnASmallDisk(tmp_path, config) as project, agent_of(project, api) as agent:
        with project.full():  # before any budget is reserved
            assert agent.ask() == (503, "disk_full")
            assert not api.connections
        agent.ask_until(OK)

        with project.full():  # while requests flow; a few fit in the journal's last page
            agent.ask_until((503, "disk_full"))
            assert {agent.ask() for _ in range(20)} == {(503, "disk_full")}
            assert not agent.is_ready()
        wait_until(agent.is_ready, "readiness")
        assert agent.ask() == OK
