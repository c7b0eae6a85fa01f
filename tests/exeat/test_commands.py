"""check, budget, audit, revoke, doctor and the Python API, on what a real sidecar left behind."""

import csv
import json
import os

import pytest

import exeat
from exeat.cli import main
from exeat.summary import MAX_KINDS, summarise
from policies.errors import Code
from sidecar.caller import Tally
from tests.support.programs import wait_until


@pytest.fixture
def say(desk, monkeypatch, capsys):
    """A command in this process, which is quicker than `desk.exeat`."""
    monkeypatch.chdir(desk.folder)
    for name in ("EXEAT_HOME", "REAL_TOKEN"):
        monkeypatch.setenv(name, desk.environ[name])

    def say(line, exits=0):
        status = main(line.replace("URL", desk.url).split())
        text = "".join(capsys.readouterr())
        assert status == exits, text
        assert desk.token not in text
        return text

    return say


def rows(text):
    return [json.loads(line) for line in text.splitlines()]


def test_check_explains_each_link_and_sends_and_records_nothing(say, desk):
    assert say("check --agent reviewer get URL/repos").endswith("\nallow\n")
    lines = say("check --agent reviewer POST URL/repos", exits=1).splitlines()
    assert lines[1].split()[:2] == ["yes", "lead"]
    assert lines[3].split()[:2] == ["no", "lead/reviewer"]
    assert "add to the allow rules of reviewer" in lines[-1]
    assert "deny[0]: {host:" in say("check --agent reviewer GET URL/Payroll/x", exits=1)
    assert (desk.site.visits, say("audit --format jsonl")) == ([], "")


@pytest.mark.parametrize(
    ("words", "exits", "expected"),
    [
        ("--agent reviewer --task T-1 --secret github GET URL", 0, "lead/reviewer/T-1"),
        ("--agent lead --secret github GET https://other.test", 1, "placeholder_misuse"),
        ("--agent lead --push main POST URL/acme/app.git", 0, "pushing refs/heads/main"),
        ("--agent lead CONNECT tcp://db.test:5432", 1, "protocol: tcp"),
        ("--agent lead --secret gihtub GET URL", 2, "did you mean github?"),
        ("--agent led GET URL", 2, "did you mean lead?"),
        ("--agent lead GET example.test", 2, "begin it with https://"),
    ],
)
def test_checks_options(say, words, exits, expected):
    assert expected in say(f"check {words}", exits)


def test_before_anything_has_run(say, desk, monkeypatch):
    spent = [
        (r["agent"], r["bytes_used"], r["bytes_limit"]) for r in rows(say("budget --format jsonl"))
    ]
    assert spent == [("lead", 0, 5_000_000), ("lead/reviewer", 0, 1_000_000)]
    assert "no requests are recorded for acme" in say("audit")
    monkeypatch.chdir(desk.folder.parent)
    assert "nothing has been spent" in say("budget")
    assert "nothing to verify" in say("audit verify")
    assert not desk.home.exists()


@pytest.mark.slow
def test_budget_audit_and_verify_agree_with_the_traffic(say, desk, monkeypatch):
    served = desk.serve()
    served.client.get("/archive", headers={"Authorization": f"token {served.env['GITHUB_TOKEN']}"})
    served.client.post("/a;=1+1")
    served.stop()

    allowed, denied = rows(say("audit --format jsonl"))
    assert [allowed, denied] == list(exeat.audit_rows("acme"))
    assert (allowed["decision"], allowed["status"], allowed["secrets"]) == (
        "allow",
        200,
        ["github"],
    )
    assert (denied["decision"], denied["path"]) == ("deny", "/a;=1+1")
    moved = allowed["bytes_sent"] + allowed["bytes_received"]
    assert [row["bytes_used"] for row in rows(say("budget --format jsonl"))] == [moved, moved]
    sheet = list(csv.DictReader(say("audit --format csv").splitlines()))
    assert sheet[0]["bytes_received"] == str(allowed["bytes_received"])
    assert sheet[1]["path"] == "/a;'=1+1"
    assert f"GET {desk.site.authority}/archive" in say("audit")
    assert "40%" in say("budget")

    desk.edit("project: acme", "project: other")
    assert say("audit --format jsonl") == ""
    assert len(rows(say("audit --all-projects --format jsonl"))) == 2
    desk.edit("version: 1", "broken")
    assert "--project NAME" in say("audit", exits=2)
    assert len(rows(say("audit --project acme --format jsonl"))) == 2
    monkeypatch.chdir(desk.folder.parent)
    assert say("budget").splitlines()[1].split()[:2] == ["acme", "lead"]

    assert "is whole" in say(f"audit verify -c {desk.config}")
    [segment] = (desk.home / "journal").iterdir()
    segment.write_bytes(segment.read_bytes().replace(b"/archive", b"/nothing"))
    assert "BROKEN (edited)" in say("audit verify", exits=1)


@pytest.mark.slow
def test_revoking_a_parent_cuts_off_a_running_child_until_it_is_undone(say, desk):
    client = desk.serve("--task", "T-1").client
    assert client.get("/").status_code == 200
    assert "Revoked lead in acme" in say("revoke --agent lead")
    wait_until(lambda: client.get("/").headers.get("Exeat-Denied") == "chain_revoked", "refusal", 5)
    assert "chain_revoked" in say("check --agent reviewer GET URL", exits=1)
    assert all(row["revoked"] for row in rows(say("budget --format jsonl")))
    assert "because lead is revoked" in say("revoke --agent reviewer --undo", exits=2)

    assert "Restored" in say("revoke --agent lead --undo")
    wait_until(lambda: client.get("/").status_code == 200, "access", 5)
    assert "Revoked lead/reviewer/T-1 " in say("revoke --project acme --agent T-1")
    say("check --agent reviewer GET URL")


def test_a_mistyped_revocation_is_not_a_success(say):
    assert "did you mean reviewer?" in say("revoke --agent reveiwer", exits=2)
    assert "has no agent" in say("revoke --agent lead --project acne", exits=2)
    assert "was not revoked" in say("revoke --agent lead --undo")


def test_doctor_names_each_fault_with_its_fix(say, desk, monkeypatch):
    monkeypatch.setattr("exeat.cli.doctor.runtime_names", list)
    assert "resolves from env:REAL_TOKEN" in say("doctor")

    monkeypatch.delenv("REAL_TOKEN")
    monkeypatch.setenv("PATH", os.devnull)
    (desk.folder / "ca.pem").write_text("not a certificate")
    (desk.folder / "org.rego").write_text("package exeat.org")
    desk.edit("upstream:", "policy: {rego: org.rego}\nupstream:")
    report = say("doctor", exits=1)
    for expected in ("needs the opa program", "holds no PEM", "REAL_TOKEN", "3 problems to fix"):
        assert expected in report

    desk.edit("deny:", "dney:")
    assert "did you mean deny?" in say("doctor", exits=1)


async def test_the_python_api_even_inside_an_event_loop(say, desk):
    config = exeat.load_config()
    assert exeat.check(config, "reviewer", "GET", desk.url, secrets="github")
    answer = exeat.check(config, "reviewer", "POST", desk.url)
    assert (bool(answer), answer.code) == (False, "not_allowed")
    with pytest.raises(exeat.ExeatError, match="no agent 'nobody'"):
        exeat.check(config, "nobody", "GET", desk.url)
    assert not hasattr(exeat, "Session")


def test_the_summary_of_refusals_is_short_and_inert():
    hint = "ask the operator to add a rule"
    tallies = [
        Tally(Code.NOT_ALLOWED, "GET", f"h{n}.test:443", f"no h{n}\x1b[2J", hint, count=n)
        for n in range(1, 10)
    ]
    lines = summarise(tallies, total=50).splitlines()
    assert len(lines) == 2 * MAX_KINDS + 2
    assert [line.strip() for line in lines[:3]] == [
        "exeat: 50 requests refused",
        "9x not_allowed: no h9\\x1b[2J (the first of them)",
        "add a rule",
    ]
    assert "and 15 more" in lines[-1]
    assert summarise(tallies[:1], 1, ad_hoc=True).endswith("add --allow h1.test")
    assert summarise([], 0) == ""
