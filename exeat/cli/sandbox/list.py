"""List the sandboxes that you may see, oldest first."""

import argparse
from datetime import UTC, datetime

from exeat.cli import listing
from exeat.cli.listing import Column
from exeat.cli.sandbox.options import add_manager, ask, remote_from
from exeat.sandboxes.client.blocking import Sandbox
from exeat.sandboxes.terms import SandboxInfo
from exeat.terminal import note

EXAMPLES = """\
  exeat sandbox list
  exeat sandbox list --format jsonl
"""
FIELDS = (
    *("id", "name", "state", "agents", "owner", "team", "visibility", "scope", "key", "profile"),
    *("runtime", "isolation", "persistence", "snapshots", "commands", "warm", "forked_from"),
    *("created_at", "used_at", "expires_at"),
)
TABLE = (
    Column("NAME", lambda row: row["name"]),
    Column("STATE", lambda row: row["state"]),
    Column("AGENTS", lambda row: ",".join(row["agents"])),
    Column("PROFILE", lambda row: row["profile"] or ""),
    Column("OWNER", lambda row: row["owner"]),
    Column("VISIBILITY", lambda row: row["visibility"]),
    Column("EXPIRES (UTC)", lambda row: row["expires_at"][:16].replace("T", " ")),
    Column("SNAPSHOTS", lambda row: ",".join(row["snapshots"])),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    listing.add_format(parser)
    add_manager(parser)


def run(args: argparse.Namespace) -> int:
    found = Sandbox.list(config=args.config, remote=remote_from(args))
    if not listing.write(map(_row, found), args.format, FIELDS, TABLE) and args.format == "table":
        note("there are no sandboxes; `exeat sandbox create` makes one")
    about = ask(args, "GET", "/v1/manager")
    for pool in about["pools"]:
        if pool["problem"]:
            note(f"warning: the pool of {pool['profile']} can't be filled: {pool['problem']}")
    if about["stale"]:
        note("warning: the last change to the configuration was refused; `exeat doctor` says why")
    return 0


def _row(info: SandboxInfo) -> listing.Row:
    row = {name: getattr(info, name) for name in FIELDS}
    row["agents"] = [each.path for each in info.agents]
    row["snapshots"] = [each.name for each in info.snapshots]
    for name in ("created_at", "used_at", "expires_at"):
        row[name] = f"{datetime.fromtimestamp(row[name], UTC):%Y-%m-%dT%H:%M:%SZ}"
    return row
