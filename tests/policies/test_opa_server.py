"""The evaluator that asks a real `opa run --server`."""

import signal

import pytest
import requests

from policies.config import PolicyConfig
from policies.errors import Code, ExeatError, Refusal
from policies.policy import Policy
from tests.policies.asking import ask, question, subject_of
from tests.policies.opa import OpaServer, Tools, compiled
from tests.support.ca import Ca

pytestmark = pytest.mark.slow

# In files that need each other, with `data` as a name, as a field, in a string and in a template.
RULES = """
import data.zoo
deny contains $"data.x {data.lists.word}" if zoo.is_blocked(input.request.path)
deny contains crypto.md5("a") if input.request.path == {"data": "/md5"}.data
"""
LIBRARY = "package zoo\nis_blocked(path) if path in data.lists.blocked"


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def org(tmp_path):
    (folder := tmp_path / "org").mkdir()
    (folder / "org.rego").write_text(f"package exeat.org\n{RULES}")
    (folder / "zoo.rego").write_text(LIBRARY)
    (folder / "data.yaml").write_text("lists: {word: stop, blocked: [/a]}")
    return folder


@pytest.fixture
def load(cache):
    def load(server, **settings):
        config = PolicyConfig(**{"opa_url": server.url, "timeout": 20} | settings)
        policy = Policy.load(config, cache, Tools())
        return policy, policy.judge(subject_of({"allow": "a.test"}))

    return load


def reasons(judge, path):
    objection = ask(judge, "GET", f"https://a.test{path}").objection
    return objection and objection[1]


def refusal(judge):
    with pytest.raises(Refusal) as caught:
        ask(judge, "GET", "https://a.test/")
    assert caught.value.code.status == 503
    return caught.value


def test_uploaded_rego_runs_with_every_built_in_and_revisions_keep_apart(org, load):
    with OpaServer() as server:
        policy, first = load(server, rego=[org])
        (org / "data.yaml").write_text("lists: {word: halt, blocked: [/b]}")
        _, second = load(server, rego=[org])
        assert (policy.warnings, policy.changes_alone, policy.reads.clock) == ([], True, False)
        assert [reasons(first, path) for path in ("/a", "/b")] == [("data.x stop",), None]
        assert [reasons(second, path) for path in ("/a", "/b")] == [None, ("data.x halt",)]
        assert reasons(first, "/md5") == ("0cc175b9c0f1b6a831c399e269772661",)
        assert not ask(first, "GET", "https://b.test/").allow
        assert first.cached(question("GET", "https://a.test/b")) is None


def test_a_dead_stalled_or_emptied_server_refuses_and_then_recovers(org, load):
    with OpaServer() as server:
        _, judge = load(server, rego=[org])
        _, hasty = load(server, rego=[org], timeout=1)
        server.process.send_signal(signal.SIGSTOP)
        assert refusal(hasty).code is Code.POLICY_TIMEOUT
        server.stop()
        assert "can't be reached" in refusal(judge).reason
        late, _ = load(server, rego=[org])
        assert "can't be reached" in late.warnings[0]

        server.start()
        for _ in ("the built-in Rego", "the team's"):
            assert "had lost the policy" in refusal(judge).reason
        assert [reasons(judge, path) for path in ("/a", "/b")] == [("data.x stop",), None]

        # As when it restarts halfway through an upload.
        with requests.Session() as session:
            session.trust_env = False
            session.delete(f"{server.url}/v1/data/exeat_uploads").raise_for_status()
        assert "had lost the policy" in refusal(judge).reason


def test_a_server_s_own_rules_are_asked_and_their_absence_refuses(tmp_path, load):
    bundle = compiled(
        tmp_path / "own", 'deny contains crypto.md5("a") if input.request.path == "/a"'
    )
    (file := tmp_path / "own.tar.gz").write_bytes(bundle.released("v7", 7).pack())
    with OpaServer() as server:
        policy, judge = load(server)
        assert "no package exeat.org" in policy.warnings[0]
        assert "no package exeat.org" in refusal(judge).reason
        server.stop()
        server.start("--bundle", file)
        assert reasons(judge, "/a")
        allowed = ask(judge, "GET", "https://a.test/")
        assert allowed.allow
        assert list(allowed.detail["opa_bundles"].values()) == ["v7"]
        assert judge.cached(question("GET", "https://a.test/")) is None
        with pytest.raises(ExeatError, match="set opa_url alone"):  # its bundle owns all of `data`
            load(server, rego=[file])


def test_tls_and_a_token(tmp_path, load):
    ca = Ca(tmp_path)
    certificate, key = ca.issue("127.0.0.1")
    (tmp_path / "org.rego").write_text("package exeat.org\ndeny := set()")
    (tmp_path / "authz.rego").write_text('package system.authz\nallow := input.identity == "t0ken"')
    (token := tmp_path / "token").write_text("t0ken\n")
    with OpaServer(
        *("--authentication=token", "--authorization=basic"),
        *(f"--tls-cert-file={certificate}", f"--tls-private-key-file={key}"),
        *tmp_path.glob("*.rego"),
    ) as server:
        settings = {"opa_url": server.url.replace("http", "https"), "opa_token": f"file:{token}"}
        _, judge = load(server, **settings, opa_ca_file=ca.file)
        assert ask(judge, "GET", "https://a.test/").allow
        assert "not trusted" in refusal(load(server, **settings)[1]).reason
        token.write_text("rotated")
        assert "answered 401" in refusal(judge).reason
