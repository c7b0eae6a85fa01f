"""Which profile and runtime an agent gets. Nothing here ever settles for weaker isolation."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from broker.chains import LOCAL_ISSUER, Chain
from broker.config import lineage
from exeat.config import Config
from exeat.profiles import DEFAULT_TTL, Floor, Profile
from exeat.runtimes.base import Feature, Limits, Runtime
from exeat.runtimes.registry import DEFAULT_RUNTIME, find_runtime, runtime_names
from exeat.spelling import suggest
from policies.errors import Code, ExeatError, Refusal

_LEVELS: tuple[str, ...] = get_args(get_args(Floor)[0])  # weakest first


@dataclass(frozen=True, slots=True)
class Placement:
    runtime: Runtime
    name: str | None
    """The profile's, unless there is none and `profile` holds the defaults."""
    profile: Profile
    image: str | None

    @property
    def isolation(self) -> str:
        return _level(self.runtime)

    @property
    def label(self) -> str:
        return f"{self.name}@{self.profile.version}" if self.name else ""

    @property
    def limits(self) -> Limits:
        return Limits(self.profile.cpus, self.profile.memory, self.profile.processes)


def place(
    config: Config,
    chain: Chain,
    now: float,
    *,
    profile: str | None = None,
    runtime: str | None = None,
    image: str | None = None,
) -> Placement:
    """The keywords are what the command line asks for."""
    name = profile or default_profile(config, chain)
    if name is None:
        ttl = max(DEFAULT_TTL, math.ceil(chain.expires_at - now))
        chosen = Profile.model_construct(version=1, ttl=ttl)
    else:
        chosen = find_profile(config, name)
    for key, asked in (("runtime", runtime), ("image", image)):
        if asked and (fixed := getattr(chosen, key)) not in (None, asked):
            reason = f"the profile {name} has the {key} {fixed}"
            raise ExeatError(reason, f"leave out --{key}, or choose another with --profile")
    if chosen.image:
        image = _image(chosen.image, config.path.parent if config.path else Path.cwd())
    elif image:
        image = _image(image, Path.cwd())
    if named := runtime or chosen.runtime:
        found = find_runtime(named)
    else:
        floor, wanted = floor_of(config, chain), chosen.isolation_level or "process"
        needed = strongest(floor, wanted)
        why = f"{chain.path} is {chain.trust}, so it" if needed == floor else "this sandbox"
        found = _lightest(needed, image, why)
    placement = Placement(found, name, chosen, image)
    require_floor(config, chain, placement.isolation, f"the runtime {found.name}")
    _check_fit(placement)
    return placement


def place_lasting(config: Config, name: str | None, least: str) -> Placement:
    """For a sandbox that has no one agent. `least` is the weakest isolation that will do."""
    chosen = find_profile(config, name)
    image = chosen.image and _image(chosen.image, config.path.parent if config.path else Path.cwd())
    needed = strongest(least, config.isolation.verified, chosen.isolation_level or "process")
    found = (
        find_runtime(chosen.runtime) if chosen.runtime else _lightest(needed, image, "this sandbox")
    )
    placement = Placement(found, name, chosen, image)
    if Feature.LASTING not in found.supports:
        reason = f"the runtime {found.name} can't keep a lasting sandbox"
        raise ExeatError(reason, "choose a profile with another")
    if _is_below(placement.isolation, needed):
        raise ExeatError(
            f"this sandbox needs the isolation level {needed}, and the profile {name} has the "
            f"runtime {found.name}, with {placement.isolation}",
            "use a profile with a stronger runtime",
        )
    _check_fit(placement)
    return placement


def find_profile(config: Config, name: str | None) -> Profile:
    """With no name, the defaults."""
    if name is None:
        return Profile.model_construct(version=1)
    if name not in config.profiles:
        hint = suggest(name, config.profiles, "profiles")
        raise ExeatError(f"there is no profile {name!r}", hint)
    return config.profiles[name]


def place_sibling(config: Config, agent: str | None, beside: Placement) -> Placement:
    """A sibling has its parent's runtime and files. `agent`'s own profile must agree with them."""
    name = config.agents[agent].profile if agent in config.agents else None
    if name is None or name == beside.name:
        return beside
    placement = Placement(beside.runtime, name, config.profiles[name], beside.image)
    if differences := list(_differences(placement, beside)):
        raise Refusal(
            Code.DELEGATION_REFUSED,
            f"{agent} has the profile {name}, and a sibling can't differ in {differences[0]}",
            f"ask the operator to start it from outside, with `exeat run --agent {agent}`",
        )
    return placement


def default_profile(config: Config, chain: Chain) -> str | None:
    """That of the nearest configured agent on the chain that names one."""
    known = [name for name in chain.assigned.split("/") if name in config.agents]
    if chain.issuer != LOCAL_ISSUER or not known:
        return None
    named = (config.agents[name].profile for name in reversed(lineage(config.agents, known[-1])))
    return next(filter(None, named), None)


def require_floor(config: Config, chain: Chain, isolation: str, what: str) -> None:
    if _is_below(isolation, floor := floor_of(config, chain)):
        confirm = "confirm its identity, " if chain.trust == "unverified" else ""
        raise Refusal(
            Code.DELEGATION_REFUSED,
            f"{chain.path} is {chain.trust}, so it needs the isolation level {floor}, "
            f"and {what} has {isolation}",
            f"start it with `exeat run` on a stronger runtime, {confirm}"
            f"or lower isolation.{chain.trust} in the configuration",
        )


def floor_of(config: Config, chain: Chain) -> str:
    """Being unverified never earns a lighter sandbox."""
    return strongest(config.isolation.verified, getattr(config.isolation, chain.trust))


def strongest(*levels: str) -> str:
    return max(levels, key=_LEVELS.index)


def _level(runtime: Runtime) -> str:
    return str(runtime.isolation or "none")


def _is_below(level: str, needed: str) -> bool:
    return _LEVELS.index(level) < _LEVELS.index(needed)


def _image(text: str, base: Path) -> str:
    if text.startswith((".", "/", "~")):
        return os.path.normpath(base / os.path.expanduser(text))
    return text


def _lightest(needed: str, image: str | None, why: str) -> Runtime:
    if needed == "process" and not image:  # if it can't work here, it says why as it starts
        return find_runtime(DEFAULT_RUNTIME)
    strong, obstacles = [], []
    for name in runtime_names():
        try:
            runtime = find_runtime(name)
        except ExeatError as error:
            obstacles.append(error.reason)
        else:
            strong += [] if _is_below(_level(runtime), needed) else [runtime]
    lines = []
    for runtime in sorted(strong, key=lambda each: _LEVELS.index(_level(each))):
        if (Feature.IMAGE if image else Feature.HOST_TOOLS) not in runtime.supports:
            lines.append(f"{runtime.name} {'takes no' if image else 'needs an'} image")
        elif problems := runtime.problems():
            lines += [f"{runtime.name}: {each}" for each in problems]
        else:
            return runtime
    needs = f"{why} needs the isolation level {needed}"
    raise ExeatError(
        "\n  ".join([f"{needs}, and no such runtime works here", *lines, *obstacles]),
        "install what one of them lacks; `exeat doctor` lists them all",
    )


def _check_fit(placement: Placement) -> None:
    runtime, profile = placement.runtime, placement.profile
    if placement.image and Feature.IMAGE not in runtime.supports:
        raise ExeatError(f"the runtime {runtime.name} takes no image", "name one that does")
    if _is_below(placement.isolation, profile.isolation_level or "none"):
        raise ExeatError(
            f"the profile {placement.name} needs the isolation level {profile.isolation_level}, "
            f"and the runtime {runtime.name} has {placement.isolation}",
            "leave out --runtime",
        )
    # A command that sees the host's files can leave its cgroup, too.
    confines = profile.workspace != "rw" or profile.mounts or placement.limits != Limits()
    if runtime.isolation is None and confines:
        raise ExeatError(
            f"the runtime {runtime.name} can't enforce the workspace, mounts or limits of the "
            f"profile {placement.name}",
            "choose another runtime, or a profile without them",
        )


def _differences(sibling: Placement, parent: Placement) -> Iterator[str]:
    its, theirs = sibling.profile, parent.profile
    if its.runtime not in (None, parent.runtime.name):
        yield "runtime"
    if _is_below(parent.isolation, its.isolation_level or "none"):
        yield "isolation level"
    if its.image != theirs.image:
        yield "image"
    if set(its.mounts) != set(theirs.mounts):
        yield "mounts"
    if its.workspace == "isolated" != theirs.workspace:
        yield "having a workspace"
    if parent.isolation == "vm" and sibling.limits not in (Limits(), parent.limits):
        yield "the size of its machine"
