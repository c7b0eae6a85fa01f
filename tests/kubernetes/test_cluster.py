"""The chart in a real API server, which calls the real webhook. Then the pods that it stored run.

One file, since they share a cluster. The tests that change the release come last.
"""

import json
import os
import re
import signal
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
import yaml

from broker.audit import audit_rows
from exeat.kubernetes.manifests import inject_stream
from exeat.kubernetes.terms import CREDENTIAL_PATH, DEPARTURE_PATH
from tests.support.kubernetes import RBAC, Refused, pod
from tests.support.networks import NODE
from tests.support.programs import ROOT, wait_until
from tests.support.stage import TOKEN
from tests.support.stores import StoreServers
from tests.support.unsafe_pods import UNSAFE, unsafe
from tests.support.upstream import reply
from tests.support.vault import VaultServer

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples/kubernetes"
THEIRS = ROOT.parent / "shared/data/agent-sandbox"
GATEWAY_MODE = {"exeat.dev/mode": "gateway"}
JSON = {"Content-Type": "application/json"}
FROM_VAULT = f"ghp_{'v' * 36}"
NETWORKING = "networking.k8s.io/v1"


def names(containers):
    return [each["name"] for each in containers]


def call(cluster, path, options=""):
    header = '-H "Authorization: Bearer $GITHUB_TOKEN"'
    return f"curl -sS -m 20 {header} {options} {cluster.api.url}{path}"


def row(cluster, path):
    def settled():
        rows = (each for each in audit_rows(cluster.broker_home) if each.path == path)
        return next((each for each in rows if each.outcome not in ("open", "unknown")), None)

    return wait_until(settled, f"{path} to reach the broker's log")


def received(cluster, path):
    return [each["Authorization"] for each in cluster.api.requests if each.target == path]


# Admission.


def test_a_pod_comes_back_injected(cluster):
    stored = cluster.create(pod(initContainers=[{"name": "clone", "image": "git"}]))
    spec = stored["spec"]
    assert names(spec["initContainers"]) == ["exeat-init", "exeat-sidecar", "clone"]
    assert spec["initContainers"][1]["restartPolicy"] == "Always"
    for container in (spec["initContainers"][2], *spec["containers"]):
        variables = {each["name"]: each.get("value") for each in container["env"]}
        assert re.fullmatch("ghp_[A-Za-z0-9]{36}", variables["GITHUB_TOKEN"])
        assert names(container["volumeMounts"]) == ["exeat-trust"]
    assert TOKEN not in json.dumps(stored)


@pytest.mark.parametrize("case", UNSAFE)
def test_an_unsafe_pod_is_refused_with_the_reason(cluster, case):
    manifest, reason = unsafe(case)
    with pytest.raises(Refused, match=rf"(?s)exeat\.dev.* denied .*{reason}"):
        cluster.create(manifest)


def test_only_labelled_namespaces_are_governed(cluster):
    cluster.namespace("others", {})
    assert "initContainers" not in cluster.create(pod(None, hostNetwork=True), "others")["spec"]
    with pytest.raises(Refused, match=r"has no annotation exeat\.dev/agent"):
        cluster.create(pod(None))


def test_an_annotation_alone_grants_nothing(cluster):
    with pytest.raises(Refused, match="agents/default may not run as deployer"):
        cluster.create(pod("deployer"))
    with pytest.raises(Refused, match="may not run as deployer"):
        cluster.create(pod(None, {"exeat.dev/claimable": "reviewer, deployer"}))


@pytest.mark.parametrize(
    ("group", "resource", "verb"),
    [
        ("", "serviceaccounts/token", "create"),
        ("batch", "jobs", "create"),
        ("networking.k8s.io", "networkpolicies", "delete"),
    ],
)
def test_a_workload_gets_no_token_of_a_powerful_service_account(cluster, group, resource, verb):
    name = resource.replace("/", "-")
    cluster.add("ServiceAccount", name)
    manifest = pod(serviceAccountName=name, automountServiceAccountToken=True)
    mounts = cluster.create(manifest, dry=True)["spec"]["containers"][0]["volumeMounts"]
    assert any(each["name"].startswith("kube-api-access") for each in mounts)

    rule = {"apiGroups": [group], "resources": [resource], "verbs": [verb]}
    rule["resourceNames"] = [name] if "/" in resource else []
    cluster.add("ClusterRole", name, None, RBAC, rules=[rule])
    cluster.bind(name, "ServiceAccount", name)
    wait_for_refusal(lambda: cluster.create(manifest, dry=True), f"may {verb} {resource}")
    own = {"name": "own", "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}}
    with pytest.raises(Refused, match=f"may {verb} {resource}"):
        cluster.create(pod(serviceAccountName=name, volumes=[own]))
    assert cluster.create(pod(serviceAccountName=name)), "with no token, its rights are no matter"


def test_whoever_may_edit_a_namespace_cannot_have_the_sidecars_token(cluster):
    stored, editor = cluster.create(pod()), ("ops", "editors")
    cluster.bind("system:aggregate-to-edit", "Group", "editors")  # the rules of the role `edit`
    wait_for_refusal(lambda: cluster.token(stored, "exeat-broker", editor), "only a kubelet may")
    assert cluster.token(stored, None, editor) and cluster.token(stored, "vault", editor)


def wait_for_refusal(attempt, reason):
    def refused():
        try:
            attempt()
        except Refused as refusal:
            return reason in str(refusal)
        return False

    wait_until(refused, reason)


def test_a_pod_that_claims_to_be_injected_is_injected_anew(cluster):
    forged = cluster.create(pod(), dry=True)
    genuine = json.loads(json.dumps(forged["spec"]["initContainers"]))
    forged["spec"]["initContainers"][0]["command"] = ["true"]
    forged["spec"]["initContainers"][1]["image"] = "busybox"
    init, sidecar = cluster.create(forged)["spec"]["initContainers"]
    assert (init, sidecar["image"]) == (genuine[0], genuine[1]["image"])
    assert sidecar["env"] != genuine[1]["env"], "each pod has placeholders of its own"


def test_a_webhook_that_runs_after_ours_cannot_undo_it(cluster):
    other = cluster.site(NODE)

    def answer(request, wire):
        patch = [{"op": "add", "path": "/spec/initContainers/0/args/-", "value": "--print"}]
        response = {"uid": json.loads(request.body)["request"]["uid"], "allowed": True}
        response |= {
            "patchType": "JSONPatch",
            "patch": b64encode(json.dumps(patch).encode()).decode(),
        }
        review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
        return reply(json.dumps(review | {"response": response}), 200, JSON)

    other.answer = answer
    trust = b64encode(cluster.ca.file.read_bytes()).decode()
    hook = {
        "name": "later.example.com",
        "clientConfig": {"url": f"https://{NODE}:{other.port}/", "caBundle": trust},
        "rules": [
            {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["*"], "resources": ["pods"]}
        ],
        "objectSelector": {"matchLabels": {"later": "yes"}},
        "reinvocationPolicy": "IfNeeded",  # so it has the last word
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    }
    version = "admissionregistration.k8s.io/v1"
    cluster.add("MutatingWebhookConfiguration", "later", None, version, webhooks=[hook])
    (manifest := pod())["metadata"]["labels"] = {"later": "yes"}
    wait_for_refusal(
        lambda: cluster.create(manifest, dry=True), "args, of the container exeat-init"
    )


def test_what_other_admission_steps_add_is_tolerated(cluster):
    limit = {"type": "Container", "default": {"cpu": "1", "ephemeral-storage": "1Gi"}}
    cluster.add("LimitRange", "defaults", spec={"limits": [limit]})

    def limits():
        return cluster.create(pod())["spec"]["initContainers"][1]["resources"]["limits"]

    wait_until(lambda: "cpu" in limits(), "the LimitRange to apply")


@pytest.mark.parametrize("below", ["", "/status"])
def test_what_governs_a_running_pod_cannot_be_changed(cluster, below):
    stored = cluster.create(pod())
    for key, change in (
        ("annotations", {"exeat.dev/agent": "helper"}),
        ("annotations", {"exeat.dev/agent": None}),
        ("annotations", {"exeat.dev/task": "fresh-budget"}),
        ("annotations", {"k8s.v1.cni.cncf.io/networks": "second"}),
        ("labels", {"exeat.dev/mode": None}),
    ):
        with pytest.raises(Refused, match=next(iter(change))):
            cluster.patch(stored, {"metadata": {key: change}}, below)
    changed = cluster.patch(stored, {"metadata": {"labels": {"team": "web"}}}, below)
    assert changed["metadata"]["labels"]["team"] == "web"


def test_the_workloads_image_can_be_changed_and_the_sidecars_cannot(cluster):
    stored = cluster.create(pod())
    cluster.patch(stored, {"spec": {"containers": [{"name": "agent", "image": "other"}]}})
    with pytest.raises(Refused, match="images of exeat's containers"):
        change = {"initContainers": [{"name": "exeat-sidecar", "image": "other"}]}
        cluster.patch(stored, {"spec": change})


def test_an_ephemeral_container_is_held_to_the_same_rules(cluster):
    stored = cluster.create(pod())

    def debug(**fields):
        change = {"ephemeralContainers": [{"name": "debug", "image": "busybox", **fields}]}
        return cluster.patch(stored, {"spec": change}, "/ephemeralcontainers")

    for fields, reason in (
        ({"securityContext": {"runAsUser": 15001}}, "the user 15001 is the sidecar's"),
        ({"securityContext": {"capabilities": {"add": ["NET_ADMIN"]}}}, "NET_ADMIN"),
        ({"securityContext": {"privileged": True}}, "privileged"),
        ({"targetContainerName": "exeat-sidecar"}, "targetContainerName"),
        ({"volumeMounts": [{"name": "exeat-token", "mountPath": "/t"}]}, "exeat-token"),
    ):
        with pytest.raises(Refused, match=reason):
            debug(**fields)
    spec = debug(targetContainerName="agent")["spec"]
    for key in ("env", "securityContext", "volumeMounts"):
        assert spec["ephemeralContainers"][0][key] == spec["containers"][0][key]


def test_nothing_may_be_run_in_the_sidecar(cluster):
    path = f"/api/v1/namespaces/agents/pods/{cluster.create(pod())['metadata']['name']}/exec"
    with pytest.raises(Refused, match="holds real secrets"):
        cluster.call("POST", f"{path}?container=exeat-sidecar&command=true&stdout=true")
    with pytest.raises(Refused, match="does not have a host assigned"):
        cluster.call("POST", f"{path}?container=agent&command=true&stdout=true")


def test_a_profiles_isolation_becomes_a_runtime_class_in_gateway_mode(cluster):
    stored = cluster.create(pod("jailed"))
    assert stored["spec"]["runtimeClassName"] == "gvisor"
    assert stored["metadata"]["labels"] == {"exeat.dev/mode": "gateway"}
    assert names(stored["spec"]["initContainers"]) == ["exeat-sidecar"]


def test_gateway_mode_meets_the_restricted_standard_and_needs_its_fence(cluster):
    labels = {"exeat.dev/governed": "true", "pod-security.kubernetes.io/enforce": "restricted"}
    cluster.namespace("strict", labels)
    with pytest.raises(Refused, match="violates PodSecurity"):
        cluster.create(pod(), "strict")
    # Pod security comes first, so this one has passed it.
    with pytest.raises(Refused, match="strict/default may not run as reviewer"):
        cluster.create(pod(annotations=GATEWAY_MODE), "strict")

    spec = {"podSelector": {"matchLabels": {"open": "yes"}}, "egress": [{"ports": [{"port": 53}]}]}
    cluster.add("NetworkPolicy", "dns", version=NETWORKING, spec=spec)
    stored = cluster.create(manifest := pod(annotations=GATEWAY_MODE))
    with pytest.raises(Refused, match="the NetworkPolicy dns lets it past the gateway"):
        cluster.patch(stored, {"metadata": {"labels": {"open": "yes"}}})
    manifest["metadata"] |= {"name": "open", "labels": {"open": "yes"}}
    with pytest.raises(Refused, match="the NetworkPolicy dns lets it past the gateway"):
        cluster.create(manifest)


def test_what_exeat_inject_writes_is_admitted(cluster, config):
    text, _ = inject_stream((EXAMPLES / "job.yaml").read_text(), config)
    cluster.tool("kubectl", "apply", "--validate=strict", "-f", "-", stdin=text)
    template = cluster.get("jobs", "review", group="apis/batch/v1")["spec"]["template"]
    template["metadata"]["name"] = "review-1"
    stored = cluster.create({"apiVersion": "v1", "kind": "Pod", **template})
    assert names(stored["spec"]["initContainers"]) == ["exeat-init", "exeat-sidecar"]
    variables = names(stored["spec"]["containers"][0]["env"])
    assert len(variables) == len(set(variables))


def test_the_agent_sandbox_manifests_pass_its_crds(cluster, config):
    if not THEIRS.is_dir():
        pytest.skip("agent-sandbox's CRDs are not in ../shared/data")
    for file in THEIRS.glob("extensions.*.yaml"):
        definition = yaml.load(file.read_text(), yaml.CSafeLoader)
        del definition["spec"]["conversion"]  # its controller's webhook, which is not here
        cluster.create(definition, None)

    def create(manifest):
        try:
            return cluster.create(manifest, dry=True)
        except Refused as refusal:
            if refusal.status != 404:  # the kind is not served yet
                raise

    text = (EXAMPLES / "agent-sandbox.yaml").read_text()
    manifests = [*yaml.safe_load_all(text), *yaml.safe_load_all(inject_stream(text, config)[0])]
    with ThreadPoolExecutor(len(manifests)) as threads:  # a new CRD holds each back for 2 s
        made = threads.map(lambda each: wait_until(lambda: create(each), each["kind"]), manifests)
        assert len(list(made)) == 6
    with pytest.raises(Refused, match="unknown field"):
        cluster.create(manifests[0] | {"spec": manifests[0]["spec"] | {"podTemplates": {}}})


# The broker.


def test_the_broker_takes_a_token_of_its_own_audience_from_a_living_pod(cluster):
    def ask(token, agent="reviewer"):
        return cluster.ask_broker("POST", CREDENTIAL_PATH, token, {"agent": agent})[0]

    stored = cluster.create(pod())
    assert ask(cluster.token(stored, "exeat-broker")) == 200
    assert ask(cluster.token(stored, "exeat-broker"), "deployer") == 403
    assert ask(cluster.token(stored)) == 401
    assert ask(cluster.token(stored, "vault")) == 401
    token = cluster.token(stored := cluster.create(pod()), "exeat-broker")
    cluster.call("DELETE", f"/api/v1/namespaces/agents/pods/{stored['metadata']['name']}")
    assert ask(token) == 401


def credentials(cluster, stored):
    admin = cluster.secret("exeat-admin")["token"]
    listed = cluster.ask_broker("GET", "/v1/credentials", admin)[1]
    return [each for each in listed if each["sandbox"] == f"agents/{stored['metadata']['name']}"]


def test_a_pod_can_end_only_its_own_credential(cluster):
    own, other = cluster.create(pod()), cluster.create(pod())
    tokens = [cluster.token(each, "exeat-broker") for each in (other, own)]
    order = {"agent": "reviewer", "sandbox": "somebody-else"}
    issued = cluster.ask_broker("POST", CREDENTIAL_PATH, tokens[1], order)[1]
    for token, left in zip(tokens, (1, 0), strict=True):
        body = {"password": issued["password"]}
        assert cluster.ask_broker("POST", DEPARTURE_PATH, token, body)[0] == 204
        assert len(credentials(cluster, own)) == left
    assert cluster.ask_broker("POST", CREDENTIAL_PATH, tokens[1], order)[0] == 200, "it restarted"


@pytest.mark.parametrize("asks_at_once", [True, False])
def test_revoking_one_credential_shuts_the_pod_out(cluster, asks_at_once):
    def ask(stored):
        token = cluster.token(stored, "exeat-broker")
        return cluster.ask_broker("POST", CREDENTIAL_PATH, token, {"agent": "reviewer"})[0]

    stored, bystander = cluster.create(manifest := pod()), cluster.create(pod())
    assert [ask(stored), ask(stored), ask(bystander)] == [200] * 3
    path = f"/v1/credentials/{credentials(cluster, stored)[0]['id']}"
    assert cluster.ask_broker("DELETE", path, cluster.secret("exeat-admin")["token"])[0] == 200
    assert not asks_at_once or ask(stored) == 403
    wait_until(lambda: not credentials(cluster, stored), "its other credential to end")
    assert ask(stored) == 403
    assert credentials(cluster, bystander)
    cluster.call("DELETE", f"/api/v1/namespaces/agents/pods/{manifest['metadata']['name']}")
    assert ask(cluster.create(manifest)) == 200, "a new pod of the same name"


# Running pods.


def test_a_pod_in_sidecar_mode_from_its_first_call_to_its_last_record(cluster):
    stored = cluster.create(pod(annotations={"exeat.dev/task": "PR-42"}))
    with cluster.run(stored) as running:
        assert running.shell(call(cluster, "/first")) == "ok"
        assert running.shell(call(cluster, "/captured", "--noproxy '*'")) == "ok"
        assert received(cluster, "/first") == received(cluster, "/captured") == [f"Bearer {TOKEN}"]
        seen = running.shell(
            "id -u; ls -A /var/run/secrets/exeat.dev /var/lib/exeat; touch /etc/exeat-ca/new;"
            "curl -sS --noproxy '*' http://127.0.0.1:15090/metrics; env"
        )
        assert seen.startswith("1000\n") and TOKEN not in seen
        assert seen.count("No such file") == 2 and "Read-only" in seen
        assert "curl: (7)" in seen

        bundle = (running.folder / "exeat-trust/ca-bundle.pem").read_text()
        running.containers["exeat-sidecar"].stop(signal.SIGKILL)
        assert "curl: (7)" in running.shell(
            call(
                cluster,
                "/dead",
                f"--noproxy '*' --resolve api.test:{cluster.api.port}:{cluster.api.address}",
            )
        )
        assert received(cluster, "/dead") == []
        sidecar = running.start("exeat-sidecar")
        running.await_probe("exeat-sidecar", "startupProbe")
        assert (running.folder / "exeat-trust/ca-bundle.pem").read_text() == bundle
        assert running.shell(call(cluster, "/last")) == "ok"
        assert sidecar.stop() == 0, sidecar.log

    assert "/last" in [each.path for each in audit_rows(cluster.broker_home)]
    found = row(cluster, "/first")
    assert (found.agent, found.sandbox) == ("reviewer/PR-42", f"agents/{running.name}")
    assert found.launched_by == "system:serviceaccount:agents:default"


def claim(cluster, running, agent):
    """What agent-sandbox's controllers do with the example's claim, and then the kubelet."""
    *_, manifest = yaml.safe_load_all((EXAMPLES / "agent-sandbox.yaml").read_text())
    annotations = manifest["spec"]["additionalPodMetadata"]["annotations"]
    change = {"metadata": {"annotations": annotations | {"exeat.dev/agent": agent}}}
    running.sync(cluster.patch(running.pod, change))


def once_bound(running, script):
    wait_until(lambda: "serving reviewer" in running.containers["exeat-sidecar"].log, "the claim")
    return running.shell(script)


def test_a_warm_pod_refuses_everything_until_it_is_claimed_and_binds_once(cluster):
    template, *_ = yaml.safe_load_all((EXAMPLES / "agent-sandbox.yaml").read_text())
    template = template["spec"]["podTemplate"]
    template["metadata"]["name"] = "warm"
    with cluster.run(cluster.create({"apiVersion": "v1", "kind": "Pod", **template})) as running:
        assert "not_bound" in running.shell(call(cluster, "/early"))
        with pytest.raises(Refused, match="'jailed' is not among the agents"):
            claim(cluster, running, "jailed")
        claim(cluster, running, "reviewer")
        assert once_bound(running, call(cluster, "/claimed")) == "ok"
        assert (received(cluster, "/early"), received(cluster, "/claimed")) == (
            [],
            [f"Bearer {TOKEN}"],
        )
        with pytest.raises(Refused, match="can't be changed now"):
            claim(cluster, running, "helper")

        # Even if the webhook were out of the way, and the sidecar started again.
        running.pod["metadata"]["annotations"]["exeat.dev/agent"] = "helper"
        running.sync(running.pod)
        running.containers["exeat-sidecar"].stop()
        sidecar = running.start("exeat-sidecar")
        running.await_probe("exeat-sidecar", "startupProbe")
        assert "serving reviewer/PR-42\n" in sidecar.log


def test_a_sidecar_whose_agent_the_broker_refuses_is_never_ready(cluster):
    stored = cluster.create(pod())
    stored["metadata"]["annotations"]["exeat.dev/agent"] = "deployer"  # as if with no webhook
    with pytest.raises(AssertionError, match="deployer"):
        cluster.run(stored)


def test_a_pod_in_gateway_mode(cluster):
    cluster.deploy("gateway")
    brief = cluster.enter_context(cluster.run(cluster.create(pod("brief", GATEWAY_MODE))))
    lapsed = time.time() + 4  # its first credential, by its ttl
    stored = cluster.create(pod(None, GATEWAY_MODE | {"exeat.dev/claimable": "reviewer"}))
    with cluster.run(stored) as running:
        relay = running.containers["exeat-sidecar"]
        assert "403" in running.shell(call(cluster, "/unclaimed"))
        claim(cluster, running, "reviewer")
        assert once_bound(running, call(cluster, "/relayed")) == "ok", relay.log
        assert received(cluster, "/relayed") == [f"Bearer {TOKEN}"]
        plain = running.shell("curl -sS http://refused.test/one http://refused.test/two")
        assert plain.count('"not_allowed"') == 2
        assert "No such file" in running.shell("ls /var/run/secrets/exeat.dev")
        assert [each["path"] for each in credentials(cluster, stored)] == ["reviewer/PR-42"]
        assert relay.stop() == 0
        assert credentials(cluster, stored) == []
    assert row(cluster, "/relayed").sandbox == f"agents/{running.name}"

    with brief, cluster.components["gateway"]:
        time.sleep(max(0, lapsed - time.time()))
        wait_until(lambda: brief.shell(call(cluster, "/renewed")) == "ok", "the next credential")


def read_the_log(cluster):
    """By the commands in the chart's notes."""
    address = cluster.services()["exeat-broker.exeat.svc.cluster.local"]
    lines = cluster.notes.partition("3. See what it did.\n\n")[2].partition("\n\n")[0].splitlines()
    assert "port-forward service/exeat-broker 8443" in lines[0]
    with cluster.forwarded(8443, address):  # kubectl would need a kubelet
        return cluster.tool("bash", "-ec", "\n".join(lines[1:]) + " --format csv")


# The release.


@pytest.fixture(scope="module")
def upgraded(cluster):
    """To all that a fleet has, at once, since upgrades are slow. Returns the old Secrets."""
    before, values = secrets(cluster), cluster.values
    with cluster.node.entered():
        servers = cluster.enter_context(StoreServers())
        vault = cluster.enter_context(VaultServer(cluster.folder / "vault"))
        vault.put("secret/github", token=FROM_VAULT)
        vault.call("POST", "sys/auth/cluster", {"type": "kubernetes"})
        api = {
            "kubernetes_host": f"https://{NODE}",
            "kubernetes_ca_cert": cluster.ca.file.read_text(),
        }
        vault.call("POST", "auth/cluster/config", api | {"disable_local_ca_jwt": True})
        role = {"bound_service_account_names": "exeat-broker"}
        role |= {"bound_service_account_namespaces": "exeat"}
        role |= {"token_policies": [vault.policy({"secret/data/github": "read"})]}
        vault.call("POST", "auth/cluster/role/exeat", role)

    def reachable(url):
        cluster.enter_context(cluster.forwarded(urlsplit(url).port, "127.0.0.1", listen=NODE))
        return url.replace("127.0.0.1", NODE)

    for name in ("redis", "postgres"):
        password = (servers.folder / name).read_text()
        cluster.add("Secret", name, "exeat", stringData={"password": password})
        values[name] = {"url": reachable(getattr(servers.config, name).url), "existingSecret": name}
    values["vault"] = {"address": reachable(vault.address), "role": "exeat", "authMount": "cluster"}
    values["tls"] = {"extraNames": ["exeat.example.com"]}
    values["files"]["org.rego"] = (
        'package exeat.org\n\ndeny contains "no" if input.request.path == "/no"\n'
    )
    values["config"] |= {"service": {"strict": True}, "policy": {"rego": ["org.rego"]}}
    values["config"]["secrets"]["github"]["source"] = "vault:secret/github#token"
    cluster.helm("upgrade", values)
    cluster.components["broker"].close()
    cluster.deploy("broker")
    return before


def secrets(cluster):
    kept = ("keys", "admin", "ca", "broker-tls", "gateway-tls", "webhook-tls")
    return {name: cluster.secret(f"exeat-{name}") for name in kept}


def test_keys_and_certificates_survive_an_upgrade(cluster, upgraded):
    after = secrets(cluster)
    assert {name for name in after if after[name] != upgraded[name]} == {"broker-tls"}, "new names"
    assert after["broker-tls"]["ca.crt"] == upgraded["broker-tls"]["ca.crt"]
    assert cluster.create(pod())["spec"]["initContainers"], "the running webhook is still trusted"


def test_a_strict_fleet_with_vault_and_rego_has_the_decision_of_a_killed_pod(cluster, upgraded):
    assert "Redis and PostgreSQL" in cluster.components["broker"].containers["broker"].log
    with cluster.run(cluster.create(pod())) as running:
        assert json.loads(running.shell(call(cluster, "/no")))["reason"].endswith("no")
        sidecar = running.containers["exeat-sidecar"]
        cluster.api.answer = lambda *_: os.kill(sidecar.pid, signal.SIGKILL)
        assert "curl:" in running.shell(call(cluster, "/killed"))
    assert received(cluster, "/killed") == [f"Bearer {FROM_VAULT}"]
    wait_until(lambda: "/killed" in read_the_log(cluster), "the decision, read as the notes say")


def test_with_the_webhook_down_no_pod_starts_and_running_ones_can_end(cluster):
    manifest = pod()
    manifest["metadata"]["finalizers"] = ["example.com/held"]
    stored = cluster.create(manifest)
    assert cluster.components["webhook"].containers["webhook"].stop() == 0
    with pytest.raises(Refused, match="failed calling webhook"):
        cluster.create(pod())
    assert cluster.token(stored, "exeat-broker"), "the kubelet still gets one"
    cluster.patch(stored, {"status": {"phase": "Succeeded"}}, "/status")
    assert "finalizers" not in cluster.patch(stored, {"metadata": {"finalizers": None}})["metadata"]
