"""Chains for the agents in `exeat.yaml`, minted on demand with this machine's issuer key."""

import re
import time
from collections.abc import Mapping
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from broker.chains import MAX_PROJECT, Chain, sign_link, verify_chain
from broker.config import AgentConfig, delegations
from broker.keys import local_key
from policies.budgets import Budget
from policies.errors import ExeatError
from policies.grants import Grant
from policies.model import NAME_PATTERN

LOCAL_ISSUER = "local"


def mint(
    home: Path,
    project: str,
    agents: Mapping[str, AgentConfig],
    name: str,
    task: str | None = None,
    now: float | None = None,
) -> Chain:
    """The chain from the root of the tree down to `name`, and on to its `task` if there is one."""
    issued_at = int(time.time() if now is None else now)
    if not 0 < len(project) <= MAX_PROJECT or re.search("[\ud800-\udfff]", project):
        reason = f"the project {project[:80]!r} must be 1 to {MAX_PROJECT} characters of UTF-8"
        raise ExeatError(reason, "set project: in the configuration")
    steps = delegations(agents, name)
    generations = len(steps)
    if task is not None:
        _check_task(agents, name, task)
        _, grant, ttl = steps[-1]
        cap = agents[name].task_budget
        budget = Budget(**cap.model_dump()) if cap else None
        steps.append((task, Grant(allow=grant.allow, secrets=grant.secrets, budget=budget), ttl))

    signer = issuer_key = local_key(home, "issuer")
    tokens: list[str] = []
    for depth, (agent, grant, ttl) in enumerate(steps):
        holder = Ed25519PrivateKey.generate()
        token = sign_link(
            signer,
            name=agent,
            grant=grant,
            holder=holder.public_key(),
            issued_at=issued_at,
            expires_at=issued_at + ttl,
            issuer=None if tokens else LOCAL_ISSUER,
            project=None if tokens else project,
            previous=tokens[-1] if tokens else None,
            task=depth == generations,
        )
        tokens.append(token)
        signer = holder
    return verify_chain(tokens, {LOCAL_ISSUER: [issuer_key.public_key()]}, issued_at)


def _check_task(agents: Mapping[str, AgentConfig], name: str, task: str) -> None:
    if not re.fullmatch(NAME_PATTERN, task):
        like = re.sub(r"[^A-Za-z0-9._-]+", "-", task).strip("._-")[:64] or "PROJ-123"
        raise ExeatError(
            f"{task[:80]!r} is not a task id",
            f"use up to 64 letters, digits, dots, hyphens and underscores, as in {like}",
        )
    if task in agents and agents[task].parent == name:
        raise ExeatError(
            f"the task {task!r} would share an account with {name}'s child of that name",
            f"choose another id, such as task-{task}",
        )
