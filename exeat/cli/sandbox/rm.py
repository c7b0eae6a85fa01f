"""Delete sandboxes, with their files and snapshots. If one is not found, none is deleted."""

import argparse

from exeat.cli.sandbox.options import add_manager, sandbox_from

EXAMPLES = """\
  exeat sandbox rm app review
  exeat sandbox rm app --snapshot before-upgrade
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sandboxes", nargs="+", metavar="SANDBOX", help="its name or id")
    parser.add_argument("--snapshot", metavar="NAME", help="delete only this snapshot")
    add_manager(parser)


def run(args: argparse.Namespace) -> int:
    found = (sandbox_from(args, name) for name in args.sandboxes)
    for box in {box.id: box for box in found}.values():
        if args.snapshot is None:
            box.remove()
        else:
            box.remove_snapshot(args.snapshot)
    return 0
