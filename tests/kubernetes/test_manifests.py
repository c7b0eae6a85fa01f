import json
import subprocess

import pytest
import yaml

from exeat.kubernetes.manifests import inject_stream
from policies.errors import ExeatError
from tests.support.kubernetes import pod
from tests.support.programs import ROOT
from tests.support.serve import EXEAT

TEMPLATE = {key: pod()[key] for key in ("metadata", "spec")}
JOB = {"spec": {"template": TEMPLATE}}
SERVICE = "# kept as it is\nkind: Service\nspec: {ports: [{port: 080}]}\n"


def test_the_command_injects_standard_input_and_is_idempotent(config):
    def run(data):
        command = [*EXEAT, "inject", "-c", config.path]
        return subprocess.run(command, input=data, capture_output=True, cwd=ROOT, timeout=60)

    text = f"{SERVICE}---\n{(ROOT / 'examples/kubernetes/job.yaml').read_text()}"
    once = run(text.encode("utf-16")).stdout.decode()
    assert once.startswith(f"{SERVICE}---\n") and "exeat-sidecar" in once
    assert inject_stream(once, config) == (once, 1)
    assert b"nothing was injected" in run(SERVICE.encode()).stderr
    refused = run(f"{SERVICE}---\n{json.dumps(pod(hostPID=True))}".encode())
    assert (refused.returncode, refused.stdout) == (2, b"")
    assert b"Pod pod-" in refused.stderr and b"hostPID" in refused.stderr


@pytest.mark.parametrize(
    "manifest",
    [
        {"kind": "Pod", **TEMPLATE},
        {"kind": "PodTemplate", "template": TEMPLATE},
        *({"kind": kind, **JOB} for kind in ("Deployment", "StatefulSet", "DaemonSet", "Job")),
        {"kind": "CronJob", "spec": {"jobTemplate": JOB}},
        {"kind": "Sandbox", "spec": {"podTemplate": TEMPLATE}},
        {"kind": "List", "items": [{"kind": "Service"}, {"kind": "Job", **JOB}]},
    ],
    ids=lambda manifest: manifest["kind"],
)
def test_every_kind_with_a_pod_template(config, manifest):
    text, count = inject_stream(json.dumps(manifest), config)
    assert (count, text.count("name: exeat-sidecar")) == (1, 1)


def test_values_keep_the_meaning_that_kubernetes_gives_them(config):
    text, _ = inject_stream(
        """kind: Pod
metadata: {annotations: {exeat.dev/agent: reviewer}}
spec:
  containers:
    - {name: a, args: &args [2026-01-02, 12:30, "y", "1e3", "0o7", "on", é], env: &env []}
    - {name: b, args: *args, env: *env}
""",
        config,
    )
    for container in yaml.safe_load(text)["spec"]["containers"]:
        assert container["args"] == ["2026-01-02", "12:30", "y", "1e3", "0o7", "on", "é"]
    assert all(f'- "{word}"' in text for word in ("y", "1e3", "0o7"))


def test_a_bare_number_or_boolean_stays_bare(config):
    text = yaml.dump(pod()) + "extra: {mode: 0o644, size: 1e3, flag: y, port: 080}\n"
    bare = "extra:\n  mode: 0o644\n  size: 1e3\n  flag: y\n  port: 080\n"
    assert inject_stream(text, config)[0].endswith(bare)


def test_json_is_read_as_json(config):
    manifests = (pod(annotations={"note": "\N{ROCKET}"}), {"kind": "Service"}, pod())
    text, count = inject_stream("\n".join(json.dumps(m, indent="\t") for m in manifests), config)
    assert [each["kind"] for each in yaml.safe_load_all(text)] == ["Pod", "Service", "Pod"]
    assert count == 2 and "note: \N{ROCKET}" in text


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9))
ASTRAY = {"metadata": TEMPLATE["metadata"], "spec": {"template": {"spec": TEMPLATE["spec"]}}}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("a: 1\n---\nb: 2\n c: 3\n", "line 4 is not valid YAML"),
        (LAUGHS, "over 1,000,000 values"),
        ("&a [*a]", "100 levels"),
        (json.dumps({"kind": "Job", **ASTRAY}), "move them to the metadata of the pod's template"),
        (json.dumps(pod() | {"spec": {"containers": [{}]}}), "'name' is missing"),
        (json.dumps(pod() | {"spec": {"containers": ["text"]}}), "wrong type"),
    ],
    ids=range(6),
)
def test_bad_input_is_named(config, text, reason):
    with pytest.raises(ExeatError, match=reason):
        inject_stream(text, config)
