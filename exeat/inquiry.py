"""Asking whether a request would be allowed, without starting a sidecar."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from broker.minting import mint
from exeat.config import Config
from exeat.revoked import Revocations
from exeat.spelling import suggest
from policies.errors import Code, ExeatError, Refusal
from policies.policy import Policy
from sidecar.explain import Explanation, explain


def judge(
    config: Config,
    home: Path,
    agent: str | None,
    method: str,
    url: str,
    *,
    task: str | None = None,
    secrets: Sequence[str] = (),
    push: Sequence[str] = (),
) -> Explanation:
    """What the gate would say now, budgets and DNS apart."""
    for name in secrets:
        if name not in config.secrets:  # not repeated, since it may be a secret's value
            hint = suggest(name, config.secrets, "secrets defined")
            raise ExeatError("that is not the name of a secret in the configuration", hint)
    chain = mint(home, config.project, config.agents, config.choose_agent(agent), task)
    policy = Policy.load(config.policy, home / "cache")
    explanation = asyncio.run(
        explain(policy, chain, config.secrets, config.upstream, method, url, secrets, push)
    )
    if revoked := Revocations(home).covering(config.project, chain.path):
        hint = f"exeat revoke --undo --agent {revoked}"
        return replace(
            explanation, refusal=Refusal(Code.CHAIN_REVOKED, f"{revoked} is revoked", hint)
        )
    return explanation
