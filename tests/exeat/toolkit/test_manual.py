"""The commands of the policy reference and of the tools' page, run as they are written."""

import json
import re
import subprocess

import pytest

from tests.support.programs import ROOT, program
from tests.support.serve import Project
from tests.support.stage import LOOPBACK
from tests.support.upstream import Upstream

pytestmark = pytest.mark.slow

OPENSHELL = """
version: 1
network_policies:
  api:
    endpoints: [{host: api.test, port: 443, protocol: rest, access: read-only}]
"""


def block(page, language, holding):
    text = (ROOT / "docs" / page).read_text()
    [found] = [b for b in re.findall(rf"(?ms)^```{language}\n(.*?)^```", text) if holding in b]
    return found


class Reader:
    """Someone with a shell, whose agent may reach all of a local site."""

    def __init__(self, folder, site):
        self.project, self.url = Project(folder, {}), f"http://127.0.0.1:{site.port}"
        self.rule = {"host": f"127.0.0.1:{site.port}", "addresses": LOOPBACK}

    def write(self, name, text):
        (self.project.work / name).parent.mkdir(exist_ok=True)
        (self.project.work / name).write_text(text)

    def configure(self, agent, more="", name="exeat.yaml", **limits):
        rule = json.dumps(self.rule | limits)
        self.write(name, f"version: 1\nagents:\n  {agent}:\n    allow:\n      - {rule}\n{more}")

    def run(self, script, exits=0):
        done = subprocess.run(
            ["bash", "-eu", "-c", script],
            cwd=self.project.work,
            env=self.project.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
        )
        assert done.returncode == exits, done.stdout
        return done.stdout

    def curl(self, *requests):
        """A script that sends each `METHOD /path` through the sidecar, and prints its status."""
        curl = 'curl -s -m 30 --noproxy "" -x "$HTTP_PROXY" -o /dev/null -w "%{http_code} "'
        return "; ".join(f"{curl} -X {r.replace(' ', f' {self.url}')}" for r in requests)

    def send(self, *requests):
        return self.run(f"exeat run -- sh -c '{self.curl(*requests)}'").split()[: len(requests)]


@pytest.fixture
def reader(tmp_path):
    program("curl")
    with Upstream() as site:
        yield Reader(tmp_path, site)


def test_the_references_rego_is_built_signed_and_enforced(reader):
    program("opa")
    reader.write("org-policy/org.rego", block("policy.md", "rego", "janitor"))
    assert "v12@" in reader.run(block("policy.md", "sh", "policy build"))
    reader.configure("lead", "policy: {rego: [bundle.tar.gz], bundle_keys: [policy.key.pub]}")
    assert "lead may not delete" in reader.run(f"exeat check DELETE {reader.url}/", exits=1)


def test_the_shadows_refusals_are_listed_and_not_enforced(reader):
    program("opa")
    listing = block("policy.md", "sh", "--shadow")
    assert "no allowed request was put to a shadow" in reader.run(listing)
    reader.write("org-policy/org.rego", 'package exeat.org\ndeny contains "no" if false')
    reader.write("candidate/org.rego", block("policy.md", "rego", "janitor"))
    reader.configure("lead", block("policy.md", "yaml", "shadow:"), paths=["/a", "/b"])
    # Often, since on a busy machine the shadow may be late for some.
    statuses = reader.send(*["GET /a", "DELETE /b"] * 10, "DELETE /c")
    assert statuses == ["200"] * 20 + ["403"]

    rows = [line for line in reader.run(listing).splitlines() if reader.url in line]
    assert {row.split("lead may not delete")[1].strip() for row in rows} == {
        f"DELETE {reader.url}/b"
    }
    counts = f"of 20 allowed requests, the shadow would have refused {len(rows)} and held 0"
    assert counts in reader.run("exeat audit --shadow --format csv")


def test_a_learned_diff_applies_and_replay_shows_its_loss(reader):
    program("git")
    reader.configure("reviewer", paths=["/old"])
    reader.configure("reviewer", name="candidate.yaml", paths=["/old"])
    assert reader.send("GET /new") == ["403"]
    reader.run(block("policy-tools.md", "sh", "git apply"))
    reader.run("exeat trust --yes")
    assert reader.send("GET /new") == ["200"]

    command, titles, *_ = block("policy-tools.md", "console", "replay").splitlines()
    shown = reader.run(command.removeprefix("$ "), exits=1).splitlines()
    assert titles.split() in [line.split() for line in shown]
    assert ["reviewer", "allow", "deny", "1"] in [line.split()[:4] for line in shown]


def test_learning_runs_a_command(reader):
    program("make")
    reader.configure("builder", paths=["/old"])
    reader.write("test.sh", reader.curl("GET /new"))
    reader.write("Makefile", "test:\n\tsh test.sh\n.PHONY: test\n")
    reader.run(block("policy-tools.md", "sh", "--open-network"))
    assert "paths: [/new]" in reader.run("cat ~/learned.diff")


def test_an_imported_policy_loads(reader):
    reader.write("sandbox-policy.yaml", OPENSHELL)
    reader.run(block("policy-tools.md", "sh", "policy import"))
    reader.run("exeat check --agent builder GET https://api.test/")
    reader.run("exeat check --agent builder POST https://api.test/", exits=1)
