"""The ways in which a workload could get round its sidecar.

Where Kubernetes may grow new members of a set (volumes, capabilities, sysctls, devices), the known
harmless ones are listed and all others refused.
"""

from collections.abc import Iterable, Iterator

from exeat.config.kubernetes import KubernetesConfig
from exeat.kubernetes import layout
from exeat.kubernetes.additions import trust_mount
from exeat.kubernetes.layout import Json, handlers, items, part, workloads
from policies.errors import ExeatError

MAX_REASONS = 20

_SHARED = {
    "hostNetwork": "the node's network is outside the sidecar's rules",
    "hostPID": "the node's processes include the sidecar",
    "hostIPC": "the node's shared memory is a way out",
    "shareProcessNamespace": "the sidecar's processes would be in reach",
    "hostAliases": "the sidecar would look names up there too",
    "resourceClaims": "a claimed device may be a network interface",
}
_VOLUME_KINDS = {
    *("configMap", "secret", "downwardAPI", "projected"),
    *("emptyDir", "ephemeral", "persistentVolumeClaim", "image"),
}
_CAPABILITIES = {"NET_BIND_SERVICE"}
_SELINUX_TYPES = {None, "", *(f"container{kind}_t" for kind in ("", "_init", "_kvm", "_engine"))}
_SYSCTLS = {
    "kernel.shm_rmid_forced",
    *(f"net.ipv4.{name}" for name in ("ip_local_port_range", "ip_unprivileged_port_start")),
    *(f"net.ipv4.tcp_{name}" for name in ("syncookies", "fin_timeout", "rmem", "wmem")),
    *(f"net.ipv4.tcp_keepalive_{name}" for name in ("time", "intvl", "probes")),
}
# These add network interfaces, reroute the pod's traffic or reconfigure its runtime.
_DOMAINS = (
    *("k8s.v1.cni.cncf.io/networks", "v1.multus-cni.io/", "networking.gke.io/interfaces"),
    *("networking.gke.io/default-interface", "danm.io/", "networkservicemesh.io"),
    *("io.katacontainers.", "dev.gvisor.", "io.kubernetes.cri-o."),
)
_APPARMOR = "container.apparmor.security.beta.kubernetes.io/"


def refuse_hazards(pod: Json, config: KubernetesConfig) -> None:
    spec = pod["spec"]
    reasons = [*annotation_hazards(part(pod, "metadata", "annotations")), *_of_pod(spec, config)]
    for container in workloads(spec):
        reasons += container_hazards(container, spec, config)
    refuse(reasons)


def refuse(reasons: Iterable[str]) -> None:
    if found := list(dict.fromkeys(reasons)):
        more = [f"and {len(found) - MAX_REASONS} more"] if len(found) > MAX_REASONS else []
        listed = "\n  ".join([*found[:MAX_REASONS], *more])
        raise ExeatError(f"the workload could get round the sidecar:\n  {listed}")


def annotation_hazards(annotations: Json) -> Iterator[str]:
    for key, value in annotations.items():
        if key.lower().startswith(_DOMAINS) or (
            key.startswith(_APPARMOR) and value == "unconfined"
        ):
            yield f"the annotation {key} changes the pod's network or runtime"


def container_hazards(container: Json, spec: Json, config: KubernetesConfig) -> Iterator[str]:
    found = (
        *_of_privileges(container, part(spec, "securityContext"), config.sidecar_user),
        *_of_reach(container, config),
    )
    return (f"container {container['name']}: {reason}" for reason in found)


def _of_pod(spec: Json, config: KubernetesConfig) -> Iterator[str]:
    yield from (f"{key}: {why}" for key, why in _SHARED.items() if spec.get(key))
    if part(spec, "os").get("name", "linux") != "linux":
        yield "os: only Linux pods can be governed"
    dns = part(spec, "dnsConfig")
    if dns.get("nameservers") or dns.get("searches") or spec.get("dnsPolicy") == "None":
        yield "dnsConfig: the sidecar would ask the same servers, for the same names"
    context = part(spec, "securityContext")
    if config.sidecar_user in (context.get("fsGroup"), *items(context, "supplementalGroups")):
        yield f"securityContext: the group {config.sidecar_user} is the sidecar's"
    for sysctl in items(context, "sysctls"):
        if sysctl["name"].replace("/", ".") not in _SYSCTLS:
            yield f"sysctls: {sysctl['name']} is not known to be harmless"
    for volume in items(spec, "volumes"):
        if volume["name"] not in layout.VOLUMES:
            yield from (f"volume {volume['name']}: {why}" for why in _of_volume(volume, config))


def _of_volume(volume: Json, config: KubernetesConfig) -> Iterator[str]:
    for kind in sorted(volume.keys() - {"name", *_VOLUME_KINDS}):
        yield f"{kind} reaches the node or the network with no sidecar in between"
    for source in items(part(volume, "projected"), "sources"):
        if part(source, "serviceAccountToken").get("audience") == config.audience:
            yield f"a token for the audience {config.audience} is the sidecar's alone"


def _of_privileges(container: Json, inherited: Json, sidecar: int) -> Iterator[str]:
    own = part(container, "securityContext")
    context = inherited | {key: value for key, value in own.items() if value is not None}
    # Unset, it is the image's, which can't be seen from here and may be the sidecar's.
    if (user := context.get("runAsUser")) == sidecar:
        yield f"runAsUser: the user {sidecar} is the sidecar's"
    elif not isinstance(user, int) or user <= 0:
        yield "runAsUser: it must be set, and not to root"
    if context.get("runAsGroup") == sidecar:
        yield f"runAsGroup: the group {sidecar} is the sidecar's"
    if context.get("privileged") or part(context, "windowsOptions").get("hostProcess"):
        yield "privileged: it could change the pod's rules"
    elif context.get("allowPrivilegeEscalation") is not False:
        yield "allowPrivilegeEscalation: a set-user-ID program could become the sidecar's user"
    capabilities = part(context, "capabilities")
    for name in items(capabilities, "add"):
        if name not in _CAPABILITIES:
            yield f"capabilities: {name} is not allowed; only NET_BIND_SERVICE is"
    if "ALL" not in items(capabilities, "drop"):
        yield "capabilities: it must drop ALL, since the default set has NET_RAW and SETUID"
    if context.get("procMount", "Default") != "Default":
        yield "procMount: an unmasked /proc exposes the node"
    if part(context, "seccompProfile").get("type", "Unconfined") == "Unconfined":
        yield "seccompProfile: it must be RuntimeDefault or Localhost"
    if part(context, "appArmorProfile").get("type") == "Unconfined":
        yield "appArmorProfile: it must be RuntimeDefault or Localhost"
    label = part(context, "seLinuxOptions")
    if label.get("user") or label.get("role") or label.get("type") not in _SELINUX_TYPES:
        yield "seLinuxOptions: only a level, and a type for containers, may be set"


def _of_reach(container: Json, config: KubernetesConfig) -> Iterator[str]:
    if container["name"] in layout.CONTAINERS:
        yield "the name is exeat's"
    if container.get("targetContainerName") in layout.CONTAINERS:
        yield "targetContainerName: the sidecar's processes would be in reach"
    for mount in (*items(container, "volumeMounts"), *items(container, "volumeDevices")):
        if mount["name"] in layout.VOLUMES and mount != trust_mount():
            yield f"volumeMounts: {mount['name']} is the sidecar's"
    for port in items(container, "ports"):
        if port.get("hostPort"):
            yield f"hostPort: {port['hostPort']} is a port of the node's"
        if port.get("containerPort") in layout.PORTS:
            yield f"ports: {port['containerPort']} is the sidecar's"
    for handler in handlers(container):
        if handler.get("host"):
            yield "a probe or hook names a host, which the kubelet would call from the node"
        if handler.get("port") in layout.PORTS:
            yield f"a probe or hook names the port {handler['port']}, which is the sidecar's"
    resources = part(container, "resources")
    for name in part(resources, "limits") | part(resources, "requests"):
        if "/" in name and name not in config.devices:
            yield f"resources: {name} may be a network device, and is not in kubernetes.devices"
