import pytest

from exeat.toolkit import replay
from policies.errors import Code
from tests.support.programs import program
from tests.support.recording import Log

CONFIG = """
    version: 1
    project: acme
    secrets:
      github: {source: "env:REAL", env: TOKEN, hosts: [api.test, other.test]}
    agents:
      lead:
        allow:
          - {host: api.test, methods: [GET, POST, DELETE]}
          - {host: git.test, git: {repos: [acme/app], push: [refs/heads/**]}}
          - {host: wiki.test, addresses: [10.0.0.0/8]}
          - {host: mcp.test, paths: /mcp, mcp: {tools: [search, erase]}}
        secrets: [github]
      reviewer: {parent: lead, allow: inherit}
"""
API = "https://api.test"


@pytest.fixture
def log(tmp_path, monkeypatch, capfd):
    return Log(tmp_path, monkeypatch, capfd, CONFIG)


def test_changes_are_grouped_by_agent_in_both_directions(log):
    log.send("reviewer", f"GET {API}/issues/1", f"GET {API}/issues/2", f"POST {API}/x")
    log.send("lead", f"PUT {API}/x")
    assert log.changes() == []
    log.edit("GET, POST", "PUT, POST")
    assert log.changes() == [
        ("lead", "deny", "allow", "PUT api.test/x", 1),
        ("lead/reviewer", "allow", "deny", "GET api.test/issues/*", 2),
    ]
    assert len(log.changes("--agent reviewer")) == 1
    assert "of 4 requests, 3 would change, for 2 agents" in log.exeat("policy replay").err


def test_a_spent_budget_or_a_failed_lookup_is_no_change(log):
    log.send("lead", f"GET {API}/a", code=Code.BUDGET_SPENT)
    log.send("lead", f"GET {API}/b", failure=Code.DNS_FAILED)
    log.send("lead", "GET https://wiki.test/", failure=Code.ADDRESS_NOT_ALLOWED, refused=True)
    assert log.changes() == []
    log.edit("GET, POST", "POST")
    assert [change[1:3] for change in log.changes()[:2]] == [("allow", "deny")] * 2


PUSH = "POST https://git.test/acme/app/git-receive-pack"
ERASE = {"calls": [("rpc", "tools/call", "erase")]}
OVERRIDE = {"headers": [(b"X-HTTP-Method-Override", b"DELETE")]}
REWRITE = {"headers": [(b"X-Original-URL", b"/admin")]}
NO_ADMIN = "deny: {host: api.test, paths: /admin}\n    secrets: [github]"


@pytest.mark.parametrize(
    ("line", "how", "old", "new"),
    [
        (f"POST {API}/x", OVERRIDE, ", DELETE", ""),
        (f"GET {API}/x", REWRITE, "secrets: [github]", NO_ADMIN),
        (f"GET {API}/x/%2e%2e/admin", {}, "secrets: [github]", NO_ADMIN),
        (f"GET {API}/x", {"secrets": ["github"]}, "[api.test, other", "[other"),
        (f"GET {API}/x", {"secrets": ["github"]}, "secrets: [github]", ""),
        (PUSH, {"push": [("refs/heads/main", "update")]}, "heads/**", "heads/agent/**"),
        ("POST https://mcp.test/mcp", ERASE, ", erase", ""),
        ("GET https://wiki.test/", {"address": "10.2.0.7"}, "10.0.0.0/8", "10.1.0.0/16"),
    ],
)
def test_all_that_the_policy_read_is_asked_again(log, line, how, old, new):
    log.send("lead", line, **how)
    log.edit("allow: inherit", "allow: []")  # something else changes, and this request does not
    assert log.changes() == []
    log.edit(old, new)
    assert [change[1:3] for change in log.changes()] == [("allow", "deny")]


def test_a_new_need_for_approval_is_a_change(log):
    log.send("lead", f"DELETE {API}/x")
    log.edit("secrets: [github]", "ask: {host: api.test, methods: DELETE}")
    assert log.changes() == [("lead", "allow", "ask", "DELETE api.test/x", 1)]


def test_a_task_follows_its_agent_and_a_delegate_keeps_its_own_link(log):
    log.send("lead", f"PUT {API}/task", task="T-1")
    log.send("lead", f"PUT {API}/sub", f"GET {API}/sub", delegate={"allow": ["api.test"]})
    log.send("lead", f"PUT {API}/narrow", delegate={"allow": []})
    log.edit("GET, POST", "PUT")
    assert log.changes() == [
        ("lead", "deny", "allow", "PUT api.test/task", 1),
        ("lead/sub", "deny", "allow", "PUT api.test/sub", 1),
        ("lead/sub", "allow", "deny", "GET api.test/sub", 1),
    ]


def test_an_agent_that_is_removed_loses_everything(log):
    log.send("reviewer", f"GET {API}/x")
    log.edit("reviewer:", "renamed:")
    assert log.changes() == [("lead/reviewer", "allow", "deny", "GET api.test/x", 1)]


def test_a_body_that_nobody_read_is_said_to_be_unknown(log):
    log.send("lead", f"POST {API}/graphql")
    rule = "{host: api.test, paths: /graphql, graphql: {operations: mutation}}"
    log.edit("secrets: [github]", f"deny: {rule}")
    assert log.changes() == [("lead", "allow", "unknown", "POST api.test/graphql", 1)]
    assert "a body that was not read" in log.exeat("policy replay").err


def test_clipped_records_and_counts_are_owned_up_to(log):
    log.send("lead", f"GET {API}/{'a' * 5000}/end", *["GET https://no.test/"] * 1003)
    done = log.exeat("policy replay")
    assert done.code == 0
    assert "1 request had a clipped record" in done.err
    assert "3 requests that came too fast" in done.err


def test_rego_is_told_the_recorded_time(log):
    program("opa")
    log.send("lead", f"GET {API}/old", at=1_700_000_000)
    log.send("lead", f"GET {API}/new", at=1_750_000_000)
    (log.folder / "org.rego").write_text(
        'package exeat.org\ndeny contains "early" if time.now_ns() < 1710000000000000000\n'
    )
    log.edit("agents:", "policy: {rego: org.rego, timeout: 20s}\nagents:")
    assert log.changes() == [("lead", "allow", "deny", "GET api.test/old", 1)]
    assert log.changes("--since 2025-01-01") == []
    assert "reads the clock" in log.exeat("policy replay").err


def test_the_report_is_bounded_and_loses_no_count(log, monkeypatch):
    monkeypatch.setattr(replay, "MAX_GROUPS", 3)
    log.send("lead", *(f"GET {API}/page{n}" for n in range(10)))
    log.edit("GET, ", "")
    assert sorted(change[4] for change in log.changes()) == [1, 1, 1, 7]


def test_an_empty_log_is_not_passed_off_as_no_change(log):
    assert "no requests are recorded for the project acme" in log.exeat("policy replay").err
