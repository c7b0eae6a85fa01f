"""Cut off an agent, or one link, with all its descendants, in every sidecar here or in the fleet.

Open streams end within a second, and it lasts across restarts. --agent covers every chain with
that path, now and later. --link and --chain cover one signed link, so its parent may sign another.
Only a configured agent, or a task of one, can be restored.
"""

import argparse
from pathlib import Path

from broker.keyfiles import read_unverified_links
from exeat.cli.options import add_broker, office_from
from exeat.office.terms import Target
from exeat.terminal import note, printable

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
    add_broker(parser)
    parser.set_defaults(all_projects=False)


def run(args: argparse.Namespace) -> int:
    named = {key: getattr(args, key) for key in ("agent", "link", "task", "issuer", "project")}
    links = tuple(read_unverified_links(args.chain)) if args.chain else ()
    target = Target(links=links, unseen=args.unseen, **named)
    with office_from(args) as office:
        outcome = office.restore(target) if args.undo else office.revoke(target)
    what, changed = printable(outcome.what), outcome.changed
    if args.undo:
        print(f"Restored {what}." if changed else f"{what} was not revoked.")
    else:
        print(f"Revoked {what}, with its descendants." if changed else f"Already revoked: {what}.")
    if outcome.remark:
        note(outcome.remark)
    return 0
