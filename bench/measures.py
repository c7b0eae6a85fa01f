"""The measures. To add one, write a function that yields rows, and name it in `MEASURES`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import median, quantiles

from bench import routes
from bench.chain import Setup
from bench.curl import Load
from bench.lab import USUAL, Lab
from bench.replay import replay_memory
from bench.results import Figure, Row
from bench.routes import Route
from bench.subject import Project

MB, GIB = 10**6, 2**30
MANY, FEW = 10_000, 1_500  # requests in a run: a second or more, so that handshakes count little
DOWNLOAD = 500 * MB
GROWTH_LIMIT = Figure("limit", 50)

type Rows = Iterator[Row]
type Entry = tuple[Route, Callable[[], Load]]


def one_url(lab: Lab) -> Rows:
    """Requests a second: 1 KiB, 32 connections, one URL"""
    ours, squid, mitmdump = _rates(lab, [lab.exeat(), lab.squid, lab.mitmdump])
    yield Row("One URL", "req/s", ours, squid, "≥", 1)
    yield Row("One URL", "req/s", ours, mitmdump, "≥", 10)


def distinct_urls(lab: Lab) -> Rows:
    """The same with every URL different"""
    ours, squid = _rates(lab, [lab.exeat(), lab.squid], distinct=True)
    yield Row("Every URL different", "req/s", ours, squid, "≥", 0.6)


def latency(lab: Lab) -> Rows:
    """Added latency on one connection, median and p99"""

    def percentiles(route: Route) -> list[float]:
        run = lab.fetch(route, lab.requests(2000, parallel=1))
        return quantiles(run.latencies[1:], n=100)  # the first holds the handshake

    ways = [lab.direct, lab.exeat(), lab.squid]
    for route in ways:
        lab.warm_up(route)
    results = lab.interleave([partial(percentiles, route) for route in ways])
    for label, rank in (("median", 50), ("p99", 99)):
        base, ours, squid = (median(run[rank - 1] for run in runs) * 1e6 for runs in results)
        added = Figure("exeat", ours - base), Figure("Squid", squid - base)
        yield Row(f"Added latency, {label}", "µs", *added, "≤", 1)


def handshakes(lab: Lab) -> Rows:
    """New TLS connections a second"""
    entries = [(route, partial(_reconnecting, lab)) for route in (lab.exeat(), lab.squid)]
    ours, squid = _race(lab, entries)
    yield Row("New TLS connections", "conn/s", ours, squid, "≥", 1)


def download(lab: Lab) -> Rows:
    """A 500 MB download, inspected and scrubbed"""
    ours, squid = _speeds(lab, [lab.exeat(), lab.squid], lab.download(DOWNLOAD))
    yield Row("Download, inspected and scrubbed", "MB/s", ours, squid, "≥", 1)


def tunnel(lab: Lab) -> Rows:
    """The same through an opaque tunnel"""
    ours, direct = _speeds(lab, [lab.exeat(), lab.direct], lab.download(DOWNLOAD, opaque=True))
    yield Row("Download, opaque tunnel", "MB/s", ours, direct, "≥", 0.7)


def memory(lab: Lab) -> Rows:
    """Peak memory after the HTTP/1.1 runs"""

    def peak(route: Route) -> Figure:
        # Whichever measures came before, each has now carried every kind of load.
        lab.fetch(route, lab.requests(FEW if route.slow else MANY, distinct=True))
        lab.fetch(route, _reconnecting(lab, 200))
        lab.fetch(route, lab.download(100 * MB))
        return Figure(route.name, route.server.peak_bytes() / MB)

    mitmdump = peak(lab.mitmdump)
    yield Row("Peak memory", "MB", peak(lab.exeat()), mitmdump, "≤", 1)
    first = peak(lab.new_exeat(compiled=False))
    yield Row("Peak memory, first ever start", "MB", first, mitmdump, "≤", None, plotted=False)


def start(lab: Lab) -> Rows:
    """`exeat run -- true`, start to exit, against mitmdump's time to listen"""
    project, folder = Project(lab.folder(), lab.origin, USUAL), lab.folder()

    def listen() -> float:
        server = routes.mitmdump(folder, lab.origin).server
        server.stop()
        return server.seconds_to_start

    trials: list[Callable[[], float]] = [partial(project.seconds_to_run, "true"), listen]
    for trial in trials:
        trial()  # each makes its CA once
    ours, theirs = (median(seconds) * 1000 for seconds in lab.interleave(trials))
    yield Row("Start-up", "ms", Figure("exeat", ours), Figure("mitmdump", theirs), "≤", 1)


def scale(lab: Lab) -> Rows:
    """CPU a request with ten times the rules, secrets or connections"""
    cases = {  # 300 connections is the most that curl opens
        "usual": (lab.exeat(), 30),
        "rules": (lab.exeat(Setup(rules=10 * USUAL.rules)), 30),
        "secrets": (lab.exeat(Setup(secrets=10 * USUAL.secrets)), 30),
        "connections": (lab.exeat(), 300),
    }
    for urls, distinct in (("one URL", False), ("URLs differ", True)):
        count = MANY // 2 if distinct else MANY
        entries = [
            (route, partial(lab.requests, count, n, distinct)) for route, n in cases.values()
        ]
        figures = zip(cases, _race(lab, entries), strict=True)
        usual, *others = (Figure(name, (figure.cpu or 0) * 1e6) for name, figure in figures)
        for other in others:
            yield Row(f"Ten times the {other.name}, {urls}", "µs CPU", other, usual, "≤", 2, False)


def mitmproxy_engine(lab: Lab) -> Rows:
    """HTTP/1.1 under --engine mitmproxy"""
    ours, mitmdump = _rates(lab, [lab.exeat(Setup(engine="mitmproxy")), lab.mitmdump])
    yield Row("HTTP/1.1, mitmproxy engine", "req/s", ours, mitmdump, "≥", 1)


def http2(lab: Lab) -> Rows:
    """HTTP/2: 32 streams on one connection"""
    ours, mitmdump = _rates(lab, [lab.exeat(Setup(http2=True)), lab.mitmdump], http2=True)
    yield Row("HTTP/2", "req/s", ours, mitmdump, "≥", 1)


def slow_reader(lab: Lab) -> Rows:
    """Memory growth over 1 GiB each way to a slow reader, on each engine"""
    loads = [replace(lab.download(GIB), slow_reader=True), lab.upload(GIB)]
    for label, setup in (
        ("HTTP/1.1", USUAL),
        ("mitmproxy engine", Setup(engine="mitmproxy")),
        ("HTTP/2", Setup(http2=True)),
    ):
        yield _growth(lab, f"Growth, 1 GiB each way, {label}", setup, loads)


def keep_alive(lab: Lab) -> Rows:
    """Memory growth over 50,000 keep-alive requests, every URL different"""
    yield _growth(lab, "Growth, 50,000 requests", USUAL, [lab.requests(50_000, distinct=True)])


# They run in this order: `memory` follows the HTTP/1.1 runs, and comes before any other load.
MEASURES: dict[str, Callable[[Lab], Rows]] = {
    "one-url": one_url,
    "distinct-urls": distinct_urls,
    "latency": latency,
    "handshakes": handshakes,
    "download": download,
    "tunnel": tunnel,
    "memory": memory,
    "start": start,
    "scale": scale,
    "mitmproxy-engine": mitmproxy_engine,
    "http2": http2,
    "slow-reader": slow_reader,
    "keep-alive": keep_alive,
    "replay": replay_memory,
}


def _race(lab: Lab, entries: Sequence[Entry]) -> list[Figure]:
    """For each entry, the medians of its requests a second and its CPU a request."""

    def trial(route: Route, next_load: Callable[[], Load]) -> tuple[float, float]:
        load = next_load()
        run = lab.fetch(route, load)
        return load.count / run.seconds, run.cpu_seconds / load.count

    for route, next_load in entries:
        lab.warm_up(route, next_load().http2)
    results = lab.interleave([partial(trial, *entry) for entry in entries])
    return [
        Figure(route.name, median(rate for rate, _ in runs), median(cpu for _, cpu in runs))
        for (route, _), runs in zip(entries, results, strict=True)
    ]


def _rates(
    lab: Lab, ways: list[Route], distinct: bool = False, http2: bool = False
) -> list[Figure]:
    def load(route: Route) -> Load:
        return replace(lab.requests(FEW if route.slow else MANY, distinct=distinct), http2=http2)

    return _race(lab, [(route, partial(load, route)) for route in ways])


def _speeds(lab: Lab, ways: list[Route], load: Load) -> list[Figure]:
    figures = _race(lab, [(route, lambda: load) for route in ways])
    return [replace(figure, value=figure.value * load.size / MB) for figure in figures]


def _reconnecting(lab: Lab, count: int = 500) -> Load:
    return replace(lab.requests(count), reconnect=True)


def _growth(lab: Lab, label: str, setup: Setup, loads: list[Load]) -> Row:
    route = lab.new_exeat(setup)  # one that has served would have freed memory to reuse
    lab.warm_up(route, setup.http2)
    route.server.reset_peak()
    before = route.server.resident_bytes()
    for load in loads:
        lab.fetch(route, replace(load, http2=setup.http2))
    growth = Figure("exeat", max(0, route.server.peak_bytes() - before) / MB)
    return Row(label, "MB", growth, GROWTH_LIMIT, "≤", 1, plotted=False)
