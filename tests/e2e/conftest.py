import pytest

from tests.support.ca import Ca
from tests.support.stage import Stage


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    return Ca(tmp_path_factory.mktemp("ca"))


@pytest.fixture
def stage(tmp_path, ca):
    with Stage(tmp_path, ca) as stage:
        yield stage
