import re

import pytest
from pydantic import ValidationError

from policies.grants import MAX_RULES, Grant


def test_a_loose_grant_means_the_same_as_a_clean_one():
    loose = {
        "allow": [
            "A.test.",
            {"host": "b.test", "methods": " get", "paths": "/my files/%61", "protocol": "HTTP"},
            {"host": "c.test", "git": {"repos": "/acme/app.git/"}, "addresses": "10.0.0.7"},
        ],
        "deny": None,
        "secrets": "github",
        "budget": {"bytes": "50 mb", "per": "Day"},
    }
    assert Grant.model_validate(loose).to_claims() == {
        "allow": [
            {"host": "a.test"},
            {"host": "b.test", "methods": ["GET"], "paths": ["/my%20files/a"]},
            {"host": "c.test", "git": {"repos": ["acme/app"]}, "addresses": ["10.0.0.7/32"]},
        ],
        "secrets": ["github"],
        "budget": {"bytes": 50_000_000},
    }


@pytest.mark.parametrize("key", ["methods", "paths"])
@pytest.mark.parametrize("empty", [None, []])
def test_an_empty_list_grants_nothing_even_after_signing(key, empty):
    grant = Grant.model_validate({"allow": {"host": "a.test", key: empty}, "budget": {"bytes": 0}})
    assert getattr(grant.allow[0], key) == ()
    assert Grant.model_validate(grant.to_claims()) == grant


@pytest.mark.parametrize(
    ("kind", "rule", "why"),
    [
        ("allow", {"path": "/a"}, "Extra inputs"),
        ("allow", {"methods": "GET, POST"}, "write a list"),
        ("allow", {"methods": "*"}, "or omit it"),
        ("allow", {"paths": "a"}, "must start with /"),
        ("allow", {"paths": "/a?b=c"}, "do not match a query"),
        ("allow", {"paths": "/%2a"}, "escaped *"),
        ("allow", {"git": None}, "git is empty"),
        ("allow", {"git": {"repos": "git@a.test:acme/app"}}, "not a URL"),
        ("allow", {"git": {"repos": "a", "push": "main"}}, "refs/heads/main"),
        ("allow", {"git": {"repos": "a"}, "methods": "GET"}, "second rule"),
        ("allow", {"addresses": "10.0.0.1/8"}, "host bits"),
        ("allow", {"addresses": "::ffff:10.0.0.0/104"}, "as an IPv4 range"),
        ("allow", {"host": "*", "addresses": "10.0.0.0/8"}, "public hosts only"),
        ("allow", {"protocol": "tcp"}, "needs a port"),
        ("allow", {"protocol": "tls", "paths": "/a"}, "hides methods"),
        ("deny", {"paths": []}, "denies nothing"),
        ("deny", {"methods": None}, "denies nothing"),
        ("deny", {"git": {"repos": []}}, "denies nothing"),
        ("deny", {"addresses": "10.0.0.0/8"}, "Extra inputs"),
    ],
)
def test_a_rule_that_would_not_do_what_it_seems_to_is_an_error(kind, rule, why):
    with pytest.raises(ValidationError, match=re.escape(why)):
        Grant.model_validate({kind: {"host": "a.test", **rule}})


@pytest.mark.parametrize(
    ("grant", "why"),
    [
        ({"denny": []}, "Extra inputs"),
        ({"budget": {"per": "day"}}, "needs a cap"),
        ({"secrets": "../x"}, "should match"),
        ({"allow": ["a.test"] * (MAX_RULES + 1)}, "at most 1000"),
    ],
)
def test_a_bad_grant_says_why(grant, why):
    with pytest.raises(ValidationError, match=why):
        Grant.model_validate(grant)
