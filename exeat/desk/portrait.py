"""What an agent is told of itself. Nothing here names a secret's source or the host's files."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from broker.chains import Chain
from broker.interface import Balance
from exeat.desk.family import Family, Member
from exeat.desk.variables import secrets_of
from exeat.rights import effective_rights
from policies.budgets import METERS, PACED_BY, format_pace, in_units
from policies.grants import Rule

ATTRIBUTED = (
    "Attributed, not confined: this sub-agent shares its parent's sandbox, so it could drop its "
    "proxy credential and act as the parent. To confine one, start it with `exeat run`."
)
_RULES = (
    "A request needs an allow rule and no deny rule; an ask rule holds it for a person. An omitted "
    "list matches anything. In a path, * is one segment and ** any number. A rule with `within` "
    "holds only as far as those ancestors allow. The operator's policy may refuse more."
)
_IN_THIS_SANDBOX = {
    "how": "POST JSON to http://exeat.internal/delegates, and add the reply's `environment` to the "
    "sub-agent's. With ?format=sh the reply is for a shell to source.",
    "keys": {
        "name": "new, of letters, digits, dots, hyphens and underscores",
        "allow": 'rules like your own and no wider, or "inherit" for all of yours',
        "deny": "rules; yours apply without being repeated, as do those of `ask`",
        "secrets": "names; none unless listed",
        "budget": 'like {"bytes": "10MB", "requests": 500}; what it spends, you spend too',
        "ttl": 'like "30m"; by default it lasts as long as you do',
    },
    "example": "curl -fsS 'http://exeat.internal/delegates?format=sh' -o /tmp/helper.sh "
    """-d '{"name": "helper", "allow": "inherit"}' && (. /tmp/helper.sh && COMMAND)""",
    "end": "DELETE http://exeat.internal/delegates/NAME",
    "note": ATTRIBUTED,
}
_IN_A_SIBLING = {
    "how": "exeat run --agent NAME [--allow RULE]... [--secret NAME]... [--budget SIZE] "
    "[--grant FILE] [--read-only] -- COMMAND",
    "example": "exeat run --agent helper --allow inherit --read-only -- COMMAND",
    "note": "Confined: it has a sandbox of its own, and shares only the working folder and mounts.",
}


async def portrait(member: Member, family: Family) -> dict[str, Any]:
    caller, limits = member.caller, family.config.limits
    balances = await family.broker.remaining(caller.chain)
    chain = caller.chain
    grants = [link.grant for link in chain.links]
    delegation = {
        "generations_left": max(0, limits.delegation_depth - member.depth),
        "places_left": max(0, limits.delegates - len(list(family.root.descendants()))),
        "in_this_sandbox": _IN_THIS_SANDBOX,
    }
    if family.offers_siblings:
        delegation["in_a_sibling_sandbox"] = _IN_A_SIBLING
    return {
        "version": 1,
        **summary(member),
        "task": chain.task,
        "about_rules": _RULES,
        "allow": [
            _rule(rule) | ({"within": within} if within else {})
            for rule, within in effective_rights(chain, len(chain.links))
        ],
        "deny": [_rule(rule) for grant in grants for rule in grant.deny],
        "ask": [_rule(rule) for grant in grants for rule in grant.ask],
        "secrets": [
            {"name": name, **secret.model_dump(include={"env", "hosts", "headers", "query"})}
            for name, secret in secrets_of(caller, family.config).items()
        ],
        "budget": _budget(chain, balances),
        "refusals": [
            {key: getattr(refusal, key) for key in ("code", "reason", "hint", "decision_id")}
            for refusal in reversed(caller.recent)
        ],
        "delegates": [summary(child) for child in member.children],
        "delegation": delegation,
    }


def summary(member: Member) -> dict[str, Any]:
    chain = member.caller.chain
    return {
        "agent": chain.path,
        "name": chain.name,
        "expires_at": f"{datetime.fromtimestamp(chain.expires_at, UTC):%Y-%m-%dT%H:%M:%SZ}",
        # Under `exeat serve` the sandbox is somebody else's work.
        "confined": member.confined and member.caller.runtime != "none",
    }


def _budget(chain: Chain, balances: Sequence[Balance]) -> dict[str, Any]:
    """For each meter, the agent's own use and the cap that it will meet first."""
    budget: dict[str, Any] = {}
    for meter in METERS:
        accounts = [balance for balance in balances if balance.meter == meter]
        budget[meter] = {"used": in_units(meter, accounts[-1].used), "left": None}
        if capped := [account for account in accounts if account.left is not None]:
            least = min(reversed(capped), key=lambda account: account.left or 0)
            left, limit = (in_units(meter, each or 0) for each in (least.left, least.limit))
            budget[meter] |= {"left": left, "limit": limit, "per": least.per}
            budget[meter] |= {"resets": least.resets, "limited_by": least.agent}
        paces = [link.grant.budget.pace(meter) for link in chain.links if link.grant.budget]
        if slowest := min(filter(None, paces), key=lambda pace: pace.per_second, default=None):
            budget[PACED_BY[meter]] = format_pace(meter, slowest)
    return budget


def _rule(rule: Rule) -> dict[str, Any]:
    return rule.model_dump(mode="json", exclude_defaults=True)
