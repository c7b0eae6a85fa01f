"""Real sandboxes that use CPU time and memory, under real cgroups where this user has them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from broker.accounts import list_accounts
from broker.audit import journal_records
from exeat.cost.cgroups import PREFIX
from exeat.cost.hierarchies import CONTROLLERS, own_folders, usable_folders
from exeat.cost.processes import ProcessTable
from tests.support.programs import program, wait_until
from tests.support.serve import EXEAT, Project

pytestmark = pytest.mark.slow
needs_cgroups = pytest.mark.skipif(
    set(usable_folders()) != set(CONTROLLERS), reason="this user can't make cgroups"
)

SPIN = "while :; do :; done"
# `exeat`, for a user who may make cgroups only in these folders.
WITH_CGROUPS = (
    "import runpy, pathlib, exeat.cost.hierarchies as h; "
    "h.usable_folders = lambda: {{k: pathlib.Path(v) for k, v in {}.items()}}; "
    "runpy.run_module('exeat', run_name='__main__')"
)


def run(project, agent, script, *options):
    return project.exeat("run", "--agent", agent, *options, "--", "sh", "-c", script)


def run_with_cgroups(folders, project, agent, script):
    words = project.command("run", "--agent", agent, "--", "sh", "-c", script)[len(EXEAT) :]
    command = [sys.executable, "-c", WITH_CGROUPS.format(folders), *words]
    options = {"cwd": project.work, "env": project.env, "stdin": subprocess.DEVNULL}
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


def usage(project):
    return {record["agent"]: record for record in journal_records(project.home, "usage")}


def accounts(project):
    return {account.agent: account for account in list_accounts(project.home)}


def cgroups_in(text):
    """The folders of the sandbox whose `cgroup` file this is."""
    name = next(part for part in text.split("/") if part.startswith(PREFIX))
    return [folder / name for folder in usable_folders().values()]


def test_a_sandbox_that_runs_out_is_stopped_and_none_starts_until_a_top_up(tmp_path):
    agents = {"lead": {"budget": {"cpu_seconds": 0.5}}, "worker": {"parent": "lead"}}
    project = Project(tmp_path, {"agents": agents})

    done = run(project, "worker", SPIN)
    assert done.returncode == 123, done.stderr
    assert "stopped: the budget of lead, 0.5 CPU-seconds per day, is spent" in done.stderr
    record, charged = usage(project)["lead/worker"], accounts(project)
    assert record["stopped"] == "budget_spent"
    assert record["cpu_seconds"] >= 0.5
    assert record["cpu_seconds"] == charged["lead"].cpu_seconds_used
    assert record["cpu_seconds"] == charged["lead/worker"].cpu_seconds_used

    again = run(project, "lead", "echo started")
    assert (again.returncode, again.stdout) == (2, "")
    assert "is spent" in again.stderr
    line = next(each for each in project.exeat("budget").stdout.splitlines() if "cpu_sec" in each)
    assert line.split()[0::3][:2] == ["lead", "0.5"]
    assert line.endswith("spent")

    project.exeat("budget grant", "--agent", "lead", "--cpu-seconds", "60")
    assert run(project, "lead", "echo started").stdout == "started\n"


def test_with_no_cgroups_processes_are_counted_and_a_limit_is_refused(tmp_path):
    agents = {"lead": {"budget": {"cost": 1}}, "boxed": {"profile": "small"}}
    profiles = {"small": {"version": 1, "memory": "100MB"}}
    prices = {"cpu_second": 2, "memory_hour": 3}
    project = Project(tmp_path, {"agents": agents, "profiles": profiles, "prices": prices})

    done = run_with_cgroups({}, project, "lead", "while :; do sh -c :; done")
    assert done.returncode == 123, done.stderr
    record = usage(project)["lead"]
    assert record["measured_by"] == "processes"
    assert record["memory_hours"] > 0
    priced = 2 * record["cpu_seconds"] + 3 * record["memory_hours"]
    assert 1 <= record["cost"] == pytest.approx(priced, abs=1e-5)

    refused = run_with_cgroups({}, project, "boxed", "echo started")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "the limit on memory needs a cgroup" in refused.stderr
    assert "Delegate=yes" in refused.stderr


def test_version_2_measures_even_with_no_controller(tmp_path):
    texts = (Path("/proc/self", name).read_text() for name in ("cgroup", "mountinfo"))
    unified = own_folders(*texts).get("")
    if not (unified and os.access(unified, os.W_OK)) or "memory" in (
        (unified / "cgroup.controllers").read_text()
    ):
        pytest.skip("there is no bare version 2 hierarchy for this user")
    project = Project(tmp_path, {"agents": {"lead": {"budget": {"cpu_seconds": 0.3}}}})

    done = run_with_cgroups({"cpuacct": str(unified)}, project, "lead", SPIN)
    assert done.returncode == 123, done.stderr
    record = usage(project)["lead"]
    assert (record["measured_by"], record["memory_hours"] > 0) == ("cgroups", True)


# Uses a fifth of a second of CPU time, however busy the machine is.
BRIEF = f"{sys.executable} -ISc 'import time\nwhile time.process_time() < 0.2: pass"


def test_a_brief_run_under_bubblewrap_is_charged(tmp_path):
    program("bwrap")
    project = Project(tmp_path, {"agents": {"lead": {}}})
    assert run(project, "lead", f"{BRIEF}'", "--runtime", "bubblewrap").returncode == 0
    assert usage(project)["lead"]["cpu_seconds"] >= 0.18


def test_a_sibling_that_is_cut_short_is_charged(tmp_path):
    project = Project(tmp_path, {"agents": {"lead": {}, "worker": {"parent": "lead"}}})
    child = f"exeat run --agent worker -- {BRIEF}\nprint(flush=True); time.sleep(60)'"
    script = f"mkfifo /tmp/up; {child} >/tmp/up & read _ </tmp/up; kill -9 $!; sleep 0.3"
    assert run(project, "lead", script).returncode == 0
    assert usage(project)["lead/worker"]["cpu_seconds"] >= 0.18


def test_a_cap_on_cost_needs_prices(tmp_path):
    project = Project(tmp_path, {"agents": {"lead": {"budget": {"cost": 1}}}})
    assert "the configuration has no prices" in run(project, "lead", "true").stderr


def test_the_ttl_stops_a_sandbox_and_the_log_names_its_profile(tmp_path):
    profiles = {"brief": {"version": 7, "ttl": "2s", "workspace": "ro"}}
    project = Project(tmp_path, {"agents": {"lead": {}}, "profiles": profiles})

    script = "touch written; curl -s http://a.test >/dev/null; sleep 60"
    done = run(project, "lead", script, "--profile", "brief")
    assert done.returncode == 124, done.stderr
    assert "its ttl of 2s has ended" in done.stderr
    assert "Read-only file system" in done.stderr
    record = usage(project)["lead"]
    assert (record["profile"], record["isolation"], record["stopped"]) == (
        "brief@7",
        "process",
        "ttl",
    )
    (row,) = project.rows()
    assert (row.profile, row.isolation, row.trust) == ("brief@7", "process", "verified")


@needs_cgroups
def test_the_kernel_keeps_each_limit(tmp_path):
    profiles = {
        "small": {"version": 1, "memory": "64MB", "processes": 16},
        "slow": {"version": 1, "cpus": 0.1},
    }
    project = Project(tmp_path, {"agents": {"lead": {"profile": "small"}}, "profiles": profiles})

    script = "head -c 300M /dev/zero | tail >/dev/null; for i in $(seq 30); do sleep 9 & done"
    done = run(project, "lead", script)
    assert "a process was killed for want of memory" in done.stderr
    assert "fork" in done.stderr

    run(project, "lead", f"timeout 2 sh -c '{SPIN}'", "--profile", "slow")
    record = usage(project)["lead"]
    assert (record["profile"], record["measured_by"]) == ("slow@1", "cgroups")
    assert 0.05 < record["cpu_seconds"] < 0.5


@needs_cgroups
def test_running_out_of_processes_is_explained(tmp_path):
    profiles = {"few": {"version": 1, "processes": 8}}
    project = Project(tmp_path, {"agents": {"lead": {"profile": "few"}}, "profiles": profiles})
    assert "`processes`" in run(project, "lead", "sleep 9 & " * 8).stderr
    assert "`processes`" not in run(project, "lead", "true").stderr


@needs_cgroups
def test_a_sibling_pays_for_itself_and_its_parent_lives_on(tmp_path):
    agents = {"lead": {"budget": {"cpu_seconds": 8}}}
    agents["worker"] = {"parent": "lead", "budget": {"cpu_seconds": 1}}
    project = Project(tmp_path, {"agents": agents})

    child = "exeat run --agent worker --"
    done = run(project, "lead", f"{child} sh -c '{SPIN}'; echo $?; {child} echo again; echo $?")
    assert (done.returncode, done.stdout) == (0, "123\n2\n"), done.stderr
    assert "the budget of lead/worker, 1 CPU-seconds per day, is spent" in done.stderr
    own, charged = usage(project)["lead"]["cpu_seconds"], accounts(project)
    assert own < 1 <= charged["lead/worker"].cpu_seconds_used
    whole = own + charged["lead/worker"].cpu_seconds_used
    assert charged["lead"].cpu_seconds_used == pytest.approx(whole)


@needs_cgroups
@pytest.mark.parametrize("killed", [False, True])
def test_no_cgroup_is_left_behind(tmp_path, killed):
    project = Project(tmp_path, {"agents": {"lead": {"budget": {"memory_hours": 1}}}})
    command = project.command("run", "--", "sh", "-c", "sleep 60 & echo up; read line")
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=project.work, env=project.env, **pipes) as launcher:
        assert launcher.stdout.readline() == b"up\n"
        pids = [process.pid for process in ProcessTable().tree(launcher.pid)]
        folders = cgroups_in("".join(Path(f"/proc/{pid}/cgroup").read_text() for pid in pids))
        assert all(folder.exists() for folder in folders)
        wait_until(lambda: accounts(project)["lead"].memory_hours_used, "a charge while it runs")
        if killed:
            launcher.kill()
    if killed:
        wait_until(lambda: not any(folder.exists() for folder in folders), "the janitor")
    assert not any(folder.exists() for folder in folders)
