"""List what deserves a look, oldest first, each with decision ids for `exeat audit show`.

These are a placeholder sent to the wrong host, somebody else's key, a secret that a reply echoed,
a burst of refusals, a first-seen host, and an upload far above the agent's usual.
"""

import argparse
from dataclasses import asdict, fields

from broker.search.findings import KINDS
from broker.search.terms import Finding
from exeat.auditing import tables
from exeat.auditing.asking import add_source, add_window, asked, window
from exeat.cli import listing
from exeat.cli.listing import Column
from exeat.outlets import ocsf_listing
from exeat.terminal import note

EXAMPLES = """\
  exeat audit findings --since 7d
  exeat audit findings --kind large_upload --format jsonl
"""
TABLE = (
    tables.time_column(),
    tables.text_column("severity")._replace(alarming=lambda row: row["severity"] == "high"),
    *map(tables.text_column, ("kind", "agent")),
    tables.number_column("count"),
    Column("FIRST ID", lambda row: row["decision_ids"][0]),
    *map(tables.text_column, ("summary", "host")),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    add_window(parser)
    parser.add_argument("--kind", action="append", choices=KINDS, help="may be given again")
    ocsf_listing.add_format(parser)


def run(args: argparse.Namespace) -> int:
    since, until = window(args)
    with asked(args) as source:
        found = source.log.findings(source.scope, since, until)
        found.sort(key=lambda each: each.time)
        rows = (asdict(each) for each in found if each.kind in (args.kind or KINDS))
        names = [field.name for field in fields(Finding)]
        if args.format == "ocsf":
            ocsf_listing.write("findings", [list(rows)])
        elif not listing.write(rows, args.format, names, TABLE) and args.format == "table":
            note("no findings")
    return 0
