"""`exeat run`, `exeat serve` and `exeat bind`, as a user of a fleet types them."""

import json
import subprocess
from contextlib import contextmanager

import pytest

from broker.audit import journal_records
from exeat.cli import main
from tests.support.joined import REAL
from tests.support.programs import program
from tests.support.serve import EXEAT, Project, Running

pytestmark = pytest.mark.slow


def curl(site, path, *options):
    return " ".join(
        ['curl -sS -m 30 -H "Authorization: Bearer $TOKEN"', *options, f"https://{site.host}{path}"]
    )


@contextmanager
def unbound(project, name):
    program("curl")
    file = project.folder / "agent.env"
    options = ("--unbound", "--sandbox", name, "--env-file", file, "--drain", "0")
    with Running(project, project.command("serve", *options)) as running:
        running.wait_for(lambda: "exeat bind" in running.log, "it to wait")
        yield (
            lambda line: (
                subprocess.run(
                    ["sh", "-c", f"set -a; . {file}; {line}"],
                    env=project.env,
                    capture_output=True,
                    text=True,
                    timeout=60,
                ).stdout
            )
        )


def test_run_joins_by_the_environment_alone_and_its_token_is_out_of_reach(site):
    program("curl")
    machine, token = site.machine(), site.fleet.enrolment("web")
    (machine.work / "token").write_text(token)
    env = machine.env | site.fleet.environ("") | {"EXEAT_TOKEN_FILE": str(machine.work / "token")}
    order = json.dumps({"name": "helper", "allow": "inherit", "secrets": ["token"]})
    script = f"""
        {curl(site, "/run")}; cat token; env
        curl -fsS 'http://exeat.internal/delegates?format=sh' -d '{order}' >helper.sh
        curl -sS -m 30 https://unlisted.test/
        . ./helper.sh; {curl(site, "/helper")}
    """

    def run(*words, **more):
        command = [*EXEAT, "run", "--agent", "lead", *words]
        options = {
            "capture_output": True,
            "text": True,
            "stdin": subprocess.DEVNULL,
            "timeout": 120,
        }
        return subprocess.run(command, cwd=machine.work, env=env | more, **options)

    done = run("--task", "run", "--", "sh", "-c", script)
    assert done.returncode == 0, done.stderr
    assert "add to the allow rules of lead" in done.stderr  # --allow would leave the fleet
    assert [value for value in (token, REAL) if value in done.stdout] == []
    assert [each["Authorization"] for each in site.api.requests] == [f"Bearer {REAL}"] * 2
    rows = {row["path"]: row for row in site.rows(task="run", host="api.test")}
    assert (rows["/run"]["launched_by"], rows["/helper"]["agent"]) == (
        "token:web",
        "lead/run/helper",
    )

    copied = run("--env", f"COPY={token}", "--", "true", EXEAT_TOKEN=token)
    assert "would put a token for the broker in the sandbox" in copied.stderr


@pytest.mark.parametrize(
    ("identity", "config", "agent", "said"),
    [
        ("web", {"agents": {"lead": {}}}, "lead", "which alone defines agents"),
        ("web", {"upstream": {"hosts": {"a.test": "127.0.0.1"}}}, "lead", "alone defines upstream"),
        ("web", {"broker": {"ca_file": None}}, "lead", "give its CA in broker.ca_file"),
        ("web", {"broker": {"token": None}}, "lead", "there is no token with which to join"),
        ("web", {"broker": {"token": "env:PATH"}}, "lead", "refused this sidecar"),
        ("web", {}, "payroll", "lets token:web run no agent 'payroll'"),
        ("nobody", {}, "lead", "add it under `identities:`"),
    ],
)
def test_a_sidecar_that_cannot_join_says_why(site, capsys, identity, config, agent, said):
    machine = site.machine(identity, config)
    options = ["-c", str(machine.file), "--agent", agent, "--env-file", str(machine.work / "env")]
    assert main(["serve", *options]) == 2
    assert said in capsys.readouterr().err


def test_the_environment_never_sends_a_files_token_to_another_broker(site, capsys, monkeypatch):
    machine = site.machine()
    monkeypatch.setenv("EXEAT_BROKER", "https://127.0.0.1:1")
    assert main(["serve", "-c", str(machine.file), "--env-file", str(machine.work / "env")]) == 2
    assert f"joins {site.fleet.url}" in capsys.readouterr().err


def test_a_launcher_binds_a_waiting_sidecar_within_its_team_and_the_sidecars_identity(site):
    fleet = site.fleet
    web, money = (
        fleet.token("launcher", teams=[team], name=f"{team}-ci") for team in ("web", "money")
    )
    with unbound(site.machine(), "warm-1") as shell:
        wish = {"sandbox": "warm-1", "agent": "lead"}
        assert fleet.ask("POST", "/v1/bindings", money, wish).status == 403
        assert fleet.ask("POST", "/v1/bindings", money, wish | {"agent": "payroll"}).status == 404
        done = fleet.exeat("bind", "warm-1", "--agent", "lead", "--task", "T-7", token=web)
        assert done.stdout == "warm-1 now serves lead/T-7\n", done.stderr
        assert shell(curl(site, "/bound")) == "ok"
    [row] = site.rows(path="/bound")
    assert (row["agent"], row["sandbox"], row["launched_by"]) == (
        "lead/T-7",
        "warm-1",
        "token:web-ci",
    )
    [order] = site.records("bind_order")
    assert (order["by"], order["sidecar"]) == ("token:web-ci", "token:web")


def test_bind_works_on_one_machine_and_a_failure_leaves_the_sidecar_waiting(site, tmp_path):
    broken = {"source": "env:NOT_SET", "env": "OTHER", "hosts": [site.host]}
    project = Project(
        tmp_path, site.config | {"secrets": site.config["secrets"] | {"other": broken}}
    )
    with unbound(project, "warm-2") as shell:
        failed = project.exeat("bind", "warm-2", "--agent", "payroll")
        assert "warm-2 could not take payroll: secret other is unavailable" in failed.stderr
        assert project.exeat("bind", "warm-2", "--agent", "lead").returncode == 0
        assert shell(curl(site, "/alone")) == "ok"
    assert [each["agent"] for each in journal_records(project.home, "bind_order")] == [
        "payroll",
        "lead",
    ]
