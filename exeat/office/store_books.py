"""An office's books, in a broker's stores."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from broker.accounts import Account
from broker.approvals import Case
from broker.interface import Balance
from broker.leases import Payer
from broker.revocations import Revocation
from broker.scope import Scope
from broker.search.log import Log
from broker.search.schema import Session
from broker.search.terms import Behind
from broker.stores.opening import Stores
from exeat.office.books import Agents

MAX_CHAINS = 2000  # of the latest delegated and the latest used, searched for a link's id

_DELEGATED = (
    "SELECT issuer, agent, detail FROM search_acts"
    " WHERE act = 'delegate' AND project = ? ORDER BY seq DESC"
)
_USED = "SELECT issuer, agent, segment, at FROM search_contexts WHERE project = ? ORDER BY seq DESC"


class StoreBooks:
    def __init__(self, stores: Stores, log: Callable[[], Log]) -> None:
        self._stores, self._log = stores, log

    def accounts(self, scope: Scope, agents: Agents) -> list[Account]:
        return self._stores.ledger.accounts(scope, agents)

    def balances(self, payers: Sequence[Payer]) -> list[list[Balance]]:
        return list(map(self._stores.ledger.balances, payers))

    def top_up(self, account: Account, amounts: dict[str, int], by: str, reason: str) -> None:
        self._stores.ledger.top_up(account, amounts, by=by, reason=reason)

    def cases(self) -> list[Case]:
        return self._stores.approvals.cases()

    def approve(self, case_id: str, by: str, seconds: int) -> Case:
        return self._stores.approvals.approve(case_id, by=by, seconds=seconds)

    def deny(self, case_id: str, by: str, reason: str) -> Case:
        return self._stores.approvals.deny(case_id, by=by, reason=reason)

    def revocations(self) -> list[Revocation]:
        return self._stores.revocations.current()[1]

    def revoke(self, issuer: str, project: str, path: str, by: str) -> bool:
        return self._stores.revocations.revoke(project, path, by=by, issuer=issuer)

    def revoke_link(self, issuer: str, project: str, path: str, link: str, by: str) -> bool:
        return self._stores.revocations.revoke_link(project, link, by=by, issuer=issuer, agent=path)

    def unrevoke(self, project: str, path: str, by: str) -> bool:
        return self._stores.revocations.unrevoke(project, path, by=by)

    def record(self, act: str, members: Mapping[str, object]) -> None:
        self._stores.archive.record(act, members)

    def chains(self, project: str, wanted: Callable[[str, str], bool]) -> Iterator[dict[str, Any]]:
        """Through the index: a fleet's log is too long to read whole."""
        log, archive = self._log(), self._stores.archive

        def latest(db: Session) -> tuple[list[Any], list[Any]]:
            acts = db.run(f"{_DELEGATED} LIMIT {MAX_CHAINS}", [project])
            used = db.run(f"{_USED} LIMIT {50 * MAX_CHAINS}", [project])
            return acts, list(islice((row for row in used if wanted(*row[:2])), MAX_CHAINS))

        with suppress(Behind):
            log.refresh(patience=2)
        acts, used = log.read(latest)
        for issuer, agent, detail in acts:
            yield json.loads(detail) | {"issuer": issuer, "agent": agent}
        for _, _, number, offset in used:
            if entry := archive.segment(number):
                yield from map(json.loads, islice(archive.lines(entry, offset), 1))
