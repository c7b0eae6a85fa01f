"""The commands against a broker: the same words as on one machine, and only for one's own teams."""

import json
import re
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from broker.approvals import Case
from broker.chains import link_id
from broker.interface import Context, Petition
from broker.minting import mint
from exeat import check, load_config
from exeat.trust import sandbox_may_write
from policies.errors import ExeatError
from tests.support.fleet import TWO_TEAMS, InProcess
from tests.support.oidc import Provider
from tests.support.serve import Project
from tests.support.stores import StoreServers

DELEGATE = "delegate --agent web --name ci --holder ci.key.pub --allow shop.test --out ci.chain"
HOLDER = "--chain ci.chain --key ci.key"
STORY = [
    (0, "budget"),
    (0, "budget grant --agent tests --bytes 9MB --reason large"),
    (2, "budget grant --agent tets --bytes 1MB"),
    (0, "budget --format csv"),
    (0, "check --agent web --secret shop POST https://shop.test/cart"),
    (1, "check --agent tests --task T-1 POST https://shop.test/cart"),
    (0, f"{DELEGATE} --ttl 1h"),
    (2, f"{DELEGATE} --allow lake.test"),
    (0, f"check {HOLDER} --task T-2 GET https://shop.test/"),
    (2, "check --chain ci.chain GET https://shop.test/"),
    (
        0,
        f"delegate {HOLDER} --task T-2 --name lint --holder ci.key.pub --allow inherit --out l",
    ),
    (2, f"delegate {HOLDER} --name lint --holder ci.key.pub --allow shop.test --secret shop"),
    (0, "chain show --chain l"),
    (0, "revoke --agent lint"),
    (0, "revoke --chain ci.chain"),
    (1, f"check {HOLDER} GET https://shop.test/"),
    (0, "revoke --agent web"),
    (0, "revoke --agent web"),
    (2, DELEGATE),
    (2, "revoke --agent tests --undo"),
    (0, "chain show"),
    (0, "revoke list --format jsonl"),
    (0, "revoke --agent web --undo"),
    (0, "approvals"),
    (2, "approvals approve 3f9c1a7be204"),
    (1, "secrets check"),
]
_BY_CHANCE = (
    r'\b[0-9a-f]{12,64}\b|ed25519:\S+|\d{4}-\d\d-\d\d[T ][\d:]+|"by":"[^"]*"|, in \w+|ttl .*'
)


@pytest.fixture(params=["embedded", pytest.param("fleet", marks=pytest.mark.slow)])
def either(request, tmp_path):
    with ExitStack() as stack:
        real = request.param == "fleet"
        stores = {"stores": stack.enter_context(StoreServers()).section} if real else {}
        yield stack.enter_context(InProcess(tmp_path / "fleet", TWO_TEAMS | stores))


def test_a_broker_says_what_one_machine_says(either, exeat, tmp_path, monkeypatch):
    def told(*options, env=None):
        for code, words in STORY:
            ran = exeat(words, *options, env=env)
            assert ran.code == code, (words, ran)
            yield words, re.sub(_BY_CHANCE, "…", ran.out + ran.err)

    monkeypatch.setenv("SHOP_KEY", "a-real-key-of-the-shop")
    exeat("key new ci.key")
    here = list(told("-c", Project(tmp_path / "alone", TWO_TEAMS).file))
    assert list(told(env=either.environ())) == here
    assert "a-real-key" not in str(here)
    own = {"EXEAT_HOME": either.project.home}
    assert exeat("budget -c", either.project.file, env=own) == exeat("budget", env=either.environ())
    assert exeat("audit verify", env=either.environ()).code == 0


def test_a_team_sees_and_changes_only_its_own(fleet, exeat, acts):
    exeat("key new ci.key")
    assert exeat(DELEGATE, env=fleet.environ()).code == 0
    assert exeat("revoke --agent tests", env=fleet.environ()).code == 0
    [*_, link] = exeat("chain show --chain ci.chain --format jsonl", env=fleet.environ()).rows
    data = fleet.environ(fleet.token("admin", teams=["data"], name="lake-lead"))
    for words in ("budget", "budget --all-projects", "chain show", "secrets check"):
        shown = exeat(words, env=data).out
        assert ("lake" in shown or "data" in shown) and not re.search("web|shop", shown), words
    assert exeat("revoke list --format jsonl", env=data).rows == []
    for words in (
        "budget grant --agent web --bytes 1MB",
        "revoke --agent web",
        "revoke --agent web/new --unseen",
        "revoke --agent data --project other --unseen",
        "revoke --agent tests --undo",
        "revoke --chain ci.chain",
        f"revoke --link {link['link']} --unseen",
        "check --agent web GET https://shop.test/",
        "chain show --agent web",
        "chain show --chain ci.chain",
        DELEGATE,
        f"delegate {HOLDER} --name x --holder ci.key.pub --allow inherit",
        "secrets check shop",
        "secrets check --agent web",
    ):
        assert exeat(words, env=data).code == 2, words
    links = json.loads(Path("ci.chain").read_text())["links"]
    order = {"acting": {"links": links}, "name": "x", "holder": link["holder"], "grant": {}}
    for path, body in (("draft", order), ("signed", links)):
        assert fleet.ask("POST", f"/v1/delegations/{path}", data["EXEAT_TOKEN"], body).status == 403
    assert [len(acts(fleet, kind)) for kind in ("revoke", "delegate", "budget_grant")] == [1, 1, 0]

    web = fleet.environ(fleet.token("launcher", teams=["web"], name="web-ci"))
    assert "of web/ci" in exeat("revoke --link", link["link"][:10], env=web).out
    assert acts(fleet, "revoke")[-1]["by"] == "token:web-ci"


def test_a_role_in_one_team_is_not_that_role_in_another(tmp_path):
    with Provider() as provider:
        roles = [
            {"role": "launcher", "teams": "web", "users": "u-1"},
            {"role": "auditor", "teams": "data", "users": "u-1"},
        ]
        config = TWO_TEAMS | {"roles": roles, "service": {"oidc": provider.config}}
        with InProcess(tmp_path, config) as fleet:
            revoked = [
                fleet.ask("POST", "/v1/revocations", provider.token(), {"agent": agent}).status
                for agent in ("web", "data")
            ]
            assert revoked == [200, 404]
            assert len(fleet.ask("GET", "/v1/accounts", provider.token()).json) == 3


def test_a_record_that_claims_another_teams_link_does_not_make_it_revocable(fleet, exeat):
    exeat("key new ci.key")
    exeat(DELEGATE, env=fleet.environ())
    links = json.loads(Path("ci.chain").read_text())["links"]
    claim = {"issuer": "local", "project": "test", "agent": "data/ci", "links": links}
    fleet.service.archive.record("delegate", claim)
    data = fleet.token("launcher", teams=["data"])
    assert fleet.ask("POST", "/v1/revocations", data, {"link": link_id(links[-1])}).status == 404


def test_approvers_answer_their_own_teams_requests(fleet, exeat, acts):
    config, stores = fleet.service.config, fleet.service.stores
    context = Context(mint(fleet.service.home, "test", config.agents, "web"), "box", "ops", "r", "")
    about = "POST", "https://shop.test/pay?to=HUSH", ("shop",), ("a rule",), b"\xffHUSH", True
    writer = stores.writers.register("host").id
    for name in "ab":
        petition = Petition(context, "pay", *about, likeness=name)
        stores.approvals.file(Case.of(petition, name * 12, writer, time.time(), 600), 10)

    data = fleet.environ(fleet.token("approver", teams=["data"]))
    assert exeat("approvals --format jsonl", env=data).rows == []
    for verb in ("show", "approve", "deny"):
        assert "is waiting" in exeat("approvals", verb, "a" * 12, env=data).err
    listed = fleet.ask("GET", "/v1/approvals", fleet.token("auditor"))
    assert len(listed.json) == 2 and "HUSH" not in listed.text

    web = fleet.environ(fleet.token("approver", teams=["web"], name="on-call"))
    shown = exeat("approvals show", "a" * 12, env=web).out
    assert "pay?to=HUSH" in shown and r"| \xffHUSH" in shown
    assert "Approved for 10m" in exeat("approvals approve --for 10m", "a" * 12, env=web).out
    assert "Denied" in exeat("approvals deny --reason no", "b" * 12, env=web).out
    assert [acts(fleet, kind)[0]["by"] for kind in ("approve", "deny")] == ["token:on-call"] * 2


def test_the_issuers_key_is_the_brokers_and_stays_there(fleet, exeat, tmp_path):
    shown = exeat("key show --issuer", env=fleet.environ(""))
    assert shown == exeat("key show", fleet.keys / "issuer.pem")
    assert not (tmp_path / "own-state/keys/issuer.pem").exists()


def test_a_configuration_names_its_broker_and_keeps_its_token_for_it(fleet, exeat, tmp_path):
    file = fleet.joined(tmp_path / "host", fleet.token("auditor", teams=["data"])).file
    assert [row["agent"] for row in exeat("budget --format jsonl -c", file).rows] == ["data"]
    other = "--broker", fleet.url.replace("127.0.0.1", "localhost"), "--broker-ca", fleet.ca.file
    assert "no credential came" in exeat("budget -c", file, *other).err
    assert "--broker-ca" in exeat("budget --broker", fleet.url).err


def test_no_token_goes_to_a_broker_that_a_sandbox_named(fleet, exeat, tmp_path):
    with sandbox_may_write([tmp_path / "host"], tmp_path / "own-state"):
        file = fleet.joined(tmp_path / "host", fleet.admin).file
    assert "while a sandbox could write" in exeat("budget -c", file).err
    with pytest.raises(ExeatError, match="while a sandbox could write"):
        check(load_config(file), "web", "GET", "https://shop.test/")
    metrics = fleet.ask("GET", "/metrics").text
    assert "requests_total" not in metrics


@pytest.mark.slow
def test_doctor_says_what_a_joined_machine_may_run_as(fleet, exeat, tmp_path, monkeypatch):
    monkeypatch.setattr("exeat.cli.doctor.runtime_names", list)
    good = exeat("doctor -c", fleet.joined(tmp_path / "a", fleet.enrolment("web-1")).file)
    assert good.code == 0 and "token:web-1 may run as web" in good.out
    idle = exeat("doctor -c", fleet.joined(tmp_path / "b", fleet.enrolment("unlisted")).file)
    assert idle.code == 1 and "may run as no agent" in idle.out
