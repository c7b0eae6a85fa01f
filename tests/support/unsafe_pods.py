"""Pods that could get round the sidecar, each with part of the reason for refusing it."""

from tests.support.kubernetes import pod


def context(**fields):
    return {"container": {"securityContext": fields}}


def mounting(name, **fields):
    return {"container": {"volumeMounts": [{"name": name, "mountPath": "/mnt", **fields}]}}


def volume(name="extra", **source):
    return {"volumes": [{"name": name, **source}]}


_TOKEN = {"serviceAccountToken": {"audience": "exeat-broker", "path": "token"}}
_CALL = {"httpGet": {"host": "outside.test", "port": 80}}
_APPARMOR = "container.apparmor.security.beta.kubernetes.io/agent"
_OTHER = {"name": "setup", "image": "busybox"}

UNSAFE = {
    "the sidecar's user": (context(runAsUser=15001), "user 15001 is the sidecar's"),
    "the same, for the pod": ({"securityContext": {"runAsUser": 15001}}, "user 15001"),
    "the same, in an init container": (
        {"initContainers": [_OTHER | {"securityContext": {"runAsUser": 15001}}]},
        "setup: runAsUser",
    ),
    "the sidecar's group": (context(runAsGroup=15001), "group 15001"),
    "the same, for volumes": ({"securityContext": {"fsGroup": 15001}}, "group 15001"),
    "the same, beside others": ({"securityContext": {"supplementalGroups": [15001]}}, "15001"),
    "root": (context(runAsUser=0), "not to root"),
    "root, for the pod": ({"securityContext": {"runAsUser": 0}}, "not to root"),
    "privileged": (context(privileged=True), "privileged"),
    "escalation": (context(allowPrivilegeEscalation=True), "allowPrivilegeEscalation"),
    **{
        name: (context(capabilities={"add": [name]}), f"{name} is not allowed")
        for name in ("NET_ADMIN", "NET_RAW", "cap_net_raw", "SETUID", "SYS_ADMIN", "ALL")
    },
    "no seccomp": (context(seccompProfile={"type": "Unconfined"}), "seccompProfile"),
    "no AppArmor": (context(appArmorProfile={"type": "Unconfined"}), "appArmorProfile"),
    "the same, by annotation": ({"annotations": {_APPARMOR: "unconfined"}}, "apparmor"),
    "no SELinux": ({"securityContext": {"seLinuxOptions": {"type": "spc_t"}}}, "seLinuxOptions"),
    "an unmasked /proc": (context(procMount="Unmasked") | {"hostUsers": False}, "procMount"),
    **{
        key: ({key: True}, key)
        for key in ("hostNetwork", "hostPID", "hostIPC", "shareProcessNamespace")
    },
    "a host path": (volume(hostPath={"path": "/mnt"}), "hostPath"),
    "a network volume": (volume(nfs={"server": "outside.test", "path": "/"}), "nfs"),
    "a driver's volume": (volume(csi={"driver": "sockets.test"}), "csi"),
    "a host port": ({"container": {"ports": [{"containerPort": 80, "hostPort": 80}]}}, "hostPort"),
    "the sidecar's port": ({"container": {"ports": [{"containerPort": 15001}]}}, "15001 is the"),
    "a probe of it": ({"container": {"livenessProbe": {"tcpSocket": {"port": 15001}}}}, "15001"),
    "a probe of a host": ({"container": {"livenessProbe": _CALL}}, "names a host"),
    "a hook to a host": ({"container": {"lifecycle": {"preStop": _CALL}}}, "names a host"),
    "the sidecar's token": (mounting("exeat-token", readOnly=True), "exeat-token is the sidecar's"),
    "the sidecar's state": (mounting("exeat-state"), "exeat-state is the sidecar's"),
    "writing to the CA": (mounting("exeat-trust"), "exeat-trust is the sidecar's"),
    "a token of its own": (volume(projected={"sources": [_TOKEN]}), "audience exeat-broker"),
    "our volume's name": (volume("exeat-state", emptyDir={}), "exeat-state, in volumes"),
    "our container's name": ({"container": {"name": "exeat-sidecar"}}, "the name is exeat's"),
    "our init step's name": (
        {"initContainers": [_OTHER | {"name": "exeat-init"}]},
        "exeat-init, in initContainers",
    ),
    "a sysctl": (
        {"securityContext": {"sysctls": [{"name": "net/ipv4/ip_forward", "value": "1"}]}},
        "ip_forward",
    ),
    "a second interface": ({"annotations": {"k8s.v1.cni.cncf.io/networks": "b"}}, "network or"),
    "a network device": ({"container": {"resources": {"limits": {"rdma/hca": "1"}}}}, "rdma/hca"),
    "a claimed device": (
        {"resourceClaims": [{"name": "card", "resourceClaimName": "card"}]},
        "resourceClaims",
    ),
    "names of its own": ({"hostAliases": [{"ip": "192.0.2.9", "hostnames": ["a"]}]}, "hostAliases"),
    "a resolver of its own": ({"dnsConfig": {"nameservers": ["192.0.2.9"]}}, "dnsConfig"),
    "Windows": ({"os": {"name": "windows"}}, "only Linux"),
    "rules that gVisor ignores": (
        {"runtimeClassName": "gvisor", "annotations": {"exeat.dev/mode": "sidecar"}},
        "needs gateway mode",
    ),
}


def unsafe(case):
    """The pod, and a pattern for the reason."""
    fields, reason = UNSAFE[case]
    return pod(**fields), reason
