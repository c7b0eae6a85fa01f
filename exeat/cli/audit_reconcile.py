"""Check that each account's usage in the ledger is what the log accounts for.

That is the bytes of its requests, what crashes forfeited, and what leases that are still open have
reported. It exits 1, and names the account, if there is a difference. Sidecars may be running.
"""

import argparse
from dataclasses import asdict, fields

from broker.search.log import Log
from broker.search.reconcile import Reckoning, reconcile
from broker.stores.config import StoresConfig
from broker.stores.opening import open_stores
from exeat.auditing import tables
from exeat.auditing.asking import Asked, add_source, asked
from exeat.cli import listing
from exeat.cli.listing import Column
from exeat.terminal import counted, note

EXAMPLES = """\
  exeat audit reconcile
  exeat audit reconcile --all-projects --format csv
"""
TABLE = (
    *map(tables.text_column, ("project", "agent", "meter")),
    *map(tables.number_column, ("ledger", "logged", "forfeited", "unsettled", "difference")),
    Column(
        "AGREES",
        lambda row: "yes" if row["agrees"] else "no",
        alarming=lambda row: not row["agrees"],
    ),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    listing.add_format(parser)


def run(args: argparse.Namespace) -> int:
    with asked(args) as source:
        found = _reckonings(source)
        names = [field.name for field in fields(Reckoning)]
        listing.write(map(asdict, found), args.format, names, TABLE)
    for each in (wrong := [each for each in found if not each.agrees]):
        note(f"{each.agent} of {each.project}: {_trouble(each)}")
    if not wrong:
        accounts = {(each.issuer, each.project, each.agent) for each in found}
        note(f"the ledger agrees with the log, for {counted(len(accounts), 'account')}")
    return 1 if wrong else 0


def _reckonings(source: Asked) -> list[Reckoning]:
    log = source.log
    if not isinstance(log, Log):
        return log.reconcile(source.scope)
    if source.stores:
        return reconcile(log, source.scope, source.stores.ledger)
    assert source.home
    with open_stores(StoresConfig(), source.home) as stores:
        return reconcile(log, source.scope, stores.ledger)


def _trouble(each: Reckoning) -> str:
    if not each.difference:
        return f"the ledger's {each.meter} do not add up in {', '.join(each.uneven[:5])}"
    way = "more" if each.difference > 0 else "fewer"
    lost = f" ({counted(each.unknown, 'request')} never ended on record)" if each.unknown else ""
    return f"the ledger has {abs(each.difference):,} {way} {each.meter} than the log explains{lost}"
