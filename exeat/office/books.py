"""What an office reads and writes: one machine's files, or a broker's stores."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Protocol

from broker import accounts, approvals, revocations
from broker.accounts import Account
from broker.acts import record_act
from broker.approvals import Case
from broker.audit import journal_records
from broker.config import AgentConfig
from broker.database import explained
from broker.interface import Balance
from broker.leases import Payer
from broker.ledger import Ledger
from broker.revocations import Revocation
from broker.scope import Scope
from exeat.revoked import Revocations

type Agents = Mapping[str, AgentConfig] | None


class Books(Protocol):
    """It checks nobody's rights."""

    def accounts(self, scope: Scope, agents: Agents) -> list[Account]: ...

    def balances(self, payers: Sequence[Payer]) -> list[list[Balance]]: ...

    def top_up(self, account: Account, amounts: dict[str, int], by: str, reason: str) -> None: ...

    def cases(self) -> list[Case]: ...

    def approve(self, case_id: str, by: str, seconds: int) -> Case: ...

    def deny(self, case_id: str, by: str, reason: str) -> Case: ...

    def revocations(self) -> list[Revocation]: ...

    def revoke(self, issuer: str, project: str, path: str, by: str) -> bool: ...

    def revoke_link(self, issuer: str, project: str, path: str, link: str, by: str) -> bool: ...

    def unrevoke(self, project: str, path: str, by: str) -> bool: ...

    def record(self, act: str, members: Mapping[str, object]) -> None: ...

    def chains(self, project: str, wanted: Callable[[str, str], bool]) -> Iterator[dict[str, Any]]:
        """Records with a chain's `links`. It may skip an issuer and path that is not `wanted`."""


class HomeBooks:
    """Each file is opened only when it is needed, so a damaged ledger can't stop a revocation."""

    def __init__(self, home: Path) -> None:
        self._home = home

    def accounts(self, scope: Scope, agents: Agents) -> list[Account]:
        found = accounts.list_accounts(self._home, scope.project, agents)
        return [each for each in found if scope.covers(each.issuer, each.project, each.agent)]

    def balances(self, payers: Sequence[Payer]) -> list[list[Balance]]:
        with explained(f"read the ledger in {self._home}"), closing(Ledger(self._home)) as ledger:
            return [accounts.balances_of(ledger, payer, time.time()) for payer in payers]

    def top_up(self, account: Account, amounts: dict[str, int], by: str, reason: str) -> None:
        accounts.top_up(self._home, account, amounts, by=by, reason=reason)

    def cases(self) -> list[Case]:
        return approvals.list_cases(self._home)

    def approve(self, case_id: str, by: str, seconds: int) -> Case:
        return approvals.approve(self._home, case_id, by=by, seconds=seconds)

    def deny(self, case_id: str, by: str, reason: str) -> Case:
        return approvals.deny(self._home, case_id, by=by, reason=reason)

    def revocations(self) -> list[Revocation]:
        return Revocations.of_home(self._home).all

    def revoke(self, issuer: str, project: str, path: str, by: str) -> bool:
        return revocations.revoke(self._home, project, path, by=by, issuer=issuer)

    def revoke_link(self, issuer: str, project: str, path: str, link: str, by: str) -> bool:
        return revocations.revoke_link(self._home, project, link, by=by, issuer=issuer, agent=path)

    def unrevoke(self, project: str, path: str, by: str) -> bool:
        return revocations.unrevoke(self._home, project, path, by=by)

    def record(self, act: str, members: Mapping[str, object]) -> None:
        with explained(f"write the record in {self._home}"):
            record_act(self._home, act, members)

    def chains(self, project: str, wanted: Callable[[str, str], bool]) -> Iterator[dict[str, Any]]:
        records = journal_records(self._home, "context", "delegate")
        return (record for record in records if record.get("project") == project)
