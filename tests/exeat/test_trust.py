import json
import os
import subprocess
import sys
import time

import pytest

from exeat import trust
from exeat.cli import main
from exeat.config import load
from policies.errors import ExeatError

NARROW = "version: 1\nagents: {lead: {}}\n"
WIDE = "version: 1\nagents: {lead: {allow: [{host: '*'}]}}\n"
WITH_REGO = NARROW + "policy: {rego: [./policy]}\n"


class Project:
    def __init__(self, top):
        self.folder, self.home = top / "work", top / "state"
        self.folder.mkdir()

    def write(self, name, text):
        time.sleep(0.012)  # file stamps advance a kernel tick at a time
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(text)
        time.sleep(0.012)

    def sandbox(self):
        return trust.sandbox_may_write([self.folder], self.home)

    def is_trusted(self, name="exeat.yaml"):
        try:
            trust.require_trusted(load(self.folder / name), self.home, self.folder / name)
        except ExeatError as error:
            assert "exeat trust" in error.hint
            return False
        return True


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path)
    monkeypatch.setenv("EXEAT_HOME", str(project.home))
    monkeypatch.chdir(project.folder)
    return project


def test_the_users_edits_between_runs_need_nothing(project):
    for text in (NARROW, WIDE, NARROW):
        project.write("exeat.yaml", text)
        assert project.is_trusted()
        with project.sandbox():
            project.write("notes.txt", "work")
            assert project.is_trusted()


@pytest.mark.parametrize("name", ["exeat.yaml", "sub/exeat.yaml", "any-name.txt"])
def test_a_configuration_that_appears_in_a_run_waits_for_trust(project, name, capsys):
    with project.sandbox():
        project.write(name, WIDE + "# a\tcomment\n")
        os.utime(project.folder / name, (0, 0))
    assert not project.is_trusted(name)
    assert main(["trust", "-c", name]) == 0
    assert "host: '*'" in capsys.readouterr().out
    assert project.is_trusted(name)


def test_a_change_is_doubted_while_the_sandbox_still_runs(project):
    project.write("exeat.yaml", NARROW)
    assert project.is_trusted()
    with project.sandbox():
        project.write("exeat.yaml", WIDE)
        assert not project.is_trusted()


def test_a_later_edit_does_not_clear_the_doubt(project):
    with project.sandbox():
        project.write("exeat.yaml", WIDE)
    project.write("exeat.yaml", WIDE + "# a small edit\n")
    assert not project.is_trusted()


def test_a_killed_launcher_leaves_the_doubt(project):
    source = f"""if True:
        import os, pathlib, exeat.trust
        with exeat.trust.sandbox_may_write([pathlib.Path.cwd()], pathlib.Path("{project.home}")):
            pathlib.Path("exeat.yaml").write_text({WIDE!r})
            os.kill(os.getpid(), 9)
    """
    assert subprocess.run([sys.executable, "-c", source]).returncode == -9
    assert not project.is_trusted()
    assert main(["trust"]) == 0
    project.write("exeat.yaml", NARROW)
    assert project.is_trusted()


@pytest.mark.parametrize("swap", [os.rename, os.symlink])
def test_an_old_file_put_in_place_by_its_folder_is_doubted(project, swap):
    project.write("example/exeat.yaml", WIDE)
    assert project.is_trusted("example/exeat.yaml")
    with project.sandbox():
        swap("example", "deploy")
    assert not project.is_trusted("deploy/exeat.yaml")


@pytest.mark.parametrize(
    "change",
    [
        lambda project: project.write("policy/deny.rego", "package exeat.org"),
        lambda project: project.write("policy/data.json", "{}"),
        lambda project: (project.folder / "policy/deny.rego").unlink(),
    ],
)
def test_the_rego_counts_too(project, change):
    project.write("exeat.yaml", WITH_REGO)
    project.write("policy/deny.rego", "package exeat.org\n# rules")
    assert project.is_trusted()
    with project.sandbox():
        change(project)
    assert not project.is_trusted()


def test_what_was_parsed_is_judged_and_not_what_was_put_back(project):
    project.write("exeat.yaml", NARROW)
    assert project.is_trusted()
    with project.sandbox():
        project.write("exeat.yaml", WIDE)
        config = load()
        project.write("exeat.yaml", NARROW)
        with pytest.raises(ExeatError, match="while a sandbox could write"):
            trust.require_trusted(config, project.home)


def test_old_runs_are_merged_and_not_forgotten(project, monkeypatch):
    monkeypatch.setattr(trust, "MAX_RUNS", 2)
    for number in range(6):
        with project.sandbox():
            if number == 1:
                project.write("other.yaml", WIDE)
    runs = json.loads((project.home / "trust/record.json").read_text())["runs"]
    assert len(runs[str(project.folder)]) == 2
    assert not project.is_trusted("other.yaml")


def test_on_a_terminal_it_asks_and_shows_text_as_text(project, monkeypatch, capsys):
    with project.sandbox():
        project.write("exeat.yaml", WITH_REGO)
        project.write("policy/a.rego", "# \x1b[2J")
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr("builtins.input", lambda prompt: "n")
    assert main(["trust"]) == 1
    assert "# \\x1b[2J" in capsys.readouterr().out
    assert not project.is_trusted()


@pytest.mark.parametrize(("content", "cause"), [("{", "damaged"), ('{"version": 2}', "newer")])
def test_an_unreadable_record_trusts_nothing(project, content, cause):
    project.write("exeat.yaml", NARROW)
    assert project.is_trusted()
    (project.home / "trust/record.json").write_text(content)
    with pytest.raises(ExeatError, match=cause):
        trust.require_trusted(load(), project.home)
