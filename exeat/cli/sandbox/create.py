"""Make a lasting sandbox, and print its name.

With --key or --scope, one that has them already is found instead. Without an agent a sandbox has
no network.
"""

import argparse

from exeat.cli.sandbox.options import add_life, add_manager, ask
from exeat.sandboxes.client.awaited import scope_for
from exeat.terminal import printable

EXAMPLES = """\
  exeat sandbox create --name app --agent lead
  exeat sandbox create --profile python --agent lead --key chat-42 --ttl 2h
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--name", metavar="NAME", help="default: its id")
    add("--profile", metavar="NAME", help="default: the agent's own")
    add("--agent", metavar="NAME", help="attach this agent at once")
    add("--task", metavar="ID", help="a child of the agent with its own account")
    add("--key", metavar="TEXT", help="to find it by, such as a conversation's id")
    scopes = ("conversation", "user", "agent", "shared")
    add("--scope", choices=scopes, help="whose key it is (default: conversation)")
    add("--team", metavar="NAME", help="default: the agent's, or else your only one")
    add_life(parser)
    add_manager(parser)


def run(args: argparse.Namespace) -> int:
    # Not by `Sandbox`, which would find a sandbox of that name where a mistake should be told.
    given = ("name", "agent", "task", "profile", "key", "team", "visibility", "ttl")
    wish = {name: getattr(args, name) for name in given}
    answer = ask(args, "POST", "/v1/sandboxes", wish | {"scope": scope_for(args.scope, args.key)})
    print(printable(answer["sandbox"]["name"]))
    return 0
