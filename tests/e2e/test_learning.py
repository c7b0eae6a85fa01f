"""From no rules to a tight grant: real git, pip and curl, in a real sandbox.

The hosts are reached through a proxy of the test's own, which knows only their three names. So
they count as public, and yet nothing is looked up and nothing leaves this machine.
"""

import os
import socket
import subprocess
import threading
from contextlib import ExitStack, suppress

import pytest

from tests.support.git import GitServer
from tests.support.programs import program
from tests.support.registries import python_index
from tests.support.serve import Project
from tests.support.upstream import Upstream, reply

pytestmark = pytest.mark.slow

CONFIG = """\
version: 1
project: test
secrets:
  token: {{source: "env:REAL_TOKEN", env: TOKEN, hosts: [vault.test]}}
agents:
  lead:
    secrets: [token]
    deny: [forbidden.test]  # whatever is learned
  builder:
    parent: lead
    secrets: [token]
upstream:
  ca_file: {ca}
  proxy: {{url: "http://127.0.0.1:{port}", resolves: true}}
"""
WORKLOAD = f"""
    export GIT_AUTHOR_NAME=A GIT_AUTHOR_EMAIL=a@git.test GIT_COMMITTER_NAME=A EMAIL=a@git.test
    git clone -q https://git.test/acme/app.git app$1
    git -C app$1 commit -q --allow-empty -m Run$1
    git -C app$1 push -qf origin HEAD:agent/work
    PIP_CONFIG_FILE={os.devnull} pip install -q --no-cache-dir --disable-pip-version-check \\
        --index-url https://index.test/simple --target site$1 greeting
    curl -fsS https://api.test/repos/acme/app/issues/$1
    curl -fsS -d hello https://api.test/repos/acme/app/issues/$1/comments
    test $(curl -so /dev/null -w '%{{http_code}}' https://forbidden.test/) = 403
    test $(curl -so /dev/null -w '%{{http_code}}' -H "Authorization: Bearer $TOKEN" \\
        https://vault.test/) = 403
"""
UNSEEN = """
    curl -s https://unseen.test/
    curl -s -X DELETE https://api.test/repos/acme/app/issues/1
    curl -s https://api.test/repos/acme/other/issues/1
    git clone https://git.test/acme/other.git
    git -C app2 push origin HEAD:main
"""


def relay_to(servers):
    def pump(source, sink):
        with suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def converse(wire):
        server = servers[wire.read_head().target.removesuffix(":443")]
        with socket.create_connection(("127.0.0.1", server.port)) as onward:
            wire.send(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=pump, args=(onward, wire.sock), daemon=True).start()
            pump(wire.sock, onward)

    return converse


@pytest.fixture
def project(tmp_path, ca):
    for name in ("git", "pip", "curl"):
        program(name)
    with ExitStack() as stack:
        forge = stack.enter_context(GitServer(tmp_path / "forge", ca.server_context("git.test")))
        for name in ("acme/app", "acme/other"):
            forge.create(name, {"README.md": "hello\n"})
        index = stack.enter_context(Upstream(ca.server_context("index.test")))
        index.answer = python_index("greeting", "")
        api = stack.enter_context(Upstream(ca.server_context("api.test")))
        api.answer = reply(b"+++ not part of the diff\n")
        proxy = stack.enter_context(Upstream())
        proxy.converse = relay_to({"git.test": forge, "index.test": index, "api.test": api})
        config = CONFIG.format(ca=ca.file, port=proxy.port)
        yield Project(tmp_path, config, env={"REAL_TOKEN": "ghp_" + "R3alT0ken" * 4})


def test_the_workload_passes_under_what_was_learned_and_nothing_else_does(project):
    builder, workload = ("--agent", "builder"), ("--", "sh", "-ec", WORKLOAD, "sh")
    learned = project.exeat("policy learn", *builder, "--open-network", *workload, "1")
    assert learned.returncode == 0, learned.stderr
    assert "THE NETWORK IS OPEN" in learned.stderr
    assert "the command exited" not in learned.stderr
    assert "not part of the diff" not in learned.stdout
    assert "vault.test, methods" not in learned.stdout
    apply = [program("git"), "apply"]
    subprocess.run(apply, input=learned.stdout.encode(), cwd=project.file.parent, check=True)

    again = project.exeat("run", *builder, *workload, "2")
    assert again.returncode == 0, again.stderr
    before = len(project.rows())
    project.exeat("run", *builder, "--", "sh", "-c", UNSEEN)
    assert [(row.host, row.method) for row in project.rows()[before:] if row.code] == [
        *(("unseen.test", "GET"), ("api.test", "DELETE"), ("api.test", "GET")),
        *(("git.test", "GET"), ("git.test", "POST")),
    ]

    replayed = project.exeat("policy replay")
    assert (replayed.returncode, replayed.stdout) == (0, ""), replayed.stderr
    project.write(project.file.read_text().replace("agent/work", "agent/else"))
    replayed = project.exeat("policy replay")
    assert replayed.returncode == 1
    assert "pushing refs/heads/agent/work to git.test/acme/app" in replayed.stdout
