import pytest

from tests.support.ca import Ca
from tests.support.harness import Managed
from tests.support.upstream import Upstream


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """`lead` may do anything at `project.url`, and `reviewer` may GET."""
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
        with Managed(folder, config) as project:
            project.curl = f"curl -s -o /dev/null -w %{{http_code}} -m 20 https://{rule['host']}/"
            yield project


@pytest.fixture
def box(project):
    with project.sandbox(agent="lead") as box:
        yield box
