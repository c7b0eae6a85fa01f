import asyncio
import re
import signal
import socket
import stat
import subprocess
import threading
import time
from types import SimpleNamespace

import httpx
import pytest

from exeat.config import load
from exeat.envfile import EnvFile
from exeat.trust import sandbox_may_write
from exeat.watch import Watcher
from tests.support.programs import program, wait_until

pytestmark = pytest.mark.slow

NO_ISSUES = """\
package exeat.org

deny contains "no issues" if input.request.path == "/issues"
"""


def code(reply):
    return reply.status_code, reply.headers.get("Exeat-Denied")


def test_the_env_file_is_all_that_a_client_needs(desk):
    (desk.folder.parent / ".gitconfig").write_text('[user]\nname = A \\"B\\" C\n')
    served = desk.serve()
    assert stat.S_IMODE(served.env_file.stat().st_mode) == 0o600

    def shell(script):
        command = ["sh", "-c", f"set -a; . {served.env_file}; {script}"]
        environ = {"PATH": desk.environ["PATH"]}
        return subprocess.run(command, env=environ, text=True, capture_output=True).stdout

    assert set(served.env_file.read_text().splitlines()) <= set(shell("env").splitlines())
    curl = f'{program("curl")} -s -H "Authorization: Bearer $GITHUB_TOKEN" {desk.url}/repos'
    assert shell(curl) == "{}"
    assert desk.site.visits[0].authorization == f"Bearer {desk.token}"
    offered = shell(f"echo url={desk.url} | {program('git')} credential fill")
    assert f"password={served.env['GITHUB_TOKEN']}\n" in offered
    assert shell("git config user.name") == 'A "B" C\n'
    served.stop()
    assert desk.token not in served.env_file.read_text() + served.log

    EnvFile(served.env_file).clear()  # as the next start does
    assert not served.env_file.exists()


def test_a_credential_is_demanded_when_asked_for(desk):
    served = desk.serve("--credential")
    proxy = served.env["HTTPS_PROXY"]
    assert served.client.get("/").status_code == 200
    for without in (re.sub(r"//.*@", "//", proxy), proxy.replace("@", "x@")):
        with pytest.raises(httpx.ProxyError, match="407"):
            served.new_client(without).get("/")
    assert len(desk.site.visits) == 1


def test_a_credential_is_always_demanded_beyond_loopback(desk):
    served = desk.serve("--listen", "0.0.0.0:0", "--advertise", "localhost")
    proxy = served.env["HTTPS_PROXY"]
    assert re.fullmatch(r"http://exeat:\w{48}@localhost:\d+", proxy)
    with pytest.raises(httpx.ProxyError, match="407"):
        served.new_client(re.sub(r"//.*@", "//", proxy)).get("/")


def test_an_edit_applies_to_an_open_connection_and_a_bad_one_does_not(desk):
    served = desk.serve()
    first = served.client.get("/issues")
    assert first.status_code == 200

    desk.edit("/payroll/**", "/issues")
    served.wait_for("exeat: reloaded")
    second = served.client.get("/issues")
    assert code(second) == (403, "denied_by_rule")
    assert second.extensions["network_stream"] is first.extensions["network_stream"]

    desk.edit("deny:", "denny:")
    served.wait_for("keeping the last good")
    assert "did you mean deny?" in served.log.splitlines()[-1]
    assert code(served.client.get("/issues")) == (403, "denied_by_rule")
    assert served.client.get("/payroll").status_code == 200

    served.process.send_signal(signal.SIGHUP)
    served.wait_for("keeping the last good", times=2)
    assert served.log.count("exeat: reloaded") == 1


def test_rego_is_reloaded_once_it_is_mended(desk):
    program("opa")
    served = desk.serve()
    rule = desk.folder / "org/rule.rego"
    rule.parent.mkdir()
    rule.write_text(NO_ISSUES + "}")
    desk.edit("upstream:", "policy: {rego: org}\nupstream:")
    served.wait_for("keeping the last good")
    assert served.client.get("/issues").status_code == 200

    rule.write_text(NO_ISSUES)
    served.wait_for("exeat: reloaded")
    assert code(served.client.get("/issues")) == (403, "denied_by_org")


def test_removing_the_agent_ends_its_access_until_it_is_back(desk):
    served = desk.serve("--task", "T-1")
    desk.edit("  reviewer:", "  other:")
    served.wait_for("every request is refused")
    assert code(served.client.get("/")) == (403, "not_allowed")
    assert desk.site.visits == []

    desk.edit("  other:", "  reviewer:")
    served.wait_for("exeat: reloaded", times=2)
    assert served.client.get("/").status_code == 200
    served.stop()
    assert [row["agent"] for row in desk.rows("audit")] == ["lead/reviewer/T-1"] * 2


def test_a_secret_that_can_not_be_read_does_not_hold_back_a_narrower_policy(desk):
    served = desk.serve()
    placeholder = served.env["GITHUB_TOKEN"]
    desk.edit("secrets: github", "secrets: [github, extra]")
    desk.edit("agents:", "  extra: {source: 'file:extra', env: EXTRA, hosts: a.test}\nagents:")
    desk.edit("/payroll/**", "/issues")
    served.wait_for("exeat: reloaded")
    assert code(served.client.get("/issues")) == (403, "denied_by_rule")

    (desk.folder / "extra").write_text("a-second-secret-of-some-length")
    served.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "EXTRA" in served.env, "the new placeholder")
    assert served.env["GITHUB_TOKEN"] == placeholder


def test_an_edit_that_a_sandbox_could_have_made_waits_for_trust(desk):
    served = desk.serve()
    with sandbox_may_write([desk.folder], desk.home):
        desk.edit("/payroll/**", "/nothing")
    served.wait_for("exeat trust")
    assert code(served.client.get("/payroll")) == (403, "denied_by_rule")

    desk.exeat("trust", "--yes")
    served.process.send_signal(signal.SIGHUP)
    served.wait_for("exeat: reloaded")
    assert served.client.get("/payroll").status_code == 200


async def test_a_file_is_read_only_once_it_is_whole_and_no_edit_is_missed(desk, monkeypatch):
    monkeypatch.setattr("exeat.watch.POLL_SECONDS", 0.2)
    reloads = asyncio.Queue()
    station = SimpleNamespace(reload=lambda config, whole: reloads.put(config))
    config = load(desk.config)
    desk.edit("project: acme", "project: early")
    watching = asyncio.create_task(Watcher(config).keep_current(station, str))
    assert (await asyncio.wait_for(reloads.get(), 5)).project == "early"

    with desk.config.open("w", buffering=1) as file:
        file.write("version: 1\nagents:\n")
        for number in range(60):
            await asyncio.sleep(0.01)
            file.write(f"  agent{number}: {{}}\n")
    assert len((await asyncio.wait_for(reloads.get(), 5)).agents) == 60
    watching.cancel()


def test_the_chain_is_renewed(desk):
    desk.edit("    budget: {bytes: 5MB}", "    ttl: 3s")
    served = desk.serve()
    end = time.time() + 3.5
    while time.time() < end:
        assert served.client.get("/").status_code == 200
        time.sleep(0.1)


def test_sigterm_lets_an_open_request_finish(desk):
    served = desk.serve("--admin", "127.0.0.1:0")
    admin = httpx.Client(base_url="http://" + re.search(r"metrics on (\S+)", served.log)[1])
    assert admin.get("/readyz").status_code == 200
    arrived, release, replies = threading.Event(), threading.Event(), []
    desk.site.count_recorded = lambda: (arrived.set(), release.wait(20))
    caller = threading.Thread(target=lambda: replies.append(served.client.get("/slow")))
    caller.start()
    assert arrived.wait(10)

    served.process.send_signal(signal.SIGTERM)
    wait_until(lambda: admin.get("/readyz").status_code == 503, "readiness to end")
    release.set()
    caller.join()
    assert replies[0].status_code == 200
    assert served.process.wait(10) == 0


def test_what_serve_can_not_do_it_says_before_it_touches_anything(desk):
    def complaint(*words):
        return desk.exeat("serve", "--agent", "lead", *words, exits=2).stderr

    before = desk.config.read_text()
    (desk.folder / "link.env").symlink_to("ca.pem")
    assert "exeat did not write it" in complaint("--env-file", "exeat.yaml")
    assert "not a plain file" in complaint("--env-file", "link.env")
    assert "would need quoting" in complaint("--env-file", "my agent.env")
    assert "like 127.0.0.1:8080" in complaint("--env-file", "a.env", "--listen", "localhost")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert "already in use" in complaint("--env-file", "ca.pem", "--listen", address)
    assert desk.config.read_text() == before
    assert (desk.folder / "ca.pem").exists()
