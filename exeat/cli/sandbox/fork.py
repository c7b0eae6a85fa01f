"""Make a sandbox with a copy of another's files, and print its name.

It has only the agent that is named, with new placeholders and no fresh budget.
"""

import argparse

from exeat.cli.sandbox.options import add_life, add_sandbox, sandbox_from
from exeat.terminal import printable

EXAMPLES = """\
  exeat sandbox fork app --name review --agent reviewer
  exeat sandbox fork app --snapshot before-upgrade
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_sandbox(parser)
    add = parser.add_argument
    add("--name", metavar="NAME", help="default: its id")
    add("--agent", metavar="NAME", help="attach this agent to the fork")
    add("--snapshot", metavar="NAME", help="copy this, and not the present files")
    add_life(parser)


def run(args: argparse.Namespace) -> int:
    fork = sandbox_from(args).fork(
        args.name,
        agent=args.agent,
        snapshot=args.snapshot,
        visibility=args.visibility,
        ttl=args.ttl,
    )
    print(printable(fork.name))
    return 0
