import copy

import pytest

from exeat.kubernetes.cluster import fence_gaps
from exeat.kubernetes.injection import inject, placeholders_in
from exeat.kubernetes.relay import with_credential
from exeat.kubernetes.validation import check_change, check_new
from policies.errors import ExeatError
from tests.support.kubernetes import pod
from tests.support.unsafe_pods import UNSAFE, unsafe


def variables(container):
    return {each["name"]: each.get("value", "") for each in container["env"]}


def workload(manifest):
    return manifest["spec"]["containers"][0]


@pytest.mark.parametrize("case", UNSAFE)
def test_an_unsafe_pod_is_refused(config, case):
    manifest, reason = unsafe(case)
    with pytest.raises(ExeatError, match=reason):
        inject(manifest, config)


def test_every_reason_is_given_at_once(config):
    with pytest.raises(ExeatError, match=r"(?s)hostPID.*hostIPC.*runAsUser"):
        inject(pod(hostPID=True, hostIPC=True, securityContext={"runAsUser": 0}), config)


def test_ordinary_features_are_left_alone(config):
    container = {
        "ports": [{"containerPort": 8080}, {"containerPort": 5353, "protocol": "UDP"}],
        "readinessProbe": {"httpGet": {"port": 9090}},
        "resources": {"limits": {"nvidia.com/gpu": 1, "memory": "1Gi"}},
        "securityContext": {"capabilities": {"add": ["NET_BIND_SERVICE"]}},
    }
    token = {"projected": {"sources": [{"serviceAccountToken": {"audience": "other"}}]}}
    spec = {"securityContext": {"runAsUser": 501}, "volumes": [{"name": "own", **token}]}
    injected = inject(pod(container=container, hostUsers=False, **spec), config)
    check_new(injected, config)
    assert "runAsUser" not in workload(injected)["securityContext"]
    inbound = injected["spec"]["initContainers"][0]["args"][4::2]
    assert inbound == ["8080/tcp", "9090/tcp", "5353/udp"]


def test_the_images_own_user_never_counts(configure):
    injected = inject(pod(), configure(workload_user=4242))
    context = workload(injected)["securityContext"]
    assert (context["runAsUser"], context["runAsGroup"]) == (4242, 4242)


def test_workload_and_sidecar_share_placeholders_and_no_real_secret_is_let_in(config):
    real = {"name": "GITHUB_TOKEN", "valueFrom": {"secretKeyRef": {"name": "real", "key": "t"}}}
    own = [real, {"name": "NO_PROXY", "value": "mine"}]
    injected = inject(pod(container={"env": own}), config)
    found = variables(workload(injected))
    assert placeholders_in(injected["spec"]) == {"github": found["GITHUB_TOKEN"]}
    assert found["GITHUB_TOKEN"] in found["GIT_CONFIG_VALUE_1"]
    assert found["NO_PROXY"] == "mine"
    assert real not in workload(injected)["env"]


def test_a_child_gets_only_its_own_secrets(config):
    assert "GITHUB_TOKEN" not in variables(workload(inject(pod("helper"), config)))


def test_injecting_again_follows_the_annotation(config):
    injected = inject(pod(), config)
    assert inject(injected, config, keep_placeholders=True) == injected
    injected["metadata"]["annotations"] = {"exeat.dev/agent": "helper", "exeat.dev/mode": "gateway"}
    again = inject(injected, config, keep_placeholders=True)
    assert not {"GITHUB_TOKEN", "GIT_CONFIG_COUNT"} & variables(workload(again)).keys()
    assert [each["args"][0] for each in again["spec"]["initContainers"]] == ["relay"]


def test_a_placeholder_that_could_be_guessed_is_not_kept(config):
    injected = inject(pod(), config)
    for each in injected["spec"]["initContainers"][1]["env"]:
        if each["name"] == "EXEAT_POD_PLACEHOLDERS":
            each["value"] = '{"github": "Bearer"}'
    with pytest.raises(ExeatError, match="env, of the container exeat-sidecar"):
        check_new(injected, config)
    kept = placeholders_in(inject(injected, config, keep_placeholders=True)["spec"])
    assert kept["github"].startswith("ghp_")


@pytest.mark.parametrize(
    ("manifest", "reason"),
    [
        (pod("reviwer"), "did you mean reviewer"),
        (pod(annotations={"exeat.dev/tasks": "a"}), "did you mean exeat.dev/task"),
        (pod(annotations={"Exeat.dev/task": "a"}), "did you mean exeat.dev/task"),
        (pod(annotations={"exeat.dev/task": "a/b"}), "can't name a task"),
        (pod(annotations={"exeat.dev/task": "a\n"}), "can't name a task"),
        (pod(annotations={"exeat.dev/task": 42}), "put it in quotes"),
        (pod(annotations={"exeat.dev/mode": "none"}), "sidecar or gateway"),
        (pod(None, {"exeat.dev/claimable": "helper", "exeat.dev/task": "a"}), "needs exeat.dev/a"),
        (pod("stranger"), "needs the isolation level vm, and no RuntimeClass"),
        (pod("jailed", runtimeClassName="runc"), "the RuntimeClass runc has container"),
    ],
)
def test_a_mistake_is_named(config, manifest, reason):
    with pytest.raises(ExeatError, match=reason):
        inject(manifest, config)


def test_the_nodes_resolver_will_do_only_for_a_broker_outside_the_cluster(configure):
    inject(pod(dnsPolicy="Default"), configure())
    with pytest.raises(ExeatError, match="could not find the broker"):
        inject(pod(dnsPolicy="Default"), configure(broker_url="https://broker.exeat.svc:8443"))


def test_a_stronger_runtime_class_stands_in_for_a_missing_one(configure):
    injected = inject(pod("jailed"), configure(runtime_classes={"vm": "kata"}))
    assert injected["spec"]["runtimeClassName"] == "kata"
    assert injected["spec"]["initContainers"][0]["args"][-2:] == ["--isolation", "vm"]


def test_a_key_is_never_copied_into_a_pod(configure, tmp_path):
    (tmp_path / "ca.pem").write_text("-----BEGIN CERTIFICATE-----\n-----BEGIN PRIVATE KEY-----\n")
    with pytest.raises(ExeatError, match="certificates and no key"):
        inject(pod(), configure(ca_file="ca.pem"))


LATER_WEBHOOKS = {
    "order": lambda spec: spec["initContainers"].insert(0, copy.deepcopy(spec["containers"][0])),
    "order of": lambda spec: spec["initContainers"].pop(0),
    "args, of": lambda spec: spec["initContainers"][0]["args"].append("--print"),
    "env, of": lambda spec: spec["initContainers"][1]["env"].append({"name": "PYTHONPATH"}),
    "lifecycle, of": lambda spec: spec["initContainers"][1].update(lifecycle={"postStart": {}}),
    "startupProbe, of": lambda spec: spec["initContainers"][1].pop("startupProbe"),
    "volume exeat-state": lambda spec: spec["volumes"][1].update(hostPath={"path": "/mnt"}),
    "mesh: runAsUser": lambda spec: spec["containers"].append({"name": "mesh", "image": "mesh"}),
    "must drop ALL": lambda spec: spec["containers"][0]["securityContext"].pop("capabilities"),
    "runtimeClassName|gateway|order": lambda spec: spec.update(runtimeClassName="gvisor"),
}


@pytest.mark.parametrize("reason", LATER_WEBHOOKS)
def test_a_later_webhooks_change_is_caught(config, reason):
    injected = inject(pod(), config)
    check_new(injected, config)
    LATER_WEBHOOKS[reason](injected["spec"])
    with pytest.raises(ExeatError, match=reason):
        check_new(injected, config)


def test_a_pod_from_before_the_label_cannot_be_made_to_look_governed(config):
    before = pod(None)
    after = copy.deepcopy(before)
    after["metadata"]["annotations"]["note"] = "fine"
    check_change(after, before, config)
    after["metadata"]["annotations"]["exeat.dev/agent"] = "reviewer"
    with pytest.raises(ExeatError, match="can't be changed"):
        check_change(after, before, config)


def test_an_ephemeral_container_is_kept_from_the_user_that_the_pod_was_made_with(configure):
    before = inject(pod(), configure(sidecar_user=7000))
    after, debug = copy.deepcopy(before), copy.deepcopy(workload(before))
    debug["securityContext"]["runAsUser"] = 7000
    after["spec"]["ephemeralContainers"] = [debug]
    with pytest.raises(ExeatError, match="7000 is the sidecar's"):
        check_change(after, before, configure())


@pytest.mark.parametrize(
    ("selector", "selects"),
    [
        ({}, True),
        ({"matchLabels": {"app": "b"}}, False),
        ({"matchExpressions": [{"key": "app", "operator": "In", "values": ["a"]}]}, True),
        ({"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["a"]}]}, False),
        ({"matchExpressions": [{"key": "tier", "operator": "NotIn", "values": ["a"]}]}, True),
        ({"matchExpressions": [{"key": "tier", "operator": "Exists"}]}, False),
        ({"matchExpressions": [{"key": "tier", "operator": "DoesNotExist"}]}, True),
    ],
)
def test_a_fence_must_select_the_pod_and_lead_nowhere_else(config, selector, selects):
    spec = {"podSelector": selector, "policyTypes": ["Egress"], "egress": [{}]}
    policies = [{"metadata": {"name": "wide"}, "spec": spec}]
    (gap,) = fence_gaps(policies, {"app": "a"}, config.kubernetes.gateway)
    assert ("wide lets it past" if selects else "no NetworkPolicy") in gap


def test_the_relay_sends_its_own_credential_alone():
    head = b"CONNECT a.test:443 HTTP/1.1\r\nproxy-authorization: Basic eA==\r\nHost: a\r\n\r\n"
    assert with_credential(head, "pass") == (
        b"CONNECT a.test:443 HTTP/1.1\r\nProxy-Authorization: Bearer pass\r\nHost: a\r\n\r\n"
    )
