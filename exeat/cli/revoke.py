"""Cut off an agent, or one link, with all its descendants, in every sidecar on this machine.

Open streams end within a second, and it lasts across restarts. --agent covers every chain with
that path, now and later. --link and --chain cover one signed link, so its parent may sign another.
Only a configured agent, or a task of one, can be restored.
"""

import argparse
import re
from contextlib import suppress
from pathlib import Path

from broker.accounts import list_accounts
from broker.chains import LOCAL_ISSUER, link_id
from broker.keyfiles import read_unverified_links
from broker.revocations import revoke, revoke_link, unrevoke
from exeat.cli.options import scope
from exeat.config import Config
from exeat.config.model import AD_HOC_AGENT, default_project
from exeat.home import state_home
from exeat.launcher import launched_by
from exeat.revoked import Revocations
from exeat.sightings import Sighting, sightings
from exeat.spelling import suggest
from exeat.terminal import counted, note, printable
from policies.errors import ExeatError

EXAMPLES = """\
  exeat revoke --agent reviewer
  exeat revoke --agent reviewer --task PROJ-42
  exeat revoke --agent reviewer --undo
  exeat revoke --agent builder/tests --issuer corp
  exeat revoke --link 3f9a1c07b2d4
  exeat revoke --chain ci.chain
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    one, option = parser.add_mutually_exclusive_group(required=True), parser.add_argument
    one.add_argument("--agent", metavar="NAME", help="or a path, as `exeat budget` shows it")
    one.add_argument("--link", metavar="ID", help="or its start, as `exeat chain show` prints it")
    one.add_argument("--chain", type=Path, metavar="FILE", help="this file's last link")
    option("--task", metavar="ID", help="only this task of the agent's")
    option("--issuer", metavar="NAME", help="whose agent it is, if several have that path")
    option("--unseen", action="store_true", help="accept a path or id that has not run here yet")
    option("--undo", action="store_true", help="restore a configured agent, or its task")
    option("--project", metavar="NAME", help="in place of the configuration's project")
    parser.set_defaults(all_projects=False)


def run(args: argparse.Namespace) -> int:
    project, config = scope(args)
    project, home = project or default_project(Path.cwd()), state_home()
    if args.agent is None:
        return _revoke_link(args, project, config, home)
    issuer, agent = _find(args, project, config, home)
    path = f"{agent}/{args.task}" if args.task else agent
    what = printable(f"{path} in {project}" + ("" if issuer == LOCAL_ISSUER else f" from {issuer}"))
    if not args.undo:
        _report(revoke(home, project, path, by=launched_by(), issuer=issuer), what)
        return 0
    _check_restorable(issuer, path, bool(args.task), project, config, home)
    restored = unrevoke(home, project, path, by=launched_by())
    if ancestor := Revocations(home).covering(project, path):
        raise ExeatError(
            f"{what} is still cut off, because {ancestor} is revoked",
            f"exeat revoke --undo --agent {ancestor}",
        )
    print(f"Restored {what}." if restored else f"{what} was not revoked.")
    return 0


def _report(added: bool, what: str) -> None:
    print(f"Revoked {what}, with its descendants." if added else f"Already revoked: {what}.")


def _configured(config: Config | None) -> set[str]:
    return {AD_HOC_AGENT, *(map(config.agent_path, config.agents) if config else ())}


def _find(
    args: argparse.Namespace, project: str, config: Config | None, home: Path
) -> tuple[str, str]:
    """Only an issuer and path that are known to exist: a slip must not look like success."""
    name, issuer = args.agent, args.issuer
    if config and name in config.agents and issuer in (None, LOCAL_ISSUER):
        return LOCAL_ISSUER, config.agent_path(name)
    if args.unseen:
        if config and issuer not in (None, LOCAL_ISSUER, *config.issuers):
            hint = suggest(issuer, config.issuers, "issuers")
            raise ExeatError(f"the configuration has no issuer {issuer!r}", hint)
        return issuer or LOCAL_ISSUER, name

    known = {(account.issuer, account.agent) for account in list_accounts(home, project)}
    known |= {(r.issuer, r.agent) for r in Revocations(home).all if r.project == project}
    known |= {(LOCAL_ISSUER, path) for path in _configured(config) - {AD_HOC_AGENT}}
    if not (matches := _matching(known, issuer, name)):
        known |= {(seen.issuer, seen.path) for seen in sightings(home, project)}
        matches = _matching(known, issuer, name)
    if len(matches) == 1:
        return matches[0]
    if matches:
        choices = " or ".join(f"{path} from {owner}" for owner, path in matches[:5])
        raise ExeatError(f"{name} could be {choices}", "give the whole path, and --issuer")
    hint = "`exeat budget --all-projects` lists projects and agents; pass one with --project"
    if paths := {path for _, path in known if path}:
        hint = suggest(name, sorted(paths | set(config.agents if config else ())), "agents")
    raise ExeatError(
        f"the project {project} has no agent {name!r}" + (f" from {issuer}" if issuer else ""),
        f"{hint}\n  for one that has not run here yet, give its whole path and --unseen",
    )


def _matching(known: set[tuple[str, str]], issuer: str | None, name: str) -> list[tuple[str, str]]:
    among = sorted((owner, path) for owner, path in known if path and issuer in (None, owner))
    whole = [each for each in among if each[1] == name]
    return whole or [each for each in among if each[1].endswith(f"/{name}")]


def _check_restorable(
    issuer: str, path: str, as_task: bool, project: str, config: Config | None, home: Path
) -> None:
    """Whoever held a delegate's key still holds it, so its name stays shut."""
    if issuer == LOCAL_ISSUER:
        if path in _configured(config):
            return
        if path.rpartition("/")[0] in _configured(config):
            kinds = {s.task for s in sightings(home, project) if s[:2] == (issuer, path)}
            if kinds == {True} or (as_task and not kinds):
                return
        elif config is None:
            reason = f"only the configuration can say whether {path} may be restored"
            raise ExeatError(reason, "name it with -c FILE, in place of --project")
    reason = f"{path} is neither a configured agent nor a task of one, so it can't be restored"
    raise ExeatError(reason, "delegate again under another name")


def _revoke_link(args: argparse.Namespace, project: str, config: Config | None, home: Path) -> int:
    if args.undo:
        raise ExeatError("a revoked link can't be restored", "sign another with `exeat delegate`")
    if args.task or args.issuer:
        raise ExeatError("--task and --issuer go with --agent", "a link's id needs neither")
    seen = _sighting(args, project, home)
    # These get a new id at each start and renewal, so revoking one would only seem to work.
    if seen.task or (seen.issuer == LOCAL_ISSUER and _is_minted(seen.path, config)):
        raise ExeatError(
            f"the link for {seen.path} is minted afresh on each run",
            f"exeat revoke --agent {seen.path}",
        )
    by = launched_by()
    added = revoke_link(home, project, seen.link, by=by, issuer=seen.issuer, agent=seen.path)
    _report(added, printable(f"the link {seen.link[:12]}" + (seen.path and f" of {seen.path}")))
    with suppress(ExeatError):
        _mention_others(seen, project, home)
    return 0


def _mention_others(seen: Sighting, project: str, home: Path) -> None:
    """A run-time delegate is signed again when its parent renews, so an id may be out of date."""
    others = {each.link for each in sightings(home, project) if each[:2] == seen[:2]}
    others -= {each.subject for each in Revocations(home).all}
    if others:
        note(
            f"{seen.path} has had {counted(len(others), 'other link')}, not revoked; "
            f"`exeat revoke --agent {seen.path}` covers them all"
        )


def _is_minted(path: str, config: Config | None) -> bool:
    return "/" not in path or path in _configured(config)


def _sighting(args: argparse.Namespace, project: str, home: Path) -> Sighting:
    if args.chain:  # not verified: one that can't be checked now may still be in use
        links = read_unverified_links(args.chain)
        wanted = link_id(links[-1])
    elif not re.fullmatch("[0-9a-f]{8,64}", wanted := args.link.strip().lower()):
        reason = f"{args.link[:80]!r} is not a link's id"
        raise ExeatError(reason, "give 8 to 64 hex digits, as `exeat chain show` prints them")
    matches = []
    with suppress(ExeatError):  # a damaged journal must not stand in the way of a whole id
        for seen in sightings(home, project):
            if seen.link.startswith(wanted):
                matches.append(seen)
            if seen.link == wanted:
                break
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ExeatError(f"{len(matches)} links start with {wanted}", "give more of the id")
    if args.chain or (args.unseen and len(wanted) == 64):
        return Sighting("", "", wanted, task=False)
    hint = "for one that has not run here yet, give --chain FILE, or its whole id and --unseen"
    raise ExeatError(f"the project {project} has seen no link {wanted}", hint)
