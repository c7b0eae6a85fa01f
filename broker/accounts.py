"""The ledger as `exeat budget` shows it."""

import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from broker.config import AgentConfig, lineage
from broker.database import explained
from broker.ledger import METER, Cap, Ledger, hour_of, periods, resets_at
from broker.minting import LOCAL_ISSUER
from broker.writers import is_alive

type _Caps = dict[tuple[str, str], dict[str, Cap]]  # by issuer and project, then by path


@dataclass(frozen=True, slots=True)
class Account:
    agent: str
    project: str
    bytes_used: int  # by the agent and all below it, in this window
    bytes_limit: int | None
    bytes_reserved: int  # in blocks that running processes hold
    bytes_left: int | None  # the limit less what is used; an ancestor may have less
    per: str
    window: str  # 2026-03-01T14, 2026-03-01, 2026-03 or total
    resets: str | None
    issuer: str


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
    configured = _configured(agents) if project and agents else {}
    with explained(f"read the ledger in {home}"):
        if not (home / "ledger.db").exists():
            unused = sorted(configured.values(), key=_tree_order)
            return [_account(LOCAL_ISSUER, project or "", cap, 0, 0, now) for cap in unused]
        with closing(Ledger(home)) as ledger:
            ledger.db.execute("BEGIN")  # one snapshot
            caps: _Caps = {}
            for issuer, owner, *cap in ledger.db.execute(
                "SELECT issuer, project, path, cap, per FROM accounts WHERE meter = ?", (METER,)
            ):
                if project in (None, owner):
                    caps.setdefault((issuer, owner), {})[cap[0]] = Cap(*cap)
            if project:
                caps.setdefault((LOCAL_ISSUER, project), {}).update(configured)
            return _balances(home, ledger, caps, now)


def _configured(agents: Mapping[str, AgentConfig]) -> dict[str, Cap]:
    caps = (Cap.of("/".join(lineage(agents, name)), agents[name].budget) for name in agents)
    return {cap.path: cap for cap in caps}


def _balances(home: Path, ledger: Ledger, caps: _Caps, now: float) -> list[Account]:
    hour, accounts = hour_of(now), []
    for (issuer, project), by_path in sorted(caps.items()):
        blocks = ledger.open_blocks(issuer, project)
        # A dead writer's blocks are as good as forfeited, though no sidecar has yet said so.
        lost = [lease for lease in blocks if not is_alive(home, lease.writer)]
        for cap in sorted(by_path.values(), key=_tree_order):
            forfeited = sum(lease.held_from(cap, hour) for lease in lost)
            reserved = sum(lease.held_from(cap, hour) for lease in blocks) - forfeited
            used = ledger.used(issuer, project, cap, hour) + forfeited
            accounts.append(_account(issuer, project, cap, used, reserved, now))
    return accounts


def _account(issuer: str, project: str, cap: Cap, used: int, reserved: int, now: float) -> Account:
    resets = resets_at(cap.per, now)
    return Account(
        agent=cap.path,
        project=project,
        bytes_used=used,
        bytes_limit=cap.limit,
        bytes_reserved=reserved,
        bytes_left=None if cap.limit is None else max(0, cap.limit - used),
        per=cap.per,
        window=periods(hour_of(now))[cap.per],
        resets=f"{resets:%Y-%m-%dT%H:%M:%SZ}" if resets else None,
        issuer=issuer,
    )


def _tree_order(cap: Cap) -> list[str]:
    return cap.path.split("/")
