import signal
import subprocess
import sys

import pytest

from tests.support.outside import Outside
from tests.support.stage import TOKEN


@pytest.fixture
def ground(ground_of):
    ground = ground_of("none")
    ground.api = ground.site("api.test")
    return ground


def test_the_proxy_works_with_its_credential_alone_and_says_that_nothing_is_enforced(ground):
    script = f"""
        curl -sS -H "Authorization: Bearer $TOKEN" {ground.api.url}/swapped; echo
        curl -s -o /dev/null -w '%{{http_connect}}\\n' -x "${{HTTPS_PROXY#*@}}" {ground.api.url}
        env; exit 7"""
    process = ground.start(script)
    output, errors = process.communicate(timeout=60)
    assert output.split()[:2] == ["ok", "407"]
    assert [request["Authorization"] for request in ground.api.requests] == [f"Bearer {TOKEN}"]
    assert TOKEN not in output
    assert "nothing is enforced" in errors
    assert {row.runtime for row in ground.project.rows()} == {"none"}
    assert process.returncode == 7
    assert list(ground.temporary.iterdir()) == []


@pytest.mark.slow
def test_the_contracts_listeners_are_all_reached_when_nothing_stands_in_the_way(ground):
    with Outside(ground.work, ground.folder) as outside:
        ground.start(" & ".join([*outside.attempts.values(), "wait"])).communicate(timeout=60)
        assert outside.reached() == set(outside.attempts)


def test_signals_pass(ground):
    process = ground.start("echo ready; exec sleep 60")
    ground.expect(process, "ready")
    process.terminate()
    assert process.wait(30) == 128 + signal.SIGTERM


def test_it_loads_nothing_that_needs_linux():
    source = """if True:
        import sys, exeat.cli.run, exeat.desk.siblings, exeat.session
        from exeat.runtimes.registry import find_runtime
        find_runtime("none")
        assert "exeat.runtimes.namespace.linux" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", source], check=True)
