"""Run the sidecar alone, for a sandbox that you isolate yourself.

Once ready, it writes the variables that the sandbox needs to --env-file. It reloads the
configuration and Rego when they change or on SIGHUP, and drains on SIGTERM. It does not stop the
sandbox from going round it: your network must do that.

With --gateway it serves many sandboxes, each by a credential from `exeat credential new`.
"""

import argparse
import asyncio
import ipaddress
import os
import re
import secrets
import signal
import socket
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, ExitStack, suppress
from pathlib import Path
from typing import Any

from exeat.cli.options import add_identity, duration, identity_from
from exeat.config import Config
from exeat.envfile import EnvFile
from exeat.fleet.link import own_config
from exeat.identity import Identity
from exeat.session import Session, run_loop
from exeat.station import Station
from exeat.terminal import note
from exeat.watch import Watcher
from policies.errors import ExeatError, Refusal
from policies.hosts import Endpoint, canonical_host, parse_endpoint
from policies.model import NAME_PATTERN
from policies.units import format_duration
from sidecar.edge.doorway import Doorway
from sidecar.listeners import Listeners

EXAMPLES = """\
  exeat serve --agent reviewer --listen 127.0.0.1:8080 --env-file agent.env
  set -a; . ./agent.env; set +a; curl https://api.github.com/repos/acme/app

  exeat serve --agent reviewer --listen 172.17.0.1:0 --env-file agent.env --admin 127.0.0.1:9090
  exeat serve --chain ci.chain --key ci.key --env-file agent.env
  exeat serve --unbound --sandbox warm-1 --env-file agent.env
  exeat serve --gateway --listen 0.0.0.0:8443 --advertise gateway.example.com
"""
BACKLOG = 1024
MAX_WORKERS = 256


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
    option("--env-file", type=Path, metavar="F", help="written once ready, or once bound")
    option("--sandbox", type=_name, metavar="NAME", help="what `exeat bind` and the log call it")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--unbound", action="store_true", help="refuse everything until `exeat bind`")
    mode("--gateway", action="store_true", help="serve many sandboxes, over TLS")
    option("--workers", type=_workers, metavar="N", help="a gateway's (default: one for each core)")
    option("--plain", action="store_true", help="a gateway also takes clients that can't use TLS")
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
    _check(args)
    config = own_config(args.config)
    identity = None if args.gateway or args.unbound else identity_from(args, config)
    with ExitStack() as sockets:
        proxy = sockets.enter_context(_listen(args.listen))
        admin = sockets.enter_context(_listen(args.admin)) if args.admin else None
        if args.gateway:
            return _serve_many(args, config, proxy, admin)
        run_loop(_serve(args, config, identity, proxy, admin))
    return 0


def _check(args: argparse.Namespace) -> None:
    def given(*names: str) -> str | None:
        return next((f"--{n.replace('_', '-')}" for n in names if getattr(args, n)), None)

    who = given("agent", "chain", "key", "task")
    if args.gateway and (odd := who or given("env_file", "credential")):
        hint = "`exeat credential new` gives each sandbox its agent and its env file"
        raise ExeatError(f"--gateway serves many sandboxes, so it takes no {odd}", hint)
    if not args.gateway and (odd := given("workers", "plain")):
        raise ExeatError(f"{odd} is for a gateway", "add --gateway")
    if args.sandbox and not args.unbound:
        raise ExeatError("--sandbox names a sidecar for `exeat bind`", "add --unbound")
    if args.unbound and who:
        raise ExeatError(
            f"--unbound starts with no agent, so it takes no {who}", "use `exeat bind`"
        )
    if not (args.gateway or args.env_file):
        raise ExeatError("--env-file is required", "name the file for the sandbox's variables")


def _serve_many(
    args: argparse.Namespace, config: Config, proxy: socket.socket, admin: socket.socket | None
) -> int:
    from exeat.gateway.plan import Plan
    from exeat.gateway.supervisor import Supervisor

    bound = _bound(proxy)
    reached = _advertised(bound, args.advertise)
    plan = Plan(
        config=config.named,
        proxy=proxy.fileno(),
        admin=admin.fileno() if admin else None,
        hosts=[reached.host, *(["localhost"] if _is_loopback(bound) else [])],
        plain=args.plain or _is_loopback(bound),
        engine=args.engine,
        drain=args.drain,
        workers=args.workers or min(_cores(), MAX_WORKERS),
    )
    if admin:
        note(f"health and metrics on {_bound(admin)}")
    workers = f"{plan.workers} worker{'s' if plan.workers > 1 else ''}"
    banner = f"the gateway is serving https://{reached} on {bound}, with {workers}"
    return run_loop(Supervisor(plan, proxy, admin).run(banner))


async def _serve(
    args: argparse.Namespace,
    config: Config,
    identity: Identity | None,
    proxy: socket.socket,
    admin: socket.socket | None,
) -> None:
    bound, env_file = _bound(proxy), EnvFile(args.env_file)
    # Whoever reaches the port acts as the agent, with its secrets.
    credential = secrets.token_hex(24) if args.credential or not _is_loopback(bound) else None
    login = f"exeat:{credential}@" if credential else ""
    address = str(_advertised(bound, args.advertise))
    url = f"http://{login}{address}"
    env_file.clear()

    watcher, stops = Watcher(config, whole=True), asyncio.Queue[None]()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, watcher.ask)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stops.put_nowait, None)

    served: list[Session] = []

    def announce(session: Session) -> None:
        note(f"serving {session.chain.path} on {bound}")
        env_file.write(session, url)
        served.append(session)

    def rewrite() -> None:
        try:
            for session in served:
                env_file.write(session, url)
        except (ExeatError, OSError) as error:
            note(f"the env file is out of date: {error}")

    def standing() -> str:
        return served[0].standing() if served else "it has no agent yet"

    async with AsyncExitStack() as stack:
        if identity:
            opening = Session.open(config, identity=identity, engine=args.engine, renew=True)
            session = await stack.enter_async_context(opening)
            await session.attach(Listeners(proxy), credential, address)
            station = session.station
        else:
            station = await stack.enter_async_context(Station.open(config, engine=args.engine))
            name = args.sandbox or os.urandom(6).hex()
            door = await station.open_door(Listeners(proxy), sandbox=name, credential=credential)
        if admin:
            note(f"health and metrics on {_bound(admin)}")
            await station.sidecar.serve_admin(admin)
        station.on_switch.append(rewrite)
        stopped = asyncio.create_task(stops.get())
        watching = asyncio.create_task(watcher.keep_current(station, standing))
        try:
            if identity:
                announce(session)
            else:
                note(f"refusing everything on {bound} until `exeat bind {name} --agent NAME`")
                await _unless(stopped, _bind(station, door, address, announce))
            await stopped
        finally:
            watching.cancel()
        note(f"draining for up to {format_duration(args.drain)}; a second signal stops at once")
        await _unless(asyncio.create_task(stops.get()), station.sidecar.drain(args.drain))


async def _unless(stopped: asyncio.Task[None], work: Coroutine[Any, Any, None]) -> None:
    working = asyncio.create_task(work)
    await asyncio.wait((working, stopped), return_when=asyncio.FIRST_COMPLETED)
    working.cancel()
    with suppress(asyncio.CancelledError):
        await working


async def _bind(
    station: Station, door: Doorway, address: str, announce: Callable[[Session], None]
) -> None:
    from exeat.fleet.vacancy import await_binding

    sandbox = door.keeper.sandbox

    async def admit(identity: Identity) -> Session:
        session = await station.admit(identity, sandbox=sandbox)
        try:
            session.enter(door, default=True, address=address)
            announce(session)
        except BaseException:
            await session.end()
            raise
        return session

    await await_binding(station, sandbox, admit)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _workers(text: str) -> int:
    if text.isascii() and text.isdigit() and 1 <= int(text) <= MAX_WORKERS:
        return int(text)
    raise argparse.ArgumentTypeError(f"give a number from 1 to {MAX_WORKERS}")


def _name(text: str) -> str:
    if re.fullmatch(NAME_PATTERN, text):
        return text
    raise argparse.ArgumentTypeError("use up to 64 letters, digits, dots, hyphens and underscores")


def _is_loopback(address: Endpoint) -> bool:
    return ipaddress.ip_address(address.host).is_loopback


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
