"""Whose chain a question is about, and signing links below it."""

import time
from dataclasses import replace

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from broker import keyfiles
from broker.chains import Chain, append_link
from broker.minting import Held, check_delegation, extend, mint_held
from exeat.config import Config
from exeat.identity import admit
from exeat.office.terms import Acting, Delegated, Delegation, Draft, Tip
from exeat.office.view import View
from exeat.service.errors import BadRequest, Forbidden, NotFound
from exeat.spelling import suggest
from policies.errors import ExeatError, Refusal
from policies.grants import Grant


def chosen_agent(view: View, config: Config, name: str | None) -> str:
    seen = {each: config.agents[each] for each in view.agents}
    try:
        return replace(config, agents=seen).choose_agent(name)
    except ExeatError as error:
        raise NotFound(error.reason, error.hint) from None


def chain_of(view: View, config: Config, acting: Acting, now: float) -> Chain:
    if not acting.links:
        return _minted(view, config, acting, now).chain
    if acting.agent or acting.task:
        raise BadRequest("links and an agent each say who is acting", "give only one")
    chain = admit(list(acting.links), config, view.home, now)
    if not view.covers(chain.issuer, chain.path):
        raise Forbidden(f"{chain.path} is not in a team of {view.by}'s", "ask an admin")
    return append_link(chain, acting.task_link, now) if acting.task_link else chain


def tip(view: View, config: Config, acting: Acting) -> Tip:
    """Here `acting` may have both links and a task, whose link its holder is then to sign."""
    if not acting.links:
        raise BadRequest("no links came")
    now = time.time()
    chain = chain_of(view, config, Acting(links=acting.links), now)
    last, draft = chain.links[-1], None
    if acting.task is not None:
        if chain.task:
            reason = f"{chain.path} already belongs to the task {chain.task}"
            raise BadRequest(reason, "omit --task")
        check_delegation(chain, config.agents, acting.task, Grant(), None, now)
        grant = Grant(allow=last.grant.allow, secrets=last.grant.secrets).to_claims()
        draft = Draft(
            name=acting.task, grant=grant, issued_at=int(now), expires_at=last.expires_at, task=True
        )
    return Tip(chain.path, keyfiles.public_text(last.holder), draft)


def delegate(view: View, config: Config, order: Delegation) -> Delegated:
    if order.acting.links:
        raise BadRequest("only a chain's holder can sign below it", "ask for a draft")
    now, holder = time.time(), _holder(order)
    held = _minted(view, config, order.acting, now)
    grant = _grant(view, config, held.chain, order, now)
    chain = extend(held, order.name, grant, order.ttl, now, holder, unverified=order.unverified)
    return _registered(view, config, chain)


def draft(view: View, config: Config, order: Delegation) -> Draft:
    now = time.time()
    chain = chain_of(view, config, order.acting, now)
    return Draft(
        name=order.name,
        grant=_grant(view, config, chain, order, now).to_claims(),
        issued_at=int(now),
        expires_at=chain.expires_at if order.ttl is None else int(now) + order.ttl,
        unverified=order.unverified,
    )


def register(view: View, config: Config, links: tuple[str, ...]) -> Delegated:
    if len(links) < 2:
        raise BadRequest("a delegation has at least two links")
    return _registered(view, config, chain_of(view, config, Acting(links=links), time.time()))


def standing(view: View, config: Config, chain: Chain) -> Refusal | None:
    return view.revocations().refusal(chain, list(map(config.agent_path, config.agents)))


def check_secret_names(view: View, config: Config, chain: Chain, names: tuple[str, ...]) -> None:
    for name in names:
        if name not in config.secrets:  # not repeated, since it may be a secret's value
            known = config.secrets if view.unlimited else sorted(chain.secrets)
            hint = suggest(name, known, "secrets defined")
            raise BadRequest("that is not the name of a secret in the configuration", hint)


def _minted(view: View, config: Config, acting: Acting, now: float) -> Held:
    name = chosen_agent(view, config, acting.agent)
    return mint_held(view.home, config.project, config.agents, name, acting.task, now)


def _holder(order: Delegation) -> Ed25519PublicKey:
    found = keyfiles.parse_public_keys(order.holder.encode(), "the holder")
    if len(found) != 1:
        raise BadRequest(f"the holder has {len(found)} Ed25519 keys", "give exactly one")
    return found[0]


def _grant(view: View, config: Config, chain: Chain, order: Delegation, now: float) -> Grant:
    parent = chain.links[-1].grant
    claimed = grant = config.grant_from(order.grant, parent)
    if not (order.grant.get("allow") or order.grant.get("capabilities")):
        raise BadRequest("this grant allows nothing", "add --allow, --capability or --grant")
    check_secret_names(view, config, chain, grant.secrets)
    if grant.allow[: len(parent.allow)] == parent.allow:  # inherited, so bounded as they were
        claimed = grant.model_copy(update={"allow": grant.allow[len(parent.allow) :]})
    check_delegation(chain, config.agents, order.name, claimed, order.ttl, now)
    return grant


def _registered(view: View, config: Config, chain: Chain) -> Delegated:
    if refusal := standing(view, config, chain):
        raise refusal
    record = {"issuer": chain.issuer, "project": chain.project, "agent": chain.path}
    signed = {"task": chain.task, "chain": chain.id, "links": chain.tokens, "by": view.by}
    view.books.record("delegate", record | signed)
    return Delegated(tuple(chain.tokens), chain.path, chain.expires_at)
