"""Serve Kubernetes' admission webhook. The chart runs this, with the broker's configuration.

/mutate puts the sidecar into each new pod, and /validate refuses a pod that could get round it.
It reads no secret, and asks the API server only about RBAC and NetworkPolicies.
"""

import argparse
import os

import uvloop

from exeat.config import Config, load
from exeat.kubernetes import hosting
from exeat.kubernetes.cluster import Cluster
from exeat.kubernetes.layout import API_TOKEN_FOLDER
from exeat.kubernetes.webhook import Webhook
from policies.errors import ExeatError
from policies.hosts import Endpoint

EXAMPLES = """\
  exeat webhook -c /etc/exeat/config/exeat.yaml --tls-cert tls.crt --tls-key tls.key
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    hosting.add_listener(parser, "0.0.0.0:8443")


def run(args: argparse.Namespace) -> int:
    config = load(args.config)
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}", "") for part in ("HOST", "PORT"))
    if not (host and port.isdecimal()):
        raise ExeatError("the webhook runs in a cluster", "use `exeat inject` outside one")
    uvloop.run(_serve(config, f"https://{Endpoint(host, int(port))}", args))
    return 0


async def _serve(config: Config, api_url: str, args: argparse.Namespace) -> None:
    async with hosting.client(API_TOKEN_FOLDER / "ca.crt") as session:
        cluster = Cluster(session, api_url, API_TOKEN_FOLDER / "token")
        await hosting.host(Webhook(config, cluster).app(), args, "webhook")
