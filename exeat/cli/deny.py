"""Refuse a waiting request, or end an approval that was given for a time."""

import argparse

from broker.approvals import deny
from exeat.home import state_home
from exeat.launcher import launched_by
from exeat.terminal import printable

EXAMPLES = """\
  exeat approvals deny 3f9c1a7be204 --reason "open a pull request instead"
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="as `exeat approvals` lists it")
    parser.add_argument("--reason", default="", metavar="TEXT", help="the agent is told this")


def run(args: argparse.Namespace) -> int:
    case = deny(state_home(), args.id, by=launched_by(), reason=args.reason)
    done = "Ended the approval" if case.until else "Denied"
    print(printable(f"{done}, for {case.agent}: {case.summary}"))
    return 0
