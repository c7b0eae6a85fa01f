"""Be a pod's sidecar. The webhook adds the container that runs this.

It joins the broker with the pod's projected token, and runs as the agent in the pod's annotations.
With none, it refuses everything until a claim adds one. It is ready once it has the policy, the
CA and the secrets. On SIGTERM it drains and ships the rest of its journal.
"""

import argparse

from exeat.cli.options import duration
from exeat.kubernetes import sidecar
from exeat.kubernetes.surroundings import add_isolation
from exeat.office.client import checked_url
from exeat.session import run_loop

EXAMPLES = """\
  exeat pod sidecar --broker https://exeat-broker.exeat.svc.cluster.local:8443
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--broker", required=True, metavar="URL")
    add_isolation(parser)
    parser.add_argument(
        "--drain",
        type=duration,
        default=5,
        metavar="DURATION",
        help="how long open requests may take after SIGTERM (default: 5s)",
    )


def run(args: argparse.Namespace) -> int:
    run_loop(sidecar.serve(checked_url(args.broker), args.isolation, args.drain))
    return 0
