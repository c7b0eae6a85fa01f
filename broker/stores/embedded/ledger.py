"""The ledger's file, opened to remote writers and to many threads."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from broker import accounts
from broker.accounts import Account
from broker.approvals import RecordAct
from broker.config import AgentConfig
from broker.database import explained
from broker.interface import Balance
from broker.leases import Lease, Payer, Renewal
from broker.ledger import Ledger, must_last
from broker.scope import Scope
from broker.stores.errors import BadClaim, Lapsed
from broker.stores.interface import EVERYTHING, Books, Renewed, Total
from broker.stores.presence import SqlWriters
from broker.stores.sql import SqliteFile
from broker.stores.vetting import (
    KEEP_CLOSED,
    Openings,
    Tenure,
    check_batch,
    check_form,
    renew_vetted,
)
from broker.writers import Writer, mark_remote, unmark_remote
from policies.errors import Refusal


class EmbeddedLedger:
    def __init__(self, home: Path, record: RecordAct, clock: Callable[[], float]) -> None:
        self._home = home
        self._record = record
        self._clock = clock
        self._ledger = Ledger(home, clock)
        self._file = SqliteFile(self._ledger.db, "ledger")
        self._recorder = Writer(home)  # if this process dies, its forfeits pass to another
        self._openings = Openings()
        self.writers = SqlWriters(self._file, clock, partial(mark_remote, home))

    def close(self) -> None:
        self._file.close()
        self._recorder.close()

    def check(self) -> None:
        self._file.run("SELECT 1 FROM pulse")

    def renew(self, writer: str, renewals: Sequence[Renewal]) -> list[Renewed]:
        check_batch(renewals)
        try:
            with self._file.atomically(durable=any(map(must_last, renewals))):
                presence, now = self.writers.get(writer), self._clock()
                if not presence or presence.state != "alive":
                    raise Lapsed
                return [self._renew(writer, renewal, now) for renewal in renewals]
        except Refusal as refusal:
            return [Renewed({}, refusal=refusal) for _ in renewals]

    def balances(self, payer: Payer) -> list[Balance]:
        with self._file.held():
            return accounts.balances_of(self._ledger, payer, self._clock())

    def accounts(
        self, scope: Scope = EVERYTHING, agents: Mapping[str, AgentConfig] | None = None
    ) -> list[Account]:
        now, configured = self._clock(), accounts.configured_budgets(scope.project, agents)
        with self._file.snapshot():
            budgets = accounts.seen_budgets(self._ledger) | configured
            budgets = {key: each for key, each in budgets.items() if scope.covers(*key)}
            return accounts.accounts_of(budgets, accounts.reader(self._ledger, now), now)

    def top_up(
        self, account: Account, amounts: Mapping[str, int], *, by: str, reason: str = ""
    ) -> None:
        members = accounts.checked_top_up(account, amounts, by, reason)
        with explained(f"record a top-up of {account.agent}"):  # first: none unrecorded
            self._record("budget_grant", members)
        with self._file.atomically():
            for meter, amount in amounts.items():
                key = account.issuer, account.project, account.agent, meter
                self._ledger.top_up(key, account.window, amount)

    def forfeit(self) -> list[Lease]:
        with self._file.held():
            for writer in (ended := self.writers.unsettled()):
                unmark_remote(self._home, writer)
                self._file.run("DELETE FROM tenures WHERE writer = ?", writer)
            self.writers.settled(ended)
            return self._ledger.forfeit(self._recorder.id)

    def recorded(self, forfeits: Sequence[Lease]) -> None:
        with self._file.held():
            self._ledger.recorded(list(forfeits))

    def books(self, scope: Scope = EVERYTHING, *, windows: bool = False) -> Books:
        query = "SELECT issuer, project, path, meter, used, period FROM usage WHERE used"
        with self._file.snapshot():
            rows = self._file.run(f"{query} AND (? OR period = 'total')", windows)
            totals = [Total(*row) for row in rows]
            return Books(totals, self._ledger.leases("1"), self._ledger.forfeits("1")).within(scope)

    def prune(self) -> None:
        before = self._clock() - KEEP_CLOSED
        self._file.run("DELETE FROM tenures WHERE closed AND closed < ?", before)

    def _renew(self, writer: str, renewal: Renewal, now: float) -> Renewed:
        query = "SELECT writer, issuer, project, path, serial, closed FROM tenures WHERE lease = ?"
        try:
            check_form(renewal, now)
            known = next((Tenure(*row) for row in self._file.run(query, renewal.lease)), None)
            if not known and self._ledger.leases("id = ?", renewal.lease):
                raise BadClaim("the lease is another's")  # a local writer's
            if not known:
                query = "SELECT count(DISTINCT id) FROM leases WHERE writer = ?"
                self._openings.check(writer, self._file.run(query, writer)[0][0], now)
            renewed, tenure = renew_vetted(self._ledger, writer, renewal, known, now)
        except BadClaim as refusal:
            return Renewed({}, refusal=refusal)
        self._file.run("REPLACE INTO tenures VALUES (?,?,?,?,?,?,?)", renewal.lease, *tenure)
        return renewed
