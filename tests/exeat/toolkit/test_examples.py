import subprocess

import pytest

from tests.support.authors import author as author
from tests.support.programs import ROOT, program

pytestmark = pytest.mark.slow

EXAMPLES = sorted(ROOT.glob("examples/*/exeat.yaml"))


@pytest.mark.parametrize("config", EXAMPLES, ids=lambda path: path.parent.name)
def test_an_example_passes_its_tests_and_lint(author, config):
    program("opa")
    rows = author.rows("policy", "test", "-c", config)
    assert {row["file"].rpartition(".")[2] for row in rows} == {"yaml", "rego"}
    assert author.exeat("policy", "lint", "-c", config) == "no findings\n"


def test_regal_finds_nothing():
    command = [program("regal"), "lint", "--format=compact", ROOT / "examples"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
