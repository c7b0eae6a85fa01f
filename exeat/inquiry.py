"""Asking whether a request would be allowed, without starting a sidecar."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from exeat.config import Config
from exeat.identity import Identity
from exeat.revoked import Revocations
from exeat.spelling import suggest
from exeat.terminal import note
from exeat.trust import guarded_disk
from policies.errors import ExeatError
from policies.policy import Policy
from sidecar.explain import Explanation, Particulars, explain


def judge(
    config: Config,
    home: Path,
    identity: Identity,
    method: str,
    url: str,
    *,
    secrets: Sequence[str] = (),
    push: Sequence[str] = (),
    given: Particulars | None = None,
) -> Explanation:
    """What the gate would say now, budgets and DNS apart."""
    for name in secrets:
        if name not in config.secrets:  # not repeated, since it may be a secret's value
            hint = suggest(name, config.secrets, "secrets defined")
            raise ExeatError("that is not the name of a secret in the configuration", hint)
    chain = identity.hold(config, home).chain
    policy = Policy.load(config.policy, home / "cache", guarded_disk(home))
    for warning in policy.warnings:
        note(f"warning: {warning}")
    explanation = asyncio.run(
        explain(policy, chain, config.secrets, config.upstream, method, url, secrets, push, given)
    )
    restorable = list(map(config.agent_path, config.agents))
    if refusal := Revocations.of_home(home).refusal(chain, restorable):
        return replace(explanation, refusal=refusal)
    return explanation
