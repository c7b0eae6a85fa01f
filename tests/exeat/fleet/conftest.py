import pytest

from tests.support.joined import Site


@pytest.fixture(autouse=True)
def own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("EXEAT_HOME", str(tmp_path / "sidecar-state"))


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
