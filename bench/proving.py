"""`exeat audit verify` over logs of growing size: its time a record, and its peak memory.

    python -m bench.proving [RECORDS ...]

It exits 1 unless the time is linear and the memory flat. Ten million records take 3 GB of disk.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bench.journals import fill
from bench.processes import ROOT
from broker.keyfiles import public_text
from broker.keys import local_key

SIZES = (1_000_000, 10_000_000)
SLACK = 1.25  # how far the largest log may be above the smallest, a record and in memory

# The peak is read from /proc, since getrusage would start from that of the process that forked.
_MEASURED = """
import re, sys, time
import exeat.cli.verify
from exeat.cli import main
started, used = time.monotonic(), time.process_time()
code = main(sys.argv[1:])
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(time.monotonic() - started, time.process_time() - used, peak)
sys.exit(code)
"""


class Cost(NamedTuple):
    records: int
    seconds: float
    micros: float  # of CPU, a record
    megabytes: float


def measure(folder: Path, records: int) -> dict[str, Cost]:
    """Of the log in `folder`, which it leaves compressed."""
    home = folder / "state"
    key = public_text(local_key(home, "journal").public_key())
    env = {"PYTHONPATH": str(ROOT), "EXEAT_HOME": str(home), "PATH": os.defpath}

    def audit(*words: str) -> Cost:
        command = [sys.executable, "-c", _MEASURED, "audit", *words]
        said = subprocess.check_output(command, cwd=folder, env=env, text=True)
        seconds, used, peak = map(float, said.splitlines()[-1].split())
        return Cost(records, seconds, 1e6 * used / records, peak * 1024 / 1e6)

    costs = {"verify": audit("verify")}
    audit("prune", "--compress-after", "0s")
    costs["verify, compressed"] = audit("verify")
    costs["export, with its check"] = audit("export", "--output", "bundle")
    costs["verify --bundle"] = audit("verify", "--bundle", "bundle", "--key", key)
    return costs


def report(results: Sequence[dict[str, Cost]]) -> bool:
    """Prints a table, and says if the largest log kept to the cost of the smallest."""
    print("| Command | Records | Seconds | CPU a record, µs | Peak memory, MB |")
    print("|---|--:|--:|--:|--:|")
    missed = []
    for name in results[0]:
        costs = [result[name] for result in results]
        for records, seconds, micros, megabytes in costs:
            print(f"| {name} | {records:,} | {seconds:.1f} | {micros:.2f} | {megabytes:.0f} |")
        least, most = costs[0], costs[-1]
        if most.micros > SLACK * least.micros or most.megabytes > SLACK * least.megabytes:
            missed.append(name)
    if missed:
        print(f"\nNot linear in time and flat in memory: {'; '.join(missed)}")
    return not missed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.proving", description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=SIZES, metavar="RECORDS")
    results = []
    for size in sorted(parser.parse_args().sizes):
        with tempfile.TemporaryDirectory(prefix="proving-") as folder:
            results.append(measure(Path(folder), fill(Path(folder) / "state", size)))
    return 0 if report(results) else 1


if __name__ == "__main__":
    sys.exit(main())
