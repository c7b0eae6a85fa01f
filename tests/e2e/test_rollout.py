"""From Rego to a running sidecar: build, publish, shadow, enforce."""

import socket
import time

import pytest

from tests.support.serve import Project
from tests.support.upstream import Upstream, chunked_head, reply

pytestmark = pytest.mark.slow


def write_rules(project, rule):
    (folder := project.folder / "org").mkdir(exist_ok=True)
    (folder / "org.rego").write_text(f'package exeat.org\ndeny contains "no" if {rule}')
    return folder


def grant(api):
    return {"lead": {"allow": [{"host": f"127.0.0.1:{api.port}", "addresses": ["127.0.0.1/32"]}]}}


def send(served, api, path):
    """The open connection, and the status of its reply."""
    client = socket.create_connection(served.proxy, 30)
    host = f"127.0.0.1:{api.port}"
    client.sendall(f"GET http://{host}{path} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
    return client, int(client.recv(65536).split()[1])


def status(served, api, path):
    client, code = send(served, api, path)
    client.close()
    return code


def test_a_bundle_is_shadowed_then_enforced_and_named_in_each_record(tmp_path):
    project, key = Project(tmp_path, {}), tmp_path / "policy.key"
    assert project.exeat("policy build", "--new-key", key).returncode == 0
    assert key.stat().st_mode & 0o777 == 0o600
    assert "exists" in project.exeat("policy build", "--new-key", key).stderr

    def build(label, path):
        rules = write_rules(project, f'input.request.path == "{path}"')
        done = project.exeat("policy build", rules, "--key", key, "--revision", label)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip(), (project.work / "bundle.tar.gz").read_bytes()

    (old, old_bundle), (new, new_bundle) = build("old", "/a"), build("new", "/b")
    assert (old[:4], new[:4]) == ("old@", "new@")
    published = {"/live": old_bundle, "/next": new_bundle}
    project.env["PATH"] = str(tmp_path / "no-opa")
    with Upstream() as api, Upstream() as site:
        site.answer = lambda request, _: reply(published[request.target])
        live, candidate = (
            {"bundle_url": f"http://127.0.0.1:{site.port}{path}", "bundle_keys": [f"{key}.pub"]}
            for path in published
        )
        project.write({"agents": grant(api), "policy": live | {"poll": 1, "shadow": candidate}})
        with project.serve("lead") as served:

            def shadowed():  # on a busy machine the shadow may be late
                assert status(served, api, "/b") == 200
                remark = project.row(path="/b").detail["shadow"]
                return remark["decision"] != "unknown" and remark

            remark = served.wait_for(shadowed, "the shadow's word")
            assert (remark["decision"], remark["revision"]) == ("deny", new)
            assert status(served, api, "/a") == 403
            assert project.row(path="/a").policy_revision == old

            published["/live"] = new_bundle
            served.wait_for(lambda: f"under policy {new}" in served.log, "the new bundle")
            published["/live"] = old_bundle
            served.wait_for(lambda: "already in use" in served.log, "the old one's refusal")
            assert [status(served, api, path) for path in ("/a", "/b")] == [200, 403]
            assert project.row(path="/b", decision="deny").policy_revision == new


def test_an_open_stream_ends_when_the_clock_turns_the_policy_against_it(tmp_path):
    project = Project(tmp_path, {})
    with Upstream() as api:
        api.answer = chunked_head()
        rules = write_rules(project, "floor(time.now_ns() / 1000000000) % 6 >= 3")
        project.write({"agents": grant(api), "policy": {"rego": [rules], "poll": 1}})
        with project.serve("lead") as served:
            while (opened := send(served, api, "/stream"))[1] != 200:
                opened[0].close()
                time.sleep(0.5)
            with opened[0]:
                assert project.row(decision="allow").code == "denied_by_org"
