"""One project for each module: a site, and agents with different rights to it."""

import pytest

from tests.support.ca import Ca
from tests.support.gateway import Gateway, Guest, issue
from tests.support.serve import Project
from tests.support.upstream import Upstream


class Scene:
    real = "ghp_" + "R3alT0ken" * 4
    weak = "Summer-2026"

    def __init__(self, folder, ca, site):
        self.folder, self.ca, self.site = folder, ca, site
        self.host = f"api.test:{site.port}"
        (folder / "token").write_text(self.real)
        (folder / "password").write_text(self.weak)
        self.rule = {"host": self.host, "addresses": ["127.0.0.1"]}
        secret = {"source": f"file:{folder}/token", "env": "TOKEN", "hosts": self.host}
        self.config = {
            "secrets": {
                "api": secret | {"git": True},
                "login": secret | {"mints": ["token"]},
                "weak": secret | {"source": f"file:{folder}/password"},
            },
            "agents": {
                "writer": {"allow": [self.rule], "secrets": ["api"]},
                "reader": {"allow": [self.rule | {"methods": ["GET"]}], "secrets": ["api"]},
                "minter": {"allow": [self.rule], "secrets": ["login"]},
                "careless": {"allow": [self.rule], "secrets": ["weak"]},
                "asker": {"allow": [self.rule], "ask": [{"host": self.host}]},
                "stranger": {"allow": [self.rule], "trust": "unverified"},
            },
            "upstream": {"ca_file": ca.file, "hosts": {"api.test": "127.0.0.1"}},
        }
        self.project = Project(folder / "project", self.config)

    def guest(self, agent, **order):
        return Guest(issue(self.project, agent, **order))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    ca = Ca(folder / "tls")
    with Upstream(ca.server_context("api.test")) as site:
        yield Scene(folder, ca, site)


@pytest.fixture
def scene(shared):
    shared.site.reset()
    return shared


@pytest.fixture
def own(scene, tmp_path):
    """A project that a test may change."""
    return Scene(tmp_path, scene.ca, scene.site)


@pytest.fixture(scope="module")
def gateway(shared):
    with Gateway(shared.project) as served:
        yield served
    assert "Traceback" not in served.log
