"""`exeat broker` as a process."""

import re
import shutil
import socket
import subprocess
from urllib.parse import urlsplit

import pytest

from tests.support.ca import Ca
from tests.support.fleet import TWO_TEAMS, Fleet
from tests.support.programs import ROOT, free_port, wait_until
from tests.support.serve import Project, Running
from tests.support.stores import StoreServers

pytestmark = pytest.mark.slow

DELEGATE = "delegate --agent web --name ci --holder ci.key.pub --allow shop.test --out ci.chain"


def agents(fleet):
    return [row["agent"] for row in fleet.ask("GET", "/v1/accounts", fleet.admin).json]


def test_it_follows_its_files_keeps_the_last_good_and_drains(tmp_path):
    config = TWO_TEAMS | {"service": {"drain": "60s"}}
    with Fleet(tmp_path, config) as fleet:
        more = config | {"agents": TWO_TEAMS["agents"] | {"new": {}}}
        fleet.project.write(fleet.project.config | {"agents": more["agents"]})
        wait_until(lambda: "new" in agents(fleet), "the edit to be seen")
        assert "no agent 'gone'" in fleet.reload(config | {"teams": {"web": {"agents": "gone"}}})
        assert "project has changed" in fleet.reload(config | {"project": "other"})
        assert "new" in agents(fleet)

        files, newer = fleet.project.config["service"]["tls"].values(), Ca(tmp_path / "newer")
        (certificate, key), (new_certificate, new_key) = files, newer.issue("127.0.0.1")
        shutil.copy(new_certificate, certificate)
        wait_until(lambda: "last good certificate" in fleet.log, "half a change to be seen")
        assert fleet.ask("GET", "/readyz").status == 200
        shutil.copy(new_key, key)
        fleet.ca = newer

        def connect():
            plain = socket.create_connection(("127.0.0.1", urlsplit(fleet.url).port), 30)
            return newer.client_context().wrap_socket(plain, server_hostname="127.0.0.1")

        def accepts():
            try:
                connect().close()
            except OSError:
                return False
            return True

        wait_until(accepts, "the new certificate")
        with connect() as line:
            head = f"Authorization: Bearer {fleet.admin}\r\nContent-Length: 2\r\nHost: b\r\n"
            line.sendall(
                f"POST /v1/chains/show HTTP/1.1\r\n{head}Expect: 100-continue\r\n\r\n".encode()
            )
            assert b" 100 " in line.recv(100)
            fleet.running.process.terminate()
            wait_until(lambda: not accepts(), "it to stop listening")
            line.sendall(b"{}")
            assert b" 200 " in line.recv(100)
        assert fleet.running.process.wait(30) == 0
        assert "Traceback" not in fleet.log


def test_replicas_share_all_but_refuse_a_strangers_keys(tmp_path, exeat):
    with StoreServers() as servers, Fleet(tmp_path, TWO_TEAMS | {"stores": servers.section}) as one:
        token = one.token("launcher", name="ci")
        exeat("key new ci.key")
        assert exeat(DELEGATE, env=one.environ(token)).code == 0
        for name in ("issuer", "journal", "gateway-ca"):
            assert "1 retired" in exeat("broker keys --folder", one.keys, "--rotate", name).out
        with one.replica() as other:
            assert exeat("chain show --chain ci.chain", env=other.environ(token)).code == 0
            assert exeat("revoke --agent web", env=other.environ(token)).code == 0
            assert exeat("audit verify", env=other.environ()).code == 0
        assert "revoked" in exeat("budget", env=one.environ()).out
        next(one.keys.glob("issuer-*.pub")).unlink()
        assert "trusted issuer" in exeat("chain show --chain ci.chain", env=one.environ()).err

        exeat("broker keys --folder", tmp_path / "strange")
        service = one.project.config["service"] | {"keys": tmp_path / "strange"}
        stranger = Project(tmp_path / "stranger", one.project.config | {"service": service})
        refused = stranger.exeat("broker")
        assert refused.returncode == 2 and "the fleet's issuer key is not" in refused.stderr

        servers.postgres.kill()
        wait_until(lambda: one.ask("GET", "/readyz").status == 503, "it to be unready")
        assert (one.ask("GET", "/healthz").status, one.ask("GET", "/v1/me", token).status) == (
            200,
            503,
        )
        servers.postgres.start()
        wait_until(lambda: one.ask("GET", "/readyz").status == 200, "it to be ready")

        assert "now the fleet's" in exeat("broker keys --adopt -c", stranger.file).err
        wait_until(lambda: "keys" in one.ask("GET", "/readyz").text, "it to see the change")


def test_the_manuals_first_steps(tmp_path):
    page = (ROOT / "docs/fleet.md").read_text().replace("8443", str(free_port()))
    config, *_ = re.findall(r"(?ms)^```yaml\n(.*?)^```", page)
    first, second, *_ = re.findall(r"(?ms)^```sh\n(.*?)^```", page)
    project = Project(tmp_path, {})
    (project.work / "exeat.yaml").write_text(config)
    with Running(
        project, ["bash", "-eu", "-c", first.replace("exeat broker", "exec exeat broker")]
    ) as broker:
        broker.wait_for(lambda: "broker of" in broker.log, "the broker")
        options = {"cwd": project.work, "env": project.env, "text": True, "timeout": 120}
        done = subprocess.run(["bash", "-eu", "-c", second], capture_output=True, **options)
    assert done.returncode == 0, done.stderr
    assert "as token:ops: admin of every team" in done.stdout
    assert done.stdout.endswith("allow\n")
