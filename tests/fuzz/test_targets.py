import os
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest

from tests.support.programs import ROOT, unavailable

TARGETS = ["hosts", "paths", "chains", "scrubber"]
RUNS = 500


@pytest.mark.parametrize("name", TARGETS)
def test_the_seeds_keep_the_promises(name):
    target = import_module(f"tests.fuzz.{name}")
    assert target.SEEDS
    for seed in (b"", *target.SEEDS):
        target.check(seed)


@pytest.mark.slow
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="atheris has wheels for x86_64 alone")
@pytest.mark.parametrize("name", TARGETS)
def test_a_short_run_of_atheris(name, tmp_path):
    if not find_spec("atheris"):
        unavailable("atheris is not installed")
    command = [sys.executable, "-m", "tests.fuzz", name, f"-runs={RUNS}", "-seed=1"]
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONHASHSEED": "0", "TMPDIR": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, timeout=120)
    log = (done.stdout + done.stderr).decode(errors="replace")
    assert done.returncode == 0, log[-3000:]
    assert f"Done {RUNS} runs" in log
