"""The ledger as people and agents are shown it, and top-ups."""

import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from broker.acts import checked_reason, record_act
from broker.config import AgentConfig, lineage
from broker.database import explained, transaction
from broker.home import private_folder
from broker.interface import Balance
from broker.leases import UNCAPPED, Cap, Payer, hour_of, periods, resets_at
from broker.ledger import Ledger
from broker.minting import LOCAL_ISSUER
from broker.reckoning import is_near
from broker.writers import is_alive
from policies.budgets import COMPUTE_METERS, METERS, Budget, as_counted, in_units
from policies.errors import ExeatError

type Budgets = dict[tuple[str, str, str], Budget | None]  # by issuer, project and path
type Reading = tuple[Balance, int]  # and how much is reserved


@dataclass(frozen=True, slots=True, kw_only=True)
class Account:
    agent: str
    project: str
    bytes_used: int  # by the agent and all below it, in this window
    bytes_limit: int | None  # with top-ups
    bytes_reserved: int  # in blocks that running processes hold
    bytes_left: int | None  # the limit less what is used; an ancestor may have less
    per: str
    window: str  # 2026-03-01T14, 2026-03-01, 2026-03 or total
    resets: str | None
    issuer: str
    bytes_sent_used: int
    bytes_sent_limit: int | None
    bytes_sent_reserved: int
    bytes_sent_left: int | None
    requests_used: int
    requests_limit: int | None
    requests_reserved: int
    requests_left: int | None
    cpu_seconds_used: float
    cpu_seconds_limit: float | None
    cpu_seconds_left: float | None
    memory_hours_used: float
    memory_hours_limit: float | None
    memory_hours_left: float | None
    cost_used: float
    cost_limit: float | None
    cost_left: float | None
    rate: str | None
    bandwidth: str | None
    warnings: tuple[str, ...]  # the meters that are near their limits, or at them

    def balance(self, meter: str) -> Balance:
        used, limit, left = (getattr(self, f"{meter}_{part}") for part in ("used", "limit", "left"))
        limit, left = (None if each is None else as_counted(meter, each) for each in (limit, left))
        used = as_counted(meter, used)
        return Balance(self.agent, meter, used, limit, left, self.per, self.resets)


def list_accounts(
    home: Path,
    project: str | None = None,
    agents: Mapping[str, AgentConfig] | None = None,
    now: float | None = None,
) -> list[Account]:
    """The accounts of `project`, or of all, each parent before its children.

    Limits are the last that the ledger saw. Give the project's `agents` to show today's, and to
    list those that have not run yet.
    """
    now = time.time() if now is None else now
    configured = configured_budgets(project, agents)
    with explained(f"read the ledger in {home}"):
        if not (home / "ledger.db").exists():
            return accounts_of(configured, lambda cap: (balance_of(cap, 0, cap.limit, now), 0), now)
        with closing(Ledger(home)) as ledger:
            ledger.db.execute("BEGIN")  # one snapshot
            seen = {
                key: each for key, each in seen_budgets(ledger).items() if project in (None, key[1])
            }
            return accounts_of(seen | configured, reader(ledger, now), now)


def configured_budgets(project: str | None, agents: Mapping[str, AgentConfig] | None) -> Budgets:
    if not (project and agents):
        return {}
    return {
        (LOCAL_ISSUER, project, "/".join(lineage(agents, name))): agent.budget
        for name, agent in agents.items()
    }


def seen_budgets(ledger: Ledger) -> Budgets:
    rows = ledger.db.execute("SELECT issuer, project, path, budget FROM accounts")
    return {
        (issuer, project, path): Budget.model_validate_json(budget) if budget else None
        for issuer, project, path, budget in rows
    }


def balances_of(ledger: Ledger, payer: Payer, now: float) -> list[Balance]:
    ledger.db.execute("BEGIN")
    with ledger.db:
        return [balance for balance, _ in map(reader(ledger, now), payer.caps)]


def top_up(
    home: Path, account: Account, amounts: Mapping[str, int], *, by: str, reason: str = ""
) -> None:
    """Raise caps of `account`, by meter, for the window in which it was listed."""
    members = checked_top_up(account, amounts, by, reason)
    with (
        explained(f"top up {account.agent} in {home}"),
        closing(Ledger(private_folder(home))) as ledger,
    ):
        record_act(home, "budget_grant", members)  # first: none unrecorded
        with transaction(ledger.db):
            for meter, amount in amounts.items():
                key = account.issuer, account.project, account.agent, meter
                ledger.top_up(key, account.window, amount)


def checked_top_up(
    account: Account, amounts: Mapping[str, int], by: str, reason: str
) -> dict[str, object]:
    """The members of its `budget_grant` record."""
    for meter, amount in amounts.items():
        if meter not in METERS:
            raise ExeatError(f"{meter[:40]!r} is not a meter", f"use one of {', '.join(METERS)}")
        if (limit := account.balance(meter).limit) is None:
            hint = "top up the account that a refusal names; `exeat budget` shows each one's caps"
            raise ExeatError(f"{account.agent} has no cap on {meter} to raise", hint)
        if not 0 < amount <= UNCAPPED - limit:
            size = "too large" if amount > 0 else "nothing"
            raise ExeatError(f"a top-up of {amount:,} to {meter} is {size}")
    record = {"issuer": account.issuer, "project": account.project, "agent": account.agent}
    details = {"window": account.window, "amounts": dict(amounts), "reason": checked_reason(reason)}
    return {**record, **details, "by": by}


def reader(ledger: Ledger, now: float) -> Callable[[Cap], Reading]:
    hour, alive = hour_of(now), cache(partial(is_alive, ledger.home))

    def read(cap: Cap) -> Reading:
        used, limit = ledger.usage(cap, hour)
        held = ledger.held(cap, hour)
        # A dead writer's blocks are as good as forfeited, though no sidecar has yet said so.
        lost = sum(amount for writer, amount in held.items() if not alive(writer))
        return balance_of(cap, used + lost, limit, now), sum(held.values()) - lost

    return read


def balance_of(cap: Cap, used: int, limit: int | None, now: float) -> Balance:
    left = None if limit is None else max(0, limit - used)
    resets = resets_at(cap.per, now)
    when = f"{resets:%Y-%m-%dT%H:%M:%SZ}" if resets else None
    return Balance(cap.path, cap.meter, used, limit, left, cap.per, when)


def accounts_of(budgets: Budgets, read: Callable[[Cap], Reading], now: float) -> list[Account]:
    accounts = []
    for key in sorted(budgets, key=lambda key: (*key[:2], key[2].split("/"))):
        (issuer, project, path), budget = key, budgets[key]
        columns: dict[str, Any] = {"warnings": ()}
        for meter in METERS:
            balance, reserved = read(Cap.of(*key, meter, budget))
            if meter not in COMPUTE_METERS:
                columns[f"{meter}_reserved"] = reserved
            for part in ("used", "limit", "left"):
                counted = getattr(balance, part)
                columns[f"{meter}_{part}"] = None if counted is None else in_units(meter, counted)
            if balance.limit is not None and is_near(balance.used, balance.limit):
                columns["warnings"] += (meter,)
        account = Account(
            agent=path,
            project=project,
            issuer=issuer,
            per=balance.per,
            window=periods(hour_of(now))[balance.per],
            resets=balance.resets,
            rate=budget.rate if budget else None,
            bandwidth=budget.bandwidth if budget else None,
            **columns,
        )
        accounts.append(account)
    return accounts
