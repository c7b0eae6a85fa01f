"""Trade pods' tokens for gateway credentials. The chart runs this beside the gateway.

It carries a relay's calls to the broker, which decides. So a pod in gateway mode needs a way to
the gateway's pods alone.
"""

import argparse
from pathlib import Path

import uvloop

from exeat.kubernetes import exchange, hosting
from exeat.office.client import checked_url

EXAMPLES = """\
  exeat pod exchange --broker https://broker.internal:8443 --tls-cert tls.crt --tls-key tls.key
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--broker", required=True, metavar="URL")
    parser.add_argument("--broker-ca", type=Path, metavar="FILE", help="vouches for the broker")
    hosting.add_listener(parser, "0.0.0.0:8444")


def run(args: argparse.Namespace) -> int:
    uvloop.run(_serve(checked_url(args.broker), args))
    return 0


async def _serve(broker_url: str, args: argparse.Namespace) -> None:
    async with hosting.client(args.broker_ca) as session:
        await hosting.host(exchange.app(session, broker_url), args, "exchange")
