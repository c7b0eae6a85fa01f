import os
import subprocess
import sys
from contextlib import closing
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import pytest

from broker.proof.archive import open_archive
from broker.scope import Scope
from broker.search.findings import KINDS
from broker.search.log import open_log
from broker.verify import verify
from exeat.cli import main
from exeat.demo import stage
from exeat.demo.keeping import keep, kept
from exeat.runtimes.registry import DEFAULT_RUNTIME, find_runtime
from policies.errors import ExeatError
from tests.support.programs import ROOT, unavailable

pytestmark = pytest.mark.slow


@pytest.fixture
def sandboxes():
    if problems := find_runtime(DEFAULT_RUNTIME).problems():
        unavailable(str(problems[0]))


def test_the_demo_holds_with_no_other_program_and_keeps_its_log_apart(desk, sandboxes, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    desk.environ |= {"PATH": os.devnull, "TMPDIR": str(scratch), "PYTHONIOENCODING": "ascii"}
    out = desk.exeat("demo").stdout
    assert "in a real sandbox" in out
    assert "All 20 checks held" in out
    assert "\\u" not in out
    assert "exeat console --demo" in out
    assert [path.name for path in desk.home.iterdir()] == ["demo"]
    assert list(scratch.iterdir()) == []

    home = desk.home / "demo/state"
    assert verify(home).ok
    with closing(open_archive(home)) as archive, closing(open_log(archive, home)) as log:
        log.refresh()
        assert len(log.totals(Scope(), by=["agent"])) == 5
        assert {row["secret"] for row in log.totals(Scope(), by=["secret"])} == {"github", "model"}
        assert {each.kind for each in log.findings(Scope())} == set(KINDS) - {"new_host"}

    terminal, its_end = os.openpty()
    command = ["setsid", "--ctty", sys.executable, "-m", "exeat", "console", "--demo"]
    env = desk.environ | {"PATH": os.defpath}
    with subprocess.Popen(command, env=env, stdin=its_end, stdout=subprocess.PIPE, text=True) as it:
        try:
            first = it.stdout.readline()
            os.write(terminal, b"\n")
            second = it.stdout.readline()
            assert second != first
            browser = build_opener(ProxyHandler({}), HTTPCookieProcessor())
            with browser.open(second.strip(), timeout=60) as overview:
                assert b"triage/summariser" in overview.read()
        finally:
            it.terminate()
            os.close(its_end)
    os.close(terminal)
    assert it.returncode == 0
    assert [path.name for path in desk.home.iterdir()] == ["demo"]


def test_what_the_demo_keeps_replaces_what_it_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("EXEAT_HOME", str(tmp_path / "own"))
    with pytest.raises(ExeatError, match="left nothing"):
        kept()
    for name in ("first", "second"):
        (run := tmp_path / name).mkdir()
        (run / name).touch()
        keep(run, run)
    assert [path.name for path in kept()[1].iterdir()] == ["second"]
    assert [path.name for path in (tmp_path / "own").iterdir()] == ["demo"]


def test_the_demo_says_so_where_it_can_have_no_sandbox(desk, sandboxes):
    inside_a_sandbox = ("run", "--allow", "nothing.test", "--mount", str(ROOT), "--")
    out = desk.exeat(*inside_a_sandbox, sys.executable, "-m", "exeat", "demo").stdout
    assert "There is no sandbox in this demo" in out
    assert "All 19 checks held" in out


def test_the_demo_fails_when_what_happens_is_not_what_it_promised(monkeypatch, capsys):
    monkeypatch.setattr(stage, "CONFIG", stage.CONFIG.replace("methods: [GET], ", ""))
    assert main(["demo"]) == 1
    [line] = [line for line in capsys.readouterr().out.splitlines() if "\u2717" in line]
    assert line.split()[1:] == ["reviewer", "POST", "api.example.test/repos/app/pulls", "201"]
