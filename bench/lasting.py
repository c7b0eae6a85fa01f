"""A warm claim against a cold start, and an idle sandbox's memory: python -m bench.lasting"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from statistics import median

from bench.errors import BenchError
from bench.processes import program
from exeat import Sandbox
from exeat.cost.processes import ProcessTable
from exeat.sandboxes.client.line import Line
from exeat.sandboxes.client.local import Local, manager_pid
from exeat.sandboxes.client.pace import Blocking, at_once

SPEED_UP, AGAINST_BWRAP, IDLE_MB = 15, 2, 5  # the targets
QUIET = 0.3  # seconds before each round, in which the one before it is cleared away

_BARE = ("--ro-bind", "/", "/", "true")
_ISOLATED = ("--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev", "true")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="warm claims")
    parser.add_argument("--cold", type=int, default=5, help="cold starts")
    parser.add_argument("--idle", type=int, default=200, help="sandboxes that are weighed")
    parser.add_argument("--runtime", default="namespace")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="exeat-bench-") as folder:
        os.environ |= {"EXEAT_HOME": f"{folder}/state", "BENCH_TOKEN": "not-a-real-token"}
        file = configure(Path(folder), args.runtime, args.idle)
        try:
            print("\n".join(measure(file, args.rounds, args.cold, args.idle)))
        finally:
            Local.of(file).stop()


def configure(folder: Path, runtime: str, idle: int) -> Path:
    """The set-up makes a venv and installs a wheel. The agent has a secret and a budget."""
    (wheels := folder / "wheels").mkdir()
    with zipfile.ZipFile(wheels / "sample-1.0-py3-none-any.whl", "w") as wheel:
        about = "sample-1.0.dist-info"
        wheel.writestr("sample.py", "")
        wheel.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: sample\nVersion: 1.0\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{about}/RECORD", "")
    python = os.path.realpath(sys.executable)
    setup = f"{python} -m venv .venv; .venv/bin/pip install --no-index /wheels/*.whl"
    plain = {"version": 1, "runtime": runtime}
    cold = plain | {"mounts": [f"{wheels}:/wheels"], "setup": setup}
    agent = {"allow": [{"host": "unused.test"}], "secrets": ["token"], "budget": {"bytes": "1GB"}}
    secret = {"source": "env:BENCH_TOKEN", "env": "TOKEN", "hosts": ["unused.test"]}
    config = {
        "version": 1,
        "profiles": {"plain": plain, "cold": cold, "warm": cold | {"pool": 1}},
        "agents": {"coder": agent},
        "secrets": {"token": secret},
        "sandboxes": {"max_sandboxes": idle + 1},
    }
    (file := folder / "exeat.yaml").write_text(json.dumps(config))
    return file


def measure(file: Path, rounds: int, colds: int, idle: int) -> list[str]:
    warm, bare, isolated = [], [], []
    for _ in range(rounds + 1):  # the first, which signs the agent's chain, is shown apart
        warm.append(start(file, "warm"))
        until_quiet(file)
        bare.append(bwrap(_BARE))
        until_quiet(file)
        isolated.append(bwrap(_ISOLATED))
    cold = [start(file, "cold") for _ in range(colds)]
    inside, sidecar = weigh(file, idle)
    claim, floor = median(warm[1:]), median(bare[1:])
    times = {
        "Cold start, set-up and first command": cold,
        "Warm claim and first command, through `exeat.Sandbox`": warm[1:],
        "The same, for an agent's first claim": warm[:1],
        "`bwrap --ro-bind / / true`": bare[1:],
        "The same with `--unshare-all`, `/proc` and `/dev`": isolated[1:],
    }
    return [
        "| | Median | Fastest | Slowest |\n|---|---|---|---|",
        *(row(name, seconds) for name, seconds in times.items()),
        "\n| | Measured | Target | |\n|---|---|---|---|",
        verdict("Cold against warm", median(cold) / claim, "x", at_least=SPEED_UP),
        verdict("Warm against bare bwrap", claim / floor, "x", at_most=AGAINST_BWRAP),
        verdict(f"PSS of each of {idle} idle sandboxes", inside, " MB", at_most=IDLE_MB),
        f"| The shared sidecar's growth for each | {sidecar:.2f} MB | | |",
    ]


def start(file: Path, profile: str) -> float:
    """From asking another process for a sandbox to the exit code of `true` in it."""
    until_quiet(file)
    began = time.perf_counter()
    with Sandbox(profile=profile, agent="coder", config=file) as box:
        box.exec(["true"], check=True)
        seconds = time.perf_counter() - began
        box.exec([".venv/bin/python", "-c", "import sample"], check=True)
        if box.info().warm != (profile == "warm"):
            raise BenchError(f"the {profile} sandbox was not what it should be")
    return seconds


def until_quiet(file: Path) -> None:
    line = Line(Local.of(file), Blocking())
    while not (pool := at_once(line.call("GET", "/v1/manager"))["pools"][0])["ready"]:
        if pool["problem"]:
            raise BenchError(pool["problem"])
        time.sleep(0.1)
    time.sleep(QUIET)


def weigh(file: Path, count: int) -> tuple[float, float]:
    """Megabytes for each sandbox, in its own processes and the manager. Each has run a command."""
    with Local.of(file).dial() as connection:
        manager = manager_pid(connection)
    before = footprint(manager)
    for _ in range(count):
        Sandbox(profile="plain", agent="coder", config=file).exec(["true"], check=True)
    time.sleep(QUIET)
    after = footprint(manager)
    return (after[0] - before[0]) / count / 1e6, (after[1] - before[1]) / count / 1e6


def footprint(manager: int) -> tuple[int, int]:
    own, *others = (pss(each.pid) for each in ProcessTable().tree(manager, fresh=0))
    return sum(others), own


def pss(pid: int) -> int:
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    except PermissionError:
        raise BenchError("only root may read the memory map of a sandbox's init") from None
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss:"))


def bwrap(options: tuple[str, ...]) -> float:
    command, began = [program("bwrap"), *options], time.perf_counter()
    subprocess.run(command, check=True)
    return time.perf_counter() - began


def row(name: str, seconds: list[float]) -> str:
    cells = (f"{each * 1000:,.1f} ms" for each in (median(seconds), min(seconds), max(seconds)))
    return f"| {name} | {' | '.join(cells)} |"


def verdict(name: str, value: float, unit: str, at_least: int = 0, at_most: int = 0) -> str:
    is_met = value >= at_least if at_least else value <= at_most
    target = f"at least {at_least}" if at_least else f"at most {at_most}"
    return f"| {name} | {value:,.2f}{unit} | {target}{unit} | {'met' if is_met else 'MISSED'} |"


if __name__ == "__main__":
    main()
