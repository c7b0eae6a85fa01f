"""The built-in policy, as it ships: in Wasm, behind `Policy`."""

import json
import random

import pytest

from policies.addresses import permitted
from policies.builtin import WASM
from policies.layout import rego_data, rego_input
from policies.questions import Git, RefUpdate, Verdict
from policies.wasm import Instance, compile_module
from scripts.build_wasm import build
from tests.policies.asking import ask, decide, judge_of, opa_eval, question, subject_of
from tests.support.programs import program

LEAD = {
    "allow": [
        {"host": "api.test", "methods": "GET", "paths": "/repos/**"},
        {"host": "api.test", "methods": "POST", "paths": "/repos/*/pulls"},
        {"host": "git.test", "git": {"repos": "acme/*", "push": "refs/heads/agent/**"}},
        {"host": "git.test", "git": {"repos": "other/lib"}},
        {"host": "own.test", "other_credentials": True},
        {"host": "db.test:5432", "protocol": "tcp"},
        {"host": "*.pinned.test", "protocol": "tls"},
        "*.cdn.test",
        "wiki.test:8443",
    ],
    "deny": [
        {"host": "api.test", "paths": "/repos/Payroll/**"},
        {"host": "*.cdn.test", "methods": "GET", "paths": "/**/*.key"},
        {"host": "git.test", "git": {"repos": "acme/vault"}},
        {"host": "git.test", "git": {"repos": "acme/app", "push": "refs/heads/agent/release"}},
        {"host": "admin.pinned.test", "paths": "/users"},
        "bad.cdn.test",
    ],
    "secrets": "github",
}


def fetch(repo):
    return {"git": Git(repo, "fetch", "POST")}


def push(repo, *branches):
    updates = tuple(RefUpdate(f"refs/heads/{branch}", "update") for branch in branches)
    return {"git": Git(repo, "push", "POST", updates or None)}


CASES = [
    ("GET", "https://api.test/repos", {}, "allowed", 0),
    ("GET", "http://api.test/repos/a/b", {}, "allowed", 0),
    ("POST", "https://api.test/repos/a/pulls", {}, "allowed", 1),
    ("GET POST", "https://api.test/repos/a/pulls", {}, "allowed", 0, 1),
    ("POST", "https://api.test/repos/a/b/pulls", {}, "no_rule"),
    ("GET", "https://api.test/repository", {}, "no_rule"),
    ("GET", "https://api.test/Repos", {}, "no_rule"),
    ("GET", "https://api.test:8443/repos", {}, "no_rule"),
    ("GET", "https://api.test.evil.test/repos", {}, "no_rule"),
    ("GET", "https://api.test/repos/../admin", {}, "some_readings"),
    ("GET DELETE", "https://api.test/repos", {}, "some_readings"),
    ("GET", "https://api.test/repos/pAYROLL/", {}, "deny_rule", 0),
    ("GET", "https://api.test/repos/x/..%2Fpayroll", {}, "deny_rule", 0),
    ("PUT", "https://a.b.cdn.test/x.key", {}, "allowed", 7),
    ("HEAD", "https://a.cdn.test/x.key", {}, "deny_rule", 1),
    ("PUT GET", "https://a.cdn.test/x.key", {}, "deny_rule", 1),
    ("GET", "https://cdn.test/", {}, "no_rule"),
    ("GET", "https://evilcdn.test/", {}, "no_rule"),
    ("GET", "https://bad.cdn.test:1/", {}, "deny_rule", 5),
    ("GET", "https://wiki.test:8443/", {}, "allowed", 8),
    ("GET", "https://wiki.test/", {}, "no_rule"),
    ("GET", "https://api.test/repos", {"secrets": ("github",)}, "allowed", 0),
    ("GET", "https://api.test/repos", {"secrets": ("github", "aws")}, "secret"),
    ("GET", "https://api.test/repos", {"foreign": True}, "credentials"),
    ("GET", "https://own.test/", {"foreign": True}, "allowed", 4),
    ("", "tcp://db.test:5432", {}, "allowed", 5),
    ("", "tls://a.pinned.test", {}, "allowed", 6),
    ("", "tcp://a.pinned.test", {}, "no_rule"),
    ("GET", "http://a.pinned.test/", {}, "no_rule"),
    ("", "tls://wiki.test:8443", {}, "no_rule"),
    ("", "tls://admin.pinned.test", {}, "deny_rule", 4),
    ("GET", "https://admin.pinned.test/", {}, "allowed", 6),
    ("POST", "https://git.test/", fetch("acme/app"), "allowed", 2),
    ("DELETE", "https://git.test/", fetch("acme/app"), "no_rule"),
    ("POST", "https://git.test/", fetch("acme/app/x"), "no_rule"),
    ("POST", "https://git.test/", fetch("acme/VAULT"), "deny_rule", 2),
    ("GET", "https://git.test/acme/app", {}, "no_rule"),
    ("GET", "https://git.test/", {"git": Git("acme/app", "other", "GET")}, "no_rule"),
    ("POST", "https://git.test/", push("acme/app", "agent/a", "agent/b/c"), "allowed", 2),
    ("POST", "https://git.test/", push("acme/app", "agent/a", "main"), "some_readings"),
    ("POST", "https://git.test/", push("acme/app", "agent/a", "agent/Release"), "deny_rule", 3),
    ("POST", "https://git.test/", push("acme/app"), "deny_rule", 3),
    ("POST", "https://git.test/", push("acme/web"), "no_rule"),
    ("GET", "https://git.test/", {"git": Git("other/lib", "push", "GET")}, "no_rule"),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]} {case[1]} {case[3]}")
def test_what_a_link_says(case):
    method, url, more, why, *rules = case
    decision = ask(judge_of(LEAD), method, url, **more)
    assert decision.verdicts == (Verdict(why, tuple(rules)),)
    assert decision.allow is (why == "allowed")


def test_nothing_granted_is_no():
    for chain in ([], [{}], [{"allow": {"host": "a.test", "methods": []}}], [{"allow": "*"}, {}]):
        assert not ask(judge_of(*chain), "GET", "https://a.test/").allow


def test_a_lone_star_never_carries_a_secret():
    judge = judge_of({"allow": "*", "secrets": "github"})
    assert ask(judge, "GET", "https://a.test/").allow
    assert not ask(judge, "GET", "https://a.test/", secrets=("github",)).allow


def test_addresses_come_only_from_the_rules_that_matched_in_every_link():
    lead = [
        {"host": "a.test", "addresses": "10.0.0.0/8"},
        {"host": "a.test", "methods": "PUT", "addresses": "192.168.0.0/16"},
    ]
    child = {"host": "a.test", "addresses": ["10.20.0.0/16", "192.168.0.0/16"]}
    ranges = ask(judge_of({"allow": lead}, {"allow": child}), "GET", "https://a.test/").ranges
    assert [each for each in ADDRESSES if permitted(each, ranges)] == ["10.20.0.7"]


# Few enough choices that generated rules and requests often meet.
ADDRESSES = ("10.20.0.7", "10.1.1.1", "192.168.0.1")
HOSTS = ("a.x.test", "a.x.test", "*.x.test", "*", "a.x.test:443", "b.test")
PATTERNS = ("/**", "/v1.0/$batch", "/Users(1)/**", "/*/$batch", "/Users(*)/*", "/**/é", "/a/*")
PATHS = ("/", "/v1.0/$batch", "/Users(1)/mail", "/users(1)", "/a/é", "/a/../Users(1)/x", "/a%2Fb")


def any_rule(dice, allow):
    rule = {"host": dice.choice(HOSTS)}
    if allow and rule["host"] != "*":
        rule["addresses"] = dice.sample(("10.0.0.0/8", "10.20.0.0/16", "192.168.0.0/16"), 2)
    if allow:
        rule["other_credentials"] = dice.random() < 0.5
    return rule | dice.choice(
        [
            {"protocol": dice.choice(("http", "tls"))} if allow else {"methods": "PUT"},
            {"paths": dice.sample(PATTERNS, 2)},
            {"paths": dice.sample(PATTERNS, 2), "methods": dice.sample(("GET", "POST"), 1)},
            {"git": {"repos": "acme/*", "push": dice.choice(([], "refs/heads/agent/**"))}},
        ]
    )


def any_grant(dice):
    return {
        "allow": [any_rule(dice, allow=True) for _ in range(dice.randint(0, 8))],
        "deny": [any_rule(dice, allow=False) for _ in range(dice.randint(0, 1))],
        "secrets": dice.sample(("one", "two"), dice.randint(0, 2)),
    }


def any_question(dice):
    origin = dice.choice(["https://a.x.test"] * 5 + ["http://b.test", "tls://a.x.test"])
    rare = [{"secrets": ("one",)}, {"foreign": True}, fetch("acme/app"), push("acme/app")]
    more = dice.choice([{}] * 5 + [*rare, push("acme/app", "agent/a")])
    return question(dice.choice(("GET", "POST", "POST PUT")), origin + dice.choice(PATHS), **more)


def test_appending_a_link_never_turns_a_deny_into_an_allow():
    dice, outcomes = random.Random(1), set()
    for _ in range(200):
        grants = [any_grant(dice) for _ in range(dice.randint(2, 4))]
        judges = judge_of(*grants[:-1]), judge_of(grants[-1]), judge_of(*grants)
        for _ in range(10):
            asked = any_question(dice)
            before, added, after = (decide(judge, asked) for judge in judges)
            assert after.allow is (before.allow and added.allow), (grants, asked)
            outcomes.add((before.allow, added.allow))
            for address in ADDRESSES if after.allow else ():
                each = (permitted(address, part.ranges) for part in (before, added))
                assert permitted(address, after.ranges) is all(each), (grants, asked)
    assert len(outcomes) == 4


@pytest.mark.slow
def test_the_shipped_wasm_is_built_from_the_rego():
    is_current = WASM.read_bytes() == build(program("opa"))
    assert is_current, "run `make wasm`"


@pytest.mark.slow
def test_wasm_and_opa_itself_agree():
    dice = random.Random(2)
    pairs = [([LEAD], question(method, url, **more)) for method, url, more, *_ in CASES]
    pairs += [([any_grant(dice), any_grant(dice)], any_question(dice)) for _ in range(600)]
    cases = [
        {"data": rego_data(dict(subject_of(*grants).links).values()), "input": rego_input(asked)}
        for grants, asked in pairs
    ]
    query = """[answer | some case in input
        request := case.input; links := case.data.links
        answer := data.exeat.chain.decision with input as request with data.links as links]"""
    answers = opa_eval(query, cases, WASM.parent / "rego/exeat/chain/chain.rego")

    instance = Instance(compile_module(WASM.read_bytes(), None), timeout=10)
    for case, answer in zip(cases, answers, strict=True):
        found = instance.evaluate(
            0, instance.load(case["data"]), json.dumps(case["input"]).encode()
        )
        assert json.loads(found) == [{"result": answer}], case
    assert sum(answer["allow"] for answer in answers) > 50
