"""Turning a pod, or a pod's template, into a governed one.

Nothing that a pod says of itself is believed: whatever bears exeat's names is taken out and made
anew, so injecting twice is the same as injecting once.
"""

import copy
import json
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from broker.config import delegations
from exeat.config import Config
from exeat.environment import TrustFiles, client_environment, git_environment
from exeat.kubernetes import additions, layout
from exeat.kubernetes.hazards import refuse_hazards
from exeat.kubernetes.layout import Json, items, part, workloads
from exeat.kubernetes.plan import Plan, plan_for
from policies.errors import ExeatError

_API_TOKEN_VOLUME = "kube-api-access-"  # how the API server starts the name of the one that it adds


def inject(pod: Json, config: Config, *, keep_placeholders: bool = False) -> Json:
    """A governed copy. Raises `ExeatError`, with every reason, if the pod can't be governed."""
    pod = copy.deepcopy(pod)
    plan, spec, settings = plan_for(pod, config), pod["spec"], config.kubernetes
    placeholders = plan.placeholders(placeholders_in(spec) if keep_placeholders else {})
    earlier = {each["name"]: each for each in items(spec, "initContainers")}
    _strip(pod)
    _withhold_api_token(spec)
    for container in workloads(spec):
        _furnish(container, spec, plan, placeholders, config)
    refuse_hazards(pod, settings)

    added = additions.containers(spec, plan, placeholders, settings)
    for container in added:
        _keep_cluster_defaults(container, earlier.get(container["name"], {}))
    spec["initContainers"] = [*added, *items(spec, "initContainers")]
    spec["volumes"] = [*items(spec, "volumes"), *additions.volumes(settings)]
    pod["metadata"]["labels"] = part(pod, "metadata", "labels") | {layout.MODE: plan.mode}
    if plan.runtime_class:
        spec["runtimeClassName"] = plan.runtime_class
    for name in settings.image_pull_secrets:
        if {"name": name} not in items(spec, "imagePullSecrets"):
            spec["imagePullSecrets"] = [*items(spec, "imagePullSecrets"), {"name": name}]
    if plan.mode == "sidecar":
        _set_resolver(spec, str(settings.broker_url))
    return pod


def inject_ephemeral(pod: Json, before: Json, config: Config) -> Json:
    """A copy in which each new ephemeral container is furnished like the pod's own."""
    pod = copy.deepcopy(pod)
    plan, spec = plan_for(pod, config), pod["spec"]
    placeholders = plan.placeholders(placeholders_in(spec))
    for container in new_ephemeral(pod, before):
        _furnish(container, spec, plan, placeholders, config)
    return pod


def new_ephemeral(pod: Json, before: Json) -> list[Json]:
    known = {each["name"] for each in items(before["spec"], "ephemeralContainers")}
    return [each for each in items(pod["spec"], "ephemeralContainers") if each["name"] not in known]


def placeholders_in(spec: Json) -> Json:
    for container in items(spec, "initContainers"):
        if container["name"] == layout.SIDECAR:
            with suppress(ValueError):
                found = json.loads(_value(container, layout.PLACEHOLDERS_VARIABLE))
                return found if isinstance(found, dict) else {}
    return {}


def _strip(pod: Json) -> None:
    spec, marked = pod["spec"], layout.MODE in part(pod, "metadata", "labels")
    for key, ours in (("initContainers", layout.CONTAINERS), ("volumes", layout.VOLUMES)):
        taken = [each["name"] for each in items(spec, key) if each["name"] in ours]
        if taken and not marked:  # it is the user's own, and would vanish without a word
            raise ExeatError(f"the name {taken[0]}, in {key}, is exeat's", "choose another")
        spec[key] = [each for each in items(spec, key) if each["name"] not in ours]


def _set_resolver(spec: Json, broker_url: str) -> None:
    """All of a pod's containers share one, so this is the sidecar's too."""
    if spec.get("dnsPolicy") == "Default" and "svc" in str(urlsplit(broker_url).hostname).split(
        "."
    ):
        raise ExeatError(
            "with dnsPolicy: Default, the sidecar could not find the broker's Service",
            "remove dnsPolicy; the workload's own names are answered by the sidecar either way",
        )
    # The sidecar answers every name, so the first of the search list would always win.
    options = [each for each in items(part(spec, "dnsConfig"), "options") if each]
    options = [each for each in options if each.get("name") != "ndots"]
    spec["dnsConfig"] = {"options": [*options, {"name": "ndots", "value": "1"}]}


def _keep_cluster_defaults(container: Json, earlier: Json) -> None:
    """LimitRange and AlwaysPullImages set these between our two calls, and then insist on them."""
    if earlier.get("imagePullPolicy") == "Always":
        container["imagePullPolicy"] = "Always"
    for kind in ("requests", "limits"):
        for name, amount in part(earlier, "resources", kind).items():
            if "/" not in name:  # with a slash it is a device
                container["resources"].setdefault(kind, {}).setdefault(name, amount)


def _withhold_api_token(spec: Json) -> None:
    """A real credential enters the sandbox only when the pod asks for it."""
    if spec.get("automountServiceAccountToken"):
        return
    spec["automountServiceAccountToken"] = False
    gone = {each["name"] for each in spec["volumes"] if each["name"].startswith(_API_TOKEN_VOLUME)}
    spec["volumes"] = [each for each in spec["volumes"] if each["name"] not in gone]
    for container in workloads(spec):
        mounts = items(container, "volumeMounts")
        container["volumeMounts"] = [each for each in mounts if each["name"] not in gone]


def _furnish(
    container: Json, spec: Json, plan: Plan, placeholders: Mapping[str, str], config: Config
) -> None:
    _harden(container, part(spec, "securityContext"), config.kubernetes.workload_user)
    mount = additions.trust_mount()
    mounts = [each for each in items(container, "volumeMounts") if each != mount]
    container["volumeMounts"] = [*mounts, mount]

    stand_ins: dict[str, str] = {}
    for name, secret in plan.secrets.items():
        stand_ins |= secret.variables(placeholders[name])
    # A variable of the same name as a placeholder would bring the real secret in.
    stale = {*_value(container, layout.ADDED_VARIABLE).split(","), layout.ADDED_VARIABLE}
    own = [each for each in items(container, "env") if each["name"] not in {*stale, *stand_ins}]
    taken = {each["name"] for each in own}
    settings = _client_settings(plan, placeholders, config)
    added = {name: text for name, text in settings.items() if name not in taken} | stand_ins
    added[layout.ADDED_VARIABLE] = ",".join(added)
    # First, so that the container's own can say $(GITHUB_TOKEN).
    container["env"] = [*additions.variables(added), *own]


def _harden(container: Json, inherited: Json, user: int) -> None:
    """Fill in what was left open. What was set is left for `refuse_hazards` to judge."""
    given = part(container, "securityContext")
    context = {key: value for key, value in given.items() if value is not None}
    defaults = {
        "runAsUser": user,
        "runAsGroup": context.get("runAsUser") or inherited.get("runAsUser") or user,
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    for key, value in defaults.items():
        if inherited.get(key) is None:
            context.setdefault(key, value)
    if not context.get("privileged"):
        context.setdefault("allowPrivilegeEscalation", False)
    context["capabilities"] = part(context, "capabilities") | {"drop": ["ALL"]}
    container["securityContext"] = context


def _client_settings(plan: Plan, placeholders: Mapping[str, str], config: Config) -> dict[str, str]:
    trust = TrustFiles.inside(layout.TRUST_FOLDER)
    settings = client_environment(f"http://127.0.0.1:{layout.PROXY_PORT}", trust)
    for agent in plan.agents:
        grants = (grant for _, grant, _ in delegations(config.agents, agent))
        settings |= config.client_settings(grants)
    if any(secret.env == "PGPASSWORD" for secret in plan.secrets.values()):
        settings["PGSSLROOTCERT"] = str(trust.bundle)
    return settings | git_environment(plan.secrets, placeholders.__getitem__, dict)


def _value(container: Json, variable: str) -> str:
    entries = (each for each in items(container, "env") if each["name"] == variable)
    return next((str(each.get("value", "")) for each in entries), "")
