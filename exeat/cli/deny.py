"""Refuse a waiting request, or end an approval that was given for a time."""

import argparse

from exeat.cli.options import add_broker, office_from
from exeat.terminal import printable

EXAMPLES = """\
  exeat approvals deny 3f9c1a7be204 --reason "open a pull request instead"
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="as `exeat approvals` lists it")
    parser.add_argument("--reason", default="", metavar="TEXT", help="the agent is told this")
    add_broker(parser)
    parser.set_defaults(project=None, all_projects=True)


def run(args: argparse.Namespace) -> int:
    with office_from(args) as office:
        case = office.deny(args.id, args.reason)
    done = "Ended the approval" if case.until else "Denied"
    print(printable(f"{done}, for {case.agent}: {case.summary}"))
    return 0
