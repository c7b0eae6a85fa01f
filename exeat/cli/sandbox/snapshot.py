"""Save a sandbox's files, and print the snapshot's name. It holds no process and no secret."""

import argparse

from exeat.cli.sandbox.options import add_sandbox, sandbox_from
from exeat.terminal import printable

EXAMPLES = """\
  exeat sandbox snapshot app --name before-upgrade
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_sandbox(parser)
    parser.add_argument("--name", metavar="NAME", help="default: a random one")


def run(args: argparse.Namespace) -> int:
    print(printable(sandbox_from(args).snapshot(args.name).name))
    return 0
