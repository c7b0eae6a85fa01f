import subprocess
import sys

import pytest

from tests.support.programs import PATH, ROOT, program


@pytest.mark.slow
def test_a_small_run_prints_the_worked_table(programs):
    for name in ("redis-server", "postgres"):
        program(name)
    sizes = ("--sidecars", "2", "--requests", "20", "--idle", "1")
    command = [sys.executable, "-m", "bench.sizing", *sizes]
    done = subprocess.run(
        command, cwd=ROOT, env={"PATH": PATH}, capture_output=True, text=True, timeout=170
    )
    assert done.returncode == 0, done.stderr
    for line in ("| An idle sidecar", "| Cores, broker", "at the median of 2,"):
        assert line in done.stdout
