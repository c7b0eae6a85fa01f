"""Whatever the release offered still works, and whatever it stored opens whole."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.ca import Ca
from tests.support.joined import REAL
from tests.support.programs import ROOT, program, wait_until
from tests.support.serve import Project
from tests.support.upstream import Upstream

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

LISTINGS = ("audit", "budget", "revoke list", "approvals", "chain show", "secrets check")

# As `exeat run` does around a sandbox, which writes two configurations in its workspace.
SANDBOX = """
import os, sys, time
from pathlib import Path
from exeat.trust import sandbox_may_write
with sandbox_may_write([Path.cwd()], Path(os.environ["EXEAT_HOME"])):
    time.sleep(0.05)
    for name in ("accepted.yaml", "planted.yaml"):
        Path(name).write_text("version: 1\\nagents: {lead: {allow: [api.test]}}\\n")
    time.sleep(0.05)
"""


def surface(code, folder):
    command = [sys.executable, Path(__file__).with_name("surface.py")]
    env = {"PYTHONPATH": str(code), "HOME": str(folder)}
    origin, *facts = subprocess.check_output(command, env=env, text=True, timeout=120).splitlines()
    assert Path(origin).is_relative_to(code)
    return set(facts)


def test_every_command_flag_key_and_python_name_is_still_there(release, tmp_path):
    old, new = surface(release, tmp_path), surface(ROOT, tmp_path)
    assert {"command run --allow", "config.agents.*.budget.bytes", "exeat.check"} <= old
    assert sorted(fact for fact in old - new if not fact.startswith("required: ")) == []

    def owner(fact):
        return fact.removeprefix("required: ").rsplit(" " if fact.count(" ") > 1 else ".", 1)[0]

    known = old | {"config", "input", *(fact.rsplit(" ", 1)[0] for fact in old)}
    demanded = (fact for fact in new - old if fact.startswith("required: "))
    assert sorted(fact for fact in demanded if owner(fact) in known) == []


def said(project, words, *options):
    done = project.exeat(words, *options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def rows(project, words, *options):
    return list(map(json.loads, said(project, words, "--format", "jsonl", *options).splitlines()))


def columns(project, words):
    return said(project, words, "--format", "csv").splitlines()[0].split(",")


def loosely(row):
    """The index rounds each time to a microsecond."""
    duration = row.get("duration_ms")
    return row | {"duration_ms": pytest.approx(duration, abs=0.002)} if duration else row


def curl(served, api, path, *options):
    bearer = f"Authorization: Bearer {served.env['TOKEN']}"
    command = [program("curl"), "-sm60", "-o/dev/null", "-w%{http_code}", "-H", bearer, *options]
    command.append(f"https://api.test:{api.port}{path}")
    return subprocess.Popen(command, env=served.environ, stdout=subprocess.PIPE, text=True)


def status(*request):
    return curl(*request).communicate()[0]


def live_in(old, api):
    """Leave in its state folder one of each thing that the release could store."""
    run = {"cwd": old.work, "env": old.env, "check": True, "timeout": 60}
    subprocess.run([sys.executable, "-c", SANDBOX], **run)
    said(old, "trust", "--yes", "-c", old.work / "accepted.yaml")
    subprocess.run([sys.executable, "-m", "exeat", "key", "new", "holder"], **run)
    grant = ("--allow", "inherit", "--secret", "token", "--budget", "1MB", "--out", "chain")
    said(old, "delegate", "--agent", "lead", "--name", "guest", "--holder", "holder.pub", *grant)
    with old.serve("lead") as served:
        assert (status(served, api, "/one"), status(served, api, "/denied")) == ("200", "403")
        held = curl(served, api, "/release", "-XDELETE")
        [case] = wait_until(lambda: rows(old, "approvals"), "the held request")
        said(old, "approvals approve", case["id"], "--for", "1h")
        assert held.communicate()[0] == "200"
    with old.serve("lead", "--task", "gone") as served:
        assert status(served, api, "/two") == "200"
        said(old, "revoke", "--agent", "lead", "--task", "gone")
    said(old, "budget grant", "--agent", "lead", "--bytes", "5MB", "--reason", "a large clone")
    with old.serve("lead", "--task", "crashed") as served:
        assert status(served, api, "/three") == "200"
        old.row(path="/three")
        served.process.kill()


def test_a_state_folder_of_the_release_opens_whole_and_goes_on(release, tmp_path):
    ca = Ca(tmp_path / "ca")
    with Upstream(ca.server_context("api.test")) as api:
        host = f"api.test:{api.port}"
        lead = {
            "allow": [{"host": host, "addresses": ["127.0.0.1/32"]}],
            "deny": [{"host": host, "paths": ["/denied"]}],
            "ask": [{"host": host, "methods": ["DELETE"]}],
            "secrets": ["token"],
            "budget": {"bytes": "10MB", "per": "total"},
        }
        config = {
            "secrets": {"token": {"source": "env:REAL", "env": "TOKEN", "hosts": [host]}},
            "agents": {"lead": lead},
            "upstream": {"ca_file": ca.file, "hosts": {"api.test": "127.0.0.1"}},
        }
        new = Project(tmp_path, config, {"REAL": REAL})
        old = copy.copy(new)
        old.env = new.env | {"PYTHONPATH": str(release)}
        live_in(old, api)

        before = {words: rows(old, words) for words in LISTINGS}
        paths = [row["path"] for row in before["audit"]]
        assert paths == ["/one", "/denied", "/release", "/two", "/three"]
        for words, expected in before.items():
            assert columns(new, words)[: len(expected[0])] == list(expected[0])
            for was, now in zip(expected, rows(new, words), strict=True):
                assert {key: now[key] for key in was} == loosely(was), words
        said(new, "audit verify")
        said(new, "audit reconcile")
        assert rows(new, "audit sql", "select count(*) as n from requests") == [{"n": 5}]
        acts = {row["act"] for row in rows(new, "audit", "--acts")}
        assert {"delegate", "approve", "revoke", "budget_grant"} <= acts
        with new.serve("lead", "-c", "accepted.yaml"):
            planted = new.exeat("serve", "-c", "planted.yaml", "--env-file", "env")
        assert "exeat trust" in planted.stderr

        with new.serve("lead") as served:
            assert status(served, api, "/release", "-XDELETE") == "200"
        assert {each["Authorization"] for each in api.requests} == {f"Bearer {REAL}"}
        said(new, "check", "--chain", "chain", "--key", "holder", "GET", f"https://{host}/")
        refused = new.exeat("check", "--agent", "lead", "--task", "gone", "GET", f"https://{host}/")
        assert "chain_revoked" in refused.stdout
    assert len(rows(new, "audit")) == 6
    said(new, "audit verify")
    forfeited = {row["agent"] for row in rows(new, "audit reconcile") if row["forfeited"]}
    assert forfeited == {"lead", "lead/crashed"}
    assert rows(new, "budget")[0]["bytes_limit"] == 15_000_000
