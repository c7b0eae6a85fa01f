"""Finding what a revocation names, and making or undoing it."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from broker import keys
from broker.chains import LOCAL_ISSUER, link_id
from broker.issuers import verify_presented
from exeat.config.model import AD_HOC_AGENT
from exeat.office.terms import Outcome, Target
from exeat.office.view import View
from exeat.service.errors import BadRequest, Conflict, NotFound
from exeat.spelling import suggest
from exeat.terminal import counted
from policies.errors import ExeatError, Refusal


class Sighting(NamedTuple):
    issuer: str
    path: str
    link: str
    task: bool = False  # whether this is the link that --task added
    links: tuple[str, ...] = ()  # the chain that it ends


def revoke(view: View, target: Target) -> Outcome:
    if [target.agent, target.link, target.links or None].count(None) != 2:
        raise BadRequest("name one of an agent, a link and a chain")
    if target.agent is None:
        return _revoke_link(view, target)
    issuer, path, what = _find(view, target, target.agent)
    return Outcome(what, view.books.revoke(issuer, view.project, path, view.by))


def restore(view: View, target: Target) -> Outcome:
    if target.agent is None or target.link or target.links:
        raise BadRequest("a revoked link can't be restored", "sign another with `exeat delegate`")
    issuer, path, what = _find(view, target, target.agent)
    _check_restorable(view, issuer, path, bool(target.task))
    restored = view.books.unrevoke(view.project, path, view.by)
    if ancestor := view.revocations().covering(view.project, path):
        reason = f"{what} is still cut off, because {ancestor} is revoked"
        raise Conflict(reason, f"exeat revoke --undo --agent {ancestor}")
    return Outcome(what, restored)


def _configured(view: View) -> set[str]:
    return {AD_HOC_AGENT, *view.agents.values()}


def _find(view: View, target: Target, name: str) -> tuple[str, str, str]:
    """The issuer, the path, and both in words."""
    issuer, agent = _agent(view, name, target.issuer, target.unseen)
    path = f"{agent}/{target.task}" if target.task else agent
    whose = "" if issuer == LOCAL_ISSUER else f" from {issuer}"
    return issuer, path, f"{path} in {view.project}{whose}"


def _agent(view: View, name: str, issuer: str | None, unseen: bool) -> tuple[str, str]:
    """Only an issuer and path that are known to exist: a slip must not look like success."""
    config, project, agents = view.config, view.project, view.agents
    if name in agents and issuer in (None, LOCAL_ISSUER):
        return LOCAL_ISSUER, agents[name]
    if unseen and view.covers(issuer or LOCAL_ISSUER, name):
        if config and issuer not in (None, LOCAL_ISSUER, *config.issuers):
            hint = suggest(issuer or "", config.issuers, "issuers")
            raise NotFound(f"the configuration has no issuer {issuer!r}", hint)
        return issuer or LOCAL_ISSUER, name

    known = {(account.issuer, account.agent) for account in view.accounts()}
    revoked = (each for each in view.revocations().all if each.project == project)
    known |= {(each.issuer, each.agent) for each in revoked if view.covers(each.issuer, each.agent)}
    known |= {(LOCAL_ISSUER, path) for path in agents.values()}
    if not (matches := _matching(known, issuer, name)):
        known |= {(seen.issuer, seen.path) for seen in _sightings(view)}
        matches = _matching(known, issuer, name)
    if len(matches) == 1:
        return matches[0]
    if matches:
        choices = " or ".join(f"{path} from {owner}" for owner, path in matches[:5])
        raise BadRequest(f"{name} could be {choices}", "give the whole path, and --issuer")
    hint = "`exeat budget --all-projects` lists projects and agents; pass one with --project"
    if paths := {path for _, path in known if path}:
        hint = suggest(name, sorted(paths | set(agents)), "agents")
    raise NotFound(
        f"the project {project} has no agent {name!r}" + (f" from {issuer}" if issuer else ""),
        f"{hint}\n  for one that has not run here yet, give its whole path and --unseen",
    )


def _matching(known: set[tuple[str, str]], issuer: str | None, name: str) -> list[tuple[str, str]]:
    among = sorted((owner, path) for owner, path in known if path and issuer in (None, owner))
    whole = [each for each in among if each[1] == name]
    return whole or [each for each in among if each[1].endswith(f"/{name}")]


def _check_restorable(view: View, issuer: str, path: str, as_task: bool) -> None:
    """Whoever held a delegate's key still holds it, so its name stays shut."""
    if issuer == LOCAL_ISSUER:
        if path in _configured(view):
            return
        if path.rpartition("/")[0] in _configured(view):
            kinds = {seen.task for seen in _sightings(view) if seen[:2] == (issuer, path)}
            if kinds == {True} or (as_task and not kinds):
                return
        elif view.config is None:
            reason = f"only the configuration can say whether {path} may be restored"
            raise BadRequest(reason, "name it with -c FILE, in place of --project")
    reason = f"{path} is neither a configured agent nor a task of one, so it can't be restored"
    raise BadRequest(reason, "delegate again under another name")


def _revoke_link(view: View, target: Target) -> Outcome:
    if target.task or target.issuer:
        raise BadRequest("--task and --issuer go with --agent", "a link's id needs neither")
    seen = _sighting(view, target)
    # These get a new id at each start and renewal, so revoking one would only seem to work.
    minted = "/" not in seen.path or seen.path in _configured(view)
    if seen.task or (seen.issuer == LOCAL_ISSUER and minted):
        reason = f"the link for {seen.path} is minted afresh on each run"
        raise BadRequest(reason, f"exeat revoke --agent {seen.path}")
    added = view.books.revoke_link(seen.issuer, view.project, seen.path, seen.link, view.by)
    what, remark = f"the link {seen.link[:12]}" + (seen.path and f" of {seen.path}"), ""
    with suppress(ExeatError):
        remark = _others(view, seen)
    return Outcome(what, added, remark)


def _others(view: View, seen: Sighting) -> str:
    """A run-time delegate is signed again when its parent renews, so an id may be out of date."""
    others = {each.link for each in _sightings(view) if each[:2] == seen[:2]}
    if not (others := others - {each.subject for each in view.revocations().all}):
        return ""
    return (
        f"{seen.path} has had {counted(len(others), 'other link')}, not revoked; "
        f"`exeat revoke --agent {seen.path}` covers them all"
    )


def _sighting(view: View, target: Target) -> Sighting:
    if target.links:  # not verified: one that can't be checked now may still be in use
        wanted = link_id(target.links[-1])
    elif not re.fullmatch("[0-9a-f]{8,64}", wanted := (target.link or "").strip().lower()):
        reason = f"{(target.link or '')[:80]!r} is not a link's id"
        raise BadRequest(reason, "give 8 to 64 hex digits, as `exeat chain show` prints them")
    matches = []
    with suppress(ExeatError):  # a damaged journal must not stand in the way of a whole id
        for seen in _sightings(view):
            if seen.link.startswith(wanted):
                matches.append(seen)
            if seen.link == wanted:
                break
    if len(matches) > 1:
        raise BadRequest(f"{len(matches)} links start with {wanted}", "give more of the id")
    if view.unlimited:
        if matches:
            return matches[0]
        if target.links or (target.unseen and len(wanted) == 64):
            return Sighting("", "", wanted)
    elif own := _proven(view, target.links or (matches[0].links if matches else ())):
        return own
    hint = "for one that has not run here yet, give --chain FILE, or its whole id and --unseen"
    raise NotFound(f"the project {view.project} has seen no link {wanted}", hint)


def _proven(view: View, links: tuple[str, ...]) -> Sighting | None:
    """A link's id reaches across teams, and a sidecar can record any links under its own path."""
    if not (links and view.config):
        return None
    try:
        chain = verify_presented(links, view.config.issuers, view.home, time.time())
    except Refusal:
        return None
    own = view.scope.covers(chain.issuer, chain.project, chain.path)
    return Sighting(chain.issuer, chain.path, chain.id, chain.links[-1].task) if own else None


def _sightings(view: View) -> Iterator[Sighting]:
    """May read the whole journal, so ask the configuration and the ledger first."""
    seen, configured = set(), {(LOCAL_ISSUER, path) for path in _configured(view)}

    def wanted(issuer: str, path: str) -> bool:
        return (issuer, path) not in configured and view.covers(issuer, path)

    for record in view.books.chains(view.project, wanted):
        links, names = tuple(record.get("links", ())), record["agent"].split("/")
        for depth, token in enumerate(links, start=1):
            issuer, path, link = record["issuer"], "/".join(names[:depth]), link_id(token)
            if link not in seen and view.covers(issuer, path):
                seen.add(link)
                task = bool(record.get("task")) and _is_task(token)
                yield Sighting(issuer, path, link, task, links[:depth])


def _is_task(token: str) -> bool:
    try:
        return json.loads(keys.decode(token.split(".")[1])).get("task") is True
    except (ValueError, IndexError, AttributeError, RecursionError):  # a sidecar wrote it
        return False
