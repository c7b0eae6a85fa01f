"""The resident's one loop. It never waits for a command, so none can hold up another."""

import json
import os
import select
import signal
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial

from exeat.runtimes.namespace import linux
from exeat.runtimes.namespace.channel import Channel
from exeat.runtimes.namespace.command import NOT_EXECUTABLE, given_environment, wake_on
from exeat.runtimes.resident import shepherd, wire
from exeat.runtimes.resident.job import Interest, Job

_PR_SET_DUMPABLE = 4


def main() -> None:
    """As a sandbox's command."""
    environment = given_environment()
    linux.call("prctl", _PR_SET_DUMPABLE, 0)  # or the commands could trace it
    for ignored in (signal.SIGINT, signal.SIGTERM):  # as from `pkill python`
        signal.signal(ignored, signal.SIG_IGN)
    orders, events = os.dup(0), os.dup(1)
    for number in (0, 1):
        os.dup2(2, number)  # which the shepherds keep
    with suppress(EOFError):
        Resident(orders, events, environment).serve()


class Resident:
    def __init__(self, orders: int, events: int, environment: Mapping[str, str]) -> None:
        self._orders, self._events, self._environment = orders, events, environment
        self._unread, self._unsent = bytearray(), bytearray()
        self._jobs: dict[int, Job] = {}
        self._spare: tuple[int, Channel] | None = None
        self._woken = wake_on(signal.SIGCHLD)
        shepherd.adopt_orphans()
        self._orphans_stray = not shepherd.can_adopt()
        """Then a command's orphans can't be told from another's, and ending one ends them all."""

    def serve(self, lifelines: Sequence[int] = ()) -> None:
        """Raises `EOFError` when the manager has gone, or one of `lifelines` is closed."""
        self._tell(0, wire.READY, b"")
        while True:
            while self._unsent:
                del self._unsent[: os.write(self._events, self._unsent)]
            # The jobs come first: an order, or a reaping, may close their descriptors.
            interests: list[Interest] = [
                *(interest for job in self._jobs.values() for interest in job.interests()),
                (self._orders, select.POLLIN, self._take_orders),
                (self._woken, select.POLLIN, self._reap),
            ]
            waiting = select.poll()
            for descriptor, event, _ in interests:
                waiting.register(descriptor, event)
            for descriptor in lifelines:
                waiting.register(descriptor, select.POLLIN)
            ready = dict(waiting.poll())
            if any(descriptor in ready for descriptor in lifelines):
                raise EOFError
            for descriptor, _, attend in interests:
                if descriptor in ready:
                    attend()
            self._jobs = {number: job for number, job in self._jobs.items() if not job.settle()}

    def _tell(self, number: int, kind: int, body: bytes) -> None:
        self._unsent += wire.frame(kind, number, body)

    def _take_orders(self) -> None:
        if not (data := os.read(self._orders, wire.CHUNK)):
            raise EOFError
        self._unread += data
        while order := wire.take_frame(self._unread):
            kind, number, body = order
            if kind == wire.PREPARE:
                with suppress(OSError):
                    self._spare = self._spare or shepherd.hire()
            elif kind == wire.START:
                self._start(number, body)
            elif job := self._jobs.get(number):
                _obey(job, kind, body)
                if job.is_cut and not job.shepherd and not job.is_gone:
                    self._bury(must_sweep=True)

    def _start(self, number: int, order: bytes) -> None:
        command, tell = json.loads(order), partial(self._tell, number)
        command["environment"] = {**self._environment, **command["environment"]}
        spare, self._spare = self._spare, None
        try:
            before = shepherd.strays(self._shepherds()) if self._orphans_stray else set()
            job = self._jobs[number] = Job(*(spare or shepherd.hire()), command, tell)
            job.strays_before = before
        except OSError as error:
            tell(wire.STDERR, f"exeat: can't start a command: {error.strerror}\n".encode())
            tell(wire.GONE, b"")
            tell(wire.EXITED, bytes([NOT_EXECUTABLE]))

    def _reap(self) -> None:
        os.read(self._woken, 4096)
        statuses = {}
        with suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                statuses[reaped[0]] = reaped[1]
        if self._spare and self._spare[0] in statuses:
            self._spare[1].connection.close()
            self._spare = None
        ended = {
            job: statuses[job.shepherd] for job in self._jobs.values() if job.shepherd in statuses
        }
        for job in ended:
            job.orphan()
        # A shepherd that exits with 0 has nothing left below it.
        self._bury(must_sweep=any(status or job.is_cut for job, status in ended.items()), new=ended)

    def _bury(self, *, must_sweep: bool, new: Collection[Job] = ()) -> None:
        """Report each command that has no shepherd, and can have left no process."""
        strays: set[int] = set()
        if must_sweep:
            shepherd.kill_strays(self._shepherds())
        elif self._orphans_stray:
            strays = shepherd.strays(self._shepherds())
        for job in self._jobs.values():
            is_clear = not strays or (job in new and strays <= job.strays_before)
            if is_clear and not job.shepherd and not job.is_gone:
                job.bury()

    def _shepherds(self) -> list[int]:
        spare = [self._spare[0]] if self._spare else []
        return spare + [job.shepherd for job in self._jobs.values() if job.shepherd]


def _obey(job: Job, kind: int, body: bytes) -> None:
    if kind == wire.INPUT:
        job.feed(body)
    elif kind == wire.TAKEN:
        job.credit += int.from_bytes(body)
    elif kind == wire.SIGNAL:
        job.signal(body[0])
    elif kind == wire.RESIZE:
        job.resize(int.from_bytes(body[:2]), int.from_bytes(body[2:]))
    elif kind == wire.KILL:
        job.kill()
