"""Explain, link by link, whether a request would be allowed. Exits 0 on allow, and otherwise 1.

It asks the same Rego as the sidecar, and looks at revocations. Nothing is looked up, sent or
recorded, so it can't know whether the budget will last or where a name resolves.
"""

import argparse
from typing import Any

from exeat.cli.options import add_identity, identity_from
from exeat.config import load
from exeat.home import state_home
from exeat.inquiry import judge
from exeat.rights import written
from exeat.summary import for_the_operator
from exeat.terminal import note, paint, printable
from exeat.toolkit.tables import parse_moment
from sidecar.explain import Particulars

EXAMPLES = """\
  exeat check --agent reviewer GET https://api.github.com/repos/acme/app
  exeat check --agent lead --secret github POST https://api.github.com/repos/acme/app/pulls
  exeat check --agent lead --push refs/heads/main POST https://github.com/acme/app.git
  exeat check --agent lead --graphql 'mutation { addStar }' POST https://api.github.com/graphql
  exeat check --agent lead CONNECT tcp://db.internal:5432
  exeat check --chain ci.chain --key ci.key GET https://api.github.com/repos/acme/app
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_identity(parser)
    repeatable: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument(
        "--secret", metavar="NAME", help="as if it carried this secret's placeholder", **repeatable
    )
    parser.add_argument(
        "--push", metavar="REF", help="as a git push of REF to the repository at URL", **repeatable
    )
    add = parser.add_argument
    add("--graphql", metavar="DOCUMENT", help="as if its body were this operation")
    add("--mcp", metavar="TOOL", help="as a call of this MCP tool", **repeatable)
    add("--jsonrpc", metavar="METHOD", help="as a call of this JSON-RPC method", **repeatable)
    add("--trust", choices=("verified", "unverified"), help="as if the agent were so")
    add("--at", metavar="TIME", type=_moment, help="for embedded Rego that reads the clock")
    parser.add_argument("method", metavar="METHOD", help="such as GET; CONNECT for a tunnel")
    parser.add_argument("url", metavar="URL", help="https:// or http://; tcp:// or tls://")


def run(args: argparse.Namespace) -> int:
    config = load(args.config)
    for warning in config.warnings:
        note(f"warning: {warning}")
    given = Particulars(
        graphql=args.graphql, mcp=args.mcp, jsonrpc=args.jsonrpc, trust=args.trust, now=args.at
    )
    asked = {"secrets": args.secret, "push": args.push, "given": given}
    identity = identity_from(args, config)
    explanation = judge(config, state_home(), identity, args.method, args.url, **asked)

    print(paint(printable(explanation.request), "bold"))
    width = max((len(link.agent) for link in explanation.links), default=0)
    for link in explanation.links:
        mark = paint("yes", "green") if link.allow else paint("no ", "red")
        print(f"  {mark}  {link.agent:<{width}}  {link.summary}")
        for place, rule in link.rules.items():
            print(f"{'':<{width + 9}}{paint(printable(f'{place}: {written(rule)}'), 'dim')}")
    if explanation.decision == "ask":
        print(f"{paint('ask', 'yellow')}:", printable("; ".join(explanation.asks)))
        return 1
    if not (refusal := explanation.refusal):
        print(paint("allow", "green"))
        return 0
    print(
        f"{paint('deny', 'red')} ({refusal.code.status} {refusal.code}):", printable(refusal.reason)
    )
    if refusal.hint:
        print(f"  hint: {printable(for_the_operator(refusal.hint))}")
    return 1


def _moment(text: str) -> float:
    try:
        return parse_moment(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
