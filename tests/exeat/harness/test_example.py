"""examples/harness, against a real `git http-backend` in place of github.com."""

import re
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.support.ca import Ca
from tests.support.git import GitServer
from tests.support.harness import Managed
from tests.support.programs import ROOT

pytestmark = pytest.mark.slow
EXAMPLE = ROOT / "examples/harness"
TOKEN = "ghp_R3alR3alT0kenT0ken9x8y7z6w5v4u3t2s1Q"


def test_the_coder_may_push_and_the_reviewer_may_not(tmp_path):
    ca = Ca(tmp_path / "ca")
    with GitServer(tmp_path / "forge", ca.server_context("git.test"), token=TOKEN) as forge:
        forge.create("acme/app", {"README.md": "hello\n"})
        main, host = forge.refs("acme/app")["refs/heads/main"], f"git.test:{forge.port}"
        config = yaml.safe_load((EXAMPLE / "agents.yaml").read_text().replace("github.com", host))
        for agent in config["agents"].values():
            agent["allow"][0]["addresses"] = ["127.0.0.1/32"]
        config["upstream"] = {"ca_file": ca.file, "hosts": {"git.test": "127.0.0.1"}}
        project = Managed(tmp_path, config, env={"GITHUB_TOKEN": TOKEN})
        project.file = project.file.rename(project.file.with_name("agents.yaml"))
        harness = shutil.copy(EXAMPLE / "harness.py", project.file.parent)
        with project:
            command = [sys.executable, harness, f"https://{host}/acme/app"]
            done = subprocess.run(command, capture_output=True, text=True, timeout=150)
            assert project.names() == []
        promised = re.search(r"```text\n(.*?)```", (EXAMPLE / "README.md").read_text(), re.S)[1]
        assert done.stdout == promised, done.stderr
        assert forge.git("acme/app", "show", "agent/greeting:greeting.txt") == "Hello"
        assert forge.refs("acme/app")["refs/heads/main"] == main
    assert {row.agent for row in project.rows(decision="deny")} == {"coder", "reviewer"}
