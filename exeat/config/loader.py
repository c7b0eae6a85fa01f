"""Loading `exeat.yaml`. A file is taken whole, or every problem in it is reported at once."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from broker.config import AgentConfig, AgentError, check_agents, delegations, lineage
from exeat.capabilities.catalogue import Catalogue, names
from exeat.config import document
from exeat.config.access import access_problems
from exeat.config.document import MAX_BYTES, Node, Problem
from exeat.config.model import DEFAULT_FILE, VERSION, Config, ConfigFile, PlainFile, default_project
from exeat.config.problems import EMPTY, describe, failure, from_validation, problem_at
from exeat.spelling import suggest
from policies.errors import ExeatError
from policies.units import format_size


def load(path: str | os.PathLike[str] | None = None) -> Config:
    """Read and check a configuration, `./exeat.yaml` by default. Raises `ExeatError`."""
    path = Path(path or DEFAULT_FILE)
    data = _read(path)
    # The file itself may be a link whose target moves, as in a Kubernetes ConfigMap.
    folder = path.absolute().parent.resolve()
    try:
        root, problems = document.read(data)
        _check_version(root)
    except document.Unreadable as error:
        raise failure(path, [error.problem]) from None

    mistyped = {problem.line for problem in problems}
    model = PlainFile if root.value.keys() <= PlainFile.model_fields.keys() else ConfigFile
    try:
        file = model.model_validate(root.value, context={"folder": folder})
    except ValidationError as error:
        problems += [found for found in from_validation(error, root) if found.line not in mistyped]
    problems += [found for found in _cross_check(root) if found.line not in mistyped]
    if problems:
        raise failure(path, problems)
    catalogue = Catalogue(file.capabilities, file.registries)
    try:
        agents, notes = _expanded(file.agents, catalogue)
        notes += check_agents(agents)
    except AgentError as error:
        text = f"{error.reason}; {error.hint}"
        raise failure(path, [problem_at(root, ("agents", error.agent), text)]) from None
    if isinstance(file, ConfigFile) and (
        unknown := list(
            access_problems(file.teams, file.roles, file.identities, agents, file.issuers)
        )
    ):
        raise failure(path, [problem_at(root, at, text) for at, text in unknown])
    warnings = [Problem(root.locate(("agents", name))[0], "", text) for name, text in notes]

    worked_out = {"version", "project", "agents", "capabilities", "registries"}
    return Config(
        project=file.project or default_project(folder),
        path=folder / path.name,
        named=path.absolute(),
        digest=hashlib.sha256(data).hexdigest(),
        agents=agents,
        catalogue=catalogue,
        warnings=tuple(describe(path, warning) for warning in warnings),
        **{name: section for name, section in file if name not in worked_out},
    )


def _expanded(
    written: dict[str, AgentConfig], catalogue: Catalogue
) -> tuple[dict[str, AgentConfig], list[tuple[str, str]]]:
    """A registry that can't be found is only a warning: an auditor's machine need not have npm."""
    agents, notes = dict(written), []
    for name in (each for leaf in written for each in lineage(written, leaf)):  # parents first
        if (agent := agents[name]).capabilities:
            inherited = delegations(agents, agent.parent)[-1][1].allow if agent.parent else ()
            missing: list[str] = []
            try:
                agents[name] = catalogue.expand(agent, inherited, missing)
            except ExeatError as error:
                raise AgentError(name, error.reason, error.hint or "use fewer") from None
            notes += [(name, text) for text in missing]
    return agents, notes


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        near = (path.with_suffix(".yml"), path.with_name(f"{path.name}.txt"))
        found = next(filter(Path.exists, near), None)
        hint = f"rename {found}, or pass -c {found}" if found else ""
        raise ExeatError(
            f"there is no configuration at {path}",
            hint or "write one with `exeat init`, or name yours with -c FILE",
        ) from None
    except IsADirectoryError:
        raise ExeatError(
            f"{path} is a folder", f"name the file: -c {path / DEFAULT_FILE}"
        ) from None
    except OSError as error:
        raise ExeatError(f"can't read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ExeatError(f"{path} is over {format_size(MAX_BYTES)}, the limit for a configuration")
    return data


def _check_version(root: Node) -> None:
    """First and alone, since a newer format's keys would all look like mistakes."""
    if not isinstance(root.value, dict):
        what = "is empty" if root.value is None else "is not keys and values"
        raise document.Unreadable(root.line, f"the file {what}; `exeat init` writes a good start")
    version = str(root.value.get("version") or VERSION).removesuffix(".0")
    if version != str(VERSION):
        newer = version.isdecimal() and len(version) < 6 and int(version) > VERSION
        text = (
            f"this file is version {version} and this exeat reads {VERSION}; upgrade exeat"
            if newer
            else f"write version: {VERSION}"
        )
        raise document.Unreadable(root.locate(["version"])[0], f"version: {text}")


def _cross_check(root: Node) -> Iterator[Problem]:
    """What no one part can see. Read from the raw data, so as to be reported with the rest."""
    secrets, agents = _mapping(root.value, "secrets"), _mapping(root.value, "agents")
    for name in agents:
        agent = _mapping(agents, name)
        if isinstance(parent := agent.get("parent"), str) and parent not in agents:
            hint = suggest(parent, (other for other in agents if other != name), "other agents")
            text = f"there is no agent {parent!r}; {hint}"
            yield problem_at(root, ("agents", name, "parent"), text)
        # A template that left one of these blank would otherwise lift a limit without a word.
        for key in ("parent", "budget", "task_budget", "ttl", "profile"):
            if key in agent and agent[key] is None:
                yield problem_at(root, ("agents", name, key), EMPTY)
        held = agent.get("secrets")
        owners: dict[str, str] = {}
        for index, secret in enumerate(held if isinstance(held, list) else [held]):
            location = ("agents", name, "secrets", index)
            if not isinstance(secret, str):
                continue
            if secret not in secrets:
                yield _no_such_secret(root, location, secret)
            variable = _mapping(secrets, secret).get("env")
            if isinstance(variable, str) and owners.setdefault(variable, secret) != secret:
                text = f"{owners[variable]} and {secret} set the same variable; change one's env"
                yield problem_at(root, location, text)

    yield from _unknown_capabilities(root)
    yield from _unknown_profiles(root)
    yield from _other_uses_of_secrets(root)


def _other_uses_of_secrets(root: Node) -> Iterator[Problem]:
    secrets, holders = _mapping(root.value, "secrets"), dict(_named_in(root, "secrets", "agents"))
    for location, secret in _named_in(root, "secrets", "issuers"):
        holders[location] = secret
        if secret not in secrets:
            yield _no_such_secret(root, location, secret)
    webhook = _mapping(_mapping(root.value, "approvals"), "webhook")
    if isinstance(signing := webhook.get("secret"), str):
        if signing not in secrets:
            yield _no_such_secret(root, ("approvals", "webhook", "secret"), signing)
        text = "this secret signs the approvals webhook, so it may not be granted; define another"
        yield from (problem_at(root, at, text) for at, held in holders.items() if held == signing)
    proxy = _mapping(_mapping(root.value, "upstream"), "proxy")
    if isinstance(login := proxy.get("credentials"), str) and login not in secrets:
        yield _no_such_secret(root, ("upstream", "proxy", "credentials"), login)


def _unknown_capabilities(root: Node) -> Iterator[Problem]:
    own = _mapping(root.value, "capabilities")
    for location, wanted in _named_in(root, "capabilities", "agents", "capabilities"):
        if wanted not in names(own):
            hint = suggest(wanted, names(own), "capabilities")
            yield problem_at(root, location, f"there is no capability {wanted!r}; {hint}")


def _unknown_profiles(root: Node) -> Iterator[Problem]:
    profiles = _mapping(root.value, "profiles")
    for location, wanted in _named_in(root, "profile", "agents"):
        if wanted not in profiles:
            hint = suggest(wanted, profiles, "profiles")
            yield problem_at(root, location, f"there is no profile {wanted!r}; {hint}")


def _named_in(root: Node, key: str, *sections: str) -> Iterator[tuple[document.Location, str]]:
    """Each name that an entry of these sections lists under `key`, and its place."""
    for section in sections:
        for name in (entries := _mapping(root.value, section)):
            listed = _mapping(entries, name).get(key)
            for index, each in enumerate(listed if isinstance(listed, list) else [listed]):
                if isinstance(each, str):
                    yield (section, name, key, index), each


def _no_such_secret(root: Node, location: document.Location, name: str) -> Problem:
    # The name is not repeated, since people paste a secret's value where its name belongs.
    hint = suggest(name, _mapping(root.value, "secrets"), "secrets defined")
    return problem_at(root, location, f"this is not the name of a secret; {hint}")


def _mapping(parent: dict[str, Any], key: str) -> dict[str, Any]:
    value = parent.get(key)
    return value if isinstance(value, dict) else {}
