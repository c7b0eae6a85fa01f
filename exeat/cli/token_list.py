"""List the tokens of your teams. A token's secret is shown only when it is made."""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from exeat.cli import listing
from exeat.cli.listing import Column, Row
from exeat.cli.options import add_broker, broker_from
from exeat.config import load
from exeat.home import state_home
from exeat.office.tokens import RemoteTokens, TokenInfo, Tokens
from exeat.service.principal import owner
from exeat.terminal import note

EXAMPLES = """\
  exeat token list
  exeat token list --broker https://broker.internal:8443 --format csv
"""
FIELDS = ("name", "kind", "roles", "teams", "state", "created", "expires", "by")
TABLE = (
    Column("NAME", lambda row: row["name"]),
    Column("ROLES", lambda row: ", ".join(row["roles"]) or "sidecar"),
    Column("TEAMS", lambda row: ", ".join(row["teams"])),
    Column("EXPIRES (UTC)", lambda row: row["expires"][:16].replace("T", " ")),
    Column("STATE", lambda row: row["state"], alarming=lambda row: row["state"] != "good"),
    Column("BY", lambda row: row["by"]),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    listing.add_format(parser)
    add_broker(parser)


def run(args: argparse.Namespace) -> int:
    with tokens_from(args) as tokens:
        rows = map(row_of, tokens.all())
    if not listing.write(rows, args.format, FIELDS, TABLE) and args.format == "table":
        note("there are no tokens; `exeat token new` makes one")
    return 0


@contextmanager
def tokens_from(args: argparse.Namespace) -> Iterator[Tokens | RemoteTokens]:
    """With no broker named, this is the broker's own machine, whose stores are open to it."""
    if client := broker_from(args):
        yield RemoteTokens(client)
        return
    from exeat.office.premises import own_stores

    config = load(args.config)
    with own_stores(config, state_home()) as stores:
        yield Tokens(stores.papers, owner(config), stores.archive.record)


def row_of(token: TokenInfo) -> Row:
    row = token.model_dump(mode="json")
    unexpired = "orphaned" if token.orphaned else "good"
    row["state"] = unexpired if token.expires > time.time() else "expired"
    for key in ("created", "expires"):
        row[key] = f"{datetime.fromtimestamp(row[key], UTC):%Y-%m-%dT%H:%M:%SZ}"
    return {name: row[name] for name in FIELDS}
