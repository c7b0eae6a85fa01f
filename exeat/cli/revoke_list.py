"""List the agents and links that are revoked, oldest first."""

import argparse
from datetime import UTC, datetime

from exeat.cli import listing
from exeat.cli.listing import Column
from exeat.cli.options import add_broker, add_scope, office_from, project_from
from exeat.terminal import note

EXAMPLES = """\
  exeat revoke list
  exeat revoke list --all-projects --format jsonl
"""
FIELDS = ("time", "project", "issuer", "agent", "link", "by")
TABLE = (
    Column("TIME (UTC)", lambda row: row["time"][:19].replace("T", " ")),
    Column("AGENT", lambda row: row["agent"] or ""),
    Column("LINK", lambda row: (row["link"] or "all")[:12]),
    Column("ISSUER", lambda row: row["issuer"] or ""),
    Column("BY", lambda row: row["by"]),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_scope(parser)
    listing.add_format(parser)
    add_broker(parser)


def run(args: argparse.Namespace) -> int:
    with office_from(args) as office:
        project = project_from(args, office)
        listed = office.revocations(project)
    rows = (
        {
            "time": f"{datetime.fromtimestamp(each.time, UTC):%Y-%m-%dT%H:%M:%SZ}",
            "project": each.project,
            "issuer": each.issuer or None,
            "agent": each.agent or None,
            "link": each.subject if each.kind == "link" else None,
            "by": each.by,
        }
        for each in listed
    )
    table = TABLE if project else (listing.PROJECT, *TABLE)
    if not listing.write(rows, args.format, FIELDS, table) and args.format == "table":
        note(f"nothing is revoked in {project or 'any project'}")
    return 0
