import socket

import pytest

from tests.support.authors import author as author
from tests.support.programs import program

CONFIG = """
version: 1
secrets:
  api: {source: "file:absent", env: TOKEN, hosts: api.test}
agents:
  lead:
    allow:
      - {host: api.test, paths: /v1/**}
      - {host: api.test, paths: /graphql, graphql: {operations: query}}
      - {host: api.test, paths: /mcp, mcp: {tools: read_*}}
      - {host: git.test, git: {repos: acme/app, push: refs/heads/agent/**, actions: [update]}}
      - {host: "db.test:5432", protocol: tcp}
      - other.test
    ask: {host: api.test, methods: DELETE}
    secrets: api
  child:
    parent: lead
    allow: {host: api.test, methods: GET, paths: /v1/**}
"""
FINE = "{request: GET https://other.test/, expect: allow}"


@pytest.fixture
def table(author):
    def table(*cases, words=(), exits=0):
        rows = "".join(f"  - {case}\n" for case in cases)
        author.write("exeat_test.yaml", f"version: 1\nagent: lead\ncases:\n{rows}")
        return author.exeat("policy", "test", *words, exits=exits)

    author.write("exeat.yaml", CONFIG)
    return table


def test_a_case_can_state_all_that_a_rule_reads_and_leaves_no_state(author, table):
    push, post = "request: POST https://git.test/acme/app", "request: POST https://api.test"
    said = table(
        "{request: get https://api.test/v1/a, secrets: api, expect: Allow}",
        "{request: GET https://other.test, secrets: api, expect: deny, code: placeholder_misuse}",
        "{request: DELETE https://api.test/v1/a, expect: ask}",
        "{request: CONNECT tcp://db.test:5432, expect: allow}",
        "{request: PUT https://api.test/v1/a, agent: child, task: T-1, expect: deny}",
        f"{{{push}, push: agent/a, expect: allow}}",
        f"{{{push}, push: [agent/a, main], expect: deny}}",
        f"{{{push}, push: delete agent/a, expect: deny}}",
        f"{{{post}/graphql, graphql: '{{ viewer }}', expect: allow}}",
        f"{{{post}/graphql, graphql: 'mutation {{ drop }}', expect: deny, reason: mutation drop}}",
        f"{{{post}/graphql, expect: deny, code: uninspectable_body}}",
        f"{{{post}/mcp, mcp: read_file, jsonrpc: tools/list, expect: allow}}",
        f"{{{post}/mcp, mcp: [read_file, write_file], expect: deny, code: not_allowed}}",
    )
    assert said == "13 passed, 0 failed\n"
    assert not author.home.exists()


def test_a_failure_is_explained_link_by_link(table):
    said = table(FINE, "{agent: child, request: PUT https://api.test/v1/a, expect: allow}", exits=1)
    assert said.splitlines()[:5] == [
        "FAIL exeat_test.yaml:5: lead/child: PUT https://api.test/v1/a",
        "  expected allow, got deny not_allowed: no rule of lead/child allows PUT api.test/v1/a",
        "  yes  lead allows it",
        "         exeat.yaml:7: allow[0]: {host: api.test, paths: [/v1/**]}",
        "  no   lead/child has no rule that allows it (exeat.yaml:15)",
    ]
    assert said.endswith("1 passed, 1 failed\n")


def test_a_near_answer_is_not_a_pass(table):
    said = table(
        "{request: DELETE https://api.test/v1/a, expect: allow}",
        "{request: GET https://no.test/, expect: deny, code: denied_by_rule}",
        "{request: GET https://no.test/, expect: deny, reason: payroll}",
        exits=1,
    )
    assert said.endswith("0 passed, 3 failed\n")


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("{request: GET https://a.test, expct: deny}", "did you mean expect?"),
        ("{request: a.test, expect: deny}", "write a method and a URL"),
        ("{request: GET https://a.test, expect: deny, code: not_alowed}", "mean not_allowed?"),
        ("{request: GET https://a.test, expect: deny, agent: leed}", "did you mean lead?"),
        ("{request: GET https://a.test, expect: deny, secrets: apy}", "did you mean api?"),
        ("{request: GET https://a.test, expect: deny, at: 2030-01-07}", "has no zone"),
        ("{request: GET https://a.test/a, expect: deny, push: drop a}", "is not a push"),
    ],
)
def test_a_mistaken_case_is_an_error_and_never_a_passing_deny(table, case, cause):
    said = table(FINE, case, exits=2)
    assert "exeat_test.yaml:5: " in said and cause in said


def test_no_tests_is_not_a_pass(author, table):
    assert "no tests" in author.exeat("policy", "test", exits=2)
    assert "this is empty" in table(exits=2)
    author.write("exeat_test.yaml", "version: 2\nrows: []")
    assert "newer than this exeat" in author.exeat("policy", "test", exits=2)


def test_a_policy_at_a_url_is_not_asked_unbidden(author, table):
    author.write("exeat.yaml", CONFIG + "policy: {opa_url: 'http://127.0.0.1:1'}")
    assert "stay off the network" in table(FINE, exits=2)


@pytest.mark.slow
def test_a_policy_that_reads_the_clock_needs_a_time(author, table):
    program("opa")
    rule = 'deny contains "shut" if time.weekday(time.now_ns()) == "Sunday"'
    author.write("org.rego", f"package exeat.org\n{rule}")
    rego = ("--rego", "org.rego")
    assert "needs a time" in table(FINE, words=rego, exits=2)
    assert "shut" in table(FINE, words=(*rego, "--at", "2030-01-06 12:00Z"), exits=1)


@pytest.mark.slow
def test_rego_tests_run_with_no_secret_and_no_network(author, monkeypatch):
    program("opa")
    monkeypatch.setenv("TOKEN", "real")
    author.write("exeat.yaml", "version: 1\npolicy: {rego: org}")
    author.write("org/a.rego", "package exeat.org\ndeny contains 1 if false")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        author.write(
            "org/a_test.rego",
            f"""
            package exeat.org_test
            test_environment if not opa.runtime().env.TOKEN
            test_network if http.send({{"method": "GET", "url": "{url}", "timeout": "1s"}})
            todo_test_later if true
            """,
        )
        rows = author.rows("policy", "test", exits=1)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert [(row["file"], row["line"], row["outcome"]) for row in rows] == [
        ("org/a_test.rego", 2, "pass"),
        ("org/a_test.rego", 3, "fail"),
        ("org/a_test.rego", 4, "skip"),
    ]
    author.write("org/a_test.rego", "package exeat.org_test\ntset_it if false")
    assert "org/a_test.rego holds no tests" in author.exeat("policy", "test", exits=2)
    author.write("org/a_test.rego", "package exeat.org_test\ntest_it if {")
    assert "org/a_test.rego:2" in author.exeat("policy", "test", exits=2)


def test_check_can_state_what_a_case_can(author, table):
    check, url = ("check", "--agent", "lead"), "https://api.test"
    author.exeat(*check, "--mcp", "read_file", "POST", f"{url}/mcp")
    author.exeat(*check, "--graphql", "mutation { a }", "POST", f"{url}/graphql", exits=1)
    assert "\nask: " in author.exeat(*check, "DELETE", f"{url}/v1/a", exits=1)
