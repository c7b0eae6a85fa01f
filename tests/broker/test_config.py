import pytest
from pydantic import ValidationError

from broker.config import MAX_GENERATIONS, AgentError, check_agents
from tests.support.brokers import agents


def test_a_child_that_narrows_gets_no_warning():
    tree = agents(
        lead={"allow": "*.a.test", "secrets": "github", "budget": {"bytes": "500MB"}},
        reviewer={"parent": "lead", "allow": "x.a.test", "budget": {"bytes": "50MB"}, "ttl": "1h"},
        heir={"parent": "reviewer", "allow": "inherit"},
    )
    assert check_agents(tree) == []


def test_each_excess_is_warned_of_once_with_the_ancestor_that_withholds_it():
    tree = agents(
        lead={"allow": "a.test", "budget": {"bytes": "1MB"}},
        middle={"parent": "lead", "allow": "inherit"},
        leaf={"parent": "middle", "allow": "b.test", "budget": {"bytes": "2MB"}, "ttl": "9h"},
    )
    assert [(name, text.partition(" has;")[0]) for name, text in check_agents(tree)] == [
        ("leaf", "leaf claims the host b.test, beyond what middle"),
        ("leaf", "leaf claims a ttl of 9h, beyond what middle"),
        ("leaf", "leaf claims a budget of 2 MB per day, beyond what lead"),
    ]


DEEP = {"g0": {}} | {f"g{n + 1}": {"parent": f"g{n}"} for n in range(MAX_GENERATIONS)}


@pytest.mark.parametrize(
    ("tree", "agent", "words"),
    [
        ({"lead": {}, "x": {"parent": "laed"}}, "x", "did you mean lead"),
        ({"x": {"parent": "x"}}, "x", "x -> x"),
        ({"z": {"parent": "x"}, "x": {"parent": "y"}, "y": {"parent": "x"}}, "x", "x -> y -> x"),
        ({"x": {"allow": "inherit"}}, "x", "no parent"),
        (DEEP, f"g{MAX_GENERATIONS}", "generations deep"),
    ],
)
def test_a_broken_tree_names_the_agent(tree, agent, words):
    with pytest.raises(AgentError, match=words) as caught:
        check_agents(agents(**tree))
    assert caught.value.agent == agent


def test_a_mistake_in_a_rule_is_reported_once_at_its_own_key():
    with pytest.raises(ValidationError) as caught:
        agents(x={"allow": [{"host": "a.test", "method": "GET"}]})
    assert [error["loc"] for error in caught.value.errors()] == [("allow", 0, "method")]


@pytest.mark.parametrize("written", ["inherit", "Inherit", ["inherit"]])
def test_inherit_is_never_taken_for_a_host(written):
    assert agents(x={"allow": written})["x"].allow == "inherit"
