"""Run one read-only query, in SQLite's dialect, on the views requests, secret_uses and acts.

docs/audit.md lists their columns; so does `SELECT * FROM requests LIMIT 0` with --format csv.
"""

import argparse
import sys
from collections.abc import Sequence

from broker.search.sql import MAX_QUERY, SECONDS
from exeat.auditing import tables
from exeat.auditing.asking import add_source, add_window, asked, window
from exeat.cli import listing
from exeat.cli.options import duration
from exeat.terminal import note, printable

EXAMPLES = """\
  exeat audit sql "SELECT host, count(*) AS requests FROM requests GROUP BY host"
  exeat audit sql --since 7d "SELECT DISTINCT agent, version FROM secret_uses"
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("query", metavar="QUERY", help="one SELECT, or - to read it from stdin")
    add_source(parser)
    add_window(parser)
    parser.add_argument(
        "--timeout",
        type=duration,
        default=SECONDS,
        metavar="DURATION",
        help=f"default: {SECONDS}s; at most 5m",
    )
    listing.add_format(parser)


def run(args: argparse.Namespace) -> int:
    query = sys.stdin.read(MAX_QUERY + 1) if args.query == "-" else args.query
    since, until = window(args)
    with asked(args) as source:
        answer = source.log.sql(source.scope, query, since, until, args.timeout)
        names = _distinct(answer.columns)
        table = [
            tables.text_column(name)._replace(
                title=printable(name),
                right=all(not isinstance(row[at], str) for row in answer.rows),
            )
            for at, name in enumerate(names)
        ]
        rows = (dict(zip(names, row, strict=True)) for row in answer.rows)
        if not listing.write(rows, args.format, names, table) and args.format == "table":
            note("no rows")
    return 0


def _distinct(columns: Sequence[str]) -> list[str]:
    names: list[str] = []
    for name in columns:
        while name in names:
            name += "_"
        names.append(name)
    return names
