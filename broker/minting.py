"""Signing chains: those of the agents in `exeat.yaml`, and a holder's link for its child."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import overload

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from broker.chains import LOCAL_ISSUER as LOCAL_ISSUER
from broker.chains import MAX_DEPTH, MAX_PROJECT, Chain, append_link, sign_link, verify_chain
from broker.config import AgentConfig, delegations, lineage
from broker.issuer_key import issuer_signer
from policies.budgets import Budget
from policies.errors import Code, ExeatError, Refusal
from policies.grants import Grant
from policies.model import NAME_PATTERN
from policies.narrowing import excess
from policies.units import format_duration

MAX_NAMED = 20  # excesses in one message


@dataclass(frozen=True, slots=True, repr=False)
class Held:
    """A chain with the private key of its last link, which alone can extend it."""

    chain: Chain
    key: Ed25519PrivateKey

    def __post_init__(self) -> None:
        if self.key.public_key() != self.chain.links[-1].holder:
            reason = f"the chain for {self.chain.path} was made for another key"
            raise Refusal(Code.CHAIN_INVALID, reason, "give its holder's private key with --key")

    def __repr__(self) -> str:
        return f"Held({self.chain.path}, key=<redacted>)"


def mint(
    home: Path,
    project: str,
    agents: Mapping[str, AgentConfig],
    name: str,
    task: str | None = None,
    now: float | None = None,
) -> Chain:
    """`mint_held`, with the key dropped."""
    return mint_held(home, project, agents, name, task, now).chain


def mint_held(
    home: Path,
    project: str,
    agents: Mapping[str, AgentConfig],
    name: str,
    task: str | None = None,
    now: float | None = None,
) -> Held:
    """`mint_for` a fresh key."""
    key = Ed25519PrivateKey.generate()
    return Held(mint_for(key.public_key(), home, project, agents, name, task, now), key)


def mint_for(
    holder: Ed25519PublicKey,
    home: Path,
    project: str,
    agents: Mapping[str, AgentConfig],
    name: str,
    task: str | None = None,
    now: float | None = None,
    until: int | None = None,
) -> Chain:
    """The chain from the root of the tree down to `name`, and on to its `task` if there is one.

    The keys of all links but the last are thrown away. It lasts no longer than `until`.
    """
    now = int(time.time() if now is None else now)
    if not 0 < len(project) <= MAX_PROJECT or re.search("[\ud800-\udfff]", project):
        reason = f"the project {project[:80]!r} must be 1 to {MAX_PROJECT} characters of UTF-8"
        raise ExeatError(reason, "set project: in the configuration")
    (root, grant, ttl), *descendants = delegations(agents, name)
    issuer, key = issuer_signer(home), Ed25519PrivateKey.generate()
    token = sign_link(
        issuer,
        name=root,
        grant=grant,
        holder=key.public_key() if descendants or task is not None else holder,
        issued_at=now,
        expires_at=now + ttl if until is None else min(now + ttl, until),
        issuer=LOCAL_ISSUER,
        project=project,
        vouches=[child for child, _, _ in descendants],
        unverified=agents[root].trust != "verified",
    )
    chain = verify_chain([token], {LOCAL_ISSUER: [issuer.public_key()]}, now)
    for child, grant, ttl in descendants:
        held, key = Held(chain, key), Ed25519PrivateKey.generate()
        its = holder if child == name and task is None else key.public_key()
        marked = agents[child].trust != "verified"
        chain = extend(held, child, grant, ttl, now, its, unverified=marked)
    if task is None:
        return chain
    cap = agents[name].task_budget
    budget = Budget(**cap.model_dump()) if cap else None
    return _task_link(Held(chain, key), agents, task, budget, now, holder)


@overload
def extend(
    held: Held, name: str, grant: Grant, ttl: int | None, now: float, *, unverified: bool = False
) -> Held: ...
@overload
def extend(
    held: Held,
    name: str,
    grant: Grant,
    ttl: int | None,
    now: float,
    holder: Ed25519PublicKey,
    *,
    unverified: bool = False,
) -> Chain: ...
def extend(
    held: Held,
    name: str,
    grant: Grant,
    ttl: int | None,
    now: float,
    holder: Ed25519PublicKey | None = None,
    *,
    unverified: bool = False,
) -> Held | Chain:
    """Sign a child's link, for `holder` or for a fresh key. With no `ttl` it ends with its parent.

    A grant that claims too much is signed, and gains nothing. `check_delegation` says so first.
    """
    expires_at = held.chain.expires_at if ttl is None else int(now) + ttl
    if holder is not None:
        return _sign(held, name, grant, holder, now, expires_at, unverified=unverified)
    key = Ed25519PrivateKey.generate()
    chain = _sign(held, name, grant, key.public_key(), now, expires_at, unverified=unverified)
    return Held(chain, key)


def add_task(
    held: Held, agents: Mapping[str, AgentConfig], task: str, budget: Budget | None, now: float
) -> Held:
    """A child with its parent's rights and an account of its own."""
    key = Ed25519PrivateKey.generate()
    return Held(_task_link(held, agents, task, budget, now, key.public_key()), key)


def _task_link(
    held: Held,
    agents: Mapping[str, AgentConfig],
    task: str,
    budget: Budget | None,
    now: float,
    holder: Ed25519PublicKey,
) -> Chain:
    chain, last = held.chain, held.chain.links[-1]
    _check_spelling(task, "a task id", "PROJ-123")
    if chain.task:
        raise ExeatError(f"{chain.path} already belongs to the task {chain.task}", "omit --task")
    if _is_configured_child(chain, agents, task):
        raise ExeatError(
            f"the task {task!r} would share an account with {chain.name}'s child of that name",
            f"choose another id, such as task-{task}",
        )
    grant = Grant(allow=last.grant.allow, secrets=last.grant.secrets, budget=budget)
    return _sign(held, task, grant, holder, now, last.expires_at, task=True)


def check_delegation(
    chain: Chain,
    agents: Mapping[str, AgentConfig],
    name: str,
    grant: Grant,
    ttl: int | None,
    now: float,
) -> None:
    """Refuses a name that is taken, or a claim to more than any link of `chain` has."""
    _check_spelling(name, "an agent's name", "reviewer")
    if _is_configured_child(chain, agents, name):
        reason = f"{chain.path}/{name} is a configured agent, whose account this would share"
        raise Refusal(Code.DELEGATION_REFUSED, reason, "choose another name")
    withheld_by: dict[str, str] = {}
    for link, path in reversed(list(zip(chain.links, chain.paths, strict=True))):
        for claim in excess(grant, link.grant):
            withheld_by.setdefault(claim, path)
    lines = [f"{claim}, which {path} does not have" for claim, path in withheld_by.items()]
    if len(lines) > MAX_NAMED:
        lines[MAX_NAMED:] = [f"{len(lines) - MAX_NAMED} more"]
    if ttl is not None and ttl > (left := chain.expires_at - int(now)):
        asked, left_over = format_duration(ttl), format_duration(max(left, 0))
        lines.append(f"a ttl of {asked}, and {chain.path} has {left_over} left")
    if lines:
        reason = f"{name} asks for more than its parent has: {'; '.join(lines)}"
        raise Refusal(Code.DELEGATION_REFUSED, reason, "ask for less")


def _sign(
    held: Held,
    name: str,
    grant: Grant,
    holder: Ed25519PublicKey,
    now: float,
    expires_at: int,
    *,
    task: bool = False,
    unverified: bool = False,
) -> Chain:
    if len(held.chain.links) >= MAX_DEPTH:
        reason = f"{held.chain.name} is {MAX_DEPTH} links deep, which is all that a chain may hold"
        raise Refusal(Code.DELEGATION_REFUSED, reason, "delegate from nearer the root")
    token = sign_link(
        held.key,
        name=name,
        grant=grant,
        holder=holder,
        issued_at=int(now),
        expires_at=expires_at,
        previous=held.chain.links[-1].token,
        task=task,
        unverified=unverified,
    )
    return append_link(held.chain, token, now)


def _is_configured_child(chain: Chain, agents: Mapping[str, AgentConfig], name: str) -> bool:
    if chain.issuer != LOCAL_ISSUER or name not in agents:
        return False
    return lineage(agents, name)[:-1] == chain.path.split("/")


def _check_spelling(name: str, what: str, example: str) -> None:
    if not re.fullmatch(NAME_PATTERN, name):
        like = re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip("._-")[:64] or example
        raise Refusal(
            Code.DELEGATION_REFUSED,
            f"{name[:80]!r} is not {what}",
            f"use up to 64 letters, digits, dots, hyphens and underscores, as in {like}",
        )
