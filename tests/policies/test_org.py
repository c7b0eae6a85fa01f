"""A team's own Rego, compiled by the real `opa`."""

import asyncio
import json
import subprocess

import pytest

from policies.config import PolicyConfig
from policies.errors import Code, ExeatError, Refusal
from policies.policy import Policy
from policies.questions import Git, RefUpdate
from policies.reads import Reads
from tests.policies.asking import ask, decide, opa_eval, question, subject_of
from tests.support.programs import PATH, program

pytestmark = pytest.mark.slow

OPEN = {"allow": [{"host": "a.test", "protocol": "tls"}, {"host": "b.test", "protocol": "tls"}]}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    program("opa")
    monkeypatch.setenv("PATH", PATH)
    (tmp_path / "org").mkdir()
    return tmp_path / "org"


@pytest.fixture
def load(folder, cache):
    def load(rules, package="exeat.org"):
        (folder / "org.rego").write_text(f"package {package}\n{rules}\n")
        return Policy.load(PolicyConfig(rego=[folder]), cache)

    return load


def objection(policy, method, url, **more):
    decision = ask(policy.judge(subject_of(OPEN)), method, url, **more)
    assert decision.allow is (decision.objection is None)
    return decision.objection


def test_a_deny_rule_holds_for_every_reading(load):
    policy = load("""
        deny contains "no admin" if startswith(input.request.path, "/admin")
        deny contains "no deleting" if input.request.method == "DELETE"
    """)
    assert objection(policy, "GET", "https://a.test/x//admin") is None
    for path in ("/admin", "/x/../admin", "//admin", "/%61dmin", "/x/..;/admin", "/x%2F..%2Fadmin"):
        assert objection(policy, "GET", f"https://a.test{path}") == (
            Code.DENIED_BY_ORG,
            ("no admin",),
        )
    assert objection(policy, "POST DELETE", "https://a.test/")[1] == ("no deleting",)


def test_it_sees_the_agent_and_the_push_and_can_only_narrow(load):
    policy = load("""
        allow := true
        deny contains input.agent.path if input.sandbox.launched_by == "intern"
        deny contains change.ref if {
            some change in input.request.git.refs
            change.action == "delete"
        }
    """)
    staff, intern = (policy.judge(subject_of(OPEN, OPEN, launched_by=by)) for by in ("", "intern"))
    asked = question("POST", "https://a.test/")
    assert decide(staff, asked).allow
    assert intern.cached(asked) is None
    assert decide(intern, asked).objection[1] == ("lead/child",)
    assert not ask(staff, "GET", "https://c.test/").allow

    push = Git("acme/app", "push", "POST", (RefUpdate("refs/tags/v1", "delete"),))
    assert decide(staff, asked._replace(git=push)).objection[1] == ("refs/tags/v1",)
    with pytest.raises(Refusal, match="could not be read"):
        decide(staff, asked._replace(git=push._replace(updates=None)))


def test_data_documents_are_read_and_name_the_revision(load, folder):
    rule = 'deny contains "blocked" if input.request.host in data.lists.blocked'
    (folder / "lists").mkdir()
    (folder / "lists/data.yaml").write_text("\ufeffblocked: [a.test]\r\n")
    (folder / "org_test.rego").write_text("tests are left out")
    first = load(rule)
    (folder / "lists/data.yaml").write_text("blocked: [b.test]")
    second = load(rule)
    assert objection(first, "GET", "https://a.test/")
    assert not objection(second, "GET", "https://a.test/")
    assert first.revision != second.revision == load(rule).revision


@pytest.mark.parametrize("entrypoint", ["exeat/org", "exeat/org/deny"])
def test_a_built_bundle_needs_no_opa(folder, cache, monkeypatch, entrypoint):
    rego = 'package exeat.org\ndeny contains "no" if input.request.host == data.blocked'
    (folder / "org.rego").write_text(rego)
    (folder / "data.json").write_text('{"blocked": "a.test"}')
    subprocess.run(["opa", "build", "-t", "wasm", "-e", entrypoint, "."], cwd=folder, check=True)
    monkeypatch.setenv("PATH", "")

    policy = Policy.load(PolicyConfig(rego=[folder / "bundle.tar.gz"]), cache)
    assert objection(policy, "GET", "https://a.test/")
    assert not objection(policy, "GET", "https://b.test/")
    with pytest.raises(ExeatError, match="needs the opa program"):
        Policy.load(PolicyConfig(rego=[folder]))


def test_what_is_not_a_policy_is_named(folder):
    def error(*paths):
        with pytest.raises(ExeatError) as caught:
            Policy.load(PolicyConfig(rego=paths))
        return str(caught.value)

    bundle = folder / "bundle.tar.gz"
    assert "holds no Rego" in error(folder)
    assert "No such file" in error(folder / "missing.rego")
    bundle.write_text("version https://lfs.test/spec/v1")
    assert "is not an OPA bundle" in error(bundle)
    assert "mixes a bundle" in error(bundle, folder)
    (folder / "org.rego").write_text("package exeat.org")
    subprocess.run(["opa", "build", "org.rego"], cwd=folder, check=True)
    assert "holds no Wasm" in error(bundle)


@pytest.mark.parametrize(
    ("rules", "package", "why"),
    [
        ("deny contains if {", "exeat.org", r"does not compile.*org/org.rego:\d"),
        ('deny contains "no"', "main", r"package exeat.org"),
        ('denny contains "no"', "exeat.org", "no deny or ask set"),
        ("deny := true", "exeat.org", "no deny or ask set"),
        ("deny contains crypto.md5(input.request.host)", "exeat.org", "crypto.md5.*policy.opa_url"),
    ],
)
def test_rego_that_could_not_deny_does_not_load(load, rules, package, why):
    with pytest.raises(ExeatError, match=f"(?s){why}"):
        load(rules, package)


CALLS = [
    'sprintf("%s may not %v %d%%", ["é", "go", 7])',
    'sprintf("%v %v %v %v", [true, null, 1.5, ["a", 1]])',
    'sprintf("%v", [{"a": [1, "b"]}])',
    'sprintf("%q %5d|%-5s|%05d %x %.2f", ["a\\"b", 1, "a", 42, 255, 1.005])',
    'sprintf("%s and %s", ["one"])',
    'sprintf("%s", ["one", 2, "three"])',
    'sprintf("%d %s %t %f", ["a", 1, true, 2])',
    'sprintf("%v %v %v %v", [1234567.5, 0.00001, 100.25, {"b": 1, "a": 2}])',
    "time.date(1772409599000000000)",
    'time.date([1772409599000000000, "Asia/Tokyo"])',
    'time.clock([1782409599000000000, "America/New_York"])',
    "time.weekday(1772409599000000000)",
    'time.parse_rfc3339_ns("2026-03-01T12:00:00.25+01:00")',
    '[ns | ns := time.parse_rfc3339_ns("2026-02-30T12:00:00Z")]',
    "time.format(1772409599120000000)",
    'time.format([1782409599000000000, "Asia/Kolkata"])',
    'time.format([1772709599000000000, "America/New_York", "RFC1123"])',
    'time.format([-1, "UTC", "Monday January _2 002 3:4:5.000 pm 06 -07 Z07:00 Month _2006"])',
    'time.parse_ns("2006-01-02", "2026-03-01")',
    'time.parse_ns("RFC822Z", "01 mar 69 10:00 -0330")',
    'time.parse_ns("UnixDate", "Sun Mar  1 10:00:01.5 UTC 2026")',
    'time.parse_ns("1/2/2006 3:04PM", "3/1/2026 12:05AM")',
    '[ns | ns := time.parse_ns("15:04", "09:00")]',
    '[ns | ns := time.parse_ns("2006-01-02", "2026-3-1")]',
    '[ns | some text in ["-1h30.5m", "0", "1.5us", "2d", "1w", "1y"]; '
    "ns := time.parse_duration_ns(text)]",
    '[ns | some text in ["", "5", "1 h", "9999999h"]; ns := time.parse_duration_ns(text)]',
    "time.add_date(1769860800000000005, 0, 1, 0)",
    "time.add_date(1769860800000000000, -1, -14, 400)",
    "[ns | ns := time.add_date(0, 300, 0, 0)]",
    "time.diff(1769860800000000000, 1772323199000000000)",
    'time.diff([1872409599000000000, "Asia/Tokyo"], 1769860800000000000)',
]


def test_the_built_ins_that_the_host_supplies_answer_as_opa_does(load):
    numbered = (f"[{number}, {call}]" for number, call in enumerate(CALLS))
    policy = load(f"""
        answers := [{", ".join(numbered)}]
        deny contains answers[to_number(trim_left(input.request.path, "/"))]
    """)
    messages = (objection(policy, "GET", f"https://a.test/{at}")[1] for at in range(len(CALLS)))
    ours = [json.loads(message)[1] for (message,) in messages]
    theirs = opa_eval(f"[{', '.join(CALLS)}]")
    assert dict(zip(CALLS, ours, strict=True)) == dict(zip(CALLS, theirs, strict=True))


def test_a_decision_that_read_the_clock_is_not_cached(load):
    asked = question("GET", "https://a.test/")
    judge = load("deny contains time.now_ns()").judge(subject_of(OPEN))
    assert decide(judge, asked).objection != decide(judge, asked).objection
    assert judge.cached(asked) is None


def test_the_clock_stands_still_for_a_decision_and_can_be_set(load):
    judge = load("deny contains time.now_ns()\ndeny contains time.now_ns()").judge(subject_of(OPEN))
    asked = question("GET POST", "https://a.test/")
    assert len(decide(judge, asked).objection[1]) == 1
    assert asyncio.run(judge.decide(asked, now=12.5)).objection[1] == ("12500000000",)


def test_the_chain_is_there_for_rego_that_reads_it(load):
    policy = load("import input.chain as links\ndeny contains links[0].grant.allow[1].host")
    assert objection(policy, "GET", "https://a.test/")[1] == ("b.test",)
    assert policy.reads == Reads(frozenset(["chain"]), clock=False)


def test_a_failure_refuses_that_request_alone(load):
    judge = load("""
        deny contains "never" if {
            input.request.path == "/endless"
            many := {n | some n in numbers.range(1, 1000)}
            some a in many; some b in many; some c in many; some d in many
            d == input.request.host
        }
        deny contains "big" if {
            input.request.path == "/greedy"
            count(numbers.range(1, 1000000000)) == 0
        }
        level := 1 if input.request.path == "/conflict"
        level := 2 if input.request.path == "/conflict"
        deny contains "high" if level > 2
        deny contains sprintf("%#v", [input.request.host]) if input.request.path == "/format"
    """).judge(subject_of(OPEN))
    for path, codes in {
        "/endless": {Code.POLICY_TIMEOUT},
        "/greedy": {Code.POLICY_FAILED, Code.POLICY_TIMEOUT},  # whichever limit comes first
        "/conflict": {Code.POLICY_FAILED},
        "/format": {Code.POLICY_FAILED},
    }.items():
        asked = question("GET", f"https://a.test{path}")
        with pytest.raises(Refusal) as caught:
            decide(judge, asked)
        assert caught.value.code in codes, path
        assert judge.cached(asked) is None
        assert ask(judge, "GET", "https://a.test/").allow


@pytest.mark.parametrize(
    ("rules", "code"),
    [
        ('# not input.request.path\ndeny contains "no" if input.request.host == "b.test"', None),
        ('deny contains "no" if input.request.protocol == "tls"', Code.DENIED_BY_ORG),
        ('deny contains "no" if input.request.path == "/a"', Code.TUNNEL_NOT_ALLOWED),
        (
            'import input.request\ndeny contains "no" if request.path == "/"',
            Code.TUNNEL_NOT_ALLOWED,
        ),
        ('deny contains "no" if input.request.path == "/a"\ntunnel := true', None),
    ],
    ids=["host", "protocol", "path", "imported", "waived"],
)
def test_a_tunnel_opens_only_if_the_rego_need_not_see_inside(load, rules, code):
    found = objection(load(rules), "", "tls://a.test")
    assert (found and found[0]) == code
