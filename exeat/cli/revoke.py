"""Cut off an agent and all its descendants, in every sidecar on this machine.

Open streams end within a second. It lasts across restarts, until --undo.
"""

import argparse
from pathlib import Path

from broker.accounts import list_accounts
from broker.revocations import revoke, unrevoke
from exeat.cli.options import scope
from exeat.config import Config
from exeat.config.model import default_project
from exeat.home import state_home
from exeat.launcher import launched_by
from exeat.revoked import Revocations
from exeat.spelling import suggest
from exeat.terminal import printable
from policies.errors import ExeatError

EXAMPLES = """\
  exeat revoke --agent reviewer
  exeat revoke --agent reviewer --task PROJ-42
  exeat revoke --agent reviewer --undo
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("--agent", required=True, metavar="NAME", help="or a path, as `exeat budget` shows it")
    option("--task", metavar="ID", help="only this task of the agent's")
    option("--undo", action="store_true", help="restore what was revoked")
    option("--project", metavar="NAME", help="in place of the configuration's project")
    parser.set_defaults(all_projects=False)


def run(args: argparse.Namespace) -> int:
    project, config = scope(args)
    project, home = project or default_project(Path.cwd()), state_home()
    path = _find(args.agent, project, config, home) + (f"/{args.task}" if args.task else "")
    what = printable(f"{path} in {project}")
    if not args.undo:
        if revoke(home, project, path, by=launched_by()):
            print(f"Revoked {what}, with its descendants.")
        else:
            print(f"{what} was already revoked.")
        return 0
    restored = unrevoke(home, project, path, by=launched_by())
    if ancestor := Revocations(home).covering(project, path):
        raise ExeatError(
            f"{what} is still cut off, because {ancestor} is revoked",
            f"exeat revoke --undo --agent {ancestor}",
        )
    print(f"Restored {what}." if restored else f"{what} was not revoked.")
    return 0


def _find(name: str, project: str, config: Config | None, home: Path) -> str:
    """Only a path that is known to exist: a typing mistake must not look like success."""
    if config and name in config.agents:
        return config.agent_path(name)
    known = {account.agent for account in list_accounts(home, project)}
    known.update(Revocations(home).paths(project))
    known.update(map(config.agent_path, config.agents) if config else ())
    matches = [name] if name in known else sorted(p for p in known if p.endswith(f"/{name}"))
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ExeatError(f"{name} could be {' or '.join(matches[:5])}", "give the whole path")
    hint = "`exeat budget --all-projects` lists projects and agents; pass one with --project"
    if known:
        hint = suggest(name, sorted(known | set(config.agents if config else ())), "agents")
    raise ExeatError(f"the project {project} has no agent {name!r}", hint)
