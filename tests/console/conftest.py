import pytest

from tests.support.ca import Ca
from tests.support.upstream import Upstream


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """An HTTPS server for shop.test and lake.test. `config` has two teams that may reach it."""
    folder = tmp_path_factory.mktemp("site")
    ca = Ca(folder / "ca")
    with Upstream(ca.server_context("shop.test", "lake.test")) as site:
        secrets, agents = {}, {}
        for agent, name in (("web", "shop"), ("data", "lake")):
            (folder / name).write_text(f"the-real-key-of-the-{name}")
            host = f"{name}.test:{site.port}"
            secrets[name] = {"source": f"file:{folder / name}", "env": "KEY", "hosts": [host]}
            agents[agent] = {
                "allow": [{"host": host, "addresses": ["127.0.0.1"]}],
                "deny": [{"host": host, "paths": ["/payroll/**"]}],
                "ask": [{"host": host, "methods": ["DELETE"]}],
                "secrets": [name],
                "budget": {"bytes": "5MB"},
            }
        agents["tests"] = {"parent": "web", "allow": "inherit", "secrets": ["shop"]}
        hosts = dict.fromkeys(("shop.test", "lake.test"), "127.0.0.1")
        upstream = {"ca_file": ca.file, "hosts": hosts}
        site.config = {"secrets": secrets, "agents": agents, "upstream": upstream}
        yield site
