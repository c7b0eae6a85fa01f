"""Bind an agent's chain to a sandbox, which gives its commands that agent's network.

Agents in one sandbox can take each other's rights. Those that must not get a sandbox each.
"""

import argparse

from exeat.cli.sandbox.options import add_sandbox, sandbox_from

EXAMPLES = """\
  exeat sandbox attach app --agent reviewer
  exeat sandbox attach app --agent lead --task PROJ-42
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_sandbox(parser)
    parser.add_argument("--agent", metavar="NAME", required=True, help="from the configuration")
    parser.add_argument("--task", metavar="ID", help="a child of the agent with its own account")


def run(args: argparse.Namespace) -> int:
    sandbox_from(args).attach(args.agent, task=args.task)
    return 0
