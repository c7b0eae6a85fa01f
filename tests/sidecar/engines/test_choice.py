import asyncio
import importlib
import threading
from unittest.mock import Mock

import pytest

from sidecar.engines import choice
from sidecar.engines.choice import Engines
from tests.support.brokers import until


@pytest.fixture
def served(monkeypatch):
    served = []
    monkeypatch.setattr(
        "sidecar.engines.mitm.engine.MitmproxyEngine.serve",
        lambda self, stream, entry, http2: served.append((self, stream)),
    )
    return served


async def test_the_loop_runs_on_while_mitmproxy_is_imported(served, monkeypatch):
    engines, go_on = Engines(Mock(), "auto"), threading.Event()
    monkeypatch.setattr(
        choice, "import_module", lambda name: go_on.wait(5) and importlib.import_module(name)
    )

    engines.serve("first", Mock(), http2=True)
    engines.serve("second", Mock(), http2=True)
    await asyncio.sleep(0.01)
    assert served == []
    go_on.set()
    await until(lambda: len(served) == 2)
    engines.serve("third", Mock(), http2=True)

    assert sorted(stream for _, stream in served) == ["first", "second", "third"]
    assert len({engine for engine, _ in served}) == 1


async def test_an_import_that_fails_is_recorded_and_ends_the_connection(served, monkeypatch):
    gate, stream = Mock(), Mock()
    monkeypatch.setattr(choice, "import_module", Mock(side_effect=ImportError))

    Engines(gate, "auto").serve(stream, Mock(), http2=True)

    await until(lambda: stream.abort.called)
    assert (gate.refuse.call_count, served) == (1, [])
