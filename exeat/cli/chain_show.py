"""Draw the tree of agents, or one chain, with what each link is left once its ancestors have
had their say: rules, secrets, budget, lifetime and revocation. A chain file needs no key.
"""

import argparse
from collections.abc import Iterator, Sequence

from broker.keyfiles import read_unverified_links
from exeat.cli import listing
from exeat.cli.listing import Row
from exeat.cli.options import add_broker, add_identity, office_from
from exeat.office.terms import Acting
from exeat.terminal import note, paint, printable
from policies.budgets import format_amount, format_cap, in_units
from policies.units import format_duration

EXAMPLES = """\
  exeat chain show
  exeat chain show --agent reviewer --task PROJ-42
  exeat chain show --chain ci.chain --format jsonl
"""
FIELDS = (
    *("agent", "issuer", "project", "link", "holder", "expires", "ttl", "revoked"),
    *("allow", "deny", "ask", "secrets", "budgets", "paces"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_identity(parser)
    listing.add_format(parser)
    add_broker(parser)


def run(args: argparse.Namespace) -> int:
    with office_from(args) as office:
        if args.agent or args.task or args.key:
            acting, _ = office.acting(args.agent, args.task, args.chain, args.key)
        else:
            acting = Acting(links=tuple(read_unverified_links(args.chain)) if args.chain else ())
        rows = office.chains(acting)
    if not rows:
        note("the configuration defines no agents that you may see")
    elif args.format != "table":
        for budget in (each for row in rows for each in row["budgets"]):
            budget |= {key: in_units(budget["meter"], budget[key]) for key in ("left", "limit")}
        listing.write(rows, args.format, FIELDS, ())
    else:
        print(paint(printable(f"project {rows[0]['project']}, issuer {rows[0]['issuer']}"), "dim"))
        for line in _branches(rows, "", ""):
            print(line)
    return 0


def _branches(rows: Sequence[Row], parent: str, indent: str) -> Iterator[str]:
    children = [row for row in rows if row["agent"].rpartition("/")[0] == parent]
    for row in children:
        path, last = row["agent"], row is children[-1]
        inner = indent + ("    " if last else "│   ")
        below = [each for each in rows if each["agent"].startswith(f"{path}/")]
        state = paint(f"  cut off: {row['revoked']} is revoked", "red") if row["revoked"] else ""
        name = paint(path.rpartition("/")[2], "bold")
        yield f"{indent}{'└── ' if last else '├── '}{name}{state}"
        for label, text in _details(row):
            yield f"{inner}{'│' if below else ' '} {paint(f'{label:<8}', 'dim')}{printable(text)}"
        yield from _branches(below, path, inner)


def _details(row: Row) -> Iterator[tuple[str, str]]:
    yield from (("allow", rule) for rule in row["allow"] or ["nothing"])
    yield from ((kind, rule) for kind in ("deny", "ask") for rule in row[kind])
    yield "secrets", ", ".join(row["secrets"]) or "none"
    for budget in row["budgets"]:
        left = format_amount(budget["meter"], budget["left"])
        cap = format_cap(budget["meter"], budget["limit"], budget["per"])
        whose = "" if budget["agent"] == row["agent"] else f"{budget['agent']}'s "
        yield "budget", f"{left} left of {whose}{cap}"
    if not row["budgets"]:
        yield "budget", "no cap"
    yield from (("pace", pace) for pace in row["paces"])
    if row["link"]:
        yield "expires", f"{row['expires']}, in {format_duration(row['ttl'])}"
        yield "link", f"{row['link'][:12]}, held by {row['holder']}"
    else:
        yield "ttl", format_duration(row["ttl"])
