"""End an agent's processes, connections, placeholders and leases in a sandbox."""

import argparse

from exeat.cli.sandbox.options import add_sandbox, sandbox_from
from policies.errors import ExeatError

EXAMPLES = """\
  exeat sandbox detach app --agent reviewer
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_sandbox(parser)
    parser.add_argument("--agent", metavar="NAME", help="optional if only one is attached")


def run(args: argparse.Namespace) -> int:
    box = sandbox_from(args)
    agents = [args.agent] if args.agent else [each.agent for each in box.info().agents]
    if len(agents) != 1:
        has = f"several agents: {', '.join(agents)}" if agents else "no agent"
        raise ExeatError(
            f"the sandbox {box.name} has {has}", "name one with --agent" * bool(agents)
        )
    box.detach(agents[0])
    return 0
