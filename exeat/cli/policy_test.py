"""Run the policy's tests: tables of expected decisions, and the team's Rego tests.

With no PATH, that is each *_test.yaml beside the configuration, and each *_test.yaml and
*_test.rego in policy.rego. Nothing is sent or recorded, and no secret is read.
Exits 0 if all pass, 1 if any fails, and 2 if they can't be run or there are none.
"""

import argparse
import asyncio
from collections import Counter
from dataclasses import replace
from pathlib import Path

from exeat.cli import listing
from exeat.config import Config, load
from exeat.terminal import note, paint, printable
from exeat.toolkit.tables import parse_moment, read_table
from exeat.toolkit.testing import Result, find_tests, run_rego, run_rows
from policies.config import PolicyConfig
from policies.errors import ExeatError

EXAMPLES = """\
  exeat policy test
  exeat policy test release_test.yaml --at 2030-01-05T23:00:00Z
  exeat policy test -c production.yaml --rego ./org-policy
"""

FIELDS = ("file", "line", "name", "outcome", "why")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", type=Path, metavar="PATH", help="a test, or a folder")
    parser.add_argument("--at", metavar="TIME", help="the time of each case that states none")
    either = parser.add_mutually_exclusive_group()
    either.add_argument(
        "--rego",
        action="append",
        type=Path,
        metavar="PATH",
        help="in place of the configuration's Rego, bundle or OPA server",
    )
    either.add_argument(
        "--remote", action="store_true", help="let tables use policy.bundle_url and policy.opa_url"
    )
    listing.add_format(parser)


def run(args: argparse.Namespace) -> int:
    config = _under_test(load(args.config), args.rego)
    try:
        now = None if args.at is None else parse_moment(args.at)
    except ValueError as error:
        raise ExeatError(f"--at: {error}") from None
    tests = find_tests(config, args.paths)
    rows = [row for path in tests if path.suffix != ".rego" for row in read_table(path)]
    if rows and (config.policy.bundle_url or config.policy.opa_url) and not args.remote:
        raise ExeatError(
            "the configuration's policy is at a URL, and tests stay off the network",
            "name its sources with --rego PATH, or pass --remote",
        )
    results = asyncio.run(run_rows(config, rows, now)) if rows else []
    if rego := [path for path in tests if path.suffix == ".rego"]:
        more, caveat = run_rego(config, rego, embedded=not config.policy.opa_url)
        results += more
        if caveat:
            note(caveat)
    if all(result.outcome == "skip" for result in results):
        raise ExeatError(
            "there are no tests to run", "write exeat_test.yaml as docs/policy-guide.md shows"
        )

    if args.format == "table":
        _report(results)
    else:
        records = (
            dict(zip(FIELDS, (str(at.file), at.line, *rest), strict=True)) for at, *rest in results
        )
        listing.write(records, args.format, FIELDS, ())
    return int(any(result.outcome == "fail" for result in results))


def _under_test(config: Config, rego: list[Path] | None) -> Config:
    """A shadow policy decides nothing, so it is left out."""
    if rego:
        return replace(config, policy=PolicyConfig(rego=tuple(rego), timeout=config.policy.timeout))
    return replace(config, policy=config.policy.model_copy(update={"shadow": None}))


def _report(results: list[Result]) -> None:
    for result in results:
        if result.outcome == "fail":
            print(paint("FAIL", "red"), printable(f"{result.place}: {result.name}"))
            print(*(f"  {printable(line)}" for line in result.why), "", sep="\n")
    tally = Counter(result.outcome for result in results)
    passed, failed, skipped = tally["pass"], tally["fail"], tally["skip"]
    totals = f"{passed} passed, {failed} failed" + (f", {skipped} skipped" if skipped else "")
    print(paint(totals, "red" if failed else "green"))
