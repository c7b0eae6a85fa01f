import pytest

from exeat.config import load
from exeat.config.model import default_project
from exeat.toolkit.ids import generalised
from exeat.toolkit.writing import plain_data
from tests.support.recording import Log

CONFIG = """
    version: 1
    project: acme
    secrets:
      github: {source: "env:REAL", env: TOKEN, hosts: [hub.test]}
    agents:
      lead:  # runs the show
        allow:
          - {host: hub.test, methods: [GET], paths: [/repos/**]}  # read only
          - {host: mcp.test, paths: /mcp, mcp: {tools: [search]}}
          - {host: api.test, paths: /graphql, graphql: {operations: query}}
        deny:
          - {host: api.test, paths: /admin/**}
        secrets: [github]
      reviewer:
        parent: lead
    upstream: {hosts: {wiki.test: 10.2.0.7}}
"""
API = "https://api.test"
HASH = "0123456789abcdef" * 4


@pytest.fixture
def log(tmp_path, monkeypatch, capfd):
    return Log(tmp_path, monkeypatch, capfd, CONFIG)


def rules(log, agent):
    return [plain_data(rule) for rule in load(log.file).agents[agent].allow]


@pytest.mark.parametrize(
    ("path", "pattern"),
    [
        ("/repos/acme/app/issues/12/comments", "/repos/acme/app/issues/*/comments"),
        ("/repos/1234/2048/pulls/7", "/repos/1234/2048/pulls/*"),
        ("/repos/users/2048/pulls/7", "/repos/users/2048/pulls/*"),
        ("/api/v4/projects/42/jobs/9", "/api/v4/projects/42/jobs/*"),
        ("/acme/app/commit/a1b2c3d", "/acme/app/commit/*"),
        ("/v1/runs/123e4567-e89b-12d3-a456-426614174000", "/v1/runs/*"),
        (f"/v2/acme/app/blobs/sha256:{HASH}", "/v2/acme/app/blobs/sha256:*"),
        (f"/packages/ab/12/{HASH}/six-1.16.0-py3-none-any.whl", "/packages/*/*/*/six-*.whl"),
        ("/files/six-1.0-py3-none-any.whl.metadata", "/files/six-*.whl.metadata"),
        ("/left-pad/-/left-pad-1.3.0.tgz", "/left-pad/-/left-pad-*.tgz"),
        ("/x.test/mod/@v/v1.2.3.zip", "/x.test/mod/@v/v*.zip"),
        *(
            (same, same)
            for same in (
                "/",
                "/12",
                "/kubernetes/2048",
                "/users/42",
                f"/acme/{HASH}",
                "/api/v1.0/x",
            )
        ),
    ],
)
def test_ids_are_generalised_and_owners_never(path, pattern):
    assert generalised(path) == pattern


def test_a_child_and_the_ancestor_that_would_block_it_both_learn(log):
    log.send("reviewer", f"GET {API}/issues/1", f"GET {API}/issues/2", f"GET {API}/user")
    log.send("reviewer", "GET https://hub.test/repos/acme/app", task="T-1")
    before = log.file.read_text().splitlines()
    log.learn()
    learned = {"host": "api.test", "methods": ["GET"], "paths": ["/issues/*", "/user"]}
    assert rules(log, "lead")[3:] == [learned]
    assert rules(log, "reviewer") == [
        learned,
        {"host": "hub.test", "methods": ["GET"], "paths": ["/repos/acme/app"]},
    ]
    assert set(before) <= set(log.file.read_text().splitlines())
    assert log.allows("reviewer", f"GET {API}/issues/99")
    assert not log.allows("reviewer", f"POST {API}/issues/99")
    assert log.learn().out == ""


def test_a_repository_that_is_pushed_to_needs_no_rule_for_fetching(log):
    for repo in ("app", "docs"):
        log.send("lead", f"POST https://git.test/acme/{repo}/git-upload-pack")
    push = [("refs/heads/agent/x", "create")]
    log.send("lead", "POST https://git.test/acme/app/git-receive-pack", push=push)
    log.learn("--agent lead")
    assert [rule["git"]["repos"] for rule in rules(log, "lead")[3:]] == [
        ["acme/app"],
        ["acme/docs"],
    ]
    assert log.allows("lead", "POST https://git.test/acme/app/git-upload-pack")


def test_git_graphql_and_mcp_get_rules_of_their_own_kind(log):
    forge = "https://git.test/acme/app.git"
    log.send("lead", f"GET {forge}/info/refs?service=git-receive-pack")
    log.send("lead", f"POST {forge}/git-receive-pack", push=[("refs/heads/agent/x", "create")])
    log.send("lead", f"POST {API}/graphql", calls=[("graphql", "mutation", "addComment")])
    for tool in ("read", "write"):
        log.send("lead", "POST https://mcp.test/mcp", calls=[("rpc", "tools/call", tool)])
    assert "left out" not in log.learn().err
    graphql, git, mcp = rules(log, "lead")[3:]
    assert graphql["graphql"] == {"operations": ["mutation"], "fields": ["addComment"]}
    assert git["git"] == {
        "repos": ["acme/app"],
        "push": ["refs/heads/agent/x"],
        "actions": ["create", "update"],
    }
    assert mcp["mcp"] == {"tools": ["read", "write"]}


@pytest.mark.parametrize(
    ("agent", "line", "how", "why"),
    [
        ("lead", "POST https://hub.test/gists", {"secrets": ["github"]}, "send the secret github"),
        ("lead", "POST https://hub.test/gists", {}, "send the secret github"),
        ("reviewer", "POST https://hub.test/gists", {}, "let lead send the secret github"),
        ("reviewer", "GET https://hub.test/repos/a", {"secrets": ["github"]}, "placeholder_misuse"),
        ("lead", "GET https://evil.test/", {"secrets": ["github"]}, "placeholder_misuse"),
        ("lead", "GET https://hub.test/repos/a", {"foreign": True}, "other_credentials"),
        ("reviewer", f"GET {API}/admin/keys", {}, "denied_by_rule"),
        ("lead", "GET https://wiki.test/", {}, "--addresses"),
        ("lead", "GET http://169.254.169.254/", {}, "--addresses"),
        ("lead", f"GET {API}/**", {}, "holds a *"),
        ("lead", f"GET {API}/a/%2a", {}, "holds a *"),
        ("lead", f"GET {API}/docs/../keys", {}, "several ways"),
        ("lead", f"POST {API}/graphql", {}, "not recorded"),
        ("lead", "POST https://mcp.test/mcp", {"calls": [("rpc", "tools/call", "*")]}, "holds a *"),
        ("lead", f"GET {API}/x", {"delegate": {}}, "would not help"),
    ],
)
def test_what_must_be_a_persons_decision_is_left_out(log, agent, line, how, why):
    log.send(agent, line, **how)
    done = log.learn()
    assert done.out == ""
    assert why in done.err


def test_a_named_rule_is_not_drafted_where_only_the_secretless_star_allowed(log):
    log.edit("    deny:", '      - "*"\n    deny:')
    log.send("lead", "POST https://hub.test/gists", f"GET {API}/user")
    log.learn("--replace")
    assert [rule["host"] for rule in rules(log, "lead")] == ["api.test"]


def test_an_id_is_not_generalised_over_a_push(log):
    log.send("lead", "POST https://git.test/acme/issues/git-upload-pack")
    log.send("lead", "POST https://git.test/acme/issues/1")
    log.learn()
    assert not log.allows("lead", "--push main POST https://git.test/acme/issues")


def test_addresses_are_granted_only_when_named(log):
    log.send("lead", "GET https://wiki.test/")
    assert log.learn("--addresses 192.168.0.0/16").out == ""
    log.learn("--addresses 10.2.0.0/16")
    assert rules(log, "lead")[-1]["addresses"] == ["10.2.0.0/16"]


def test_yaml_in_a_path_stays_a_path(log):
    path = '/a],"b":{c}&d,!e%1B'
    log.send("lead", f"GET {API}{path}")
    log.learn()
    assert rules(log, "lead")[3:] == [{"host": "api.test", "methods": ["GET"], "paths": [path]}]


def test_replace_narrows_to_what_was_used_and_keeps_the_secret_working(log):
    log.send("lead", "GET https://hub.test/repos/acme/app/pulls/3", secrets=["github"])
    log.learn("--replace")
    used = {"host": "hub.test", "methods": ["GET"], "paths": ["/repos/acme/app/pulls/*"]}
    assert rules(log, "lead") == [used]
    assert log.changes() == []


@pytest.mark.parametrize("words", ["-- true", "--open-network"])
def test_a_command_runs_only_when_the_open_network_is_asked_for_by_name(log, words):
    done = log.exeat(f"policy learn --agent lead {words}")
    assert (done.code, done.out) == (2, "")
    assert "--open-network" in done.err


def test_with_no_configuration_the_diff_creates_one(log):
    project = default_project(log.folder)
    log.file.write_text(f"version: 1\nproject: {project}\nagents: {{ad-hoc: {{allow: api.test}}}}")
    log.send("ad-hoc", f"GET {API}/user")
    log.file.unlink()
    log.learn()
    assert rules(log, "ad-hoc") == [{"host": "api.test", "methods": ["GET"], "paths": ["/user"]}]
