"""List the gateway's credentials that still work, oldest first. No password is kept to show."""

import argparse
from datetime import UTC, datetime

from broker.scope import Scope
from exeat.cli import listing
from exeat.cli.listing import Column
from exeat.cli.options import add_broker, add_scope, broker_from, scope
from exeat.gateway.terms import Credential
from exeat.terminal import note

EXAMPLES = """\
  exeat credential list
  exeat credential list --format jsonl
"""
FIELDS = (
    *("id", "project", "agent", "task", "sandbox", "isolation", "runtime", "profile"),
    *("launched_by", "created_at", "expires_at"),
)
TABLE = (
    Column("ID", lambda row: row["id"]),
    Column("AGENT", lambda row: row["agent"]),
    Column("SANDBOX", lambda row: row["sandbox"]),
    Column("ISOLATION", lambda row: row["isolation"]),
    Column("EXPIRES (UTC)", lambda row: row["expires_at"][:19].replace("T", " ")),
    Column("BY", lambda row: row["launched_by"]),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_scope(parser)
    listing.add_format(parser)
    add_broker(parser)


def run(args: argparse.Namespace) -> int:
    if client := broker_from(args):
        found = client.get("/v1/credentials", list[Credential])
        found = [each for each in found if args.project in (None, each.project)]
    else:
        from exeat.gateway.local import local_registry

        with local_registry() as registry:
            found = registry.listed(Scope(scope(args)[0]))
    table = (listing.PROJECT, *TABLE) if len({each.project for each in found}) > 1 else TABLE
    if not listing.write(map(_row, found), args.format, FIELDS, table) and args.format == "table":
        note("there are no credentials; `exeat credential new` makes one")
    return 0


def _row(credential: Credential) -> listing.Row:
    row = credential.model_dump()
    row["agent"] = credential.path
    for key in ("created_at", "expires_at"):
        row[key] = f"{datetime.fromtimestamp(row[key], UTC):%Y-%m-%dT%H:%M:%SZ}"
    return {name: row[name] for name in FIELDS}
