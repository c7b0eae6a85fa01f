"""What the chart renders. `test_cluster.py` installs it."""

import json
import subprocess
from contextlib import closing

import pytest
import yaml

from exeat.config import load
from tests.support.kubernetes import CHART
from tests.support.programs import ROOT, program
from tests.support.vault import VaultServer
from tokenizer.vault.client import Vault

FLEET = {
    "redis": {"url": "rediss://redis.test:6379/0", "existingSecret": "redis", "caFile": "ca.pem"},
    "postgres": {"url": "postgresql://exeat@db.test/exeat", "existingSecret": "db"},
    "vault": {"address": "https://vault.test:8200", "role": "exeat"},
    "files": {"ca.pem": "text"},
    "serviceMonitor": {"enabled": True},
    "networkPolicy": {"metricsFrom": [{"namespaceSelector": {}}]},
}


@pytest.fixture
def helm(tmp_path):
    def helm(*words, values):
        (empty := tmp_path / "kubeconfig").touch(0o600)
        return subprocess.run(
            [program("helm"), *words, CHART, "--namespace", "exeat", "--values", "-"],
            env={"HOME": str(tmp_path), "KUBECONFIG": str(empty)},
            input=json.dumps(values),
            capture_output=True,
            text=True,
            timeout=60,
        )

    return helm


@pytest.fixture
def render(helm, tmp_path):
    """The manifests by kind and name, and the broker's configuration."""

    def render(values):
        done = helm("template", "exeat", values=values)
        assert done.returncode == 0, done.stderr
        found = filter(None, yaml.load_all(done.stdout, yaml.CSafeLoader))
        made = {(each["kind"], each["metadata"]["name"]): each for each in found}
        for name, text in made["ConfigMap", "exeat-config"]["data"].items():
            (tmp_path / name).write_text(text)
        return made, load(tmp_path / "exeat.yaml")

    return render


@pytest.fixture(scope="module")
def vault(tmp_path_factory):
    with VaultServer(tmp_path_factory.mktemp("vault"), tls=True) as server:
        server.put("secret/a", token="real")
        yield server


EXAMPLE = yaml.safe_load((ROOT / "examples/kubernetes/values.yaml").read_text())


@pytest.mark.parametrize("values", [{}, EXAMPLE, FLEET], ids=["bare", "example", "fleet"])
def test_it_passes_lint_and_its_configuration_loads(helm, render, values):
    done = helm("lint", "--strict", values=values)
    assert done.returncode == 0, done.stdout
    config = render(values)[1]
    assert config.kubernetes.audience == config.service.token_review.audience


def test_a_first_try_is_one_replica_with_a_volume(render):
    made, config = render({})
    assert made["Deployment", "exeat-broker"]["spec"]["replicas"] == 1
    assert ("PersistentVolumeClaim", "exeat-broker") in made
    assert config.stores.redis is None


def test_a_fleet_has_replicas_and_takes_its_stores_by_address(render):
    made, config = render(FLEET)
    broker = made["Deployment", "exeat-broker"]["spec"]
    (container,) = broker["template"]["spec"]["containers"]
    assert broker["replicas"] == 2
    assert {("PodDisruptionBudget", "exeat-broker"), ("ServiceMonitor", "exeat")} <= made.keys()
    assert config.stores.postgres.password == "file:/etc/exeat/postgres/password"
    assert "/etc/exeat/postgres" in [each["mountPath"] for each in container["volumeMounts"]]
    assert {"name": "VAULT_AUTH_METHOD", "value": "kubernetes"} in container["env"]


@pytest.mark.parametrize("method", ["token", "approle"])
def test_the_vault_values_log_in_to_a_real_vault(render, tmp_path, vault, method):
    secret = {"VAULT_TOKEN": vault.token_for("secret/data/a")}
    values = {"address": vault.address, "caFile": "vault.pem", "existingSecret": "vault"}
    if method == "approle":
        login = vault.approle(vault.policy({"secret/data/a": "read"}))
        secret = {key: login[key] for key in ("VAULT_ROLE_ID", "VAULT_SECRET_ID")}
        values |= {"authMethod": method, "authMount": login["VAULT_AUTH_MOUNT"]}
    made, _ = render({"vault": values, "files": {"vault.pem": vault.ca_file.read_text()}})
    (container,) = made["Deployment", "exeat-broker"]["spec"]["template"]["spec"]["containers"]
    assert container["envFrom"] == [{"secretRef": {"name": "vault"}}]
    own = {
        e["name"]: e["value"].replace("/etc/exeat/config", str(tmp_path)) for e in container["env"]
    }
    with closing(Vault(secret | own | {"HOME": str(tmp_path)})) as client:
        assert client.call("GET", "secret/data/a")["data"]["data"] == {"token": "real"}


def test_with_existing_secrets_it_renders_the_same_each_time(render):
    values = {key: {"existingSecret": key.lower()} for key in ("keys", "adminToken", "tls")}
    values["tls"]["caBundle"] = "text"
    made = render(values)[0]
    assert made == render(values)[0]
    assert not any(kind == "Secret" for kind, _ in made)


def test_without_a_gateway_nothing_may_be_one(render):
    made, config = render({"gateway": {"enabled": False}, "namespaces": ["agents"]})
    assert (config.kubernetes.gateway, config.identities) == (None, ())
    assert ("Deployment", "exeat-gateway") not in made


def test_the_fence_has_one_gate_and_no_dns(render):
    made, _ = render({"namespaces": ["agents"], "networkPolicy": {"enabled": False}})
    (rule,) = made["NetworkPolicy", "exeat-fence.exeat"]["spec"]["egress"]
    gateway = made["Deployment", "exeat-gateway"]["spec"]["selector"]
    assert [peer["podSelector"] for peer in rule["to"]] == [gateway]
    assert rule["ports"] == [{"port": 8443}, {"port": 8444}]


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"broker": {"replicas": 2}}, "budgets of its own"),
        ({"redis": FLEET["redis"]}, "both redis and postgres"),
        (FLEET | {"postgres": {"url": "postgresql://a:b@db.test/c"}}, "holds a password"),
        ({"vault": {"caFile": "ca.pem"}}, "not a name under files"),
        ({"gatway": {}}, "gatway"),
        ({"tls": {"existingSecret": "mine"}}, "needs tls.caBundle"),
        ({"serviceMonitor": {"enabled": True}}, "metricsFrom"),
    ],
)
def test_values_that_cannot_work_are_refused(helm, values, reason):
    done = helm("template", "exeat", values=values)
    assert done.returncode and reason in done.stderr
