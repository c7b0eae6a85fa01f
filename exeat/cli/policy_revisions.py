"""List the revisions that were published for your teams, and for all teams, oldest first."""

import argparse
from dataclasses import asdict, fields
from datetime import UTC, datetime

from exeat.cli import listing
from exeat.cli.listing import Column, Row
from exeat.cli.options import add_broker, required_broker
from exeat.config.access import EVERY
from exeat.office.revisions import Revision
from exeat.terminal import note, printable

EXAMPLES = """\
  exeat policy revisions
"""
FIELDS = tuple(field.name for field in fields(Revision))
TABLE = (
    Column("REVISION", lambda row: str(row["number"]), right=True),
    Column("TEAM", lambda row: row["team"]),
    Column("STATE", lambda row: "in force" if row["in_force"] else ""),
    Column("BUNDLE", lambda row: row["label"] or row["digest"][:12] or "withdrawn"),
    Column("TIME (UTC)", lambda row: row["time"][:19].replace("T", " ")),
    Column("BY", lambda row: row["by"]),
    Column("MESSAGE", lambda row: row["message"]),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    listing.add_format(parser)
    add_broker(parser)


def run(args: argparse.Namespace) -> int:
    rows = map(_row, required_broker(args).get("/v1/policy/revisions", list[Revision]))
    if not listing.write(rows, args.format, FIELDS, TABLE) and args.format == "table":
        note("nothing has been published; `exeat policy push` does that")
    return 0


def announce(revision: Revision) -> None:
    whom = "every team" if revision.team == EVERY else f"the team {revision.team}"
    what = f"the bundle {revision.digest[:12]}" if revision.digest else "no Rego"
    again = f", as in revision {revision.restores}" if revision.restores else ""
    print(printable(f"Revision {revision.number} is in force for {whom}: {what}{again}."))


def _row(revision: Revision) -> Row:
    when = f"{datetime.fromtimestamp(revision.time, UTC):%Y-%m-%dT%H:%M:%SZ}"
    return asdict(revision) | {"time": when}
