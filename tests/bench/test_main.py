import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.programs import ROOT


@pytest.fixture
def scratch():
    with tempfile.TemporaryDirectory() as folder:  # unlike tmp_path, `nobody` can reach it
        os.chmod(folder, 0o711)
        yield Path(folder)


def bench(scratch, *arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "bench", *arguments],
        cwd=ROOT,
        env={**os.environ, "TMPDIR": str(scratch)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def leftovers(scratch):
    found = list(scratch.iterdir())
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            if link.readlink().is_relative_to(scratch):
                found.append(link)
    return found


@pytest.mark.slow
def test_a_quick_slice_runs_and_leaves_nothing(programs, scratch):
    with bench(scratch, "--quick", "one-url", "download", "tunnel", "http2") as run:
        output = run.stdout.read()
    assert run.returncode == 0, output
    for words in ("Squid: ", "mitmdump: ", "no proxy: ", "HTTP/2", "of 5 targets met"):
        assert words in output
    assert leftovers(scratch) == []


@pytest.mark.slow
def test_ctrl_c_leaves_nothing(programs, scratch):
    with bench(scratch, "--quick", "latency", "slow-reader") as run:
        assert any(line.startswith("Added latency") for line in run.stdout)
        assert leftovers(scratch)
        run.send_signal(signal.SIGINT)
        output = run.stdout.read()
    assert run.returncode == 130, output
    assert leftovers(scratch) == []


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["one-uri"], "choose from one-url"),
        (["--rounds", "0"], "1 or more"),
        (["--quick", "--report"], "the whole table"),
    ],
)
def test_bad_arguments_are_named(scratch, arguments, complaint):
    with bench(scratch, *arguments) as run:
        assert complaint in run.stdout.read()
    assert run.returncode == 2
