"""Measure exeat beside Squid and mitmdump. It exits 1 if a check fails, but not for a miss."""

import argparse
import signal
import sys
from collections.abc import Collection
from contextlib import ExitStack

from bench import report
from bench.errors import BenchError
from bench.lab import Lab
from bench.measures import MEASURES
from bench.processes import ROOT
from bench.results import HEADINGS

ROUNDS = 3


def main() -> int:
    args = _arguments()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # clean up as for Ctrl-C
    try:
        _run(args.names or MEASURES.keys(), args.rounds, args.quick, args.report)
    except BenchError as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _run(names: Collection[str], rounds: int, quick: bool, publish: bool) -> None:
    caption = f"Medians of {rounds} round{'s' * (rounds > 1)} on {report.machine()}."
    print(caption, report.line(HEADINGS), sep="\n\n", flush=True)
    rows = []
    with ExitStack() as stack:
        lab = Lab(stack, rounds, quick)
        for measure in (MEASURES[name] for name in MEASURES if name in names):
            for row in measure(lab):
                print(report.line(row.cells()), flush=True)
                rows.append(row)
    verdicts = [row.verdict for row in rows if row.verdict]
    print(f"\n{verdicts.count('met')} of {len(verdicts)} targets met; every reply was checked.")
    if quick:
        print("A --quick run shows that the measures work. Its figures mean nothing.")
    if publish:
        report.write(ROOT / "docs/performance.md", rows, caption)


def _arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:18}{measure.__doc__}" for name, measure in MEASURES.items())
    parser = argparse.ArgumentParser(
        "python -m bench",
        description=__doc__,
        epilog=f"measures:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="the measures to run (default: all)")
    add("--quick", action="store_true", help="a hundredth of each load, in one round")
    add("--rounds", type=int, metavar="N", help=f"runs for each median (default: {ROUNDS})")
    add("--report", action="store_true", help="write the table and plot of docs/performance.md")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.names if name not in MEASURES]:
        parser.error(f"there is no measure {unknown[0]!r}; choose from {', '.join(MEASURES)}")
    if args.rounds is None:
        args.rounds = 1 if args.quick else ROUNDS
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if args.report and (args.quick or args.names):
        parser.error("--report replaces the whole table, so it takes no NAME and no --quick")
    return args


if __name__ == "__main__":
    sys.exit(main())
