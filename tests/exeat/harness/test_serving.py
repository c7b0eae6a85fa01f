"""The manager's process: how it starts and stops, whose rules it keeps, and who reaches it."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from openapi_spec_validator import validate

import exeat
from exeat.sandboxes.api.callers import require_neighbour
from exeat.sandboxes.api.serving import document
from exeat.sandboxes.client.local import Local
from exeat.trust import sandbox_may_write
from tests.support.harness import Managed
from tests.support.programs import program, wait_until
from tests.support.serve import Running

pytestmark = pytest.mark.slow


def agents(*names, **more):
    return {"agents": {name: {"allow": ["unused.test"]} for name in names}, **more}


def test_racing_callers_start_one_manager_and_the_next_finds_the_files(tmp_path):
    with Managed(tmp_path / ("long" * 30), agents("a")) as project:
        (project.file.parent / "exeat").mkdir()
        (project.file.parent / "exeat/__init__.py").write_text("raise SystemExit('imported')")
        with ThreadPoolExecutor(4) as threads:
            boxes = list(threads.map(lambda _: project.sandbox("one", agent="a"), range(4)))
        assert project.local.log.read_text().count("managing") == 1
        (box := boxes[0]).write("kept", "yes")
        with box.start(["sleep", "600"]) as process:
            assert "has stopped" in project.exeat("sandbox serve", "--stop").stderr
            assert process.wait().stopped == "shutdown"
        assert not project.local.is_running()
        with box.start(["sleep", "600"]) as process:
            project.kill_manager()
            with pytest.raises(exeat.Unavailable, match="lost the manager"):
                process.wait()
        wait_until(lambda: not project.local.is_running(), "its end")
        assert box.exec(["cat", "kept"]).stdout == "yes"


def test_a_manager_that_cannot_start_says_why(tmp_path):
    with Managed(tmp_path, {"agents": {"a": {"alow": []}}}) as project:
        with pytest.raises(exeat.Unavailable, match=r"(?s)can't start: .*alow"):
            project.sandbox()
        project.write(agents("a", sandboxes={"listen": "127.0.0.1:0"}))
        with pytest.raises(exeat.Unavailable, match="only if it has joined a broker"):
            project.sandbox()
        with pytest.raises(exeat.ExeatError, match=r"there is no .*absent\.yaml"):
            exeat.Sandbox(config=tmp_path / "absent.yaml")


def test_two_projects_share_a_state_folder_and_nothing_else(project, tmp_path):
    home = {"EXEAT_HOME": str(project.home)}
    other = Managed(tmp_path, agents("lead", project="test"), env=home)
    other.home = project.home
    with project.sandbox(agent="lead") as ours, other:
        with pytest.raises(exeat.Unavailable, match=r"another process manages .* the project test"):
            other.sandbox()
        other.write(agents("lead", project="other"))
        theirs = other.sandbox("theirs", agent="lead")
        assert (other.names(), project.names()) == (["theirs"], [ours.name])
        assert [it.exec(project.curl).stdout for it in (ours, theirs)] == ["200", "403"]


def test_an_edit_counts_at_once_unless_it_is_not_trusted(tmp_path):
    with Managed(tmp_path, agents("a")) as project:
        box = project.sandbox(agent="a")
        project.write(agents("a", "b"))
        box.attach("b")
        with sandbox_may_write([project.file.parent], project.home):
            project.write(agents("a", "b", "c"))
        wait_until(lambda: "exeat trust" in project.local.log.read_text(), "the refusal")
        with pytest.raises(exeat.ExeatError, match="no agent 'c'"):
            box.attach("c")
        assert "was refused" in project.exeat("sandbox list").stderr
        project.out("trust", "--yes")
        box.attach("c")


def test_an_unused_manager_ends_once_nothing_is_awake(tmp_path):
    with Managed(
        tmp_path, agents("a", profiles={"brief": {"version": 1, "idle": "1s"}})
    ) as project:
        with Running(project, project.command("sandbox serve", "--idle", "3s")) as running:
            running.wait_for(lambda: "managing" in running.log, "the manager")
            project.sandbox("one", profile="brief")
            assert running.process.wait(60) == 0
        assert [each["cause"] for each in project.acts("hibernate")] == ["idle"]


def test_a_sandbox_does_not_see_the_socket(project, box):
    assert box.exec(["test", "-e", str(project.local.socket)]).exit_code == 1
    assert project.local.socket.stat().st_mode & 0o777 == 0o600


def test_the_socket_refuses_another_network_namespace(project, box):
    script = f"import exeat; exeat.Sandbox.list(config={str(project.file)!r})"
    apart = [program("bwrap"), "--dev-bind", "/", "/", "--unshare-net"]
    done = subprocess.run([*apart, sys.executable, "-c", script], capture_output=True, timeout=60)
    assert b"Forbidden: the manager's socket is not for a process in a sandbox" in done.stderr


def test_the_socket_refuses_another_user(monkeypatch):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        require_neighbour(ours)
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(exeat.Forbidden, match="another user's"):
            require_neighbour(ours)


def test_a_caller_refuses_another_users_socket(project, box, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(exeat.Forbidden, match="another user's"):
        project.local.dial().close()


def test_a_file_is_one_manager_however_it_is_spelt(project, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(project.file.parent)
    monkeypatch.chdir(project.file.parent)
    spellings = (None, "exeat.yaml", "../config/exeat.yaml", tmp_path / "link/exeat.yaml")
    assert {Local.of(each).socket for each in spellings} == {project.local.socket}


def test_the_openapi_document_is_valid():
    validate(document())
    assert "/v1/sandboxes/{name}/commands" in document()["paths"]
