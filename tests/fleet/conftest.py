import pytest

from tests.fleet.rig import Rig


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Rig() as rig:
        yield rig.open(tmp_path_factory.mktemp("fleet"))
        for each in (*rig.replicas, *rig.started):
            assert "Traceback" not in each.log, each.log


@pytest.fixture(scope="module")
def workers(rig):
    return rig.sidecars("lead", "one", "two")
