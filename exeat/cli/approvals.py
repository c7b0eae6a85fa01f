"""List the requests that wait for a person, and the approvals for a time that still hold.

`exeat approvals show ID` gives one whole; `approve ID` and `deny ID` answer it.
It is about the configuration's project where there is a configuration, and all projects otherwise.
"""

import argparse
from datetime import UTC, datetime

from broker.approvals import Case
from exeat.cli import listing
from exeat.cli.listing import Column, Row
from exeat.cli.options import add_broker, add_scope, office_from, project_from
from exeat.terminal import note

EXAMPLES = """\
  exeat approvals
  exeat approvals show 3f9c1a7be204
  exeat approvals approve 3f9c1a7be204 --for 10m
  exeat approvals deny 3f9c1a7be204 --reason "open a pull request instead"
"""
FIELDS = (
    *("id", "state", "time", "expires", "agent", "summary", "method", "url", "secrets", "asks"),
    *("approved_by", "project", "issuer", "sandbox", "launched_by"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_scope(parser)
    listing.add_format(parser)
    add_broker(parser)


def run(args: argparse.Namespace) -> int:
    with office_from(args) as office:
        project = project_from(args, office)
        rows = map(row_of, office.cases(project))
    table = TABLE if project else (TABLE[0], listing.PROJECT, *TABLE[1:])
    if not listing.write(rows, args.format, FIELDS, table) and args.format == "table":
        others = f" in {project}; --all-projects shows the others" if project else ""
        note(f"no request is waiting{others}")
    return 0


def row_of(case: Case) -> Row:
    row = case.outline() | {
        "state": case.state,
        "time": _when(case.time),
        "expires": _when(case.until or case.expires),
        "approved_by": case.answered_by or None,
    }
    return {name: row[name] for name in FIELDS}


def _when(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


TABLE = (
    Column("ID", lambda row: row["id"]),
    Column("STATE", lambda row: row["state"], alarming=lambda row: row["state"] == "pending"),
    Column("EXPIRES (UTC)", lambda row: row["expires"][:19].replace("T", " ")),
    Column("AGENT", lambda row: row["agent"]),
    Column("SECRETS", lambda row: ",".join(row["secrets"])),
    Column("REQUEST", lambda row: row["summary"]),  # last, since the agent chose it
)
