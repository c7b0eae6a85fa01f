from contextlib import closing

import pytest

from broker.search.log import open_log
from broker.stores.config import StoresConfig
from broker.stores.opening import open_stores
from exeat.cli import main
from exeat.config import load
from exeat.outlets import forwarder
from tests.support.collector import Collector
from tests.support.scribe import Scribe
from tests.support.serve import Project


class Machine:
    """One machine's log and its configuration, whose commands run in this process."""

    def __init__(self, project, stores, log, collector, capsys):
        self.project, self.stores, self.log, self.collector = project, stores, log, collector
        self.scribe = Scribe(stores.archive)
        self._capsys = capsys
        self.configure()

    def configure(self, name="siem", project="acme", **settings):
        collector = {"url": self.collector.url, "send": ["requests", "acts"]} | settings
        self.project.write({"project": project, "collectors": {name: collector} if name else {}})

    def requests(self, *paths, **members):
        return [self.scribe.request(path=path, **members) for path in paths]

    def exeat(self, words, *options):
        """Returns the exit code, and all that it printed."""
        code = main([*words.split(), "-c", str(self.project.file), *options])
        return code, "".join(self._capsys.readouterr())

    def forward(self, *options):
        return self.exeat("audit forward", *options)

    def forwarder(self):
        config = load(self.project.file)
        return forwarder.Forwarder(config, "siem", self.log, self.stores.papers, self.project.home)


@pytest.fixture
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture
def machine(tmp_path, collector, capsys, monkeypatch):
    project = Project(tmp_path, {})
    monkeypatch.setenv("EXEAT_HOME", str(project.home))
    monkeypatch.delenv("EXEAT_BROKER", raising=False)
    monkeypatch.setattr(forwarder, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(forwarder, "POLL", 0.02)
    with (
        open_stores(StoresConfig(), project.home) as stores,
        closing(open_log(stores.archive, project.home)) as log,
    ):
        yield Machine(project, stores, log, collector, capsys)
