"""Let a waiting request go.

With --for, the same agent may also send its like for that long: the same method, URL, query,
secrets, git refs and calls, with any body. The chain, the budget and the team's Rego still apply.
"""

import argparse

from exeat.cli.options import add_broker, duration, office_from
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
    add_broker(parser)
    parser.set_defaults(project=None, all_projects=True)


def run(args: argparse.Namespace) -> int:
    with office_from(args) as office:
        case = office.approve(args.id, args.seconds)
    how = f"for {format_duration(args.seconds)}" if args.seconds else "once"
    print(printable(f"Approved {how}, for {case.agent}: {case.summary}"))
    if args.seconds:
        print(f"`exeat approvals deny {case.id}` ends that sooner.")
    return 0
