import subprocess
import sys

import pytest

from tests.support.programs import PATH, ROOT, program


@pytest.mark.slow
def test_a_small_run_checks_every_reply_and_record_on_both_brokers(programs):
    for name in ("redis-server", "postgres"):
        program(name)
    sizes = ("--agents", "3", "--requests", "30", "--rounds", "1", "--workers", "1")
    command = [sys.executable, "-m", "bench.gateway", *sizes]
    done = subprocess.run(
        command, cwd=ROOT, env={"PATH": PATH}, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    for line in ("3 agents, remote broker", "Memory for each agent", "Redis", "PostgreSQL"):
        assert line in done.stdout
