import pytest

from broker.config import MAX_GENERATIONS
from broker.minting import mint
from policies.errors import ExeatError
from tests.support.brokers import agents

TREE = agents(
    lead={"allow": "a.test", "secrets": ["x", "y"], "ttl": "2h", "task_budget": {"bytes": 100}},
    reviewer={"parent": "lead", "allow": "inherit", "secrets": ["y", "z"]},
    greedy={"parent": "lead", "ttl": "9h"},
    alone={},
)


def test_a_child_has_what_every_link_grants(home):
    chain = mint(home, "acme", TREE, "reviewer", now=1000)
    assert (chain.issuer, chain.project, chain.path) == ("local", "acme", "lead/reviewer")
    assert (chain.name, chain.task, chain.trust) == ("reviewer", None, "verified")
    assert chain.secrets == {"y"}
    assert chain.links[1].grant.allow == TREE["lead"].allow


@pytest.mark.parametrize(("name", "hours"), [("alone", 8), ("reviewer", 2), ("greedy", 2)])
def test_lifetimes(home, name, hours):
    assert mint(home, "acme", TREE, name, now=1000).expires_at == 1000 + hours * 3600


@pytest.mark.parametrize("task", ["PROJ-123", "42", "v1.2_fix", "alone"])
def test_a_task_is_a_child_with_the_agents_rights_and_a_total_budget(home, task):
    chain = mint(home, "acme", TREE, "lead", task)
    assert (chain.path, chain.task, chain.secrets) == (f"lead/{task}", task, {"x", "y"})
    grant = chain.links[1].grant
    assert (grant.allow, grant.budget.bytes, grant.budget.per) == (TREE["lead"].allow, 100, "total")


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ("reviewer", "share an account"),
        ("#42", "as in 42"),
        ("acme/app#7", "as in acme-app-7"),
        ("", "not a task id"),
        ("42\n", "not a task id"),
    ],
)
def test_task_ids_that_are_refused(home, task, words):
    with pytest.raises(ExeatError, match=words):
        mint(home, "acme", TREE, "lead", task)


def test_the_deepest_agent_can_still_have_a_task(home):
    tree = {"g1": {}} | {f"g{n + 1}": {"parent": f"g{n}"} for n in range(1, MAX_GENERATIONS)}
    assert mint(home, "acme", agents(**tree), f"g{MAX_GENERATIONS}", "42").task == "42"


def test_a_folder_whose_name_is_not_text_cannot_name_a_project(home):
    with pytest.raises(ExeatError, match="set project"):
        mint(home, "caf\udce9", TREE, "lead")


def test_an_unknown_agent(home):
    with pytest.raises(ExeatError, match="did you mean reviewer"):
        mint(home, "acme", TREE, "reveiwer")


def test_the_key_is_private_and_a_damaged_one_is_not_replaced(home):
    home.mkdir(mode=0o755)
    mint(home, "acme", TREE, "lead")
    key = home / "keys" / "issuer.pem"
    assert (home.stat().st_mode & 0o777, key.stat().st_mode & 0o777) == (0o700, 0o600)
    key.write_text("oops")
    with pytest.raises(ExeatError, match="not an Ed25519 private key"):
        mint(home, "acme", TREE, "lead")
