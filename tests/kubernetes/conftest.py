import json

import pytest

from exeat.config import load
from tests.support.kubernetes import Cluster
from tests.support.networks import NODE
from tests.support.stage import TOKEN

AGENTS = {
    "secrets": {"github": {"preset": "github", "source": "env:REAL_TOKEN"}},
    "agents": {
        "reviewer": {"secrets": ["github"], "task_budget": {"bytes": "1MB"}},
        "helper": {"parent": "reviewer", "allow": "inherit"},
        "brief": {"parent": "reviewer", "allow": "inherit", "ttl": "4s"},
        "jailed": {"profile": "strong"},
        "stranger": {"trust": "unverified"},
        "deployer": {},
    },
    "profiles": {"strong": {"version": 1, "isolation_level": "kernel"}},
    "identities": [{"service_accounts": ["agents/*"], "agents": ["reviewer", "jailed"]}],
    "kubernetes": {"runtime_classes": {"kernel": "gvisor"}, "devices": ["nvidia.com/gpu"]},
}
GATEWAY = {
    "url": "https://gateway.test:8443",
    "exchange_url": "https://gateway.test:8444",
    "address": "192.0.2.7",
    "namespace": "exeat",
    "labels": {"app": "gateway"},
}


@pytest.fixture
def configure(tmp_path):
    """Writes and loads an exeat.yaml, with these keys in its `kubernetes` section."""

    def configure(**keys):
        section = AGENTS["kubernetes"] | {"broker_url": "https://broker.test", "gateway": GATEWAY}
        file = tmp_path / "exeat.yaml"
        file.write_text(json.dumps({"version": 1, **AGENTS, "kubernetes": section | keys}))
        return load(file)

    return configure


@pytest.fixture
def config(configure):
    return configure()


@pytest.fixture(scope="module")
def cluster():
    """With the chart installed and running. `reviewer` may reach `api`, with its token."""
    with Cluster() as cluster:
        api = cluster.api = cluster.site("api.test")
        host = f"api.test:{api.port}"
        api.url = f"https://{host}"
        config = json.loads(json.dumps(AGENTS))
        config["secrets"]["github"]["hosts"] = [host]
        config["agents"]["reviewer"]["allow"] = [{"host": host, "addresses": [f"{NODE}/32"]}]
        config["upstream"] = {"ca_file": "upstream.pem", "hosts": {"api.test": NODE}}
        cluster.values = {
            "config": config,
            "files": {"upstream.pem": cluster.ca.file.read_text()},
            "namespaces": ["agents"],
            "broker": {"envFromSecrets": ["real"]},
        }
        cluster.add("Secret", "real", "exeat", stringData={"REAL_TOKEN": TOKEN})
        cluster.add("RuntimeClass", "gvisor", None, "node.k8s.io/v1", handler="runsc")
        cluster.install(cluster.values)
        yield cluster
