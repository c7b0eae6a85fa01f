"""Judging the pod that is about to be stored, after every other webhook has had its way."""

from collections.abc import Iterator

from exeat.config import Config
from exeat.kubernetes import additions, layout
from exeat.kubernetes.hazards import annotation_hazards, container_hazards, refuse, refuse_hazards
from exeat.kubernetes.injection import new_ephemeral, placeholders_in
from exeat.kubernetes.layout import Json, items, part
from exeat.kubernetes.plan import Plan, named_agents, plan_for
from policies.errors import ExeatError

# LimitRange and AlwaysPullImages set these, and neither changes what runs.
_NOT_COMPARED = ("resources", "imagePullPolicy")


def is_governed(pod: Json) -> bool:
    return layout.MODE in part(pod, "metadata", "labels")


def holds_token(pod: Json) -> bool:
    """Whether the workload can act as its service account."""
    own = (each for each in items(pod["spec"], "volumes") if each["name"] not in layout.VOLUMES)
    sources = (source for each in own for source in items(part(each, "projected"), "sources"))
    return any("serviceAccountToken" in source for source in sources)


def check_new(pod: Json, config: Config) -> Plan:
    plan = plan_for(pod, config)
    refuse_hazards(pod, config.kubernetes)
    if changed := next(_differences(pod, plan, config), None):
        raise ExeatError(
            f"{changed} is not as exeat's webhook left it",
            "exempt this pod from the other mutating webhook that changes it",
        )
    return plan


def check_change(pod: Json, before: Json, config: Config) -> None:
    """Against what the pod was, since it outlives the configuration that it was made under."""
    old, new = (part(each, "metadata", "annotations") for each in (before, pod))
    changed = {key for key in old | new if old.get(key) != new.get(key)}
    ours = {key for key in changed if key.startswith(layout.PREFIX)}
    labels = [part(each, "metadata", "labels").get(layout.MODE) for each in (before, pod)]
    if labels[0] != labels[1]:
        raise ExeatError(f"the label {layout.MODE} can't be changed", "make a new pod")
    waiting = is_governed(before) and layout.AGENT not in old
    if waiting and ours and ours <= {layout.AGENT, layout.TASK}:
        named_agents(new, config)
    elif ours:
        raise ExeatError(f"the annotation {min(ours)} can't be changed now", "make a new pod")
    if not is_governed(before):
        return
    if _images(pod) != _images(before):
        raise ExeatError("the images of exeat's containers can't be changed", "make a new pod")
    reasons = list(annotation_hazards(dict.fromkeys(changed)))
    for container in new_ephemeral(pod, before):
        # The user that the pod's own rules let out, whatever the configuration says by now.
        user = _ours(pod)[-1]["securityContext"]["runAsUser"]
        settings = config.kubernetes.model_copy(update={"sidecar_user": user})
        reasons += container_hazards(container, pod["spec"], settings)
    refuse(reasons)


def _differences(pod: Json, plan: Plan, config: Config) -> Iterator[str]:
    spec, settings = pod["spec"], config.kubernetes
    placeholders = plan.placeholders(placeholders_in(spec))
    wanted = additions.containers(spec, plan, placeholders, settings)
    names = [each["name"] for each in wanted]
    first = items(spec, "initContainers")[: len(wanted)]
    if [each["name"] for each in first] != names or first != _ours(pod):
        yield "the order of initContainers"
        return
    for expected, found in zip(wanted, map(_comparable, first), strict=True):
        for key in sorted((expected | found).keys() - _NOT_COMPARED):
            if expected.get(key) != found.get(key):
                yield f"{key}, of the container {found['name']},"
    for volume in additions.volumes(settings):
        if [each for each in items(spec, "volumes") if each["name"] == volume["name"]] != [volume]:
            yield f"the volume {volume['name']}"
    if part(pod, "metadata", "labels").get(layout.MODE) != plan.mode:
        yield f"the label {layout.MODE}"
    if spec.get("runtimeClassName") != plan.runtime_class:
        yield "runtimeClassName"


def _comparable(container: Json) -> Json:
    """Without the API's token, which the API server mounts in all containers or in none."""
    mounts = items(container, "volumeMounts")
    kept = [each for each in mounts if each["mountPath"] != str(layout.API_TOKEN_FOLDER)]
    return container | {"volumeMounts": kept or None}


def _ours(pod: Json) -> list[Json]:
    found = items(pod["spec"], "initContainers")
    return [each for each in found if each["name"] in layout.CONTAINERS]


def _images(pod: Json) -> list[str]:
    return [each["image"] for each in _ours(pod)]
