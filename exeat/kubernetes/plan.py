"""What a pod's annotations ask for, as far as the configuration grants it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from broker.config import lineage
from exeat.config import Config
from exeat.config.kubernetes import Mode
from exeat.kubernetes.layout import AGENT, ANNOTATIONS, CLAIMABLE, MODE, PREFIX, TASK, Json, part
from exeat.runtimes.registry import find_runtime
from exeat.spelling import suggest
from policies.errors import ExeatError
from policies.model import NAME_PATTERN
from tokenizer.config import ALPHABETS, SecretConfig, Shape
from tokenizer.shapes import invent

_LEVELS = ("none", "process", "container", "kernel", "vm")
_OWN_KERNEL = ("kernel", "vm")  # the host's nftables does not see into such a pod


@dataclass(frozen=True, slots=True)
class Plan:
    agents: tuple[str, ...]
    """The one that it runs as, or those that a claim may choose from."""
    mode: Mode
    isolation: str
    runtime_class: str | None
    secrets: dict[str, SecretConfig]

    def placeholders(self, offered: Mapping[str, object]) -> dict[str, str]:
        """One for each secret. What was offered is kept if it could have been made here."""
        shapes = {name: secret.shape or Shape() for name, secret in self.secrets.items()}
        chosen: dict[str, str] = {}
        for name, shape in shapes.items():
            text = offered.get(name)
            fits = isinstance(text, str) and _fits(text, shape) and text not in chosen.values()
            chosen[name] = str(text) if fits else invent(shape)
        return chosen


def plan_for(pod: Json, config: Config) -> Plan:
    annotations = part(pod, "metadata", "annotations")
    agents = named_agents(annotations, config)
    isolation, runtime_class = _isolation(part(pod, "spec").get("runtimeClassName"), agents, config)
    mode = annotations.get(MODE, "gateway" if isolation in _OWN_KERNEL else config.kubernetes.mode)
    if mode not in ("sidecar", "gateway"):
        raise ExeatError(f"{MODE} is {mode!r}", "write sidecar or gateway")
    if mode == "sidecar" and isolation in _OWN_KERNEL:
        raise ExeatError(
            f"the RuntimeClass {runtime_class} has a kernel of its own, so it needs gateway mode",
            f"remove the annotation {MODE}",
        )
    if mode == "gateway" and config.kubernetes.gateway is None:
        raise ExeatError("this pod needs a gateway, and there is none", "set kubernetes.gateway")
    return Plan(agents, mode, isolation, runtime_class, _secrets(agents, config))


def named_agents(annotations: Json, config: Config) -> tuple[str, ...]:
    for key, value in annotations.items():
        if key.lower().startswith(PREFIX) and key not in ANNOTATIONS:
            hint = suggest(key.lower(), ANNOTATIONS, "annotations")
            raise ExeatError(f"{key} is not one of exeat's annotations", hint)
        if key in ANNOTATIONS and not isinstance(value, str):
            raise ExeatError(f"the annotation {key} is not text", "put it in quotes")
    agent = annotations.get(AGENT)
    listed = annotations.get(CLAIMABLE, "").replace(",", " ").split()
    agents = tuple(dict.fromkeys(listed)) or (() if agent is None else (agent,))
    if not agents:
        raise ExeatError(
            f"every pod in this namespace is governed, and this one has no annotation {AGENT}",
            "add it to the pod's template, or run the pod in another namespace",
        )
    for name in agents:
        if name not in config.agents:
            raise ExeatError(f"there is no agent {name!r}", suggest(name, config.agents, "agents"))
    if agent is not None and agent not in agents:
        raise ExeatError(f"{agent!r} is not among the agents in {CLAIMABLE}: {', '.join(agents)}")
    if TASK in annotations and agent is None:
        raise ExeatError(f"{TASK} needs {AGENT}", "let the claim set both")
    if TASK in annotations and not re.fullmatch(NAME_PATTERN, annotations[TASK]):
        raise ExeatError(
            f"{annotations[TASK]!r} can't name a task", "use up to 64 letters, digits and ._-"
        )
    return agents


def _isolation(
    asked: str | None, agents: tuple[str, ...], config: Config
) -> tuple[str, str | None]:
    """The level and the RuntimeClass. A pod may ask for more than its agent needs, never less."""
    classes = config.kubernetes.runtime_classes
    needed = max((_needed(name, config) for name in agents), key=_LEVELS.index)
    levels = [level for level, name in classes.items() if name == asked]
    if asked:
        given: str = max(levels, key=_LEVELS.index, default="container")
        if _LEVELS.index(given) >= _LEVELS.index(needed):
            return given, asked
        raise ExeatError(
            f"its agent needs the isolation level {needed}, "
            f"and the RuntimeClass {asked} has {given}",
            "remove runtimeClassName",
        )
    if needed == "container":
        return needed, classes.get("container")
    for level, name in sorted(classes.items(), key=lambda pair: _LEVELS.index(pair[0])):
        if _LEVELS.index(level) >= _LEVELS.index(needed):
            return level, name
    raise ExeatError(
        f"its agent needs the isolation level {needed}, and no RuntimeClass gives that",
        f"set kubernetes.runtime_classes.{needed}",
    )


def _needed(agent: str, config: Config) -> str:
    line = [config.agents[name] for name in lineage(config.agents, agent)]
    levels: list[str] = ["container", config.isolation.verified]
    levels += [getattr(config.isolation, each.trust) for each in line]
    if name := next((each.profile for each in reversed(line) if each.profile), None):
        profile = config.profiles[name]
        level = find_runtime(profile.runtime).isolation if profile.runtime else None
        levels.append(str(level or profile.isolation_level or "none"))
    return max(levels, key=_LEVELS.index)


def _secrets(agents: tuple[str, ...], config: Config) -> dict[str, SecretConfig]:
    names: set[str] = set()
    for agent in agents:
        held = (set(config.agents[name].secrets) for name in lineage(config.agents, agent))
        names |= set.intersection(*held)
    owners: dict[str, str] = {}
    for name in sorted(names):
        for variable in config.secrets[name].variables(""):
            if owners.setdefault(variable, name) != name:
                raise ExeatError(
                    f"the secrets {owners[variable]} and {name} both set {variable} in one pod",
                    "give their agents a pool each",
                )
    return {name: config.secrets[name] for name in sorted(names)}


def _fits(text: str, shape: Shape) -> bool:
    rest = text.removeprefix(shape.prefix)
    whole = len(text) == shape.length == len(shape.prefix) + len(rest)
    return whole and set(rest) <= set(ALPHABETS[shape.alphabet])
