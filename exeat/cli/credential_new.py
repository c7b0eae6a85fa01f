"""Make a proxy credential, with which one sandbox uses the gateway as an agent.

With --env-file it writes the sandbox's variables to F and the files that they name to F.d, and
prints the credential's id. Without, it prints everything as JSON. The password is shown only now.
"""

import argparse
import json
from pathlib import Path
from typing import get_args

from pydantic import ValidationError

from exeat.cli.options import add_broker, broker_from, duration
from exeat.config import load
from exeat.config.gateway import gateway_url
from exeat.config.problems import in_words
from exeat.envfile import EnvFile
from exeat.environment import proxy_environment
from exeat.gateway.terms import Issued, Order
from exeat.home import state_home
from exeat.launcher import launched_by
from exeat.office.client import BrokerClient
from exeat.profiles import Floor
from exeat.terminal import note
from exeat.trust import require_trusted
from policies.errors import ExeatError
from policies.units import format_duration

EXAMPLES = """\
  exeat credential new --agent reviewer --env-file agent.env
  exeat credential new --agent reviewer --task PROJ-123 --ttl 2h --isolation vm
  exeat credential new --agent reviewer --env-file out/agent.env --seen-at /etc/exeat
"""
_NO_URL = "set gateway.url in the configuration, or pass --url https://HOST:PORT"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("--agent", required=True, metavar="NAME", help="from the configuration")
    option("--task", metavar="ID", help="a child of the agent with its own account")
    option("--ttl", type=duration, metavar="DURATION", help="default: the agent's ttl")
    option("--sandbox", metavar="NAME", help="for the log (default: the credential's id)")
    option(
        "--isolation",
        choices=get_args(get_args(Floor)[0]),
        default="none",
        help="what you vouch that the sandbox is, for the trust floors (default: none)",
    )
    option("--url", type=_url, help="where the sandbox reaches the gateway (default: gateway.url)")
    option("--env-file", type=Path, metavar="F", help="write the sandbox's variables here")
    option("--seen-at", type=Path, metavar="DIR", help="where the sandbox will have F.d")
    option("--trust", type=Path, metavar="FILE", help="a further CA for F.d's bundle")
    add_broker(parser)


def run(args: argparse.Namespace) -> int:
    if (args.seen_at or args.trust) and not args.env_file:
        raise ExeatError("--seen-at and --trust describe an env file", "add --env-file F")
    if args.seen_at and not args.seen_at.is_absolute():
        raise ExeatError("--seen-at is a folder in the sandbox", "give it from /")
    env_file = EnvFile(args.env_file, args.seen_at) if args.env_file else None
    if env_file:
        env_file.prepare()
    client = broker_from(args)
    order = _order(args)
    issued = client.post("/v1/credentials", Issued, order) if client else _issue_here(args, order)
    try:
        _hand_over(issued, args, env_file)
    except BaseException:
        _take_back(issued, client)
        raise
    made = issued.credential
    for warning in issued.warnings:
        note(f"warning: {warning}")
    note(f"{made.id} acts as {made.path} for {format_duration(made.expires_at - made.created_at)}")
    return 0


def _order(args: argparse.Namespace) -> Order:
    try:
        return Order(
            **{k: getattr(args, k) for k in ("agent", "task", "ttl", "sandbox", "isolation")}
        )
    except ValidationError as error:
        raise ExeatError(in_words(error, Order)) from None


def _issue_here(args: argparse.Namespace, order: Order) -> Issued:
    from exeat.gateway.local import local_registry

    config = load(args.config)
    require_trusted(config, state_home(), config.named)
    config.choose_agent(order.agent)
    if not (args.url or config.gateway.url):
        raise ExeatError("the gateway's address is not known", _NO_URL)
    with local_registry() as registry:
        return registry.issue(order, config, by=launched_by())


def _hand_over(issued: Issued, args: argparse.Namespace, env_file: EnvFile | None) -> None:
    if not (url := args.url or issued.url):
        raise ExeatError("the broker does not know the gateway's address", _NO_URL)
    proxy_url = url.replace("://", f"://exeat:{issued.password}@", 1)
    if env_file:
        given = {"settings": issued.settings, "git": issued.git, "placeholders": issued.environment}
        env_file.fill(proxy_url, issued.ca_pem.encode(), args.trust, **given)
        return print(issued.credential.id, flush=True)
    variables = proxy_environment(proxy_url) | issued.settings | issued.git | issued.environment
    whole = {"proxy_url": proxy_url, "ca_pem": issued.ca_pem, "environment": variables}
    return print(json.dumps(issued.credential.model_dump() | whole, indent=2), flush=True)


def _take_back(issued: Issued, client: BrokerClient | None) -> None:
    """Nobody has its password, so it should not be listed as in use."""
    from exeat.gateway.local import local_registry

    if client:
        client.call("DELETE", f"/v1/credentials/{issued.credential.id}", object)
        return
    with local_registry() as registry:
        registry.revoke(issued.credential.id, by=launched_by())


def _url(text: str) -> str:
    try:
        return gateway_url(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
