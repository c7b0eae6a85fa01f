"""What each link of a chain is left, once its ancestors have had their say."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from broker.chains import Chain
from broker.interface import Balance
from broker.keyfiles import public_text
from broker.leases import Payer
from exeat.office.terms import Row
from exeat.office.view import View
from exeat.revoked import Revocations
from exeat.rights import effective_rights, written
from policies.budgets import METERS, format_pace


def rows_of(view: View, chains: Sequence[Chain], presented: int, now: float) -> list[Row]:
    """A row for each path, parents first. The first `presented` links came from a file."""
    if not chains:
        return []
    revocations, by_path = view.revocations(), {}
    balances = view.books.balances(list(map(Payer.of, chains)))
    for chain, its in zip(chains, balances, strict=True):
        for depth, path in enumerate(chain.paths, start=1):
            if path not in by_path:
                row = _standing(chain, depth, depth <= presented, revocations, now)
                by_path[path] = row | _rights(chain, depth) | _spending(chain, depth, its)
    return [by_path[path] for path in sorted(by_path, key=lambda path: path.split("/"))]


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
