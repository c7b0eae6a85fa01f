import json

import pytest

from exeat.config import load
from exeat.toolkit.writing import plain_data
from tests.support.programs import ROOT
from tests.support.recording import Log

THEIRS = ROOT.parent / "shared/data/openshell"
REST = {"host": "api.test", "port": 443, "protocol": "rest", "enforcement": "enforce"}


@pytest.fixture
def log(tmp_path, monkeypatch, capfd):
    return Log(tmp_path, monkeypatch, capfd, "")


def convert(log, source):
    """The allow rules, the deny rules and the report. The output must load."""
    (log.folder / "source").write_bytes(source.encode() if isinstance(source, str) else source)
    done = log.exeat("policy import --agent a source")
    if done.code:
        return [], [], done.err
    log.file.write_text(done.out)
    agent = load(log.file).agents["a"]
    return list(map(plain_data, agent.allow)), list(map(plain_data, agent.deny)), done.err


def policy(*endpoints, binary="/**"):
    entry = {"endpoints": endpoints, "binaries": [{"path": binary}]}
    return json.dumps({"version": 1, "network_policies": {"p": entry}})


def hosts(rules):
    return [rule["host"] for rule in rules]


@pytest.mark.parametrize(
    ("name", "allowed", "refused"),
    [
        ("quickstart", "GET https://api.github.com/zen", "POST https://api.github.com/zen"),
        ("governance", "DELETE https://api-1.example.com/", "GET http://api-1.example.com/"),
        (
            "tcp-redis",
            "CONNECT tcp://redis.openshell.demo:6379",
            "GET https://redis.openshell.demo",
        ),
    ],
)
def test_openshells_own_examples(log, name, allowed, refused):
    if not THEIRS.is_dir():
        pytest.skip("OpenShell's examples are not in ../shared/data")
    *_, report = convert(log, (THEIRS / f"{name}.yaml").read_bytes())
    assert log.allows("a", allowed)
    assert not log.allows("a", refused)
    assert "not converted: filesystem_policy" in report


def test_rest_rules_keep_their_exact_reach(log):
    rules = [{"allow": {"method": "GET", "path": "/repos/**"}}]
    deny = [{"method": "*", "path": "/repos/*/keys"}]
    *_, report = convert(log, policy(REST | {"rules": rules, "deny_rules": deny}))
    assert report == "exeat: 2 rules\n"
    reach = {"/repos/a/b": True, "/repos": False, "/repos/a/keys": False, "/repos/a/b/keys": True}
    assert {path: log.allows("a", f"GET https://api.test{path}") for path in reach} == reach


@pytest.mark.parametrize(
    "endpoint",
    [
        {"rules": [{"allow": {"method": "GET", "path": "/x", "query": {"tag": "v1"}}}]},
        {"rules": [{"allow": {"method": "GET", "path": "/v[0-9]"}}]},
        {"rules": [{"allow": {"method": "GET", "path": "/x"}}], "path": "/y/**"},
        {"rules": [{"allow": {}}]},
        {"access": "full", "host": "*-api.test"},
        {"access": "full", "host": "*"},
        {"access": "full", "only_on_tuesdays": True},
        {"access": "full", "protocol": "sql"},
        {"access": "read-only", "protocol": "websocket"},
        {
            "protocol": "graphql",
            "rules": [{"allow": {"operation_type": "query", "operation_name": "Get*"}}],
        },
    ],
)
def test_an_allow_that_cannot_be_expressed_is_left_out_and_reported(log, endpoint):
    allow, _, report = convert(log, policy(REST | endpoint))
    assert allow == []
    assert "left out: p.endpoints[0]" in report


@pytest.mark.parametrize(
    "match",
    [{"path": "/v1/keys", "query": {"all": "1"}}, {"path": "/v[0-9]/keys"}, {"path": "/v**"}],
)
def test_a_deny_that_cannot_be_expressed_grows(log, match):
    endpoint = REST | {"access": "full", "deny_rules": [{"method": "GET"} | match]}
    assert "narrower: p.endpoints[0].deny_rules[0]" in convert(log, policy(endpoint))[2]
    assert not log.allows("a", "GET https://api.test/v1/keys")
    assert log.allows("a", "POST https://api.test/v1/keys")


def test_graphql_and_mcp(log):
    graphql = {"protocol": "graphql", "path": "/graphql", "access": "read-write"}
    graphql["deny_rules"] = [{"operation_type": "mutation", "fields": ["drop*"]}]
    mcp = {"protocol": "mcp", "path": "/mcp", "deny_rules": [{"method": "tools/call", "tool": "b"}]}
    mcp["rules"] = [{"allow": {"method": "tools/call", "tool": {"any": ["a", "b"]}}}]
    allow, deny, _ = convert(log, policy(REST | graphql, REST | mcp))
    assert [(rule["paths"], rule.get("graphql") or rule["mcp"]) for rule in allow + deny] == [
        (["/graphql"], {"operations": ["query", "mutation"]}),
        (["/mcp"], {"tools": ["a", "b"]}),
        (["/graphql"], {"operations": ["mutation"], "fields": ["drop*"]}),
        (["/mcp"], {"tools": ["b"]}),
    ]


FULL = REST | {"access": "full"}


@pytest.mark.parametrize(
    "source",
    [
        policy(FULL, binary="/usr/bin/curl"),
        policy(FULL | {"host": "*.api.test"}),
        policy(FULL | {"allowed_ips": ["10.0.0.0/8"]}),
        policy(FULL, REST | {"protocol": "graphql", "path": "/graphql", "access": "read-only"}),
        "acl some dstdomain a.test",
        "acl some dstdomain a.test\nhttp_access allow office some",
        'acl a dstdomain .a.test\nacl b dstdomain "/bad"\nhttp_access deny b\nhttp_access allow a',
    ],
)
def test_nothing_widens_silently(log, source):
    assert "wider: " in convert(log, source)[2]
    assert "# wider: " in log.file.read_text()
    strict = log.exeat("policy import --strict source")
    assert (strict.code, strict.out) == (1, "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_of_domains_as_people_keep_it(log, encoding):
    text = """Allowed sites
    # build
    A.test.  # the mirror
    .b.test
    - "*.c.test:8443", d.test
    https://user:hunter2@e.test/docs/
    bücher.test
    10.0.0.0/8
    0.0.0.0 ads.test
    deny evil.test
    *
    https://f.test/?key=hunter2
    """
    allow, _, report = convert(log, text.replace("\n", "\r\n").encode(encoding))
    assert hosts(allow) == [
        *("a.test", "b.test", "*.b.test", "*.c.test:8443", "d.test", "e.test:443"),
        "xn--bcher-kva.test",
    ]
    assert allow[5]["paths"] == ["/docs/**"]
    assert report.count("left out: line") == 6
    assert "hunter2" not in report + log.file.read_text()


def test_squids_http_access_says_which_lists_allow(log):
    allow, deny, report = convert(
        log,
        """http_port 3128
        acl good dstdomain -n .a.test \\
            b.test
        acl bad dstdomain secret.a.test
        acl unused dstdomain c.test
        acl late dstdomain d.test
        http_access deny bad
        http_access allow good
        http_access deny all
        http_access allow late
        """,
    )
    assert (hosts(allow), hosts(deny)) == (["a.test", "*.a.test", "b.test"], ["secret.a.test"])
    assert "left out: acl unused" in report
    assert "wider" not in report


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("", "nothing in source became a rule"),
        ("version: 2\nnetwork_policies: {}", "not of version 1"),
        ("network_policies: [a]", "keys and values"),
        ("network_policies:\n\tx: 1", "tabs"),
        ("".join(f"h{n}.test\n" for n in range(1001)), "more than 1000 rules"),
    ],
    ids=["empty", "newer", "shape", "syntax", "long"],
)
def test_bad_input_names_its_cause(log, source, cause):
    assert cause in convert(log, source)[2]
