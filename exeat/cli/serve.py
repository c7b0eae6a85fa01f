"""Run the sidecar alone, for a sandbox that you isolate yourself.

Once ready, it writes the variables that the sandbox needs to --env-file. It reloads the
configuration and Rego when they change or on SIGHUP, and drains on SIGTERM. It does not stop the
sandbox from going round it: your network must do that.
"""

import argparse
import asyncio
import ipaddress
import os
import secrets
import signal
import socket
from contextlib import ExitStack
from pathlib import Path

from exeat.cli.options import add_identity, duration, identity_from
from exeat.config import Config, load
from exeat.envfile import EnvFile
from exeat.identity import Identity
from exeat.session import Session, run_loop
from exeat.terminal import note
from exeat.watch import Watcher
from policies.errors import ExeatError, Refusal
from policies.hosts import Endpoint, canonical_host, parse_endpoint
from policies.units import format_duration
from sidecar.listeners import Listeners

EXAMPLES = """\
  exeat serve --agent reviewer --listen 127.0.0.1:8080 --env-file agent.env
  set -a; . ./agent.env; set +a; curl https://api.github.com/repos/acme/app

  exeat serve --agent reviewer --listen 172.17.0.1:0 --env-file agent.env --admin 127.0.0.1:9090
  exeat serve --chain ci.chain --key ci.key --env-file agent.env
"""
BACKLOG = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_identity(parser)
    option = parser.add_argument
    option(
        "--listen",
        type=_address,
        default="127.0.0.1:0",
        metavar="ADDR:PORT",
        help="for HTTP proxy and SOCKS5; port 0 takes a free one (default: %(default)s)",
    )
    option("--env-file", type=Path, required=True, metavar="F", help="written once ready")
    option(
        "--advertise",
        metavar="HOST[:PORT]",
        help="how the sandbox reaches --listen, if by another name",
    )
    option(
        "--credential",
        action="store_true",
        help="demand a proxy password, given in F; always on unless ADDR is loopback",
    )
    option(
        "--admin", type=_address, metavar="ADDR:PORT", help="serve /healthz, /readyz and /metrics"
    )
    option(
        "--engine",
        choices=("auto", "mitmproxy"),
        default="auto",
        help="auto uses mitmproxy for HTTP/2 only (default: auto)",
    )
    option(
        "--drain",
        type=duration,
        default=25,
        metavar="DURATION",
        help="how long open requests may take after SIGTERM (default: 25s)",
    )


def run(args: argparse.Namespace) -> int:
    config = load(args.config)
    identity = identity_from(args, config)
    env_file = EnvFile(args.env_file)
    with ExitStack() as sockets:
        proxy = sockets.enter_context(_listen(args.listen))
        admin = sockets.enter_context(_listen(args.admin)) if args.admin else None
        run_loop(_serve(args, config, identity, env_file, proxy, admin))
    return 0


async def _serve(
    args: argparse.Namespace,
    config: Config,
    identity: Identity,
    env_file: EnvFile,
    proxy: socket.socket,
    admin: socket.socket | None,
) -> None:
    bound = _bound(proxy)
    # Whoever reaches the port acts as the agent, with its secrets.
    exposed = not ipaddress.ip_address(bound.host).is_loopback
    credential = secrets.token_hex(24) if args.credential or exposed else None
    login = f"exeat:{credential}@" if credential else ""
    address = str(_advertised(bound, args.advertise))
    url = f"http://{login}{address}"
    env_file.clear()

    watcher, stops = Watcher(config, whole=True), asyncio.Queue[None]()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, watcher.ask)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stops.put_nowait, None)

    async with Session.open(
        config, identity=identity, engine=args.engine, runtime="none", renew=True
    ) as session:
        await session.attach(Listeners(proxy=proxy), credential, address)
        if admin:
            note(f"health and metrics on {_bound(admin)}")
            await session.sidecar.serve_admin(admin)
        note(f"serving {session.chain.path} on {bound}")
        env_file.write(session, url)

        def reloaded() -> str:
            try:
                env_file.write(session, url)
            except (ExeatError, OSError) as error:
                note(f"the env file is out of date: {error}")
            return session.standing()

        watching = asyncio.create_task(watcher.keep_current(session.station, reloaded))
        await stops.get()
        watching.cancel()

        note(f"draining for up to {format_duration(args.drain)}; a second signal stops at once")
        drained = asyncio.create_task(session.sidecar.drain(args.drain))
        hurried = asyncio.create_task(stops.get())
        await asyncio.wait((drained, hurried), return_when=asyncio.FIRST_COMPLETED)
        hurried.cancel()
        drained.cancel()


def _address(text: str) -> Endpoint:
    host, _, port = text.rpartition(":")
    try:
        if port.isascii() and port.isdigit() and int(port) < 65536:
            return Endpoint(canonical_host(host or "127.0.0.1"), int(port))
    except Refusal as refusal:
        raise argparse.ArgumentTypeError(refusal.reason) from None
    raise argparse.ArgumentTypeError(f"{text!r} is not an address and port, like 127.0.0.1:8080")


def _listen(address: Endpoint) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise ExeatError(
            f"can't listen on {address}: {cause}",
            "choose an address of this machine and a free port; port 0 finds one",
        ) from None


def _bound(listener: socket.socket) -> Endpoint:
    return Endpoint(*listener.getsockname()[:2])


def _advertised(bound: Endpoint, chosen: str | None) -> Endpoint:
    if chosen:
        return parse_endpoint(chosen, bound.port)
    return bound._replace(host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound.host, bound.host))
