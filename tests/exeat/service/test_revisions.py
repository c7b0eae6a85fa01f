import httpx
import pytest

from exeat.service.revisions import in_force
from policies.config import PolicyConfig
from policies.errors import ExeatError, Refusal
from policies.grants import Grant
from policies.published import Layer, Rules, policy_of
from policies.questions import Question, Subject
from tests.support.fleet import TWO_TEAMS
from tests.support.programs import PATH, program, wait_until
from tests.support.upstream import Upstream

pytestmark = pytest.mark.slow


@pytest.fixture
def rego(tmp_path, monkeypatch):
    program("opa")
    monkeypatch.setenv("PATH", PATH)

    def write(name, rule=None):
        rule = rule or f'deny contains "{name}" if input.request.path == "/{name}"'
        (path := tmp_path / f"{name}.rego").write_text(f"package exeat.org\n{rule}\n")
        return path

    return write


def denied(fleet, agent, *names):
    def ask(name):
        url = f"https://{'lake' if agent == 'data' else 'shop'}.test/{name}"
        inquiry = {"acting": {"agent": agent}, "method": "GET", "url": url}
        return fleet.ask("POST", "/v1/check", fleet.admin, inquiry).json["decision"]

    return [name for name in names if ask(name) == "deny"]


def test_each_layer_narrows_and_a_team_reaches_only_its_own(fleet, exeat, rego, acts):
    fleet.reload(TWO_TEAMS | {"policy": {"rego": [rego("own")]}})
    web = fleet.environ(fleet.token("author", teams=["web"], name="writer"))
    assert "say whom it is for" in exeat("policy push", rego("all"), env=fleet.environ()).err
    assert exeat("policy push --team *", rego("all"), env=fleet.environ()).code == 0
    pushed = exeat("policy push --message first", rego("mine"), env=web)
    assert pushed.out.startswith("Revision 2 is in force for the team web")
    assert denied(fleet, "tests", "own", "all", "mine", "free") == ["own", "all", "mine"]
    assert denied(fleet, "data", "own", "all", "mine", "free") == ["own", "all"]

    assert exeat("policy push --team data", rego("theirs"), env=fleet.environ()).code == 0
    for words in (
        "policy push mine.rego --team data",
        "policy push mine.rego --team *",
        "policy push --withdraw --team *",
        "policy push --withdraw --team data",
        "policy rollback 1",
        "policy rollback 3",
    ):
        assert exeat(words, env=web).code == 2, words
    rules = in_force(fleet.service)
    assert [layer.number for layer in rules.within({("local", "web/tests")}).layers] == [1, 2]
    assert Rules.model_validate_json(rules.model_dump_json()) == rules

    exeat("policy push --withdraw", env=web)
    assert denied(fleet, "web", "all", "mine") == ["all"]
    assert "as in revision 2" in exeat("policy rollback 2", env=web).out
    assert denied(fleet, "web", "mine") == ["mine"]
    rows = exeat("policy revisions --format jsonl", env=web).rows
    assert {row["number"]: row["in_force"] for row in rows} == {
        1: True,
        2: False,
        4: False,
        5: True,
    }
    act = acts(fleet, "policy_push")[1]
    assert (act["by"], act["team"], act["message"]) == ("token:writer", "web", "first")


def test_what_cannot_be_loaded_changes_nothing(fleet, exeat, rego):
    before, author = in_force(fleet.service), fleet.token("author", teams=["web"])
    assert fleet.ask("POST", "/v1/policy/revisions", author, b"not a bundle").status == 400
    assert fleet.ask("POST", "/v1/policy/revisions", author, b"").status == 400
    said = exeat("policy push", rego("odd", "allow := true"), env=fleet.environ(author)).err
    assert "no deny or ask" in said
    with pytest.raises(ExeatError, match="does not compile"):
        fleet.reload(
            TWO_TEAMS
            | {"agents": {}, "teams": {}, "identities": [], "policy": {"rego": [rego("bad", "{")]}}
        )
    assert in_force(fleet.service) is before
    assert fleet.service.config.agents


def test_a_push_reaches_the_other_replicas(fleet, exeat, rego):
    with fleet.replica() as other:
        exeat("policy push --team web", rego("mine"), env=fleet.environ())
        wait_until(lambda: in_force(other.service).layers, "the push")
        assert in_force(other.service) == in_force(fleet.service)


def test_a_running_sidecar_enforces_a_push_and_records_its_revision(fleet, exeat, rego, tmp_path):
    with Upstream() as site:
        url = f"http://127.0.0.1:{site.port}"
        rule = {"host": f"127.0.0.1:{site.port}", "addresses": ["127.0.0.1/32"]}
        fleet.reload(TWO_TEAMS | {"agents": {"web": {"allow": [rule]}, "data": {}}})
        with fleet.joined(tmp_path / "host", fleet.enrolment("web-1")).serve("web") as served:
            options = {"proxy": served.env["HTTP_PROXY"], "trust_env": False, "timeout": 30}
            assert httpx.get(f"{url}/mine", **options).status_code == 200
            exeat("policy push --team web", rego("mine"), env=fleet.environ())
            wait_until(lambda: httpx.get(f"{url}/mine", **options).status_code == 403, "the push")
            assert httpx.get(f"{url}/free", **options).status_code == 200
    [row] = exeat("audit --decision deny --format jsonl", env=fleet.environ()).rows
    assert (row["code"], row["policy_revision"][:3]) == ("denied_by_org", "r1@")


async def test_a_layer_that_does_not_load_stops_only_its_own_agents():
    broken = Layer(number=3, roots=(("local", "web"),), archive=b"damaged")
    policy = policy_of(Rules(revision="r3", layers=(broken,)), PolicyConfig(), None)

    def ask(name):
        subject = Subject(((name, Grant(allow=["a.test"])),), issuer="local")
        return policy.judge(subject).decide(Question("https", "a.test", 443, ("GET",), ("/",)))

    assert (await ask("website")).allow
    with pytest.raises(Refusal, match="revision 3"):
        await ask("web")
