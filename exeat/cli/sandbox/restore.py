"""End a sandbox's processes, and put a snapshot's files in place of its own."""

import argparse

from exeat.cli.sandbox.options import add_sandbox, sandbox_from

EXAMPLES = """\
  exeat sandbox restore app before-upgrade
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_sandbox(parser)
    parser.add_argument("snapshot", metavar="SNAPSHOT", help="as `exeat sandbox list` shows it")


def run(args: argparse.Namespace) -> int:
    sandbox_from(args).restore(args.snapshot)
    return 0
