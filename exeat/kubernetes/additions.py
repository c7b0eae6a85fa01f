"""The containers and volumes that are added to a pod.

Each is written with the API server's defaults filled in, so that it can be compared with what the
API server is about to store.
"""

import json
from collections.abc import Mapping

from exeat.config.kubernetes import KubernetesConfig
from exeat.kubernetes import layout
from exeat.kubernetes.layout import Json, handlers, items, workloads
from exeat.kubernetes.plan import Plan
from policies.errors import ExeatError

TOKEN_SECONDS = 3600
START_SECONDS = 120  # for policy, CA and secrets, after which the kubelet starts the sidecar again


def containers(
    spec: Json, plan: Plan, placeholders: Mapping[str, str], config: KubernetesConfig
) -> list[Json]:
    if plan.mode == "gateway":
        return [_sidecar(_relay_arguments(config), plan, placeholders, config)]
    if config.broker_url is None:
        raise ExeatError("a sidecar needs a broker to join", "set kubernetes.broker_url")
    arguments = ["sidecar", "--broker", config.broker_url]
    return [_init(spec, config), _sidecar(arguments, plan, placeholders, config)]


def volumes(config: KubernetesConfig) -> list[Json]:
    token = {
        "audience": config.audience,
        "expirationSeconds": TOKEN_SECONDS,
        "path": layout.TOKEN_FILE.name,
    }
    annotations = {"path": layout.ANNOTATIONS_FILE.name, "fieldRef": _field("annotations")}
    sources = [{"serviceAccountToken": token}, {"downwardAPI": {"items": [annotations]}}]
    return [
        {"name": layout.TOKEN_VOLUME, "projected": {"defaultMode": 0o444, "sources": sources}},
        {"name": layout.STATE_VOLUME, "emptyDir": {}},
        {"name": layout.TRUST_VOLUME, "emptyDir": {}},
    ]


def trust_mount() -> Json:
    return {"name": layout.TRUST_VOLUME, "mountPath": str(layout.TRUST_FOLDER), "readOnly": True}


def variables(values: Mapping[str, str]) -> list[Json]:
    """The kubelet would expand $(NAME) in a value."""
    entries = [{"name": name, "value": text.replace("$", "$$")} for name, text in values.items()]
    return [entry if entry["value"] else {"name": entry["name"]} for entry in entries]


def _init(spec: Json, config: KubernetesConfig) -> Json:
    arguments = ["init", "--user", str(config.sidecar_user)]
    for protocol, port in _declared_ports(spec):
        arguments += ["--inbound", f"{port}/{protocol}"]
    container = _container(layout.INIT, arguments, 0, config)
    container["securityContext"]["capabilities"]["add"] = ["NET_ADMIN"]
    return container


def _declared_ports(spec: Json) -> list[tuple[str, int]]:
    ports = set()
    for container in workloads(spec):
        for port in items(container, "ports"):
            ports.add(((port.get("protocol") or "TCP").lower(), port["containerPort"]))
        # A port that is given by name is among those above.
        numbers = (handler.get("port") for handler in handlers(container))
        ports |= {("tcp", number) for number in numbers if isinstance(number, int)}
    return sorted(ports)


def _relay_arguments(config: KubernetesConfig) -> list[str]:
    gateway = config.gateway
    if gateway is None or gateway.address is None:
        raise ExeatError(
            "a pod in gateway mode has no DNS, so it needs the gateway's address",
            "set kubernetes.gateway.address to the cluster IP of the gateway's Service",
        )
    urls = ["--gateway", gateway.url, "--exchange", gateway.exchange_url]
    return ["relay", *urls, "--address", str(gateway.address)]


def _sidecar(
    arguments: list[str], plan: Plan, placeholders: Mapping[str, str], config: KubernetesConfig
) -> Json:
    arguments = [*arguments, "--isolation", plan.isolation]
    settings = {
        "EXEAT_HOME": str(layout.STATE_FOLDER / "home"),
        "TMPDIR": str(layout.STATE_FOLDER),
        layout.PLACEHOLDERS_VARIABLE: json.dumps(placeholders, sort_keys=True),
    }
    if config.ca_file:
        settings[layout.CA_VARIABLE] = _certificates(config)
    fields = {layout.NAME_VARIABLE: "name", layout.NAMESPACE_VARIABLE: "namespace"}
    named = [{"name": name, "valueFrom": {"fieldRef": _field(of)}} for name, of in fields.items()]
    return _container(layout.SIDECAR, arguments, config.sidecar_user, config) | {
        "restartPolicy": "Always",
        "env": [*variables(settings), *named],
        "volumeMounts": [
            {"name": layout.TOKEN_VOLUME, "mountPath": str(layout.TOKEN_FOLDER), "readOnly": True},
            {"name": layout.STATE_VOLUME, "mountPath": str(layout.STATE_FOLDER)},
            {"name": layout.TRUST_VOLUME, "mountPath": str(layout.TRUST_FOLDER)},
        ],
        "startupProbe": _probe("/readyz", period=1, failures=START_SECONDS),
        "livenessProbe": _probe("/healthz", period=10, failures=6),
    }


def _container(name: str, arguments: list[str], user: int, config: KubernetesConfig) -> Json:
    return {
        "name": name,
        "image": config.image,
        "command": ["exeat", "pod"],
        "args": arguments,
        "resources": {kind: dict(amounts) for kind, amounts in config.resources.items()},
        "terminationMessagePath": "/dev/termination-log",
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "runAsUser": user,
            "runAsGroup": user,
            "runAsNonRoot": user != 0,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def _probe(path: str, period: int, failures: int) -> Json:
    return {
        "httpGet": {"path": path, "port": layout.ADMIN_PORT, "scheme": "HTTP"},
        "periodSeconds": period,
        "timeoutSeconds": 3,
        "successThreshold": 1,
        "failureThreshold": failures,
    }


def _field(name: str) -> Json:
    return {"apiVersion": "v1", "fieldPath": f"metadata.{name}"}


def _certificates(config: KubernetesConfig) -> str:
    assert config.ca_file
    try:
        text = config.ca_file.read_text(errors="replace")
    except OSError as error:
        reason = f"can't read {config.ca_file}: {error.strerror}"
        raise ExeatError(reason, "check kubernetes.ca_file") from None
    if "PRIVATE KEY" in text or "BEGIN CERTIFICATE" not in text:
        raise ExeatError(
            f"{config.ca_file} is copied into every pod, so it must hold certificates and no key",
            "check kubernetes.ca_file",
        )
    return text
