"""Read each secret as a sidecar would, and say whether that worked. No value is printed.

Tokens are really minted, and leases really taken and then revoked. Exits 1 if any secret fails.
"""

import argparse

from exeat.cli import listing
from exeat.cli.listing import Column
from exeat.cli.options import add_broker, office_from
from exeat.office.secrets import FIELDS
from exeat.office.terms import SecretsTrial
from exeat.terminal import note
from policies.errors import ExeatError

EXAMPLES = """\
  exeat secrets check
  exeat secrets check github --agent reviewer --format jsonl
"""
TABLE = (
    Column("SECRET", lambda row: row["secret"]),
    Column("AGENT", lambda row: row["agent"] or ""),
    Column("KIND", lambda row: row["kind"]),
    Column("SOURCE", lambda row: row["source"]),
    Column("STATUS", lambda row: row["status"], alarming=lambda row: row["status"] == "failed"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="SECRET", help="default: all")
    parser.add_argument("--agent", metavar="NAME", help="only the secrets that this agent holds")
    listing.add_format(parser)
    add_broker(parser)


def run(args: argparse.Namespace) -> int:
    with office_from(args, trusted=True) as office:  # the file says where secrets are sent
        report = office.try_secrets(SecretsTrial(names=tuple(args.names), agent=args.agent))
    rows, left_behind = report.rows, report.warnings
    if not listing.write(rows, args.format, FIELDS, TABLE) and args.format == "table":
        note("there is no secret to check")
    for row in rows if args.format == "table" else ():
        if row["reason"]:
            why = ExeatError(row["reason"], row["hint"] or "")
            note(f"{row['agent']}: {why}" if row["agent"] else str(why))
    for warning in left_behind:
        note(f"warning: {warning}")
    return int(bool(left_behind) or any(row["status"] == "failed" for row in rows))
