"""A real sidecar holds what curl and git send, and a person answers from the command line."""

import json
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from broker.approvals import list_cases
from tests.support.git import GitServer
from tests.support.programs import ROOT, program, wait_until
from tests.support.serve import Project, Running
from tests.support.upstream import Upstream, reply
from tests.support.wire import Wire, head

pytestmark = pytest.mark.slow

TOKEN = "ghp_R3alR3alT0kenT0ken9x8y7z6w5v4u3t2s1Q"
ORG = """\
package exeat.org

ask contains "exports need a second pair of eyes" if input.request.path == "/export"
"""
each_engine = pytest.mark.parametrize("engine", ["auto", "mitmproxy"])


class Office(ExitStack):
    """`worker` may do what `lead` may. POSTs, pushes to main and the tunnel need a person."""

    def __init__(self, folder, ca):
        super().__init__()
        self.ca = ca
        self.api = self.enter_context(Upstream(ca.server_context("api.test")))
        self.db = self.enter_context(Upstream())
        self.forge = self.enter_context(GitServer(folder / "forge", ca.server_context("git.test")))
        self.url = f"https://api.test:{self.api.port}"
        self.project = Project(folder, self.config(), {"REAL": TOKEN})

    def config(self, methods=("GET", "POST"), budget=None, **sections):
        api, local = f"api.test:{self.api.port}", {"addresses": ["127.0.0.1/32"]}
        git = {"repos": ["acme/app"], "push": ["refs/heads/**"]}
        lead = {
            "allow": [
                {"host": api, "methods": methods, **local},
                {"host": f"git.test:{self.forge.port}", "git": git, **local},
                {"host": f"db.test:{self.db.port}", "protocol": "tcp", **local},
            ],
            "ask": [
                {"host": "api.test", "methods": ["POST", "DELETE"]},
                {"host": "git.test", "git": git | {"push": ["refs/heads/main"]}},
                {"host": "db.test"},
            ],
            "secrets": ["token"],
            "budget": budget or {"bytes": "10MB"},
        }
        worker = {"parent": "lead", "allow": "inherit", "secrets": ["token"]}
        hosts = dict.fromkeys(("api.test", "git.test", "db.test"), "127.0.0.1")
        return {
            "secrets": {"token": {"source": "env:REAL", "env": "TOKEN", "hosts": [api]}},
            "agents": {"lead": lead, "worker": worker},
            "upstream": {"ca_file": self.ca.file, "hosts": hosts},
            **sections,
        }

    def serve(self, engine="auto", **config):
        self.project.write(self.config(**config))
        self.served = self.enter_context(self.project.serve("worker", "--engine", engine))

    def start(self, name, *words):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command, env = [program(name), *words], self.served.environ
        client = self.enter_context(subprocess.Popen(command, env=env, cwd=env["HOME"], **pipes))
        self.callback(client.kill)
        return client

    def curl(self, path, *words):
        bearer = f"Authorization: Bearer {self.served.env['TOKEN']}"
        options = "-sS", "-m", "60", "--proxy", self.served.env["HTTPS_PROXY"], "-H", bearer
        return self.start("curl", *options, *words, self.url + path)

    def waiting(self):
        def pending():
            return [case.id for case in list_cases(self.project.home) if case.state == "pending"]

        [case_id] = wait_until(pending, "a held request", seconds=30)
        return case_id

    def wait_until_none_waits(self):
        wait_until(lambda: not list_cases(self.project.home), "the request to be withdrawn")

    def say(self, words, *options, exits=0):
        done = self.project.exeat(words, *options)
        assert done.returncode == exits, done.stderr
        return done.stdout + done.stderr


def output(client):
    return client.communicate(timeout=60)[0]


def code(client):
    return json.loads(output(client))["code"]


@pytest.fixture
def office(tmp_path, ca):
    with Office(tmp_path, ca) as office:
        yield office


@each_engine
def test_what_is_shown_is_sent_once_and_a_denial_reaches_the_agent(office, engine):
    office.serve(engine)
    body = "pay 5\x1b[2J\nsecrets  none"
    client = office.curl("/pay?to=shop", "--data-binary", body)
    case_id = office.waiting()
    assert case_id in office.say("approvals")
    shown = office.say("approvals show", case_id)
    assert f"POST {office.url}/pay?to=shop" in shown
    assert "  | pay 5\\x1b[2J\n  | secrets  none\n" in shown
    assert TOKEN not in shown and not office.api.connections

    office.say("approvals approve", case_id)
    assert output(client) == "ok"
    [sent] = office.api.requests
    assert (sent.body, sent["Authorization"]) == (body.encode(), f"Bearer {TOKEN}")
    row = office.project.row(decision="allow")
    assert (row.approval_id, row.approver) == (case_id, row.launched_by)

    client = office.curl("/pay?to=shop", "--data-binary", body)
    office.say("approvals deny", office.waiting(), "--reason", "once is enough")
    assert "denied this request: once is enough" in output(client)
    assert office.project.row(code="approval_denied").approver == row.launched_by
    assert len(office.api.requests) == 1
    assert f"approved by {row.launched_by}" in office.say("audit")


@each_engine
def test_for_a_time_covers_its_like_and_never_more_than_the_chain(office, engine):
    office.serve(engine, approvals={"timeout": 60})
    client = office.curl("/pay?to=shop", "-d", "1")
    office.say("approvals approve", office.waiting(), "--for", "10m")
    assert output(client) == output(office.curl("/pay?to=shop", "-d", "2")) == "ok"

    office.served.reload(office.config(approvals={"timeout": 1}))
    assert code(office.curl("/pay?to=thief", "-d", "3")) == "approval_timeout"
    assert code(office.curl("/pay?to=shop", "-X", "DELETE")) == "not_allowed"
    office.served.reload(office.config(methods=["GET"]))
    assert code(office.curl("/pay?to=shop", "-d", "4")) == "not_allowed"
    assert [request.body for request in office.api.requests] == [b"1", b"2"]


@each_engine
def test_a_held_request_ends_with_its_client_its_rule_or_its_agent(office, engine):
    office.serve(engine)
    client = office.curl("/gives-up", "-d", "1")
    case_id = office.waiting()
    client.kill()
    office.wait_until_none_waits()
    assert "is waiting" in office.say("approvals approve", case_id, exits=2)
    assert office.project.row(path="/gives-up").code == "client_closed"

    client = office.curl("/narrowed", "-d", "1")
    case_id = office.waiting()
    office.served.reload(office.config(methods=["GET"]))
    office.project.exeat("approvals approve", case_id)
    assert code(client) == "not_allowed"

    office.served.reload(office.config())
    client = office.curl("/revoked", "-d", "1")
    office.waiting()
    office.say("revoke", "--agent", "lead")
    office.wait_until_none_waits()
    assert code(client) == "chain_revoked"
    assert not office.api.connections


def test_the_teams_rego_asks_and_a_harmless_reload_keeps_the_request(office):
    program("opa")
    (folder := office.project.file.parent / "org").mkdir()
    (folder / "org.rego").write_text(ORG)
    office.serve(policy={"rego": ["org"]})
    assert output(office.curl("/other")) == "ok"
    client = office.curl("/export")
    case_id = office.waiting()
    assert "a second pair of eyes" in office.say("approvals show", case_id)
    office.served.reload(office.config(budget={"bytes": "1GB"}, policy={"rego": ["org"]}))
    office.say("approvals approve", case_id)
    assert output(client) == "ok"


@each_engine
def test_a_push_to_main_waits_and_another_does_not(office, engine):
    office.forge.create("acme/app", {"README.md": "hello"})
    before = office.forge.refs("acme/app")["refs/heads/main"]
    office.serve(engine)
    script = (
        f"git clone -q https://git.test:{office.forge.port}/acme/app.git && cd app"
        " && git -c user.name=a -c user.email=a@git.test commit -q --allow-empty -m More"
        " && git push -q origin HEAD:side"
    )
    assert output(office.start("sh", "-ec", script)) == ""

    push = office.start("git", "-C", "app", "push", "origin", "main")
    case_id = office.waiting()
    assert "pushing refs/heads/main" in office.say("approvals show", case_id)
    office.say("approvals deny", case_id, "--reason", "open a pull request")
    assert "open a pull request" in output(push) and push.returncode
    assert office.forge.refs("acme/app")["refs/heads/main"] == before

    push = office.start("git", "-C", "app", "push", "origin", "main")
    office.say("approvals approve", office.waiting())
    assert "main -> main" in output(push) and not push.returncode
    assert len(set(office.forge.refs("acme/app").values())) == 1


def test_a_tunnel_is_not_dialled_until_it_is_approved(office):
    office.serve()
    office.db.converse = lambda wire: wire.send(b"hello")
    with socket.create_connection(office.served.proxy, timeout=60) as sock:
        wire = Wire(sock)
        wire.send(head(f"CONNECT db.test:{office.db.port} HTTP/1.1", {}))
        case_id = office.waiting()
        assert "a tunnel to db.test" in office.say("approvals show", case_id)
        assert not office.db.connections
        office.say("approvals approve", case_id)
        assert (wire.read_head().status, wire.read(5)) == (200, b"hello")


def test_an_approval_cannot_be_given_from_inside_the_sandbox(office):
    program("curl")
    project = office.project
    script = f"""
        curl -sS -d 1 {office.url}/pay > answer &
        until [ -s id ]; do sleep 0.1; done
        export EXEAT_HOME={project.home} PYTHONPATH={ROOT}
        {sys.executable} -m exeat approvals approve $(cat id) 2> tried
        echo $? > status
        wait
    """
    command = project.command("run", "--agent", "worker", "--mount", ROOT, "--", "sh", "-c", script)
    with Running(project, command) as run:
        (project.work / "id").write_text(case_id := office.waiting())
        status = project.work / "status"
        run.wait_for(lambda: status.exists() and status.read_text(), "the command inside")
        assert f"no request '{case_id}' is waiting" in (project.work / "tried").read_text()
        assert office.waiting() == case_id and not office.api.connections
        office.say("approvals approve", case_id)
        assert run.process.wait(60) == 0
    assert (project.work / "answer").read_text() == "ok"


@each_engine
def test_a_rate_a_warning_and_a_top_up_as_a_user_meets_them(office, engine):
    office.serve(engine, budget={"requests": 2, "per": "total", "rate": "3/h"})
    assert [output(office.curl("/")) for _ in range(2)] == ["ok", "ok"]
    assert code(office.curl("/")) == "budget_spent"
    assert "lead has used 2 requests of its budget" in office.served.log
    assert "lead requests 2 2 0 100% total - 3/h spent" in " ".join(office.say("budget").split())

    assert "no cap" in office.say("budget grant", "--agent", "worker", "--requests", 5, exits=2)
    assert "5 requests left" in office.say("budget grant", "--agent", "lead", "--requests", 5)
    assert output(office.curl("/")) == "ok"
    too_fast = output(office.curl("/", "--include")).lower()
    assert " 429" in too_fast and "retry-after: 1" in too_fast and "rate_limited" in too_fast
    assert len(office.api.requests) == 3


@each_engine
def test_bandwidth_slows_a_download_and_loses_none_of_it(office, engine):
    office.serve(engine, budget={"bandwidth": "200kB/s"})
    office.api.answer = reply(b"x" * 500_000)
    assert output(office.curl("/")) == "x" * 500_000
    assert office.project.row(outcome="complete").duration_ms >= 1400  # a full bucket, then 1.5 s
