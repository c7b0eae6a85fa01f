"""Put an earlier revision back in force for its team. It is published again, with a new number."""

import argparse

from exeat.cli.options import add_broker, required_broker
from exeat.cli.policy_revisions import announce
from exeat.office.revisions import Revision

EXAMPLES = """\
  exeat policy rollback 7 --message "8 refused the nightly build"
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("number", type=int, metavar="REVISION", help="as `exeat policy revisions` lists it")
    option("--message", default="", metavar="TEXT", help="for the audit log")
    add_broker(parser)


def run(args: argparse.Namespace) -> int:
    path = f"/v1/policy/revisions/{args.number}/restore"
    announce(required_broker(args).post(path, Revision, {"message": args.message}))
    return 0
