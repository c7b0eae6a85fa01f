"""The caches: of decisions, of chains inside the Wasm, and of compiled code."""

import pytest

from policies import builtin, policy
from policies.config import PolicyConfig
from policies.policy import MAX_CACHED_PATH, Policy
from policies.questions import Git
from tests.policies.asking import ask, decide, judge_of, question

OPEN = {"allow": "a.test"}
ASKED = question("GET", "https://a.test/")


def test_a_decision_is_kept_for_its_own_subject_and_question_alone():
    allowed, denied = judge_of(OPEN), judge_of({})  # two agents of one name
    assert allowed.cached(ASKED) is None
    assert decide(allowed, ASKED) is allowed.cached(ASKED)
    assert denied.cached(ASKED) is None
    assert not decide(denied, ASKED).allow
    assert allowed.cached(ASKED).allow
    for change in ({"port": 1}, {"foreign": True}, {"secrets": ("a",)}, {"protocol": "http"}):
        assert allowed.cached(ASKED._replace(**change)) is None


def test_the_cache_is_bounded_in_count_and_in_size(monkeypatch):
    monkeypatch.setattr(policy, "MAX_CACHED", 10)
    judge = judge_of(OPEN)
    small = [question("GET", f"https://a.test/{number}") for number in range(35)]
    large = [
        question("GET", "https://a.test/" + "a" * MAX_CACHED_PATH),
        ASKED._replace(git=Git("acme/app", "push", "POST")),
    ]
    assert all(decide(judge, asked).allow for asked in small + large)
    assert 0 < sum(judge.cached(asked) is not None for asked in small) <= 10
    assert not any(map(judge.cached, large))


def test_each_judge_keeps_its_chain_when_the_evaluator_starts_afresh(monkeypatch):
    first = judge_of({"allow": "first.test"})
    assert ask(first, "GET", "https://first.test/").allow
    monkeypatch.setattr(builtin, "MAX_LOADED", 0)
    second = judge_of({"allow": "second.test"})
    for _ in range(2):
        assert ask(second, "GET", "https://second.test/" + "a" * 16000).allow
        assert not ask(first, "GET", "https://second.test/").allow
        assert ask(first, "GET", "https://first.test/").allow


@pytest.mark.slow
def test_damaged_compiled_code_is_compiled_again(tmp_path):
    revision = Policy.load(PolicyConfig(), tmp_path).revision
    (kept,) = tmp_path.iterdir()
    kept.write_bytes(b"damaged")
    again = Policy.load(PolicyConfig(), tmp_path)
    assert again.revision == revision
    assert decide(again.judge(judge_of(OPEN).subject), ASKED).allow
    assert kept.read_bytes() != b"damaged"
