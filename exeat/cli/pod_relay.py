"""Lead a pod's traffic to the gateway. The webhook adds the container that runs this.

It trades the pod's projected token for a gateway credential, renews that, and adds it to what the
workload sends to the proxy on loopback. A NetworkPolicy must close every other way out.
"""

import argparse
from ipaddress import IPv4Address

import uvloop

from exeat.kubernetes import relay
from exeat.kubernetes.surroundings import add_isolation
from exeat.office.client import checked_url

EXAMPLES = """\
  exeat pod relay --gateway https://gw:8443 --exchange https://gw:8444 --address 192.0.2.7
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("--gateway", required=True, metavar="URL")
    option("--exchange", required=True, metavar="URL", help="of `exeat pod exchange`")
    option("--address", type=IPv4Address, required=True, metavar="IP", help="of both")
    add_isolation(parser)


def run(args: argparse.Namespace) -> int:
    gateway, exchange = checked_url(args.gateway), checked_url(args.exchange)
    uvloop.run(relay.serve(gateway, exchange, str(args.address), args.isolation))
    return 0
