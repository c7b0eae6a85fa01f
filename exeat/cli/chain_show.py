"""Draw the tree of agents, or one chain, with what each link is left once its ancestors have
had their say: rules, secrets, budget, lifetime and revocation. A chain file needs no key.
"""

import argparse
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from broker.accounts import balances_of
from broker.chains import Chain
from broker.database import explained
from broker.interface import Balance
from broker.keyfiles import public_text, read_unverified_links
from broker.leases import Payer
from broker.ledger import Ledger
from broker.minting import mint
from exeat.cli import listing
from exeat.cli.listing import Row
from exeat.cli.options import add_identity, identity_from
from exeat.config import Config, load
from exeat.home import state_home
from exeat.identity import admit
from exeat.revoked import Revocations
from exeat.rights import effective_rights, written
from exeat.terminal import note, paint, printable
from policies.budgets import METERS, format_amount, format_cap, format_pace, in_units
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


def run(args: argparse.Namespace) -> int:
    config, home, now = load(args.config), state_home(), time.time()
    if not (chains := _chains(args, config, home, now)):
        note(f"{config.path} defines no agents")
        return 0
    revocations, by_path = Revocations(home), {}
    with explained(f"read the ledger in {home}"), closing(Ledger(home)) as ledger:
        for chain in chains:
            balances = balances_of(ledger, Payer.of(chain), now)
            for depth, path in enumerate(chain.paths, start=1):
                if path not in by_path:
                    row = _rights(chain, depth) | _spending(chain, depth, balances)
                    lasting = bool(args.chain) and not (args.task and path == chain.path)
                    row |= _standing(chain, depth, lasting, revocations, now)
                    by_path[path] = {name: row[name] for name in FIELDS}
    rows = [by_path[path] for path in sorted(by_path, key=lambda path: path.split("/"))]
    if args.format != "table":
        for budget in (each for row in rows for each in row["budgets"]):
            budget |= {key: in_units(budget["meter"], budget[key]) for key in ("left", "limit")}
        listing.write(rows, args.format, FIELDS, ())
        return 0
    print(paint(printable(f"project {chains[0].project}, issuer {chains[0].issuer}"), "dim"))
    for line in _branches(rows, "", ""):
        print(line)
    return 0


def _chains(args: argparse.Namespace, config: Config, home: Path, now: float) -> list[Chain]:
    if args.agent or args.task or args.key:
        return [identity_from(args, config).hold(config, home, now).chain]
    if args.chain:
        return [admit(read_unverified_links(args.chain), config, home, now)]
    return [mint(home, config.project, config.agents, name, now=now) for name in config.agents]


def _rights(chain: Chain, depth: int) -> dict[str, Any]:
    grants = dict(zip(chain.paths, (link.grant for link in chain.links[:depth]), strict=False))
    allow = (
        written(rule) + (f" in part, as far as {within[-1]} allows" if within else "")
        for rule, within in effective_rights(chain, depth)
    )
    secrets = set.intersection(*(set(grant.secrets) for grant in grants.values()))
    return {
        "allow": list(dict.fromkeys(allow)),
        "deny": [written(rule) for grant in grants.values() for rule in grant.deny],
        "ask": [written(rule) for grant in grants.values() for rule in grant.ask],
        "secrets": sorted(secrets),
    }


def _spending(chain: Chain, depth: int, balances: Sequence[Balance]) -> dict[str, Any]:
    """For each meter, the account on the chain that has the least left, and the slowest pace."""
    paths, budgets, paces = chain.paths[:depth], [], []
    for meter in METERS:
        capped = [
            b for b in balances if b.meter == meter and b.agent in paths and b.left is not None
        ]
        if least := min(reversed(capped), key=lambda balance: balance.left or 0, default=None):
            about = ("agent", "meter", "left", "limit", "per")
            budgets.append({name: getattr(least, name) for name in about})
        own = (link.grant.budget.pace(meter) for link in chain.links[:depth] if link.grant.budget)
        if slowest := min(filter(None, own), key=lambda pace: pace.per_second, default=None):
            paces.append(format_pace(meter, slowest))
    return {"budgets": budgets, "paces": paces}


def _standing(
    chain: Chain, depth: int, lasting: bool, revocations: Revocations, now: float
) -> dict[str, Any]:
    """A link that is minted afresh on each run has no id, key or date worth showing."""
    link, expires_at = chain.links[depth - 1], min(each.expires_at for each in chain.links[:depth])
    expires = f"{datetime.fromtimestamp(expires_at, UTC):%Y-%m-%dT%H:%M:%SZ}"
    return {
        "agent": chain.paths[depth - 1],
        "issuer": chain.issuer,
        "project": chain.project,
        "link": link.id if lasting else None,
        "holder": public_text(link.holder) if lasting else None,
        "expires": expires if lasting else None,
        "ttl": expires_at - int(now),
        "revoked": revocations.cause(chain, depth),
    }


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
