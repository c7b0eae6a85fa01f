"""A credential's placeholders. They are chosen once, so that every worker and replica agrees."""

import asyncio
import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path

from exeat.config import Config
from policies.errors import ExeatError
from tokenizer.config import Shape
from tokenizer.placeholders import Placeholders, check_given
from tokenizer.shapes import invent
from tokenizer.store import SecretStore


def choose_placeholders(
    config: Config, home: Path, names: Iterable[str], given: Mapping[str, str]
) -> tuple[dict[str, str], list[str]]:
    """One for each secret, and warnings. It blocks, on a thread that runs no event loop."""
    secrets = {name: config.secrets[name] for name in sorted(names)}
    chosen = {name: text for name, text in given.items() if name in secrets}
    check_given(chosen)  # now, or no gateway could serve the credential
    # Reading any other kind would lease or mint something, only to learn what it looks like.
    imitated = [
        name
        for name, secret in secrets.items()
        if secret.kind == "token" and not (secret.shape or secret.is_scoped or name in chosen)
    ]
    imitations, warnings = asyncio.run(_imitate(config, home, imitated)) if imitated else ({}, [])
    invented = {name: invent(secret.shape or Shape()) for name, secret in secrets.items()}
    return invented | imitations | chosen, warnings


def variables_of(config: Config, placeholders: Mapping[str, str]) -> dict[str, str]:
    variables: dict[str, str] = {}
    owners: dict[str, str] = {}
    for name, text in placeholders.items():
        for variable, value in config.secrets[name].variables(text).items():
            if owners.setdefault(variable, name) != name:
                reason = f"secrets {owners[variable]} and {name} both set {variable} in one sandbox"
                raise ExeatError(reason, "give each its own env")
            variables[variable] = value
    return variables


async def _imitate(
    config: Config, home: Path, names: list[str]
) -> tuple[dict[str, str], list[str]]:
    with closing(
        SecretStore(config.secrets, os.environ, home=home, sections=config.sections)
    ) as store:
        placeholders = Placeholders(store)
        warnings = await placeholders.issue(names)
        return {name: placeholders.of(name) for name in names}, warnings
