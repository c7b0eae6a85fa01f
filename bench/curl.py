"""The client. Every reply is checked, and one that is wrong fails the run."""

import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from bench.errors import BenchError
from bench.origin import REPLY_SIZE
from bench.processes import PATH, program
from bench.routes import Route
from bench.slow import read_slowly

TRANSFER_LIMIT = 120
_REPORT = "%{stderr}%{http_code} %{size_download} %{http_version} %{exitcode}"
_REPORT += "|%{num_connects}|%{time_total}\n"


@dataclass(frozen=True, slots=True)
class Load:
    url: str
    """With a range in curl's syntax, if `count` is more than one."""
    count: int = 1
    size: int = REPLY_SIZE
    parallel: int = 1
    http2: bool = False
    reconnect: bool = False
    upload: Path | None = None
    slow_reader: bool = False
    echo: bool = False
    """The reply holds the real token."""
    opaque: bool = False


@dataclass(frozen=True, slots=True)
class Run:
    seconds: float
    cpu_seconds: float
    """The proxy's."""
    latencies: list[float]


def fetch(route: Route, load: Load) -> Run:
    command = _command(route, load)
    with tempfile.TemporaryFile("w+") as report:
        cpu, began = route.cpu_seconds(), time.perf_counter()
        with subprocess.Popen(
            command,
            env={"PATH": PATH, "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=report,
        ) as client:
            try:
                if load.slow_reader and client.stdout:
                    read_slowly(client.stdout.read, load.size)
                client.communicate()  # --max-time and --fail-early bound this
            finally:
                client.kill()
        seconds, cpu = time.perf_counter() - began, route.cpu_seconds() - cpu
        report.seek(0)
        return Run(seconds, cpu, _checked(report.read().splitlines(), route, load))


def _command(route: Route, load: Load) -> list[str]:
    command = [program("curl"), "--disable", "--no-progress-meter", "--fail-early", "--ipv4"]
    command += ["--proxy", route.proxy, "--cacert", str(route.ca_file)]
    command += ["--max-time", str(TRANSFER_LIMIT), "--write-out", _REPORT]
    command += ["--http2" if load.http2 else "--http1.1"]
    if route.token:
        command += ["--header", f"Authorization: Bearer {route.token}"]
    if load.parallel > 1:
        command += ["--parallel", "--parallel-max", str(load.parallel)]
        if not load.http2:
            command += ["--parallel-immediate"]
    if load.reconnect:
        command += ["--header", "Connection: close", "--no-sessionid"]
    if load.upload:
        command += ["--upload-file", str(load.upload)]
    return [*command, "--output", "-" if load.slow_reader else os.devnull, load.url]


def _checked(lines: list[str], route: Route, load: Load) -> list[float]:
    wanted = f"200 {load.size} {2 if load.http2 else 1.1} 0"
    rows = [line.split("|") for line in lines]
    wrong = next((row[0] for row in rows if row[0] != wanted), None)
    if wrong is not None:
        cause = "; the real token did not arrive" if wrong.startswith("401 ") else ""
        log = route.process.log() if route.process else ""
        raise BenchError(
            f"{route.name}: a wrong reply to {load.url}{cause}\n"
            f"status, size, HTTP version and curl's code should be {wanted!r}: {wrong!r}\n{log}"
        )
    if len(rows) != load.count:
        raise BenchError(f"{route.name}: {len(rows)} replies to {load.count} requests")
    connections = sum(int(row[1]) for row in rows)
    # curl's own pool may close and open a few, but not one for each request.
    if connections < load.count if load.reconnect else connections > 2 * load.parallel:
        raise BenchError(f"{route.name}: {load.count} requests took {connections} connections")
    return [float(row[2]) for row in rows]
