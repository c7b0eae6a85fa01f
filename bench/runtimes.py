"""`exeat run -- true` on each runtime, from start to exit: python -m bench.runtimes"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

from bench.processes import output_of
from exeat.runtimes.base import Feature
from exeat.runtimes.registry import find_runtime, runtime_names

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="RUNTIME", help="default: all")
    parser.add_argument("--image", help="for the runtimes that need one")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    options, skipped = {}, {}
    for runtime in map(find_runtime, args.names or runtime_names()):
        image = [] if Feature.HOST_TOOLS in runtime.supports else ["--image", args.image]
        if problems := runtime.problems():
            skipped[runtime.name] = problems[0].reason
        elif image and not args.image:
            skipped[runtime.name] = "it needs --image"
        else:
            options[runtime.name] = ["--runtime", runtime.name, *image]
    print("| Runtime | Median | Fastest |\n|---|---|---|")
    for name, seconds in measure(options, args.rounds).items():
        print(f"| `{name}` | {median(seconds) * 1000:,.0f} ms | {min(seconds) * 1000:,.0f} ms |")
    for name, why in skipped.items():
        print(f"| `{name}` | not measured: {why} | |")


def measure(options: Mapping[str, Sequence[str]], rounds: int) -> dict[str, list[float]]:
    """The runtimes take turns. A first round, which fills the caches, is not counted."""
    results: dict[str, list[float]] = {name: [] for name in options}
    command = [sys.executable, "-m", "exeat", "run", "--allow", "unused.test"]
    with tempfile.TemporaryDirectory(prefix="exeat-bench-") as folder:
        (work := Path(folder, "work")).mkdir()
        env = {**os.environ, "PYTHONPATH": str(ROOT), "EXEAT_HOME": f"{folder}/state"}
        for _ in range(rounds + 1):
            for name, words in options.items():
                began = time.perf_counter()
                output_of([*command, *words, "--", "true"], env, work)
                results[name].append(time.perf_counter() - began)
    return {name: seconds[1:] for name, seconds in results.items()}


if __name__ == "__main__":
    main()
