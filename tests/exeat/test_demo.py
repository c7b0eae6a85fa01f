import os
import sys

import pytest

from exeat.cli import main
from exeat.demo import stage
from exeat.runtimes.registry import DEFAULT_RUNTIME, find_runtime
from tests.support.programs import ROOT, unavailable

pytestmark = pytest.mark.slow


@pytest.fixture
def sandboxes():
    if problems := find_runtime(DEFAULT_RUNTIME).problems():
        unavailable(str(problems[0]))


def test_the_demo_holds_with_no_other_program_and_leaves_nothing(desk, sandboxes, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    desk.environ |= {"PATH": os.devnull, "TMPDIR": str(scratch), "PYTHONIOENCODING": "ascii"}
    out = desk.exeat("demo").stdout
    assert "in a real sandbox" in out
    assert "All 20 checks held" in out
    assert "\\u" not in out
    assert not desk.home.exists()
    assert list(scratch.iterdir()) == []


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
