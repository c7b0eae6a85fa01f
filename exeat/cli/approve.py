"""Let a waiting request go.

With --for, the same agent may also send its like for that long: the same method, URL, query,
secrets, git refs and calls, with any body. The chain, the budget and the team's Rego still apply.
"""

import argparse

from broker.approvals import approve
from exeat.cli.options import duration
from exeat.home import state_home
from exeat.launcher import launched_by
from exeat.terminal import printable
from policies.units import format_duration

EXAMPLES = """\
  exeat approvals approve 3f9c1a7be204
  exeat approvals approve 3f9c1a7be204 --for 10m
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="as `exeat approvals` lists it")
    parser.add_argument(
        "--for", dest="seconds", type=duration, default=0, metavar="TIME", help="default: once"
    )


def run(args: argparse.Namespace) -> int:
    case = approve(state_home(), args.id, by=launched_by(), seconds=args.seconds)
    how = f"for {format_duration(args.seconds)}" if args.seconds else "once"
    print(printable(f"Approved {how}, for {case.agent}: {case.summary}"))
    if args.seconds:
        print(f"`exeat approvals deny {case.id}` ends that sooner.")
    return 0
