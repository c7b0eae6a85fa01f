"""Serve this machine's log, agents and held requests to a browser, on loopback.

It prints a link that signs one browser in, once; Enter prints another. A fleet's console needs no
command: it is at the broker's URL.
"""

import argparse
import asyncio
import logging
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import uvloop

from exeat.cli.options import config_if_any
from exeat.config import Config, load
from exeat.config.model import default_project
from exeat.console.entrance import LIFE, Entrance
from exeat.demo.keeping import kept
from exeat.home import state_home
from exeat.service.reloading import Reloader
from exeat.service.serving import serving
from exeat.terminal import counted, note
from exeat.watch import Watcher
from policies.errors import ExeatError

EXAMPLES = """\
  exeat console
  exeat console --demo
  exeat console --port 7070
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("--demo", action="store_true", help="show what `exeat demo` left, and not your own log")
    option("--port", type=int, default=0, metavar="PORT", help="on 127.0.0.1 (default: a free one)")
    option(
        "--shared-host",
        action="store_true",
        help="stay on 127.0.0.1, for a browser that can't find names under .localhost; "
        "it then sends the sign-in's cookie to any other server there that you visit",
    )


def run(args: argparse.Namespace) -> int:
    if args.demo:
        if args.config:
            raise ExeatError("the demo has its own configuration", "leave out -c or --demo")
        file, home = kept()
        config = load(file)
    else:
        config, home = config_if_any(args) or Config(default_project(Path.cwd())), state_home()
        if url := os.environ.get("EXEAT_BROKER"):
            reason = "EXEAT_BROKER names a broker, which keeps the log and has its console"
            raise ExeatError(reason, f"open {url}, or unset the variable for this machine's log")
    if config.broker:
        reason = f"{config.named} joins a broker, which keeps its log and has its console"
        raise ExeatError(reason, f"open {config.broker.url}")
    logging.basicConfig(format="exeat: %(message)s")
    logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
    uvloop.run(_serve(config, home, args))
    return 0


async def _serve(config: Config, home: Path, args: argparse.Namespace) -> None:
    loop, stop, watcher = asyncio.get_running_loop(), asyncio.Event(), Watcher(config)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, stop.set)
    async with serving(config, home, face="console", listen=f"127.0.0.1:{args.port}") as service:
        entrance = service.part(Entrance)
        if args.shared_host:
            entrance.host = None

        def print_link() -> None:
            # The demo lasted seconds, which a day's chart would show as one bar.
            print(entrance.link() + ("&next=/%3Fsince=all" if args.demo else ""), flush=True)

        def on_typing() -> None:
            with suppress(OSError):
                if os.read(0, 4096):
                    return print_link()
            loop.remove_reader(0)
            return None

        # A job in the background is stopped if it reads its terminal.
        typing = sys.stdin.isatty() and _in_front()
        note(f"console of {home}. This link works once, for {LIFE // 60} minutes:")
        print_link()
        note(f"{'Enter prints another link; ' if typing else ''}Ctrl-C stops it")
        if typing:
            loop.add_reader(0, on_typing)

        def standing() -> str:
            return counted(len(service.config.agents), "agent")

        watching = asyncio.create_task(watcher.keep_current(Reloader(service), standing))
        await stop.wait()
        watching.cancel()


def _in_front() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False
