"""Serves the tools on standard input and output, until the client leaves."""

import asyncio
import os
import signal

from exeat.sandboxes.client.line import Line, target_of
from exeat.sandboxes.client.pace import Awaiting
from exeat.sandboxes.mcp.holding import Holding, Terms
from exeat.sandboxes.mcp.tools import server_for
from exeat.spelling import suggest
from policies.errors import ExeatError


async def serve(terms: Terms) -> None:
    """A mistake in the terms ends it now, where a person sees it, and not in the model's call."""
    about = await Line(target_of(terms.config, terms.remote), Awaiting()).call("GET", "/v1/manager")
    for kind, name in (("agent", terms.agent), ("profile", terms.profile)):
        if name is not None and name not in (known := about[f"{kind}s"]):
            reason = f"there is no {kind} {name!r} that you may use"
            raise ExeatError(reason, suggest(name, known, f"{kind}s"))
    await (holding := Holding(terms)).open(about["caller"])
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, stop.set)
    serving = asyncio.create_task(server_for(holding).run_stdio_async())
    serving.add_done_callback(lambda _: stop.set())
    await stop.wait()
    await holding.close()
    if not serving.done():
        os._exit(0)  # a thread is reading the input, and can't be interrupted
    serving.result()
