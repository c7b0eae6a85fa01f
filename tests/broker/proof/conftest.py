from contextlib import closing

import pytest

from broker.proof.archive import open_archive
from tests.support.archives import Meddler
from tests.support.brokers import Clock
from tests.support.stores import StoreServers


@pytest.fixture(scope="package")
def database():
    from broker.stores.postgres import Postgres

    with StoreServers() as servers:
        servers.fresh()
        with closing(Postgres(servers.config.postgres)) as postgres:
            yield postgres


@pytest.fixture(params=["files", pytest.param("postgres", marks=pytest.mark.slow)])
def postgres(request):
    if request.param == "files":
        return None
    postgres = request.getfixturevalue("database")
    with postgres.connection() as db:
        db.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return postgres


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def archive(home, postgres, clock):
    with closing(open_archive(home, postgres, clock)) as archive:
        yield archive


@pytest.fixture
def meddler(archive, home, postgres):
    return Meddler(archive, home, postgres)
