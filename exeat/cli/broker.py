"""Serve a fleet's budgets, revocations, secrets and log, over HTTPS.

Replicas that have the same configuration, stores and keys are interchangeable. With no `stores:`
it keeps everything in the state folder. A change to the configuration is taken up as it runs.
"""

import argparse
import asyncio
import logging
import signal

import uvloop

from exeat.config import Config, load
from exeat.home import state_home
from exeat.service.reloading import Reloader
from exeat.service.serving import serving
from exeat.terminal import counted, note
from exeat.watch import Watcher
from policies.errors import ExeatError

EXAMPLES = """\
  exeat broker
  exeat broker -c /etc/exeat/exeat.yaml --listen 0.0.0.0:8443
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--listen", metavar="ADDR:PORT", help="default: service.listen")


def run(args: argparse.Namespace) -> int:
    config = load(args.config)
    if config.broker:
        hint = "give the broker a file of its own, with no `broker:`"
        raise ExeatError(f"{config.named} is the configuration of a sidecar that joins one", hint)
    for warning in config.warnings:
        note(warning)
    logging.basicConfig(format="exeat: %(message)s")
    # It reports each malformed request with a traceback, and any stranger can send those.
    logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
    uvloop.run(_serve(config, args.listen))
    return 0


async def _serve(config: Config, listen: str | None) -> None:
    loop, stop, watcher = asyncio.get_running_loop(), asyncio.Event(), Watcher(config)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    loop.add_signal_handler(signal.SIGHUP, watcher.ask)
    async with serving(config, state_home(), listen=listen) as service:

        def standing() -> str:
            agents, teams = len(service.config.agents), len(service.config.teams)
            return f"{counted(agents, 'agent')} in {counted(teams, 'team')}"

        stores = "Redis and PostgreSQL" if service.stores.postgres else str(service.home)
        note(f"broker of {config.project} on {service.address}: {standing()}, kept in {stores}")
        watching = asyncio.create_task(watcher.keep_current(Reloader(service), standing))
        await stop.wait()
        watching.cancel()
