"""Show what each agent has spent in its present window. A parent's use includes its children's.

It is about the configuration's project where there is a configuration, and all projects otherwise.
"""

import argparse
from dataclasses import asdict, fields

from broker.accounts import Account, list_accounts
from exeat.cli import listing
from exeat.cli.listing import Column, Row
from exeat.cli.options import add_scope, scope
from exeat.home import state_home
from exeat.revoked import Revocations
from exeat.terminal import note
from policies.units import format_size

EXAMPLES = """\
  exeat budget
  exeat budget --all-projects --format csv > spend.csv
"""
FIELDS = (*(field.name for field in fields(Account)), "revoked")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_scope(parser)
    listing.add_format(parser)


def run(args: argparse.Namespace) -> int:
    project, config = scope(args)
    home = state_home()
    revocations = Revocations(home)
    rows = (
        asdict(account)
        | {"revoked": bool(revocations.covering(account.project, account.agent, account.issuer))}
        for account in list_accounts(home, project, config.agents if config else None)
    )
    table = TABLE if project else (listing.PROJECT, *TABLE)
    if not listing.write(rows, args.format, FIELDS, table) and args.format == "table":
        if project:
            note(f"the project {project} has no accounts; --all-projects shows the others")
        else:
            note(f"nothing has been spent yet in {home}; `exeat run` opens an agent's account")
    return 0


def _share(row: Row) -> str:
    limit = row["bytes_limit"]
    return "" if limit is None else f"{100 * row['bytes_used'] // limit if limit else 100}%"


def _state(row: Row) -> str:
    return "revoked" if row["revoked"] else "spent" if row["bytes_left"] == 0 else "ok"


TABLE = (
    Column("AGENT", lambda row: row["agent"]),
    Column("USED", lambda row: format_size(row["bytes_used"]), right=True),
    listing.size_column("LIMIT", "bytes_limit"),
    listing.size_column("LEFT", "bytes_left"),
    Column("SHARE", _share, right=True),
    Column("PER", lambda row: row["per"]),
    Column("RESETS (UTC)", lambda row: (row["resets"] or "")[:16].replace("T", " ")),
    Column("STATE", _state, alarming=lambda row: _state(row) != "ok"),
)
