"""Offer sandboxes to a model as MCP tools, on standard input and output.

Every command runs as the one agent. The model reaches only the sandboxes that it made, which are
removed when the server ends unless there is a --key, and those that --sandbox gives it.
"""

import argparse
from importlib.util import find_spec

from exeat.cli.sandbox.options import add_manager, duration, remote_from
from policies.errors import ExeatError
from policies.units import parse_size

EXAMPLES = """\
  exeat mcp -c /srv/app/exeat.yaml --agent reviewer
  exeat mcp --agent lead --sandbox app --approval
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--agent", metavar="NAME", required=True, help="whose rights the commands have")
    add("--task", metavar="ID", help="a child of the agent with its own account")
    add("--profile", metavar="NAME", help="of the sandboxes that it makes")
    add("--ttl", type=duration, metavar="DURATION", help="after which those are deleted")
    add("--key", metavar="TEXT", help="keep those, for the next server with this key")
    add("--sandbox", metavar="NAME", action="append", default=[], help="give it one (repeatable)")
    add("--approval", action="store_true", help="a person must approve each command")
    add("--max-sandboxes", type=int, default=8, metavar="N", help="that it makes (default: 8)")
    add("--max-output", type=_size, default=32_000, metavar="SIZE", help="default: 32kB a stream")
    add_manager(parser)


def run(args: argparse.Namespace) -> int:
    if not (find_spec("mcp") and find_spec("mcp.server.mcpserver")):
        raise ExeatError("this needs version 2 of the MCP SDK", "pip install 'exeat[mcp]'")
    import asyncio

    from exeat.sandboxes.mcp.holding import Terms
    from exeat.sandboxes.mcp.serving import serve

    same = ("agent", "task", "profile", "ttl", "key", "approval", "max_sandboxes", "max_output")
    chosen = {name: getattr(args, name) for name in (*same, "config")}
    asyncio.run(serve(Terms(given=args.sandbox, remote=remote_from(args), **chosen)))
    return 0


def _size(text: str) -> int:
    try:
        if (size := parse_size(text)) < 100:
            raise ValueError("it must be at least 100 bytes")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return size
