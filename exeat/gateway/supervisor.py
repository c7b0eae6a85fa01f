"""The gateway's first process. It holds the listener, keeps the workers alive, and speaks for them.

It serves no sandbox and holds no secret. Every worker accepts from the same socket, so what waits
there outlives any one of them.
"""

import asyncio
import os
import signal
import socket
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from exeat.gateway.plan import Command, Plan, Report
from exeat.terminal import note
from policies.units import format_duration
from sidecar import admin as probes

SILENT = 5  # seconds with no report, after which a worker is not counted ready
HUNG = 60  # and after which it is killed
MAX_BACKOFF = 10  # seconds between starts of a worker that keeps failing


@dataclass(eq=False, slots=True)
class _Worker:
    writer: asyncio.StreamWriter
    report: Report = field(default_factory=Report)
    heard_at: float = 0.0
    has_served: bool = False

    @property
    def ready(self) -> bool:
        return self.report.ready and time.monotonic() - self.heard_at < SILENT


class Supervisor:
    def __init__(self, plan: Plan, proxy: socket.socket, admin: socket.socket | None) -> None:
        self._plan, self._proxy, self._admin = plan, proxy, admin
        self._workers: set[_Worker] = set()
        self._past: Counter[str] = Counter()  # what workers that have ended had counted
        self._restarts = 0
        self._up, self._all_up, self._stopping = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def run(self, banner: str) -> int:
        """Returns the exit code. `banner` is said once every worker serves."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, self._tell, "reload")
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stop)
        if self._admin:
            await probes.serve(self._admin, self._ready, self._metrics)
        # One goes first, so that a fault in the configuration is told once.
        first, up = asyncio.create_task(self._keep()), asyncio.create_task(self._up.wait())
        await asyncio.wait((first, up), return_when=asyncio.FIRST_COMPLETED)
        up.cancel()
        if not self._up.is_set():
            await first
            return 0 if self._stopping.is_set() else 2
        announcing = asyncio.create_task(self._announce(banner))
        await asyncio.gather(first, *(self._keep() for _ in range(self._plan.workers - 1)))
        announcing.cancel()
        return 0

    async def _announce(self, banner: str) -> None:
        await self._all_up.wait()
        note(banner)

    async def _keep(self) -> None:
        pause = 0.0
        while not self._stopping.is_set():
            started = time.monotonic()
            try:
                ending = await self._run_worker()
            except OSError as error:
                ending = f"a worker can't be started: {error.strerror}"
            if self._stopping.is_set():
                return
            if not self._up.is_set():
                note(ending)
                return
            lasted = time.monotonic() - started > MAX_BACKOFF
            pause = 0.1 if lasted else min(MAX_BACKOFF, 2 * pause + 0.1)
            note(f"{ending}; starting another")
            self._restarts += 1
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), pause)

    async def _run_worker(self) -> str:
        """Returns how it ended."""
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=ours)
        self._workers.add(worker := _Worker(writer))
        try:
            with theirs:
                if self._stopping.is_set():  # and so the listener is closed
                    return ""
                child = await _spawn(self._plan, theirs.fileno())
            try:
                await self._listen_to(worker, reader)
                await asyncio.wait_for(child.wait(), HUNG)
            except TimeoutError:
                child.kill()
            code = await child.wait()
        finally:
            writer.close()
            self._workers.discard(worker)
            counted = _samples(worker.report.metrics).items()
            self._past.update({name: n for name, n in counted if _family(name).endswith("_total")})
        how = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
        return f"the worker {child.pid} {how}"

    async def _listen_to(self, worker: _Worker, reader: asyncio.StreamReader) -> None:
        with suppress(ConnectionError):
            while (line := await asyncio.wait_for(reader.readline(), HUNG)).endswith(b"\n"):
                worker.report, worker.heard_at = Report.model_validate_json(line), time.monotonic()
                if worker.report.metrics and not worker.has_served:
                    worker.has_served = True
                    self._up.set()
                    if sum(each.has_served for each in self._workers) == self._plan.workers:
                        self._all_up.set()

    def _tell(self, command: Command) -> None:
        for worker in self._workers:
            if not worker.writer.is_closing():
                worker.writer.write(f"{command}\n".encode())

    def _stop(self) -> None:
        if self._stopping.is_set():
            return self._tell("stop")
        note(
            f"draining for up to {format_duration(self._plan.drain)}; a second signal stops at once"
        )
        self._stopping.set()
        self._proxy.close()
        return self._tell("drain")

    def _ready(self) -> bool:
        return not self._stopping.is_set() and any(worker.ready for worker in self._workers)

    def _metrics(self) -> str:
        """Each sample is the sum of the workers'."""
        texts = [worker.report.metrics for worker in self._workers]
        totals = self._past.copy()
        for text in texts:
            totals.update(_samples(text))
        lines = []
        for line in dict.fromkeys(each for text in texts for each in text.splitlines()):
            if line.startswith("#"):
                lines.append(line)
            if line.startswith("# TYPE "):
                family = line.split()[2]
                lines += [f"{k} {n}" for k, n in sorted(totals.items()) if _family(k) == family]
        ready = sum(worker.ready for worker in self._workers)
        for name, kind, meaning, value in (
            ("workers", "gauge", "Workers that are ready.", ready),
            ("worker_restarts_total", "counter", "Workers that were replaced.", self._restarts),
        ):
            full = f"exeat_gateway_{name}"
            lines += [f"# HELP {full} {meaning}", f"# TYPE {full} {kind}", f"{full} {value}"]
        return "\n".join(lines) + "\n"


async def _spawn(plan: Plan, control: int) -> asyncio.subprocess.Process:
    # -P, since a sandbox may have written to the working folder. It imports what we import.
    command = ("-P", "-m", "exeat.gateway.worker", plan.model_dump_json(), str(control))
    return await asyncio.create_subprocess_exec(
        sys.executable,
        *command,
        stdin=asyncio.subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        pass_fds=[each for each in (plan.proxy, plan.admin, control) if each is not None],
        start_new_session=True,  # Ctrl-C is for the supervisor
    )


def _samples(text: str) -> dict[str, int]:
    pairs = (line.rpartition(" ") for line in text.splitlines() if not line.startswith("#"))
    return {name: int(value) for name, _, value in pairs}


def _family(sample: str) -> str:
    return sample.partition("{")[0]
