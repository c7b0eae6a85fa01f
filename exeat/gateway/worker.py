"""One of a gateway's processes: a station with a porch. The supervisor runs this module."""

import asyncio
import signal
import socket
import sys

from exeat import process
from exeat.config.gateway import endpoint_of
from exeat.fleet.link import own_config
from exeat.gateway.certificate import Certificate
from exeat.gateway.guests import Guests
from exeat.gateway.passwords import Seal
from exeat.gateway.plan import BEAT, Plan, Report
from exeat.gateway.sources import source_for
from exeat.session import run_loop
from exeat.station import Station
from exeat.terminal import note, report
from exeat.watch import Watcher
from policies.errors import ExeatError
from sidecar.authority import Authority

_SESSIONS = """\
# HELP exeat_gateway_sessions Credentials in use, counted once at each worker.
# TYPE exeat_gateway_sessions gauge
exeat_gateway_sessions {}
"""


class Worker:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._config = own_config(plan.config)
        self._watcher = Watcher(self._config)
        self._draining, self._hurried = asyncio.Event(), asyncio.Event()
        self._serving: tuple[Station, Guests] | None = None

    async def run(self, control: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        # A service manager may signal every process, and not the supervisor alone.
        loop.add_signal_handler(signal.SIGTERM, self._draining.set)
        loop.add_signal_handler(signal.SIGHUP, self._watcher.ask)
        reader, writer = await asyncio.open_connection(sock=control)
        chores = [*map(asyncio.create_task, (self._obey(reader), self._keep_reporting(writer)))]
        try:
            await self._serve()
        finally:
            for chore in chores:
                chore.cancel()
            writer.close()

    async def _serve(self) -> None:
        plan, own = self._plan, self._config.gateway
        with source_for(self._config) as source:
            charter = await asyncio.to_thread(source.charter)
            authority, seal = Authority(charter.ca.encode()), Seal(charter.ca.encode())
            named = [endpoint_of(url).host for url in (own.url, charter.url) if url]
            certificate = Certificate(own.tls, authority, [*dict.fromkeys(plan.hosts + named)])
            async with Station.open(self._config, engine=plan.engine, authority=authority) as at:
                guests = Guests(at, source, seal, own.idle, alone=plan.workers == 1)
                if plan.admin is not None:
                    with socket.socket(fileno=plan.admin) as admin:
                        at.sidecar.keep_out(admin)
                proxy = socket.socket(fileno=plan.proxy)
                await guests.listen(proxy, certificate.context, plain=plan.plain)
                self._serving = at, guests
                await self._until_drained(at, guests)

    async def _until_drained(self, station: Station, guests: Guests) -> None:
        def standing() -> str:
            return f"serving under policy {station.policy.revision}"

        # In one group: a worker that no longer heeds revocations or reloads must end.
        async with asyncio.TaskGroup() as group:
            keeping = group.create_task(guests.keep(self._start_again))
            watching = group.create_task(self._watcher.keep_current(station, standing))
            await self._draining.wait()
            watching.cancel()
            drained = group.create_task(station.sidecar.drain(self._plan.drain))
            hurried = group.create_task(self._hurried.wait())
            await asyncio.wait((drained, hurried), return_when=asyncio.FIRST_COMPLETED)
            for task in (keeping, drained, hurried):
                task.cancel()

    def _start_again(self) -> None:
        note("the gateways' CA has been replaced, which ends every credential; starting again")
        self._draining.set()
        self._hurried.set()

    async def _obey(self, reader: asyncio.StreamReader) -> None:
        try:
            async for line in reader:
                if line == b"reload\n":
                    self._watcher.ask()
                    continue
                self._draining.set()
                if line == b"stop\n":
                    self._hurried.set()
        except OSError:
            pass
        self._draining.set()  # the supervisor is gone

    async def _keep_reporting(self, writer: asyncio.StreamWriter) -> None:
        while not writer.is_closing():
            said = Report()
            if self._serving:
                station, guests = self._serving
                said.ready = station.sidecar.ready() and guests.in_touch
                said.metrics = station.sidecar.metrics() + _SESSIONS.format(len(guests))
            if not writer.transport.get_write_buffer_size():
                writer.write(said.model_dump_json().encode() + b"\n")
            await asyncio.sleep(BEAT)


def main(plan: str, control: str) -> int:
    process.prepare()
    try:
        run_loop(Worker(Plan.model_validate_json(plan)).run(socket.socket(fileno=int(control))))
    except ExeatError as error:
        report(error)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(process.ending(main(*sys.argv[1:])))
