import pytest

from policies.grants import Grant
from policies.narrowing import excess

LEAD = Grant.model_validate(
    {
        "allow": [
            {"host": "api.github.com", "methods": ["GET"], "paths": ["/repos/acme/**"]},
            {"host": "api.github.com", "methods": ["POST"], "paths": ["/repos/acme/app/pulls"]},
            {"host": "github.com", "git": {"repos": ["acme/app"], "push": ["refs/heads/agent/**"]}},
            {"host": "wiki.internal:8443", "addresses": ["10.20.0.0/16"]},
            {"host": "db.test:5432", "protocol": "tcp"},
            "*.cdn.test",
            "secure.test:443",
        ],
        "secrets": ["github"],
        "budget": {"bytes": "500MB"},
    }
)


def claims(**child):
    return excess(Grant.model_validate(child), LEAD)


def test_a_grant_does_not_exceed_itself():
    assert excess(LEAD, LEAD) == []


@pytest.mark.parametrize(
    "rule",
    [
        {"host": "api.github.com", "methods": ["GET"], "paths": ["/repos/acme/**"]},
        {"host": "api.github.com", "methods": ["GET", "POST"], "paths": "/repos/acme/app/pulls"},
        {"host": "github.com", "git": {"repos": ["acme/app"]}},
        {"host": "github.com", "git": {"repos": "acme/app", "push": "refs/heads/agent/x"}},
        {"host": "eu.cdn.test", "git": {"repos": "any/thing", "push": "refs/**"}},
        {"host": "wiki.internal:8443", "addresses": "10.20.3.0/24"},
        {"host": "db.test:5432", "protocol": "tcp"},
        "*.eu.cdn.test",
        "secure.test",
    ],
)
def test_a_narrower_rule_is_no_excess(rule):
    assert claims(allow=[rule], secrets="github", budget={"bytes": "50MB"}) == []


@pytest.mark.parametrize(
    ("rule", "claim"),
    [
        ("cdn.test", "the host cdn.test"),
        ("*", "any public host"),
        ("*.github.com", "the host *.github.com"),
        ("a.cdn.test:8080", "port 8080 of a.cdn.test"),
        ("api.github.com", "any method to any path on api.github.com"),
        ({"host": "github.com", "methods": "GET"}, "GET to any path on github.com"),
        (
            {"host": "api.github.com", "methods": ["GET", "PUT"], "paths": "/repos/acme/x"},
            "PUT to /repos/acme/x on api.github.com",
        ),
        (
            {"host": "api.github.com", "methods": "GET", "paths": "/repos/**"},
            "GET to /repos/** on api.github.com",
        ),
        (
            {"host": "github.com", "git": {"repos": "acme/*"}},
            "the git repository acme/* on github.com",
        ),
        (
            {"host": "github.com", "git": {"repos": "acme/app", "push": "refs/heads/main"}},
            "a push to refs/heads/main of acme/app on github.com",
        ),
        (
            {"host": "wiki.internal:8443", "addresses": "10.0.0.0/8"},
            "the addresses 10.0.0.0/8 for wiki.internal:8443",
        ),
        (
            {"host": "wiki.internal:8443", "addresses": "fd00::/8"},
            "the addresses fd00::/8 for wiki.internal:8443",
        ),
        ({"host": "a.cdn.test", "protocol": "tls"}, "a tls tunnel to a.cdn.test"),
        ({"host": "a.cdn.test", "other_credentials": True}, "other credentials on a.cdn.test"),
    ],
)
def test_a_wider_rule_is_named(rule, claim):
    assert claims(allow=[rule]) == [claim]


def test_secrets_and_budgets():
    assert claims(secrets=["github", "aws"]) == ["the secret aws"]
    assert claims(budget={"bytes": "1GB"}) == ["a budget of 1 GB per day"]
    assert claims(budget={"bytes": "1GB", "per": "hour"}) == ["a budget of 1 GB per hour"]
    assert claims(budget={"bytes": "1GB", "per": "month"}) == []
