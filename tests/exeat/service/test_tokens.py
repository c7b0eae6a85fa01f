import hashlib
import time

import pytest

from exeat.office import tokens
from exeat.service.credentials import Credentials
from tests.support.fleet import TWO_TEAMS


def status(fleet, token):
    return fleet.ask("GET", "/v1/me", token).status


def new(fleet, maker, **order):
    return fleet.ask("POST", "/v1/tokens", maker, order)


def test_a_tokens_life(fleet, exeat, acts, tmp_path):
    made = exeat("token new ci --role launcher --team web --out ci.token", env=fleet.environ())
    token = (tmp_path / "ci.token").read_text().strip()
    assert (made.out, (tmp_path / "ci.token").stat().st_mode & 0o777) == ("", 0o600)
    assert fleet.ask("GET", "/v1/me", token).json["roles"] == {"launcher": ["web"]}

    [row] = exeat("token list --format jsonl", env=fleet.environ()).rows
    assert (row["name"], row["by"], row["state"]) == ("ci", "token:first-admin", "good")
    listed = fleet.ask("GET", "/v1/tokens", fleet.admin).text
    assert tokens.digest(token) not in listed
    kept = b"".join(p.read_bytes() for p in fleet.project.home.rglob("*") if p.is_file())
    assert token.split("_")[1].encode() not in kept + listed.encode()

    assert exeat("token revoke", token, env=fleet.environ()).out == "Revoked the token ci.\n"
    assert status(fleet, token) == 401
    for kind in ("token_new", "token_revoke"):
        [act] = acts(fleet, kind)
        assert (act["name"], act["by"]) == ("ci", "token:first-admin")


def test_no_token_is_made_that_cannot_be_kept(fleet, exeat, tmp_path):
    (tmp_path / "taken").write_text("precious")
    assert exeat("token new ci --role auditor --out taken", env=fleet.environ()).code == 2
    assert (tmp_path / "taken").read_text() == "precious"
    refused = exeat("token new ci --role auditor --team wbe --out new", env=fleet.environ())
    assert "did you mean web" in refused.err
    assert not (tmp_path / "new").exists()
    assert fleet.ask("GET", "/v1/tokens", fleet.admin).json == []


def test_the_brokers_own_machine_needs_no_token(fleet, exeat):
    own = {"EXEAT_HOME": fleet.project.home}
    token = exeat("token new ops --role admin -c", fleet.project.file, env=own).out.strip()
    assert fleet.ask("GET", "/v1/me", token).json["roles"] == {"admin": ["*"]}


def test_a_first_admin_lasts_as_long_as_its_file(fleet, tmp_path, monkeypatch):
    (file := tmp_path / "admin").write_text("k" * 40 + "\n")
    monkeypatch.setenv("EXEAT_ADMIN_TOKEN_FILE", str(file))
    assert (status(fleet, "k" * 40), status(fleet, "k" * 39)) == (200, 401)
    file.write_text("short")
    assert (status(fleet, "short"), status(fleet, fleet.admin)) == (401, 200)
    file.unlink()
    assert status(fleet, "k" * 40) == 401
    assert fleet.ask("GET", "/v1/me", headers={"Authorization": "Bearer "}).status == 401
    monkeypatch.setenv("EXEAT_ADMIN_TOKEN_SHA256", hashlib.sha256(b"password").hexdigest())
    assert status(fleet, "password") == 401


def test_nobody_makes_a_token_wider_than_themselves(fleet):
    maker = new(fleet, fleet.admin, name="lead", roles=["admin"], teams=["web"], ttl=3600).json
    for order in ({"teams": ["data"]}, {"teams": ["*"]}, {"teams": ["web", "data"]}, {"ttl": 7200}):
        assert new(fleet, maker["token"], name="x", roles=["auditor"], **order).status == 403
    made = new(fleet, maker["token"], name="x", roles=["admin"]).json
    assert (made["teams"], made["expires"]) == (["web"], maker["expires"])


def test_another_teams_tokens_are_out_of_reach(fleet):
    theirs, mine = (
        fleet.token("auditor", teams=["data"], name="d"),
        fleet.token("admin", teams=["web"], name="w"),
    )
    fleet.token("auditor", teams=["web", "data"], name="both")
    assert [each["name"] for each in fleet.ask("GET", "/v1/tokens", mine).json] == ["w"]
    for name in ("d", "both"):
        assert fleet.ask("DELETE", f"/v1/tokens/{name}", mine).status == 404
        assert new(fleet, mine, name=name, rotate=True).status == 404
        assert new(fleet, mine, name=name, roles=["auditor"]).status == 409
    assert status(fleet, theirs) == 200


def test_a_rotated_token_keeps_its_identity_and_the_old_secret_ends(fleet, monkeypatch):
    old, bearer = fleet.enrolment("web-1"), fleet.service.part(Credentials).bearer
    fresh = new(fleet, fleet.admin, name="web-1", rotate=True).json["token"]
    assert bearer(old).id == (same := bearer(fresh).id)
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + tokens.OVERLAP + 1)
    assert (status(fleet, old), status(fleet, fresh)) == (401, 200)
    monkeypatch.setattr(time, "time", lambda: now() + tokens.DEFAULT_TTL + 1)
    assert "expired" in fleet.ask("GET", "/v1/me", fresh).json["reason"]
    assert bearer(new(fleet, fleet.admin, name="web-1", enrolment=True).json["token"]).id != same


@pytest.mark.parametrize(
    ("name", "teams", "runs", "gateway"),
    [
        ("web-1", ["*"], ["web", "web/tests"], False),
        ("any-1", ["*"], ["web", "web/tests", "data", "website"], True),
        ("any-2", ["data"], ["data"], False),  # its maker chose a name that promises more
        ("web-2", ["data"], [], False),
        ("unlisted", ["*"], [], False),
    ],
)
def test_what_an_enrolment_token_may_run_as(fleet, name, teams, runs, gateway):
    who = fleet.service.part(Credentials).bearer(fleet.enrolment(name, teams))
    assert [path for path in ("web", "web/tests", "data", "website") if who.may_run(path)] == runs
    assert who.gateway == gateway
    assert not who.may_run("web", issuer="corp")


def test_rights_follow_the_configuration(fleet):
    bearer = fleet.service.part(Credentials).bearer
    launcher, auditor = (fleet.token(role, teams=["web"]) for role in ("launcher", "auditor"))
    assert (bearer(launcher).may_run("web"), bearer(launcher).may_run("data")) == (True, False)
    assert not bearer(auditor).may_run("web")
    fleet.reload(TWO_TEAMS | {"teams": {}})
    assert not bearer(launcher).may_run("web")
    assert fleet.ask("GET", "/v1/accounts", auditor).json == []


def test_api_tokens_end_with_the_token_that_made_them(fleet, exeat):
    stolen = fleet.token("admin", name="stolen")
    child = new(fleet, stolen, name="child", roles=["admin"]).json["token"]
    grandchild = new(fleet, child, name="grandchild", roles=["admin"]).json["token"]
    hosts = new(fleet, child, name="web-1", enrolment=True).json["token"]
    child = new(fleet, child, name="child", rotate=True).json["token"]  # which frees it of nothing
    said = exeat("token revoke stolen", env=fleet.environ()).err
    assert "end with it: child, grandchild" in said and "it made web-1" in said
    new(fleet, fleet.admin, name="stolen", roles=["admin"])  # the same name is not the same token
    assert [status(fleet, each) for each in (child, grandchild, hosts)] == [401, 401, 200]
    rows = exeat("token list --format jsonl", env=fleet.environ()).rows
    assert [row["name"] for row in rows if row["state"] == "orphaned"] == ["child", "grandchild"]

    adopted = new(fleet, fleet.admin, name="child", rotate=True).json["token"]
    assert (status(fleet, adopted), status(fleet, child)) == (200, 401)


def test_a_line_of_tokens_has_an_end(fleet, monkeypatch):
    monkeypatch.setattr(tokens, "MAX_SPONSORS", 1)
    second = new(fleet, fleet.token("admin"), name="second", roles=["admin"]).json["token"]
    assert new(fleet, second, name="third", roles=["admin"]).status == 403
