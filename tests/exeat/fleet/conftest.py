import pytest

from tests.support.joined import Site
from tests.support.serve import warm
from tests.support.stores import StoreServers


@pytest.fixture(autouse=True)
def own_state(tmp_path, monkeypatch):
    warm(home := tmp_path / "sidecar-state")
    monkeypatch.setenv("EXEAT_HOME", str(home))


@pytest.fixture(scope="package")
def servers():
    with StoreServers() as servers:
        yield servers


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site")) as site:
        yield site


@pytest.fixture
def site(shared):
    """Its configuration is put back after each test."""
    yield shared
    shared.api.reset()
    shared.restore()
