"""How rules on intent are written, and what a child's claim beyond its parent's."""

import pytest
from pydantic import ValidationError

from policies.grants import Grant
from policies.narrowing import excess


def grant(**rule):
    where = {} if "git" in rule or not rule else {"paths": "/api"}
    return Grant(allow=[{"host": "a.test", **where, **rule}])


def push(refs, **more):
    return grant(git={"repos": "acme/app", "push": refs, **more})


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [
        (grant(), grant(graphql={"operations": "query"})),
        (
            grant(graphql={"operations": ["query", "mutation"]}),
            grant(graphql={"operations": "query"}),
        ),
        (
            grant(graphql={"operations": "mutation"}),
            grant(graphql={"operations": "mutation", "fields": "addComment"}),
        ),
        (grant(mcp={"tools": "read_*"}), grant(mcp={"tools": "read_file"})),
        (grant(mcp={"tools": "a", "methods": "resources/*"}), grant(mcp={"tools": "a"})),
        (grant(jsonrpc={"methods": "eth_*"}), grant(jsonrpc={"methods": "eth_call"})),
        (push("refs/tags/**"), push("refs/tags/**", actions="create")),
        (push("refs/heads/**"), push("refs/heads/agent/**")),
    ],
)
def test_only_the_wider_claims_too_much(wide, narrow):
    assert excess(narrow, wide) == []
    [claim] = excess(wide, narrow)
    assert "a.test" in claim


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        ({"graphql": {"operations": "query"}}, "say where the service is"),
        ({"paths": "/", "graphql": {"operations": "read"}}, "'query', 'mutation' or"),
        ({"paths": "/", "mcp": None}, "mcp is empty"),
        ({"paths": "/", "mcp": {"tools": "a, b"}}, "is not one name"),
        ({"paths": "/", "mcp": {}, "jsonrpc": {"methods": "a"}}, "a rule of their own"),
        ({"git": {"repos": "acme/app", "push": "main"}}, "like refs/heads/main"),
        ({"git": {"repos": "https://a.test/acme/app"}}, "and not a URL"),
    ],
)
def test_a_mistake_is_named(rule, said):
    with pytest.raises(ValidationError, match=said):
        Grant(allow=[{"host": "a.test", **rule}])
