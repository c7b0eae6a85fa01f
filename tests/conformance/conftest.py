"""One black-box suite for every engine and every way in.

A test that takes `gate` runs once through each door: an engine (auto, mitmproxy, or HTTP/2) and a
way in (CONNECT, a whole URL, SOCKS5, or capture inside `exeat run`). `-k auto-connect` picks one.
"""

from contextlib import ExitStack
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.conformance.harness")

from tests.conformance.harness.doors import each_door  # noqa: E402
from tests.conformance.harness.embedded import Embedded  # noqa: E402
from tests.conformance.harness.gate import Gate  # noqa: E402
from tests.conformance.harness.world import ENVIRONMENT, World  # noqa: E402
from tests.support.serve import Project  # noqa: E402

_gates = {}  # by door


@pytest.fixture(params=each_door(), ids=str)
def door(request):
    return request.param


@pytest.fixture(scope="session")
def _world(tmp_path_factory):
    world = World(tmp_path_factory.mktemp("ca"))
    yield world
    world.close()


@pytest.fixture
def world(_world):
    yield _world
    _world.reset()


@pytest.fixture
def api(world):
    """The upstream behind `world.api`, and behind its other names."""
    return world.api.upstream


@pytest.fixture(scope="session")
def _new_project(tmp_path_factory):
    return lambda config: Project(tmp_path_factory.mktemp("project"), config, ENVIRONMENT)


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(nextitem):
    """Idle sidecars still keep time, and a dozen of them would slow every later test."""
    if nextitem is None or Path(__file__).parent not in nextitem.path.parents:
        _stop_gates()


def pytest_sessionfinish():
    _stop_gates()


def _stop_gates():
    with ExitStack() as stack:
        while _gates:
            stack.callback(_gates.popitem()[1].exeat.stop)


@pytest.fixture
def gate(door, world, _new_project):
    """The sidecar that all tests of this door share. It may log no fault of its own."""
    if door in _gates and not _gates[door].is_as_started:
        _gates.pop(door).exeat.stop()  # so that one test's failure is not every test's
    if door not in _gates:
        _gates[door] = Gate.start(door, _new_project(world.config()))
    gate = _gates[door]
    gate.forget_rows()
    logged = len(gate.exeat.log)
    yield gate
    gate.hang_up()
    if gate.reloaded:
        gate.configure(world.config())
        gate.reloaded = False
    _assert_no_fault(gate.exeat.log[logged:])


@pytest.fixture
def start(door, world, _new_project):
    """Starts a sidecar for this test alone, from a configuration and options."""
    started = []

    def start(config, *options):
        started.append(Gate.start(door, _new_project(config), *options))
        return started[-1]

    yield start
    for gate in started:
        gate.hang_up()
        gate.exeat.stop()
        _assert_no_fault(gate.exeat.log)


@pytest.fixture
def embed(door, world, _new_project, monkeypatch):
    """Starts a sidecar in this process. All that it dials leads to the world's upstreams."""
    with ExitStack() as stack:

        def embed(config):
            exeat = Embedded(_new_project(config), world.upstreams, door.options[1], monkeypatch)
            stack.callback(exeat.stop)
            stack.callback((gate := Gate(door, exeat)).hang_up)
            return gate

        yield embed


def _assert_no_fault(log):
    assert "Traceback" not in log and "internal error" not in log, log
