"""What the measures share: servers started on first use, checked runs, and interleaved rounds."""

import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from bench import curl, routes
from bench.chain import Setup
from bench.curl import Load, Run
from bench.origin import Origin
from bench.routes import Route
from bench.slow import Sink
from bench.subject import Journal, Project

QUICK_SHARE = 100
USUAL = Setup()


class Lab:
    """Closing `stack` stops every server and removes every file."""

    def __init__(self, stack: ExitStack, rounds: int, quick: bool) -> None:
        self._stack, self._rounds, self._quick = stack, rounds, quick
        self._root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="exeat-bench-")))
        self._root.chmod(0o711)  # nginx and Squid may run as another user
        self._served: dict[Setup, Route] = {}
        self._journals: dict[str, Journal] = {}
        self._next_url = 1
        sink = Sink()
        stack.callback(sink.stop)
        self.origin = Origin(self.folder(), sink.port)
        stack.callback(self.origin.process.stop)
        self.direct = routes.direct(self.origin)

    @cached_property
    def squid(self) -> Route:
        return self._keep(routes.squid(self.folder(), self.origin))

    @cached_property
    def mitmdump(self) -> Route:
        return self._keep(routes.mitmdump(self.folder(), self.origin))

    def exeat(self, setup: Setup = USUAL) -> Route:
        """The one that measures share."""
        if setup not in self._served:
            self._served[setup] = self.new_exeat(setup)
        return self._served[setup]

    def new_exeat(self, setup: Setup = USUAL, compiled: bool = True) -> Route:
        project = Project(self.folder(), self.origin, setup)
        if compiled:
            project.compile_policy()
        route = self._keep(project.serve())
        self._journals[route.proxy] = project.journal
        return route

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._root))

    def scaled(self, amount: int) -> int:
        return amount // QUICK_SHARE if self._quick else amount

    def requests(self, count: int, parallel: int = 32, distinct: bool = False) -> Load:
        """Small requests, for one URL or for URLs that nothing has asked for before."""
        count = self.scaled(count)
        first, self._next_url = self._next_url, self._next_url + count
        # curl repeats a URL for each number in its fragment, which it does not send.
        path = f"issues/{'' if distinct else '1#'}[{first}-{first + count - 1}]"
        return Load(self.origin.url(path), count, parallel=parallel)

    def download(self, size: int, opaque: bool = False) -> Load:
        size = self.scaled(size)
        url = self.origin.url(f"releases/{self.origin.release(size).name}", opaque)
        return Load(url, size=size, echo=True, opaque=opaque)

    def upload(self, size: int) -> Load:
        size = self.scaled(size)
        return Load(self.origin.url(f"uploads/{size}"), size=0, upload=self.origin.release(size))

    def fetch(self, route: Route, load: Load) -> Run:
        if load.opaque:
            route = replace(route, ca_file=self.origin.ca_file, token=self.origin.token)
        run = curl.fetch(route, load)
        if journal := self._journals.get(route.proxy):
            count, inspected = load.count, 0 if load.opaque else load.count
            scrubbed = inspected if load.echo else 0
            journal.expect(
                +Counter(allowed=count, ended=count, swapped=inspected, scrubbed=scrubbed)
            )
        return run

    def warm_up(self, route: Route, http2: bool = False) -> None:
        self.fetch(route, replace(self.requests(300, distinct=True), http2=http2))

    def interleave[T](self, trials: Sequence[Callable[[], T]]) -> list[list[T]]:
        """Each trial's results. They take turns, and a different one opens each round."""
        results: list[list[T]] = [[] for _ in trials]
        for first in range(self._rounds):
            for step in range(len(trials)):
                turn = (first + step) % len(trials)
                results[turn].append(trials[turn]())
        return results

    def _keep(self, route: Route) -> Route:
        self._stack.callback(route.server.stop)
        return route
