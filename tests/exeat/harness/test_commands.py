"""`exeat sandbox …` as a person types it, and the commands in the docs."""

import json
import os
import pty
import re
import signal
import stat
import subprocess
import sys
import termios
from subprocess import PIPE

import pytest

from exeat import ExeatError
from exeat.config import load
from exeat.trust import require_trusted
from tests.support.programs import ROOT

pytestmark = pytest.mark.slow
PAGE = (ROOT / "docs/lasting.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.S)


def test_the_docs_commands_and_programs_run(project):
    path = f"{os.path.dirname(sys.executable)}:{project.env['PATH']}"
    scripts = [["sh", "-ec", text] for text in blocks("sh")]
    scripts += [[sys.executable, "-c", text] for text in blocks("python")]
    said = ""
    for script in scripts:
        options = {"cwd": project.file.parent, "env": project.env | {"PATH": path}, "timeout": 120}
        done = subprocess.run(script, input="", capture_output=True, text=True, **options)
        assert done.returncode == 0, script[-1] + done.stderr
        said += done.stdout
    for expected in ("2 notes.txt", "stdout b'begun\\n'", "['a\\n', 'b\\n']", blocks("json")[1]):
        assert expected in said
    assert re.search(r"review +running +lead/reviewer", said)
    assert project.names() == []


def test_a_sandboxs_life(project):
    assert project.out("sandbox create", "--name", "life", "--ttl", "1h") == "life"
    assert "already" in project.exeat("sandbox create", "--name", "life").stderr
    project.out("sandbox attach", "life", "--agent", "reviewer", "--task", "T-1")
    project.out("sandbox hibernate", "life")
    project.out("sandbox resume", "life")
    snapshot = project.out("sandbox snapshot", "life")
    row = json.loads(project.out("sandbox list", "--format", "jsonl"))
    assert (row["state"], row["agents"]) == ("running", ["lead/reviewer/T-1"])
    assert row["snapshots"] == [snapshot]
    project.out("sandbox rm", "life", "--snapshot", snapshot)
    project.out("sandbox detach", "life")
    assert project.exeat("sandbox rm", "life", "absent").returncode == 2
    info = project.sandbox("life").info()
    assert (info.agents, info.snapshots) == ((), ())
    project.out("sandbox rm", "life")


def test_exec_passes_on_bytes_words_and_the_exit_code(project, box):
    data, script = os.urandom(2**21), 'cat; echo "$A" "$@" >&2; exit 9'
    words = (box.name, "--env", "A=1=2", "--", "sh", "-c", script, "sh", "--", "--agent")
    process = project.popen("sandbox exec", *words, stdin=PIPE, stdout=PIPE, stderr=PIPE)
    assert process.communicate(data, timeout=60) == (data, b"1=2 -- --agent\n")
    assert process.returncode == 9
    late = project.exeat("sandbox exec", box.name, "--timeout", "1s", "--", "sleep", "600")
    assert (late.returncode, late.stderr) == (124, "exeat: the command was stopped: timeout\n")


def test_exec_passes_on_a_signal(project, box):
    script = "trap 'exit 5' TERM; echo ready; while :; do sleep .1; done"
    with project.popen("sandbox exec", box.name, "--", "sh", "-c", script, stdout=PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 5


def test_exec_on_a_terminal_gives_one_and_restores_it(project, box):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (33, 77))
    before, said = termios.tcgetattr(theirs), b""
    words = (box.name, "--", "sh", "-c", "stty size; sleep 600")
    with project.popen("sandbox exec", *words, stdin=theirs, stdout=theirs) as process:
        while b"33 77" not in said:
            said += os.read(ours, 100)
        os.write(ours, b"\x03")
        assert process.wait(60) == 128 + signal.SIGINT
    assert termios.tcgetattr(theirs) == before
    os.close(ours)
    os.close(theirs)


def test_cp_copies_as_cp_does(project, box, tmp_path):
    (tmp_path / "src/deep").mkdir(parents=True)
    (tmp_path / "src/deep/run").write_text("x")
    (tmp_path / "src/deep/run").chmod(0o755)
    (tmp_path / "out").mkdir()
    for source, target in [
        (tmp_path / "src", f"{box.name}:"),
        (f"{tmp_path}/src/.", f"{box.name}:flat/"),
        (tmp_path / "src/deep/run", f"{box.name}:renamed"),
        (f"{box.name}:.", tmp_path / "out"),
        (f"{box.name}:renamed", tmp_path / "out/src"),
    ]:
        project.out("sandbox cp", source, target)
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    names = sorted(str(path.relative_to(tmp_path / "out")) for path in files)
    assert names == ["flat/deep/run", "renamed", "src/deep/run", "src/renamed"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o755}
    assert "must be in a sandbox" in project.exeat("sandbox cp", "a", "b").stderr


def test_what_comes_out_stays_in_its_folder(box, tmp_path):
    (outside := tmp_path / "outside").write_text("mine")
    (target := tmp_path / "target").mkdir()
    (target / "planted").symlink_to(outside)
    script = """mkdir -p d/sub; cd d; echo theirs > planted; chmod 777 planted; mkfifo pipe
        ln -s /etc/passwd absolute; ln -s ../outside up; ln -s . here; ln -s here/../outside chained
        ln -s ../planted sub/fine"""
    box.exec(script, check=True)
    assert sorted(box.download("d", target)) == ["absolute", "chained", "up"]
    assert sorted(os.listdir(target)) == ["here", "planted", "sub"]
    assert (outside.read_text(), (target / "sub/fine").read_text()) == ("mine", "theirs\n")
    assert stat.S_IMODE((target / "planted").stat().st_mode) == 0o755


@pytest.mark.parametrize("path", ["d", "d/exeat.yaml"])
def test_a_configuration_that_was_copied_out_waits_for_trust(project, box, tmp_path, path):
    box.write("d/exeat.yaml", "version: 1\nagents: {a: {allow: ['*']}}\n")
    box.download(path, tmp_path / path)
    with pytest.raises(ExeatError, match="while a sandbox could write"):
        require_trusted(load(tmp_path / "d/exeat.yaml"), project.home)
