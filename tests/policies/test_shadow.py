"""A shadow policy is recorded, and never obeyed."""

import pytest

from policies import shadow
from policies.config import PolicyConfig
from policies.policy import Policy
from tests.policies.asking import question, subject_of
from tests.policies.opa import Tools

pytestmark = pytest.mark.slow

ENFORCED = 'package exeat.org\ndeny contains "old" if input.request.path == "/old"'
CANDIDATE = """package exeat.org
deny contains "new" if input.request.path == "/new"
deny contains "mutation" if input.request.graphql[_].operation == "mutation"
ask contains "sure?" if input.request.method == "DELETE"
deny contains sprintf("%#v", [input.request.host]) if input.request.path == "/broken"
deny contains "never" if {
    input.request.path == "/endless"
    many := {n | some n in numbers.range(1, 1000)}
    some a in many; some b in many; some c in many; some d in many
    d == input.request.host
}
"""


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy")
    (folder / "enforced.rego").write_text(ENFORCED)

    def load(candidate):
        (folder / "candidate.rego").write_text(candidate)
        config = PolicyConfig(rego=[folder / "enforced.rego"], shadow=[folder / "candidate.rego"])
        policy = Policy.load(config, folder / "cache", Tools())
        return policy, policy.judge(subject_of({"allow": "a.test"}))

    return load


async def test_it_records_what_it_would_have_done(load, monkeypatch):
    monkeypatch.setattr(shadow, "PATIENCE", 20)
    policy, judge = load(CANDIDATE)
    for method, path, allow, said, kept in [
        ("GET", "/", True, "allow", True),
        ("GET", "/old", False, "allow", True),
        ("DELETE", "/", True, "ask", True),
        ("POST", "/graphql", True, "unknown", True),
        ("GET", "/broken", True, "error", False),
        ("GET", "/new", True, "deny", True),
    ]:
        asked = question(method, f"https://a.test{path}")
        decision = await judge.decide(asked)
        assert (decision.allow, decision.asks, decision.unread) == (allow, (), ()), path
        assert decision.detail["shadow"]["decision"] == said
        assert (judge.cached(asked) is decision) == kept
    assert decision.detail["shadow"]["reasons"] == ["new"]
    assert decision.detail["shadow"]["revision"] != policy.revision
    assert "shadow" not in (await judge.decide(question("GET", "https://b.test/"))).detail


async def test_a_slow_one_is_left_behind_and_given_no_more_work(load, monkeypatch):
    _, judge = load(CANDIDATE)
    for path in ("/endless", "/new"):
        asked = question("GET", f"https://a.test{path}")
        decision = await judge.decide(asked)
        assert decision.allow
        assert decision.detail["shadow"]["reasons"] == ["it did not answer in time"]
        assert judge.cached(asked) is None
        monkeypatch.setattr(shadow, "PATIENCE", 20)  # the second would get an answer, if it waited


async def test_one_that_does_not_load_is_only_a_warning(load):
    policy, judge = load("package exeat.org\ndeny contains if {")
    assert "the shadow policy is not running: the Rego does not compile" in policy.warnings[0]
    assert (await judge.decide(question("GET", "https://a.test/"))).allow
    assert not (await judge.decide(question("GET", "https://a.test/old"))).allow
