"""Explain, link by link, whether a request would be allowed. Exits 0 on allow, and otherwise 1.

It asks the same Rego as the sidecar, and looks at revocations. Nothing is looked up, sent or
recorded, so it can't know whether the budget will last or where a name resolves.
"""

import argparse
from typing import Any

from exeat.cli.options import add_broker, add_identity, office_from
from exeat.office.terms import Inquiry
from exeat.terminal import note, paint, printable
from exeat.toolkit.tables import parse_moment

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
    add_broker(parser)


def run(args: argparse.Namespace) -> int:
    with office_from(args) as office:
        inquiry = Inquiry(
            acting=office.acting(args.agent, args.task, args.chain, args.key)[0],
            method=args.method,
            url=args.url,
            secrets=tuple(args.secret),
            push=tuple(args.push),
            graphql=args.graphql,
            mcp=tuple(args.mcp),
            jsonrpc=tuple(args.jsonrpc),
            trust=args.trust,
            at=args.at,
        )
        verdict = office.check(inquiry)
    for warning in verdict.warnings:
        note(f"warning: {warning}")

    print(paint(printable(verdict.request), "bold"))
    width = max((len(link.agent) for link in verdict.links), default=0)
    for link in verdict.links:
        mark = paint("yes", "green") if link.allow else paint("no ", "red")
        print(f"  {mark}  {printable(f'{link.agent:<{width}}  {link.summary}')}")
        for place, rule in link.rules.items():
            print(f"{'':<{width + 9}}{paint(printable(f'{place}: {rule}'), 'dim')}")
    if verdict.decision == "allow":
        print(paint("allow", "green"))
        return 0
    if verdict.decision == "ask":
        print(f"{paint('ask', 'yellow')}:", printable("; ".join(verdict.asks)))
        return 1
    print(paint("deny", "red"), printable(f"({verdict.status} {verdict.code}): {verdict.reason}"))
    if verdict.hint:
        print(f"  hint: {printable(verdict.hint)}")
    return 1


def _moment(text: str) -> float:
    try:
        return parse_moment(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
