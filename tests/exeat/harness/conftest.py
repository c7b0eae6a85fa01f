import os
from unittest import mock

import pytest

from exeat.sandboxes.client.local import Local
from tests.support.ca import Ca
from tests.support.harness import Managed
from tests.support.upstream import Upstream


@pytest.fixture(scope="session")
def shared_project(tmp_path_factory):
    """`lead` may do anything at what `project.curl` asks for, and `reviewer` may GET."""
    folder = tmp_path_factory.mktemp("harness")
    ca = Ca(folder / "ca")
    with Upstream(ca.server_context("api.test")) as api:
        rule = {"host": f"api.test:{api.port}", "addresses": ["127.0.0.1/32"]}
        config = {
            "agents": {
                "lead": {"allow": [rule]},
                "reviewer": {"parent": "lead", "allow": [rule | {"methods": ["GET"]}]},
                "keyless": {"allow": [rule], "secrets": ["unset"]},
            },
            "secrets": {"unset": {"source": "env:UNSET", "env": "KEY", "hosts": [rule["host"]]}},
            "profiles": {"other": {"version": 1}},
            "sandboxes": {"max_transfer": "20MB"},
            "upstream": {"ca_file": ca.file, "hosts": {"api.test": "127.0.0.1"}},
        }
        project = Managed(folder, config)
        project.curl = f"curl -s -o /dev/null -w %{{http_code}} -m 20 https://{rule['host']}/"
        yield project
        with project:  # which stops its manager
            pass


@pytest.fixture(scope="module")
def project(shared_project):
    """The manager outlasts a module, but its environment must not reach other tests."""
    with mock.patch.dict(os.environ, shared_project.env):
        shared_project.local = Local.of(shared_project.file)
        yield shared_project


@pytest.fixture
def box(project):
    with project.sandbox(agent="lead") as box:
        yield box
