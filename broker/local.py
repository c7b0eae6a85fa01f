"""The broker of one machine: SQLite and files in a folder that several processes share."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Self

from broker.accounts import balances_of
from broker.allowances import Allowances
from broker.approvals_config import ApprovalsConfig
from broker.chains import Chain
from broker.chores import Chores
from broker.database import STORE_ERRORS, NewerFormat, explained, store_refusal
from broker.interface import Allowance, Approval, Balance, Context, Petition, Recorder, Tab
from broker.journal import SEGMENT_SIZE, Journal
from broker.leases import Granted, Payer, Renewal
from broker.ledger import Alert, Ledger
from broker.recorder import Recorders
from broker.records import encode
from broker.revocations import open_revocations, read_revocations
from broker.segments import Segment, Segments
from broker.tabs import LeaseTab
from broker.waiting import LocalCases, WaitingRoom
from broker.writers import Writer
from policies.budgets import format_amount, format_cap
from policies.errors import Code, ExeatError, Refusal
from tokenizer.store import SecretStore

TICK = 0.25  # seconds between checkpoints, reports of usage and looks for revocations and answers
MAX_REVOCATION_AGE = 5.0  # with a list older than this, nothing is allowed

log = logging.getLogger(__name__)


class LocalBroker:
    """Use it as `async with`. Leaving settles every block, signs the journal and closes `secrets`.

    Each store has a thread of its own, so that one that hangs does not hold up the others.
    """

    def __init__(
        self,
        home: Path,
        secrets: SecretStore,
        *,
        approvals: ApprovalsConfig | None = None,
        clock: Callable[[], float] = time.time,
        segment_size: int = SEGMENT_SIZE,
    ) -> None:
        self.secrets = secrets
        self._home = home.absolute()
        self._clock = clock
        self._segment_size = segment_size
        self._allowances = Allowances(clock)
        self._approvals = approvals or ApprovalsConfig()
        self._callbacks: list[Callable[[], None]] = []
        self._trusted_until = 0.0
        self._failing: set[str] = set()  # the ledger's methods whose last call failed
        self._forfeits_written: set[tuple[str, str]] = set()
        self._chores = Chores()
        self._ledger_thread = ThreadPoolExecutor(1, "ledger")
        self._journal_thread = ThreadPoolExecutor(1, "journal")
        self._revocation_thread = ThreadPoolExecutor(1, "revocations")

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        first = await self._loop.run_in_executor(self._journal_thread, self._open)
        self._journal = Journal(
            self._segments, first, self._journal_thread, self._clock, self._segment_size
        )
        self._recorders = Recorders(self._journal, self._writer.id, self._clock)
        cases = LocalCases(self._home, self._writer.id)
        self._room = WaitingRoom(cases, self._approvals, self.secrets, self.revoked, self._clock)
        await self._tidy()
        self._chores.every(TICK, self._journal.checkpoint, self._report)
        self._chores.every(TICK, self._watch_revocations, self._room.look)
        self._chores.every(4 * TICK, self._tidy, self._room.tidy)
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.shield(self._close())

    def reconfigure(self, approvals: ApprovalsConfig) -> None:
        """Requests that are already held keep their deadlines."""
        self._room.config = approvals

    def allowance(self, chain: Chain) -> Allowance:
        payer = Payer.of(chain)
        return self._allowances.get(payer) or self._allowances.add(payer, payer, self._renew)

    async def release(self, chain: Chain) -> None:
        if allowance := self._allowances.get(Payer.of(chain)):
            with suppress(Refusal):  # it stays due
                await allowance.rest()

    def tab(self, chain: Chain) -> Tab:
        return LeaseTab(Payer.of(chain), self._renew, self._journal.append, self._clock)

    async def remaining(self, chain: Chain) -> list[Balance]:
        payer = Payer.of(chain)
        for allowance in list(self._allowances.leasing):  # so that the last request shows
            if allowance.payer[:2] == payer[:2]:
                await allowance.report()
        try:
            return await self._in_ledger(balances_of, self._ledger, payer, self._clock())
        finally:
            self._failing.discard(balances_of.__name__)  # nobody may ask again, to clear it

    def recorder(self, context: Context) -> Recorder:
        return self._recorders.recorder(context)

    def record(self, act: str, members: Mapping[str, object]) -> None:
        first = {"type": act, "time": self._clock()}
        self._journal.append(encode({**first, **members, **first}))

    def flushed(self, at_once: bool = False) -> asyncio.Future[None]:
        return self._journal.flushed(at_once)

    async def approval(self, petition: Petition) -> Approval:
        return await self._room.approval(petition)

    def revoked(self, chain: Chain) -> bool:
        if time.monotonic() > self._trusted_until:
            reason = "the list of revoked agents cannot be read"
            raise Refusal(Code.LEDGER_FAILED, reason, "try again shortly")
        return self._revoked.covers(chain)

    def on_revocation(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)

    def healthy(self) -> bool:
        fresh = time.monotonic() <= self._trusted_until
        return fresh and not self._failing and self._journal.healthy

    def _open(self) -> Segment:
        with explained(f"use the state in {self._home}"), ExitStack() as stack:
            self._writer = stack.enter_context(closing(Writer(self._home)))
            self._ledger = Ledger(self._home, self._clock, self._alerted)
            stack.callback(self._ledger.close)
            self._segments = Segments(self._home, self._writer.id, self._clock)
            stack.enter_context(closing(self._segments))
            open_revocations(self._home).close()
            first = self._segments.start()
            self._revoked = read_revocations(self._home)
            self._trusted_until = time.monotonic() + MAX_REVOCATION_AGE
            self._stores = stack.pop_all()
        return first

    async def _close(self) -> None:
        await self._chores.stop()
        await self._room.close()
        await self._allowances.close()
        self._recorders.write_counts()
        await self._journal.close()
        await self._loop.run_in_executor(self._ledger_thread, self._stores.close)
        self._trusted_until = 0.0
        self.secrets.close()
        for thread in (self._ledger_thread, self._journal_thread, self._revocation_thread):
            thread.shutdown(wait=False)

    async def _in_ledger[*Args, T](self, work: Callable[[*Args], T], *args: *Args) -> T:
        try:
            result = await self._loop.run_in_executor(self._ledger_thread, work, *args)
        except (*STORE_ERRORS, RuntimeError) as error:  # the last, once the thread has ended
            if not self._failing:
                log.error("the ledger failed: %s", error)
            self._failing.add(work.__name__)
            raise store_refusal(Code.LEDGER_FAILED, "ledger", error) from error
        self._failing.discard(work.__name__)
        return result

    async def _renew(self, renewal: Renewal) -> dict[str, Granted]:
        return await self._in_ledger(self._ledger.renew, self._writer.id, renewal)

    def _alerted(self, alert: Alert) -> None:
        """Called on the ledger's thread, so that a renewal that is cancelled loses no warning."""
        self._loop.call_soon_threadsafe(self._warn, alert)

    def _warn(self, alert: Alert) -> None:
        used = format_amount(alert.meter, alert.used)
        cap = format_cap(alert.meter, alert.limit, alert.per)
        log.warning("warning: %s has used %s of its budget of %s", alert.agent, used, cap)
        record = {"type": "budget_warning", "time": self._clock()}
        self._journal.append(encode(record | alert._asdict()))

    async def _report(self) -> None:
        for allowance in self._allowances.tick():
            with suppress(Refusal):  # it stays due
                await allowance.report()

    async def _watch_revocations(self) -> None:
        asked = time.monotonic()
        try:
            revoked = await self._loop.run_in_executor(
                self._revocation_thread, read_revocations, self._home
            )
        except (*STORE_ERRORS, ExeatError) as error:
            if not 0 < self._trusted_until < time.monotonic():
                return
            log.error("the list of revoked agents cannot be read: %s", error)
            self._trusted_until = 0.0  # and open streams are told, as any of them may be revoked
        else:
            self._trusted_until = asked + MAX_REVOCATION_AGE
            if revoked == self._revoked:
                return
            self._revoked = revoked
        for callback in self._callbacks:
            self._loop.call_soon(callback)

    async def _tidy(self) -> None:
        """Write the counts of refusals, and clear up after writers that have died."""
        self._recorders.write_counts()
        with suppress(*STORE_ERRORS, NewerFormat):  # checkpoints and verify report these
            await self._loop.run_in_executor(self._journal_thread, self._segments.recover)
        with suppress(Refusal):
            await self._record_forfeits()

    async def _record_forfeits(self) -> None:
        forfeits = await self._in_ledger(self._ledger.forfeit, self._writer.id)
        if not forfeits:
            return
        for lease in forfeits:
            if (lease.id, lease.meter) not in self._forfeits_written:
                self._forfeits_written.add((lease.id, lease.meter))
                record = {
                    "type": "forfeit",
                    "time": self._clock(),
                    "lease": lease.id,
                    "writer": lease.writer,
                    "issuer": lease.issuer,
                    "project": lease.project,
                    "agent": lease.path,
                    "meter": lease.meter,
                    "hour": lease.hour,
                    "reported": lease.spent,
                    "forfeited": lease.ceiling - lease.spent,
                }
                self._journal.append(encode(record))
        await self._journal.flushed()
        await self._journal.checkpoint()
        if self._journal.healthy:
            await self._in_ledger(self._ledger.recorded, forfeits)
            self._forfeits_written.clear()
