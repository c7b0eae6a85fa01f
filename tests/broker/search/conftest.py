"""`log` is on SQLite and on PostgreSQL in turn, so that each test is of their one contract."""

from contextlib import ExitStack, closing

import pytest

from broker.proof.archive import open_archive
from broker.search.log import open_log
from broker.stores.config import PostgresConfig
from broker.stores.postgres import Postgres
from tests.support.ca import Ca
from tests.support.postgres import PostgresServer
from tests.support.scribe import Scribe


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    folder = tmp_path_factory.mktemp("postgres")
    with PostgresServer(ca := Ca(folder), "db.test") as server:
        server.sql("create role trusted login", "create database exeat owner trusted")
        url = f"postgresql://trusted@127.0.0.1:{server.port}/exeat"
        with closing(Postgres(PostgresConfig(url=url, ca_file=ca.file))) as postgres:
            yield postgres


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def replica(request, tmp_path):
    """Opens the one log again, as another process would."""
    postgres = request.getfixturevalue("pool") if request.param == "postgres" else None
    if postgres:
        with postgres.connection() as db:
            db.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    with ExitStack() as stack:

        def opened():
            archive = stack.enter_context(closing(open_archive(tmp_path, postgres)))
            return open_log(archive, tmp_path, postgres)

        yield opened


@pytest.fixture
def log(replica):
    return replica()


@pytest.fixture
def scribe(log):
    return Scribe(log.archive)
