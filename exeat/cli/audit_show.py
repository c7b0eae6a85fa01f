"""Show one decision whole: the request, each link's rule, the secrets and how it ended.

The id is in each row of `exeat audit`, and in the refusal that an agent gets. The decision is read
again from the journal, and the command exits 1 if the index says otherwise.
"""

import argparse
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from broker.scope import Scope
from broker.search.terms import Row, Whole
from exeat.auditing import tables
from exeat.auditing.asking import asked
from exeat.auditing.tables import plain
from exeat.cli import listing, options
from exeat.terminal import note, paint, printable
from policies.errors import ExeatError
from policies.units import format_size

EXAMPLES = """\
  exeat audit show 3f9c2a7e41d08b65-17
  exeat audit show 3f9c2a7e41d08b65-17 --format jsonl
"""

type _Lines = Iterator[tuple[str, object]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="a decision_id")
    options.add_broker(parser)
    parser.add_argument(
        "--format", choices=("table", "jsonl"), default="table", help="jsonl has every field"
    )
    parser.set_defaults(project=None, all_projects=False)


def run(args: argparse.Namespace) -> int:
    with asked(args) as source:
        if not (whole := source.log.show(Scope(), args.id.strip())):
            hint = "`exeat audit` lists the ids; a pruned decision is in no index"
            raise ExeatError(f"no decision {args.id!r} is in the log that you may read", hint)
        if args.format == "jsonl":
            more = asdict(whole)
            listing.write([more.pop("row") | more], "jsonl", (), ())
        else:
            _print(whole)
    if not whole.in_journal:
        note("the journal does not say what the index does; run exeat audit verify, then reindex")
    return 0 if whole.in_journal else 1


def _print(whole: Whole) -> None:
    row = whole.row
    verdict = paint(row["decision"], "green" if row["decision"] == "allow" else "red")
    print(verdict, printable(tables.request(row) or f"{row['count']:,} refusals, only counted"))
    for section in (_ending(row), _asked(row["detail"]), _who(row), _chain(whole), _stored(whole)):
        if lines := [(label, value) for label, value in section if value]:
            print()
        for label, value in lines:
            print(f"  {paint(f'{printable(label):<15}', 'dim')} {printable(plain(value))}")


def _ending(row: Row) -> _Lines:
    yield "time", f"{row['time'][:23].replace('T', ' ')} UTC"
    yield "result", tables.result(row)
    yield "reason", row["detail"].get("reason")
    yield "query names", ", ".join(row["query"])
    if row["bytes_sent"] or row["bytes_received"]:
        sent, received = format_size(row["bytes_sent"]), format_size(row["bytes_received"])
        yield "bytes", f"{sent} sent, {received} received"
    yield "address", row["address"]
    yield "took", row["duration_ms"] and f"{row['duration_ms']:,.1f} ms"
    for secret in row["secret_versions"]:
        version = f", version {secret['version']}" if secret["version"] else ""
        yield "secret", f"{secret['name']} from {secret['source']}{version}"
    yield "scrubbed", row["scrubbed"] and "the reply held a secret"
    yield "approver", row["approver"] and f"{row['approver']} (request {row['approval_id']})"


def _asked(detail: Row) -> _Lines:
    """A member that is not in its usual form is shown as JSON."""
    for name, value in detail.items():
        try:
            yield from list(_member(name, value))
        except (LookupError, TypeError):
            yield name, value


def _member(name: str, value: Any) -> _Lines:
    if name == "git":
        yield "git", f"{value['service']} {value['repo']}"
        for ref in value["refs"] or ():
            yield "git ref", f"{ref['action']} {ref['ref']}"
    elif name == "calls":
        for call in value:
            if call["action"] == "tools/call":
                yield "MCP tool", call["name"]
            else:
                kind = "GraphQL" if call["kind"] == "graphql" else "JSON-RPC"
                yield kind, f"{call['action']} {call['name']}".strip()
    elif name not in ("rules", "reason", "approval"):
        yield name, value


def _who(row: Row) -> _Lines:
    yield "agent", f"{row['agent']} ({row['trust']}), of the project {row['project']}"
    yield "task", row["task"]
    yield "launched by", row["launched_by"]
    place = (row[name] for name in ("runtime", "isolation", "profile") if row[name])
    yield "sandbox", ", ".join(filter(None, (row["sandbox"], *place)))
    yield "policy revision", row["policy_revision"]


def _chain(whole: Whole) -> _Lines:
    yield "issuer", whole.row["issuer"]
    judged = bool(whole.row["detail"].get("rules"))
    for number, link in enumerate(whole.links, start=1):
        expiry = link.expires_at[:19].replace("T", " ")
        yield f"link {number}", f"{link.agent}, {link.id[:16]}, until {expiry} UTC"
        if link.place:
            yield f"  {link.place}", link.rule or "not in this link"
        elif judged:
            yield "  rule", "none matched"


def _stored(whole: Whole) -> _Lines:
    yield "record", f"{whole.row['decision_id']}, at byte {whole.offset:,} of {whole.segment}"
    yield "shipped by", whole.sidecar
