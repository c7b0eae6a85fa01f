"""`exeat run` inside a sandbox."""

import json
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.inside import Inside, sibling
from tests.support.programs import ROOT, wait_until
from tests.support.serve import EXEAT, Project
from tests.support.stage import TOKEN

pytestmark = pytest.mark.slow

CHILD = "--agent child --allow inherit"
WHO = "curl -fsS -m 30 -x $HTTP_PROXY http://exeat.internal/"
AGENTS = {
    "lead": {"allow": ["a.test", "b.test"], "secrets": ["token"]},
    "reviewer": {"parent": "lead", "allow": ["a.test"]},
    "stranger": {"allow": ["c.test"]},
}
ON_A_TERMINAL = """
import os, pty, sys, termios
child, master = pty.fork()
if not child:
    termios.tcsetwinsize(0, (31, 101))
    os.execvp(sys.argv[1], sys.argv[1:])
seen = b""
while b"ready" not in seen:
    seen += os.read(master, 100)
os.write(master, b"\\3")
print(seen.split()[:2], os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


HANDS_OVER_ITS_OUTPUT = """
import os, socket, sys, time
sys.path.append("/etc/exeat-inside/lib")
from exeat.desk import door
launcher = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
launcher.connect("\\0exeat")
asked = {"name": "a", "grant": "allow: inherit", "options": {}, "read_only": False, "folder": "."}
argv = ["sh", "-c", "touch up; exec sleep 600"]
door.send(launcher, "run", [0, 1, 2], piped=[0, 1, 2], argv=argv, environ={}, env=[], **asked)
while not os.path.exists("up"):
    time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("siblings")
    secret = {"source": f"file:{folder}/work/keys/token", "env": "TOKEN", "hosts": ["a.test"]}
    config = {"secrets": {"token": secret}, "agents": AGENTS, "limits": {"delegation_depth": 2}}
    project = Project(folder, config)
    for name in ("work/keys", "work/run", "work/data/deep", "outside/deep", "notes", "cache"):
        (folder / name).mkdir(parents=True)
    (folder / "work/keys/token").write_text(TOKEN)
    (folder / "outside/deep/private").write_text("private")
    mounts = [f"{folder}/notes:/notes:rw", f"{folder}/cache:~/cache", "data/deep:/deep"]
    (folder / "work/conf").mkdir()
    (folder / "work/conf/.env").write_text("private")
    (folder / "blank").touch()
    mounts.append(f"{folder}/blank:{project.work}/conf/.env")
    with socket.socket(socket.AF_UNIX) as covered, socket.socket(socket.AF_UNIX) as lent:
        covered.bind(str(folder / "work/run/s"))
        lent.bind(str(folder / "s"))
        options = [f"--mount={mount}" for mount in (*mounts, f"{folder}/s:/lent")]
        with Inside(project, "--agent", "lead", "--env", "LEADS=1", *options) as lead:
            lead.says("true")
            yield SimpleNamespace(lead=lead, folder=folder, project=project, work=project.work)


@pytest.fixture
def lead(host):
    return host.lead


def is_running(mark):
    def has_mark(path):
        try:
            return path.read_bytes() == f"sleep\0{mark}\0".encode()
        except OSError:
            return False

    return any(map(has_mark, Path("/proc").glob("[0-9]*/cmdline")))


def test_streams_the_folder_and_the_exit_code_pass(lead, host):
    script = sibling(CHILD, "cat; pwd >&2; exit 7")
    assert lead.do(f"cd run; echo in | {script}") == (7, f"in\n{host.work}/run")
    assert lead.do(f"exeat run {CHILD} -- no-such-program")[0] == 127


def test_an_installed_exeat_that_comes_first_on_path_does_the_same(tmp_path):
    options = ["--allow", "a.test", "--mount", ROOT, "--env", "PYTHONPATH"]
    inner = [*EXEAT, "run", *CHILD.split(), "--read-only", "--", "sh", "-c", "exit 7"]
    project = Project(tmp_path, {})
    done = subprocess.run(
        [*EXEAT, "run", *options, "--", *inner], cwd=project.work, env=project.env
    )
    assert done.returncode == 7


def test_words_that_are_not_utf_8_pass(lead):
    script = f"""exeat run {CHILD} -- printf %s "$(printf 'a\\377')" | od -An -tx1"""
    assert lead.says(script) == "61 ff"


def test_a_signal_passes(lead):
    script = sibling(CHILD, "trap 'exit 9' TERM; touch trapped; sleep 60 & wait")
    wait = "until [ -e trapped ]; do sleep 0.1; done"
    assert lead.do(f"{script} & {wait}; kill $!; wait $!")[0] == 9


def test_a_terminal_passes_with_its_size_and_ctrl_c(lead):
    script = sibling(CHILD, "stty size; echo ready; exec sleep 60")
    driver = shlex.join([sys.executable, "-c", ON_A_TERMINAL])
    assert lead.says(f"{driver} {script}") == "[b'31', b'101'] 130"


def test_a_configured_child_has_its_own_rights_and_no_other_name_will_do(lead):
    me = json.loads(lead.says(sibling("--agent reviewer", WHO)))
    assert (me["agent"], me["confined"]) == ("lead/reviewer", True)
    assert (me["allow"], me["secrets"]) == ([{"host": "a.test"}], [])
    assert "no configured child" in lead.fails("exeat run --agent stranger -- true")
    assert "configured agent" in lead.fails("exeat run --agent reviewer --allow b.test -- true")


def test_more_than_the_parent_has_exits_2_and_is_recorded(lead, host):
    code, output = lead.do("exeat run --agent greedy --allow c.test -- true")
    assert (code, "the host c.test" in output) == (2, True)
    assert host.project.row(code="delegation_refused").agent == "lead"


def test_children_nest_within_the_limit_and_read_only_is_inherited(lead):
    deepest = "touch ~/own; touch new /notes/new || exeat run --agent deep --allow inherit -- true"
    output = lead.fails(sibling(f"{CHILD} --read-only", sibling(CHILD, deepest)))
    assert output.count("Read-only file system") == 2
    assert "lead/child/child is at 2" in output


def test_a_sub_agent_that_shares_the_sandbox_is_the_parent_of_its_sibling(lead):
    order = '{"name": "shared", "allow": ["a.test"]}'
    become = f"""eval "$({WHO}?format=sh -d '{order}')" """
    me = json.loads(lead.says(f"{become}; {sibling(CHILD, WHO)}"))
    assert (me["agent"], me["allow"]) == ("lead/shared/child", [{"host": "a.test"}])


def test_the_home_the_variables_and_a_lent_socket_stay_with_the_parent(lead):
    look = 'ls -A ~ /tmp/mine 2>/dev/null || :; [ ! -S /lent ] || echo lent; echo "$LEADS$TOKEN$A"'
    lead.says("touch ~/mine /tmp/mine; test -S /lent -a -d ~/cache")
    assert lead.says(sibling(f"{CHILD} --env A=a", look)).split() == ["/home/exeat:", "a"]


def test_what_is_hidden_from_the_parent_is_hidden_from_the_child(lead):
    assert lead.fails("mv run moved || mv keys moved || mv conf moved").count("busy") == 3
    assert lead.says(sibling(CHILD, "cat keys/token conf/.env; test -f run/s")) == ""


def test_nothing_that_the_parent_names_or_plants_is_resolved_on_the_host(lead, host):
    outside = host.folder / "outside"
    lead.says(f"ln -s {outside} link; mkdir .venv; ln -s {outside}/deep .venv/bin")
    look = sibling(CHILD, f"cat link/deep/private {outside}/deep/private deep/private 2>&1 || :")
    output = lead.says(f"mkdir -p {outside}; cd {outside}; PATH=$PATH:{outside}/deep {look}")
    assert output.count("No such file") == 3
    assert "can't read" in lead.fails("exeat run --agent x --grant link/deep/private -- true")

    swapped = lead.fails(f"mv data kept; ln -s {outside} data; {sibling(CHILD, 'ls /deep')}")
    lead.says("rm data; mv kept data")
    assert "private" not in swapped


def test_the_child_ends_with_its_caller_or_when_its_parent_says(lead):
    start = "exeat run --agent doomed --allow inherit -- sleep {} >/dev/null 2>&1 & echo $!"
    caller = lead.says(start.format("61.1"))
    wait_until(lambda: is_running("61.1"), "the child")
    lead.says(f"kill -9 {caller}")
    wait_until(lambda: not is_running("61.1"), "the child to end with its caller")

    lead.says(start.format("61.2"))
    wait_until(lambda: is_running("61.2"), "the child")
    lead.says(f"{WHO}delegates/doomed -X DELETE")
    wait_until(lambda: not is_running("61.2"), "the child to be ended")


@pytest.mark.parametrize("packet", [b"{", b"[]", b'{"kind": "run"}', b"[" * 100_000], ids=len)
def test_nonsense_at_the_door_does_no_harm(lead, host, packet):
    (host.work / "packet").write_bytes(packet)
    knock = (
        "import socket; s = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET); "
        "s.connect('\\0exeat'); s.send(open('packet', 'rb').read()); print(s.recv(999))"
    )
    answer = lead.says(shlex.join([sys.executable, "-c", knock]))
    assert answer == "b''" or "does not understand" in answer


def test_children_end_with_the_launch_and_exeat_need_not_be_on_the_hosts_path(tmp_path):
    project = Project(tmp_path, {"agents": {"lead": {}}}, env={"PATH": "/usr/bin:/bin"})
    nested = sibling(CHILD, sibling(CHILD, "touch up; exec sleep 61.3"))
    script = f"{nested} & until [ -e up ]; do kill -0 $! || exit; sleep 0.1; done"
    done = project.exeat("run", "--", "sh", "-c", script)
    assert done.returncode == 0, done.stderr
    assert not is_running("61.3")


def test_a_child_that_holds_its_parents_output_does_not_keep_the_launcher(tmp_path):
    project, python = Project(tmp_path, {"agents": {"lead": {}}}), [sys.executable, "-IS", "-c"]
    done = project.exeat("run", "--", *python, HANDS_OVER_ITS_OUTPUT)
    assert (done.returncode, done.stderr) == (0, "")


def test_an_entry_that_came_to_a_frozen_folder_later_stays_out(tmp_path):
    """As when Kubernetes rotates a secret by pointing a link at a new folder."""
    tools = tmp_path / "tools/bin"
    (tools / "v1").mkdir(parents=True)
    (tools / "v1/token").write_text(TOKEN)
    (tools / "current").symlink_to("v1")
    (tools / "tool").touch(0o755)
    secret = {"source": f"file:{tools}/current/token", "env": "TOKEN", "hosts": ["a.test"]}
    project = Project(tmp_path, {"secrets": {"token": secret}, "agents": {"lead": {}}})
    project.env["PATH"] += f":{tools}"
    with Inside(project, "--agent", "lead") as lead:
        before = lead.says(f"ls -R {tools}")
        (tools / "v2").mkdir()
        (tools / "v2/token").write_text(TOKEN)
        assert lead.says(sibling(CHILD, f"ls -R {tools}")) == before
