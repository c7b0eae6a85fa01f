from contextlib import ExitStack

import pytest

from broker.stores.config import StoresConfig
from broker.stores.opening import open_stores
from tests.support.brokers import Clock
from tests.support.stores import StoreServers


@pytest.fixture(scope="session")
def running_servers():
    with StoreServers() as servers:
        yield servers


@pytest.fixture
def servers(running_servers):
    running_servers.empty()
    return running_servers


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def opened(home, clock):
    with ExitStack() as stack:
        yield lambda config: stack.enter_context(open_stores(config, home, clock))


@pytest.fixture(params=["embedded", pytest.param("fleet", marks=pytest.mark.slow)])
def config(request):
    return request.getfixturevalue("servers").config if request.param == "fleet" else StoresConfig()


@pytest.fixture
def stores(config, opened):
    return opened(config)


@pytest.fixture
def replica(config, opened):
    return opened(config)


@pytest.fixture
def fleet(servers, opened):
    return opened(servers.config)
