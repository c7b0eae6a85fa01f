"""`exeat sandbox serve`, from its lock to its signals."""

import asyncio
import gc
import logging
import signal
from pathlib import Path

from exeat.config import Config
from exeat.fleet.link import own_config
from exeat.runtimes.streams import fill_closed_streams
from exeat.sandboxes.api.serving import serving
from exeat.sandboxes.client.local import Local
from exeat.session import run_loop
from exeat.terminal import note


def manage(file: Path | None, local: Local, listen: str | None, idle: int | None) -> None:
    fill_closed_streams()
    config = own_config(file)
    # It reports each malformed request with a traceback, and any stranger can send those.
    logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
    with local.managing():
        run_loop(_serve(config, local, listen, idle))


async def _serve(config: Config, local: Local, listen: str | None, idle: int | None) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    async with serving(config, local, listen) as server:
        loop.add_signal_handler(signal.SIGHUP, server.keeper.currency.watcher.ask)
        gc.freeze()  # or a collection would walk every module in the middle of a claim
        places = " and ".join(filter(None, (str(local.socket), server.url)))
        note(f"managing the sandboxes of {server.keeper.station.config.project} on {places}")
        watching = asyncio.create_task(server.stop_when_unused(idle, stop)) if idle else None
        await stop.wait()
        if watching:
            watching.cancel()
    note("stopped")
