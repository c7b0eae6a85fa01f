"""Kill the sidecar under load, again and again, and check the promises after each death.

python -m tests.soak ROUNDS [SEED]
"""

import fcntl
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

from broker.accounts import list_accounts
from tests.support.ca import Ca
from tests.support.programs import program, wait_until
from tests.support.serve import Project, Running
from tests.support.upstream import Upstream

TASK_BUDGET = 2_000_000  # a few rounds' worth, so that some deaths come as it runs out
UPLOAD = 8000
MOST_REQUESTS = 200  # that the upstream sees before the kill
NS_GET_USERNS = 0xB701  # ioctl_ns(2)

# Joins a network namespace, then prints its interfaces and whether each port answers a CONNECT.
PROBE = """
import os, socket, sys
user, net, upstream, proxy = map(int, sys.argv[1:])
if os.fstat(user).st_ino != os.stat("/proc/self/ns/user").st_ino:
    os.setns(user)
os.setns(net)
print(*(name for _, name in socket.if_nameindex()))
for port in (upstream, proxy):
    try:
        with socket.create_connection(("127.0.0.1", port), 10) as sock:
            sock.sendall(b"CONNECT api.test:%d HTTP/1.1\\r\\nHost: api.test:%d\\r\\n\\r\\n"
                         % (upstream, upstream))
            print("open" if sock.recv(1) else "closed")
    except ConnectionError:
        print("closed")
"""


class Soak(ExitStack):
    """One state folder and one upstream, which outlive many sidecars."""

    def __init__(self, folder, seed):
        super().__init__()
        ca = Ca(folder / "ca")
        self.api = self.enter_context(Upstream(ca.server_context("api.test")))
        host = f"api.test:{self.api.port}"
        lead = {
            "allow": [{"host": host, "addresses": ["127.0.0.1/32"]}],
            "budget": {"bytes": "100GB", "per": "total"},
            "task_budget": {"bytes": TASK_BUDGET},
        }
        upstream = {"ca_file": ca.file, "hosts": {"api.test": "127.0.0.1"}}
        self.project = Project(folder, {"agents": {"lead": lead}, "upstream": upstream})
        (self.project.work / "upload").write_bytes(bytes(UPLOAD))
        self.random = random.Random(seed)
        self.rounds = self.budgets_spent = 0
        self.seen = set()  # every path that reached the upstream
        self.received = Counter()  # bytes that reached the upstream, by account

    @property
    def task(self):
        return f"t{self.budgets_spent}"

    def crash_run(self, engine="auto", after=None):
        """The sidecar of `exeat run` is its launcher, so the sandbox must die with it."""
        script = 'echo "$HTTPS_PROXY" > proxy; exec "$@"'
        command = self.project.command("run", *self._options(engine), "--agent", "lead", "--")
        with Running(self.project, [*command, "sh", "-c", script, "-", *self._load()]) as run:
            self._await_load(run, lambda: run.log, after)
            pids = descendants(run.process.pid)
            with open(f"/proc/{pids[-1]}/ns/net", "rb") as network:
                if self.rounds == 1:  # or the probe could be blind
                    assert self._probe(network) == ["lo", "closed", "open"]
                kill(run)
                await_death(pids)
                assert self._probe(network) == ["lo", "closed", "closed"]
            self._check(run.log)

    def crash_serve(self, engine="auto", after=None):
        log = self.project.folder / "load.log"
        with self.project.serve("lead", *self._options(engine)) as served, log.open("w") as out:
            command = [*self._load(), "--proxy", served.env["HTTPS_PROXY"]]
            where = {"cwd": self.project.work, "env": served.environ}
            with subprocess.Popen(command, stdout=out, stderr=out, **where) as load:
                try:
                    self._await_load(served, log.read_text, after)
                    kill(served)
                finally:
                    load.kill()
        self._check(log.read_text())

    def _options(self, engine):
        self.rounds += 1
        return "--task", self.task, "--engine", engine

    def _load(self):
        """Uploads without end, eight at a time, each to a path of its own."""
        url = f"https://api.test:{self.api.port}/{self.rounds}/[1-99999999]"
        report = ("-s", "-w", "%{stderr}status %{http_code}\n")
        parallel = ("--parallel", "--parallel-max", "8", "--no-progress-meter")
        return [program("curl"), *report, *parallel, "--data-binary", "@upload", url]

    def _await_load(self, sidecar, read_log, after):
        after = after or self.random.randint(1, MOST_REQUESTS)
        sidecar.wait_for(
            lambda: len(self.api.requests) >= after or "status 402" in read_log(), "the load"
        )

    def _probe(self, network):
        """Holding the namespace open keeps it, as a process that escaped the kill would."""
        proxy = (self.project.work / "proxy").read_text().strip().rpartition(":")[2]
        with open(fcntl.ioctl(network, NS_GET_USERNS), "rb") as owner:
            handles = (owner.fileno(), network.fileno())
            command = [sys.executable, "-ISc", PROBE, *map(str, (*handles, self.api.port, proxy))]
            return subprocess.check_output(command, pass_fds=handles, text=True, timeout=30).split()

    def _check(self, load_log):
        wait_until(lambda: not self.api.open_connections, "the upstream to read all that came")
        self.seen |= {request.target for request in self.api.requests}
        for account in ("lead", f"lead/{self.task}"):
            self.received[account] += len(self.api.received)
        self.api.reset()

        unrecorded = self.seen - {row.path for row in self.project.rows(decision="allow")}
        assert not unrecorded, f"these left with no record: {sorted(unrecorded)[:10]}"
        verified = self.project.exeat("audit verify")
        assert verified.returncode == 0, verified.stdout + verified.stderr
        accounts = {account.agent: account for account in list_accounts(self.project.home)}
        for name, received in self.received.items():
            assert received <= accounts[name].bytes_used <= accounts[name].bytes_limit, name
        self.budgets_spent += "status 402" in load_log


def kill(sidecar):
    sidecar.process.kill()
    assert sidecar.process.wait(10) == -signal.SIGKILL, sidecar.log


def descendants(pid):
    """Each parent before its children."""
    children = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(FileNotFoundError):  # a thread that has just ended
            children += map(int, listing.read_text().split())
    return [each for child in children for each in (child, *descendants(child))]


def await_death(pids):
    try:
        wait_until(lambda: not any(map(is_running, pids)), "the sandbox to die", seconds=10)
    finally:
        for pid in filter(is_running, pids):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    return False


def main(rounds, seed=0):
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, Soak(Path(folder), seed) as soak:
        for number in range(rounds):
            crash = soak.crash_serve if number % 4 == 3 else soak.crash_run
            crash("mitmproxy" if number % 5 == 4 else "auto")
            print(f"round {soak.rounds}: {len(soak.seen)} requests so far", flush=True)
        cut_off = len(soak.project.rows(outcome="unknown"))
        print(
            f"{rounds} kills in {time.monotonic() - started:.0f} s. All {len(soak.seen)} requests "
            f"that the upstream saw are in the journal, where {cut_off} have an unknown outcome. "
            f"{soak.budgets_spent} budgets ran out, and none was overdrawn."
        )


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3) or not all(map(str.isdigit, sys.argv[1:])):
        sys.exit(__doc__)
    main(*map(int, sys.argv[1:]))
