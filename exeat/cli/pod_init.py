"""Capture a pod's traffic, as its first step. The webhook adds the container that runs this.

It installs nftables rules that lead TCP and DNS to the sidecar and drop all else. They apply to
the whole network namespace, so it refuses to run outside a pod.
"""

import argparse
import os

from exeat.kubernetes import firewall
from exeat.terminal import note
from policies.errors import ExeatError

EXAMPLES = """\
  exeat pod init --user 15001 --inbound 8080/tcp
  exeat pod init --user 15001 --print
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("--user", type=_user, required=True, metavar="UID", help="the sidecar's")
    option(
        "--inbound",
        type=_port,
        action="append",
        default=[],
        metavar="PORT[/PROTOCOL]",
        help="open to connections from outside; may be repeated",
    )
    option("--print", action="store_true", help="show the rules, and install nothing")


def run(args: argparse.Namespace) -> int:
    text = firewall.rules(args.user, args.inbound)
    if args.print:
        print(text, end="")
        return 0
    if "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise ExeatError(
            "this is not a pod, and the rules would cut the whole machine off",
            "add --print to see them",
        )
    firewall.install(text)
    note(f"only the user {args.user} can reach the network now")
    return 0


def _user(text: str) -> int:
    if text.isascii() and text.isdigit() and 0 < int(text) < 2**31:
        return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not the number of a user other than root")


def _port(text: str) -> tuple[str, int]:
    port, _, protocol = text.lower().partition("/")
    known = protocol in ("", *firewall.PROTOCOLS)
    if known and port.isascii() and port.isdigit() and 0 < int(port) < 65536:
        return protocol or "tcp", int(port)
    raise argparse.ArgumentTypeError(f"{text!r} is not a port, like 8080 or 5353/udp")
