"""`exeat serve --unbound`, and then `exeat bind`."""

import re
import socket

import pytest

from tests.support.gateway import ask
from tests.support.serve import Project, Running
from tests.support.upstream import Upstream
from tests.support.wire import PATIENCE, Wire

pytestmark = pytest.mark.slow


def test_it_refuses_all_until_it_is_bound_and_then_writes_its_env_file(tmp_path):
    with Upstream() as site:
        host, file = f"127.0.0.1:{site.port}", tmp_path / "agent.env"
        secret = {"source": "env:REAL", "env": "TOKEN", "hosts": "api.test"}
        lead = {"allow": [{"host": host, "addresses": ["127.0.0.1"]}], "secrets": ["api"]}
        config = {"secrets": {"api": secret}, "agents": {"lead": lead}}
        project = Project(tmp_path, config, env={"REAL": "real" * 8})
        words = ("--unbound", "--sandbox", "warm-1", "--env-file", file, "--drain", 0)
        with Running(project, project.command("serve", *words)) as served:
            said = served.wait_for(lambda: re.search(r":(\d+) until", served.log), "it to listen")

            def get():
                with Wire(socket.create_connection(("127.0.0.1", said[1]), PATIENCE)) as wire:
                    return ask(wire, f"GET http://{host}/", {"Host": host})

            assert (get()["Exeat-Denied"], file.exists(), site.received) == (
                "not_bound",
                False,
                b"",
            )
            done = project.exeat("bind", "warm-1", "--agent", "lead")
            assert done.returncode == 0, done.stderr
            assert "\nTOKEN=" in file.read_text()
            assert get().status == 200
            assert served.stop() == 0
    rows = [(row.agent, row.sandbox) for row in project.rows()]
    assert rows == [("unbound", "warm-1"), ("lead", "warm-1")]
