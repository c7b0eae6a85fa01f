"""List the recorded requests, one row each, oldest first.

It is about the configuration's project where there is a configuration, and all projects otherwise.
`exeat audit verify` proves that the log is whole.
"""

import argparse
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from exeat.api import AUDIT_FIELDS, audit_rows
from exeat.cli import listing
from exeat.cli.listing import Column, Row
from exeat.cli.options import add_scope, scope
from exeat.home import state_home
from exeat.terminal import counted, note
from policies.hosts import Endpoint

EXAMPLES = """\
  exeat audit
  exeat audit --shadow
  exeat audit --format jsonl | jq 'select(.decision == "deny")'
  exeat audit --all-projects --format csv > requests.csv
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_scope(parser)
    parser.add_argument(
        "--shadow",
        action="store_true",
        help="only the requests that were allowed, and that the shadow policy would have refused",
    )
    listing.add_format(parser)


def run(args: argparse.Namespace) -> int:
    project, _ = scope(args)
    table = TABLE if project else (TABLE[0], listing.PROJECT, *TABLE[1:])
    if args.shadow:
        _list_shadowed(audit_rows(project), args.format, table)
        return 0
    listed = listing.write(audit_rows(project), args.format, AUDIT_FIELDS, table)
    if not listed and args.format == "table":
        if project:
            note(f"no requests are recorded for {project}; --all-projects shows other projects")
        else:
            note(f"no requests are recorded in {state_home()}; `exeat run` records each one")
    return 0


def _list_shadowed(rows: Iterable[Row], form: str, table: Sequence[Column]) -> None:
    verdicts: Counter[str] = Counter()

    def refused() -> Iterator[Row]:
        for row in rows:
            if row["decision"] == "allow" and (remark := (row["detail"] or {}).get("shadow")):
                verdicts[remark["decision"]] += 1
                if remark["decision"] in ("deny", "error"):  # enforced, an error is a 503
                    yield row

    listed = listing.write(refused(), form, AUDIT_FIELDS, (*table[:-1], SHADOW, table[-1]))
    if not verdicts:
        note("no allowed request was put to a shadow policy; policy.shadow names one")
        return
    note(
        f"of {counted(verdicts.total(), 'allowed request')}, the shadow would have refused "
        f"{listed:,} and held {verdicts['ask']:,}; it gave no answer for {verdicts['unknown']:,}"
    )


def _result(row: Row) -> str:
    words = [row["status"], row["code"]]
    if row["outcome"] in ("open", "unknown"):
        words.append(row["outcome"])
    if row["count"] > 1:
        words.append(f"x{row['count']:,}")
    if row["approver"]:
        answer = "denied" if row["code"] == "approval_denied" else "approved"
        words.append(f"({answer} by {row['approver']})")
    return " ".join(str(word) for word in words if word)


def _request(row: Row) -> str:
    usual = {"https": 443, "http": 80}.get(row["protocol"], 0)
    authority = Endpoint(row["host"], row["port"] or usual).authority(usual)
    scheme = "http://" if row["protocol"] == "http" and row["host"] else ""
    return f"{row['method']} {scheme}{authority}{row['path']}".strip()


SHADOW = Column("SHADOW", lambda row: "; ".join(row["detail"]["shadow"]["reasons"]))
TABLE = (
    Column("TIME (UTC)", lambda row: row["time"][:19].replace("T", " ")),
    Column("AGENT", lambda row: row["agent"]),
    Column("DECISION", lambda row: row["decision"], alarming=lambda row: row["decision"] == "deny"),
    Column("RESULT", _result, alarming=lambda row: bool(row["code"])),
    listing.size_column("SENT", "bytes_sent"),
    listing.size_column("RECEIVED", "bytes_received"),
    Column("SECRETS", lambda row: ",".join(row["secrets"])),
    Column("REQUEST", _request),  # last, since the agent chose it and it may imitate a column
)
