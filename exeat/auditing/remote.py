"""A broker's log, asked in the words of `Log`. The broker adds the asker's teams to a scope."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from broker.audit import microseconds, rfc3339
from broker.scope import Scope
from broker.search.indexer import Progress
from broker.search.reconcile import Reckoning
from broker.search.terms import MAX_PAGE, Behind, Filter, Finding, Flaw, Page, Row, Table, Whole
from exeat.office.client import BrokerClient, segment
from exeat.service.errors import NotFound
from policies.errors import ExeatError

TIMEOUT = 150  # longer than the broker gives a question


class RemoteLog:
    def __init__(self, client: BrokerClient) -> None:
        self._client = client

    def refresh(self, progress: Progress | None = None) -> None:
        """Waits for as long as the broker says that it is catching up."""
        while True:
            try:
                self.end()
                return
            except ExeatError as error:
                if error.reason != Behind().reason:
                    raise
            if progress:
                progress(0, 0)
            time.sleep(1)

    def discard(self) -> None:
        self._client.call("DELETE", "/v1/audit/index", object, timeout=TIMEOUT)

    def rows(self, scope: Scope, where: Filter) -> Iterator[Row]:
        cursor = None
        while True:
            page = self.page(scope, where, limit=MAX_PAGE, cursor=cursor, newest_first=False)
            yield from page.rows
            if not (cursor := page.cursor):
                return

    def page(self, scope: Scope, where: Filter, **how: Any) -> Page:
        return self._get("requests", Page, scope, where, **how)

    def acts(self, scope: Scope, where: Filter, kinds: Sequence[str], **how: Any) -> Page:
        return self._get("acts", Page, scope, where, kind=kinds, **how)

    def end(self) -> str:
        return str(self._get("index", dict)["end"])

    def follow(self, scope: Scope, where: Filter, **how: Any) -> Page:
        return self._get("requests/new", Page, scope, where, **how)

    def follow_acts(self, scope: Scope, where: Filter, kinds: Sequence[str], **how: Any) -> Page:
        return self._get("acts/new", Page, scope, where, kind=kinds, **how)

    def totals(self, scope: Scope, where: Filter, by: Sequence[str], **how: Any) -> list[Row]:
        return self._get("totals", list[Row], scope, where, by=by, **how)

    def show(self, scope: Scope, decision_id: str) -> Whole | None:
        try:
            return self._get(f"decisions/{segment(decision_id)}", Whole)
        except NotFound:
            return None

    def findings(self, scope: Scope, since: float | None, until: float | None) -> list[Finding]:
        return self._get("findings", list[Finding], scope, Filter(since=since, until=until))

    def sql(
        self, scope: Scope, query: str, since: float | None, until: float | None, seconds: float
    ) -> Table:
        body = _asking(scope, Filter(since=since, until=until))
        body |= {"query": query, "seconds": seconds}
        return self._client.call(
            "POST", "/v1/audit/sql", Table, body=body, timeout=TIMEOUT + seconds
        )

    def reconcile(self, scope: Scope) -> list[Reckoning]:
        return self._get("reconciliation", list[Reckoning], scope, Filter())

    def flaws(self, scope: Scope) -> list[Flaw]:
        return [Flaw(**each) for each in self._get("index", dict)["flaws"]]

    def _get[T](
        self,
        what: str,
        reply: type[T],
        scope: Scope | None = None,
        where: Filter | None = None,
        **how: Any,
    ) -> T:
        query = (_asking(scope, where) if scope and where else {}) | how
        return self._client.call("GET", f"/v1/audit/{what}", reply, query=query, timeout=TIMEOUT)


def _asking(scope: Scope, where: Filter) -> dict[str, Any]:
    usual = asdict(Filter())
    given = {name: value for name, value in asdict(where).items() if value != usual[name]}
    times = {n: rfc3339(microseconds(given[n])) for n in ("since", "until") if n in given}
    return given | times | {"project": scope.project}
