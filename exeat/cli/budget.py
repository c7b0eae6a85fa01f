"""Show what each agent has spent in its present window. A parent's use includes its children's.

It is about the configuration's project where there is a configuration, and all projects otherwise.
An account is `low` from 80% of a cap. `exeat budget grant` tops one up.
"""

import argparse
from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields

from exeat.cli import listing
from exeat.cli.listing import Column, Row
from exeat.cli.options import add_broker, add_scope, office_from, project_from
from exeat.office.terms import Standing
from exeat.terminal import note
from policies.budgets import COMPUTE_METERS, METERS, Budget, format_quantity
from policies.units import format_size

EXAMPLES = """\
  exeat budget
  exeat budget --all-projects --format csv > spend.csv
"""
FIELDS = tuple(field.name for field in fields(Standing))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_scope(parser)
    listing.add_format(parser)
    add_broker(parser)


def run(args: argparse.Namespace) -> int:
    with office_from(args) as office:
        project = project_from(args, office)
        rows = map(asdict, office.accounts(project))
    table = TABLE if project else (listing.PROJECT, *TABLE)
    lines = _by_meter(rows) if args.format == "table" else rows
    if not listing.write(lines, args.format, FIELDS, table) and args.format == "table":
        if project:
            note(f"the project {project} has no accounts; --all-projects shows the others")
        else:
            hint = "`exeat run` opens an agent's account"
            note(f"nothing has been spent yet in {office.place}; {hint}")
    return 0


def _by_meter(rows: Iterable[Row]) -> Iterator[Row]:
    """For the table: a line for bytes, and one for each other meter that has a limit or a cost."""
    for row in rows:
        budget = Budget.model_construct(rate=row["rate"], bandwidth=row["bandwidth"])
        for meter in METERS:
            line = {part: row[f"{meter}_{part}"] for part in ("used", "limit", "left")}
            pace = budget.pace(meter)
            has_run = meter in COMPUTE_METERS and line["used"]
            if meter == "bytes" or has_run or pace or line["limit"] is not None:
                speed = f"{_amount(meter, pace.amount)}/{pace.period}" if pace else ""
                yield {**row, **line, "meter": meter, "pace": speed}


def _amount(meter: str, amount: int | None) -> str:
    if amount is None:
        return ""
    if meter in COMPUTE_METERS:
        return format_quantity(amount)
    return f"{amount:,}" if meter == "requests" else format_size(amount)


def _share(row: Row) -> str:
    limit = row["limit"]
    return "" if limit is None else f"{int(100 * row['used'] // limit) if limit else 100}%"


def _state(row: Row) -> str:
    if row["revoked"]:
        return "revoked"
    return "spent" if row["left"] == 0 else "low" if row["meter"] in row["warnings"] else "ok"


TABLE = (
    Column("AGENT", lambda row: row["agent"]),
    Column("METER", lambda row: row["meter"]),
    Column("USED", lambda row: _amount(row["meter"], row["used"]), right=True),
    Column("LIMIT", lambda row: _amount(row["meter"], row["limit"]), right=True),
    Column("LEFT", lambda row: _amount(row["meter"], row["left"]), right=True),
    Column("SHARE", _share, right=True),
    Column("PER", lambda row: row["per"]),
    Column("RESETS (UTC)", lambda row: (row["resets"] or "")[:16].replace("T", " ")),
    Column("RATE", lambda row: row["pace"], right=True),
    Column("STATE", _state, alarming=lambda row: _state(row) != "ok"),
)
