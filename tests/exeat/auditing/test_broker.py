"""The same commands at a broker, to which real sidecars have shipped their journals."""

from contextlib import ExitStack

import pytest

import exeat
from exeat.service.routes import audit
from exeat.service.routing import Route, declared
from tests.support.fleet import Fleet
from tests.support.programs import wait_until
from tests.support.stores import StoreServers

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["embedded", "fleet"])
def fleet(request, world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    config = world.config | {
        "teams": {"web": {"agents": ["lead"]}, "data": {"agents": ["data"]}},
        "identities": [{"tokens": ["edge"], "agents": "*"}],
    }
    with ExitStack() as stack:
        if request.param == "fleet":
            config["stores"] = stack.enter_context(StoreServers()).section
        fleet = stack.enter_context(Fleet(folder, config, world.env))
        machine = fleet.joined(folder / "machine", fleet.enrolment("edge"))
        for name in ("reviewer", "data"):
            with world.agent(machine, name) as client:
                assert client.get(f"{world.api}/{name}", headers=client.signed).is_success
                assert client.get(f"{world.files}/{name}", headers=client.signed).status_code == 403
        fleet.machine = machine
        yield fleet


@pytest.fixture
def sign_in(fleet, monkeypatch, ask):
    def as_auditor_of(team):
        for name, value in fleet.environ(fleet.token("auditor", teams=[team])).items():
            monkeypatch.setenv(name, value)

    return as_auditor_of


def test_an_auditor_of_every_team_sees_all(ask, sign_in, monkeypatch):
    sign_in("*")
    monkeypatch.setattr("exeat.auditing.remote.MAX_PAGE", 3)
    rows = ask.rows("--since 1h --until now")
    assert [row["path"] for row in rows] == ["/reviewer"] * 2 + ["/data"] * 2
    assert list(exeat.audit_rows(agent="data")) == rows[2:]
    assert ask.rows("--agent lead --no-descendants") == ask.rows("--project other") == []
    assert ask.rows("--secret github --decision allow -n 1") == [rows[2]]
    [whole] = ask.rows("show", rows[0]["decision_id"])
    assert [link["place"] for link in whole["links"]] == ["allow[0]"] * 2
    assert whole["sidecar"]
    assert "4 requests" in ask("reindex").out
    assert len(ask.rows("--acts reindex")) == 1
    accounts = {row["agent"] for row in ask.rows("reconcile") if row["ledger"] == row["logged"] > 0}
    assert accounts == {"lead", "lead/reviewer", "data"}


def test_a_teams_auditor_sees_nothing_of_another(ask, sign_in, fleet):
    sign_in("*")
    theirs = ask.rows("--agent data")[0]["decision_id"]
    sign_in("web")
    for words in (
        *([""], ["--all-projects"], ["--project test"], ["--group-by agent"], ["findings"]),
        ["sql", "SELECT agent FROM requests UNION SELECT agent FROM secret_uses"],
    ):
        assert {row["agent"] for row in ask.rows(*words)} == {"lead/reviewer"}
    assert {row["agent"] for row in ask.rows("reconcile")} == {"lead", "lead/reviewer"}
    assert {row["agent"] for row in ask.rows("--acts")} <= {"lead", "lead/reviewer"}
    assert ask.rows("--agent data") == []
    assert "no decision" in ask("show", theirs, exits=2).err
    assert "no such table" in ask("sql", "SELECT * FROM papers", exits=2).err
    assert "every team" in ask("reindex", exits=2).err
    token = fleet.token("auditor", teams=["web"])
    for path in ("requests/new", "acts/new"):
        rows = fleet.ask("GET", f"/v1/audit/{path}", token).json["rows"]
        assert {row["agent"] for row in rows} <= {"lead/reviewer"}


def test_the_brokers_own_file_leads_to_its_stores(ask, fleet, monkeypatch):
    monkeypatch.setenv("EXEAT_HOME", str(fleet.project.home))
    assert ask.rows("--project test --path /reviewer -c", fleet.project.file)
    assert ask.rows("reconcile -c", fleet.project.file)


def test_python_checks_at_the_broker(world, fleet, monkeypatch):
    monkeypatch.setenv("EXEAT_TOKEN", fleet.token("auditor"))
    config = exeat.load_config(fleet.machine.file)
    assert exeat.check(config, "reviewer", "GET", world.api)
    assert exeat.check(config, "reviewer", "GET", "https://paste.test").code == "not_allowed"


def test_only_auditors_may_ask(fleet):
    for route in declared(Route, [audit]):
        tokens = (None, fleet.token("approver"), fleet.enrolment("edge"))
        path = route.path.replace("{id}", "x-1")
        assert [fleet.ask(route.method, path, each).status for each in tokens] == [401, 403, 403]
    for query in ("limit=0", "since=soon", "cursor=x", "hosts=a.test", "host=a/b"):
        assert fleet.ask("GET", f"/v1/audit/requests?{query}", fleet.token("auditor")).status == 400


def test_the_ledger_agrees_while_a_sidecar_runs_and_once_it_is_killed(world, fleet, ask, sign_in):
    sign_in("data")
    with world.agent(fleet.machine, "data") as client:
        assert client.get(f"{world.api}/killed").is_success
        wait_until(lambda: ask.rows("--path /killed"), "the request to be shipped")
        client.sidecar.kill()
    assert {(row["agrees"], row["margin"]) for row in ask.rows("reconcile")} == {(True, 0)}
