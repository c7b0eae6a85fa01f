"""Reading each secret as a sidecar would, and keeping only whether that worked."""

import asyncio
import os
from contextlib import closing
from functools import partial
from pathlib import Path

from broker.chains import Chain
from broker.minting import mint
from exeat.config import Config
from exeat.office.chains import chosen_agent
from exeat.office.terms import Row, SecretsReport, SecretsTrial
from exeat.office.view import View
from exeat.service.errors import NotFound
from exeat.spelling import suggest
from policies.errors import Refusal
from sidecar import errands
from sidecar.caller import holder_of
from sidecar.dialler import Dialler
from tokenizer.shapes import looks_like_a_token
from tokenizer.store import SecretStore
from tokenizer.vault.records import sweep

AT_ONCE = 8
FIELDS = ("secret", "agent", "kind", "source", "status", "version", "code", "reason", "hint")


def try_secrets(view: View, config: Config, trial: SecretsTrial) -> SecretsReport:
    """A team's admin may try only those that the team's agents hold."""
    agents = [chosen_agent(view, config, trial.agent)] if trial.agent else view.agents
    chains = [mint(view.home, config.project, config.agents, agent) for agent in agents]
    held = [name for name in config.secrets if any(name in chain.secrets for chain in chains)]
    known = list(config.secrets) if view.unlimited else held
    for name in set(trial.names) - set(known):
        raise NotFound("there is no such secret", suggest(name, known, "secrets"))
    names = list(dict.fromkeys(trial.names or (held if trial.agent else known)))
    rows = asyncio.run(_check(config, view.home, names, chains))
    return SecretsReport(rows, list(sweep(view.home, os.environ)) if view.unlimited else [])


def lone_store(config: Config, home: Path) -> SecretStore:
    """One that reaches token endpoints with no sidecar running."""
    store = SecretStore(config.secrets, os.environ, home=home, sections=config.sections)
    # Made late, so that a bad CA file fails only the secrets that need it.
    dialler = partial(Dialler, config.upstream, config.limits, store, set())
    store.post = lambda *request: errands.post(dialler(), *request)
    return store


async def _check(config: Config, home: Path, names: list[str], chains: list[Chain]) -> list[Row]:
    store = lone_store(config, home)
    holders = {chain: holder_of(chain, "check") for chain in chains}
    room = asyncio.Semaphore(AT_ONCE)

    async def check(name: str, chain: Chain | None) -> Row:
        secret = config.secrets[name]
        row = dict.fromkeys(FIELDS) | {"secret": name, "agent": chain and chain.path}
        row |= {"kind": secret.kind, "source": _shown(secret.shown_source)}
        if secret.is_scoped and chain is None:
            reason = f"secret {name} differs for each agent, and none here holds it"
            return row | {"status": "skipped", "reason": reason}
        try:
            async with room:
                version = (await store.get(name, holders[chain] if chain else None)).version
        except Refusal as fault:
            why = {"code": fault.code.value, "reason": fault.reason, "hint": fault.hint}
            return row | {"status": "failed", **why}
        return row | {"status": "ok", "version": version}

    def users(name: str) -> list[Chain | None]:
        scoped = config.secrets[name].is_scoped
        return [chain for chain in chains if scoped and name in chain.secrets] or [None]

    with closing(store):
        return await asyncio.gather(*(check(name, its) for name in names for its in users(name)))


def _shown(source: str) -> str:
    """`env:$TOKEN`, expanded by a shell or a template, is the secret itself."""
    scheme, _, locator = source.partition(":")
    return f"{scheme}:<hidden>" if looks_like_a_token(locator.split("/")[-1].encode()) else source
