"""The names, ports and paths on which the webhook and the programs in a pod agree."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

type Json = dict[str, Any]

PREFIX = "exeat.dev/"
AGENT = f"{PREFIX}agent"
TASK = f"{PREFIX}task"
CLAIMABLE = f"{PREFIX}claimable"
MODE = f"{PREFIX}mode"  # as an annotation it asks for one; as a label it says which was given
ANNOTATIONS = (AGENT, TASK, CLAIMABLE, MODE)

INIT, SIDECAR = "exeat-init", "exeat-sidecar"
CONTAINERS = (INIT, SIDECAR)

TOKEN_VOLUME, STATE_VOLUME, TRUST_VOLUME = "exeat-token", "exeat-state", "exeat-trust"
VOLUMES = (TOKEN_VOLUME, STATE_VOLUME, TRUST_VOLUME)

TOKEN_FOLDER = Path("/var/run/secrets/exeat.dev")
TOKEN_FILE = TOKEN_FOLDER / "token"
ANNOTATIONS_FILE = TOKEN_FOLDER / "annotations"
STATE_FOLDER = Path("/var/lib/exeat")
TRUST_FOLDER = Path("/etc/exeat-ca")
API_TOKEN_FOLDER = Path("/var/run/secrets/kubernetes.io/serviceaccount")

CA_VARIABLE = "EXEAT_POD_CA"
PLACEHOLDERS_VARIABLE = "EXEAT_POD_PLACEHOLDERS"
NAME_VARIABLE = "EXEAT_POD_NAME"
NAMESPACE_VARIABLE = "EXEAT_POD_NAMESPACE"
ADDED_VARIABLE = "EXEAT_POD_VARIABLES"  # in a workload: the names of those that were added

PROXY_PORT, TRANSPARENT_PORT, DNS_PORT, ADMIN_PORT = 15001, 15002, 15053, 15090
PORTS = (PROXY_PORT, TRANSPARENT_PORT, DNS_PORT, ADMIN_PORT)


def part(parent: Json, *keys: str) -> Json:
    """The mapping at this path. Kubernetes takes null and absent for the same."""
    for key in keys:
        parent = parent.get(key) or {}
    return parent


def items(parent: Json, key: str) -> list[Any]:
    return parent.get(key) or []


def workloads(spec: Json) -> Iterator[Json]:
    """Every container but the two that are added."""
    yield from (each for each in items(spec, "initContainers") if each["name"] not in CONTAINERS)
    yield from items(spec, "containers")
    yield from items(spec, "ephemeralContainers")


def handlers(container: Json) -> Iterator[Json]:
    """The probes and hooks for which the kubelet opens a connection."""
    probes = [part(container, f"{kind}Probe") for kind in ("startup", "readiness", "liveness")]
    hooks = [part(container, "lifecycle", moment) for moment in ("postStart", "preStop")]
    for holder in (*probes, *hooks):
        yield from filter(None, map(holder.get, ("httpGet", "tcpSocket", "grpc")))
