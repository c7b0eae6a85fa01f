"""The broker of a fleet, as one sidecar process sees it."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, suppress
from itertools import batched
from pathlib import Path
from typing import Self

from broker.approvals_config import ApprovalsConfig
from broker.chains import Chain
from broker.chores import Chores
from broker.interface import Allowance, Approval, Balance, Context, Petition, Recorder, Tab
from broker.leases import Payer
from broker.proof.shipment import Receipt, Rejected, Shipment
from broker.recorder import Recorders
from broker.records import encode
from broker.remote.cases import RemoteCases
from broker.remote.contact import Contact
from broker.remote.leasing import Leasing
from broker.remote.line import Denied, Line, Unreachable
from broker.remote.secrets import RemoteSecrets
from broker.remote.shipper import Shipper
from broker.remote.wire import MAX_BATCH, ROOT, Unbinding
from broker.tabs import LeaseTab
from broker.waiting import WaitingRoom
from policies.errors import Refusal
from tokenizer.config import SecretConfig

TICK = 0.5  # seconds between looks for answers, while a request is held, and for stale secrets


class RemoteBroker:
    """Use it as `async with`. Leaving settles every block, and ships the rest of the journal."""

    def __init__(
        self,
        line: Line,
        home: Path,
        identity: str,
        secrets: Mapping[str, SecretConfig],
        *,
        approvals: ApprovalsConfig | None = None,
        strict: bool = False,
        clock: Callable[[], float] = time.time,
    ) -> None:
        """`identity` names the folder in `home` where records wait to be shipped."""
        self.contact = Contact(line)
        self.secrets = RemoteSecrets(secrets, self.contact, line.seats)
        self.strict = strict
        self._line, self._home, self._identity, self._clock = line, home, identity, clock
        self._leasing = Leasing(self.contact, line.seats, clock)
        self._chores = Chores()
        cases, approvals = RemoteCases(line, self.contact), approvals or ApprovalsConfig()
        self._room = WaitingRoom(cases, approvals, self.secrets, self.revoked, clock)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            stack.callback(self._line.hang_up)
            stack.push_async_callback(self.contact.close)
            await self.contact.open()
            writer = self.contact.terms.writer
            shipper = Shipper(self._home, self._identity, writer, self._ship, clock=self._clock)
            self._shipper = await stack.enter_async_context(shipper)
            self._stack = stack.pop_all()
        self._recorders = Recorders(shipper.journal, writer, self._clock)
        self._leasing.start(self._chores)
        self._chores.every(TICK, self._room.look, self.secrets.refresh_due)
        self._chores.every(2 * TICK, self._room.tidy, self._write_counts)
        self._chores.every(60, self._forget_expired)
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.shield(self._close())

    def reconfigure(self, approvals: ApprovalsConfig) -> None:
        """Requests that are already held keep their deadlines."""
        self._room.config = approvals

    def allowance(self, chain: Chain) -> Allowance:
        return self._leasing.allowance(chain)

    async def release(self, chain: Chain) -> None:
        seat, _ = self._line.seats.find(chain.tokens) or (None, None)
        if seat is None:
            return
        if chain.path not in seat.agents:  # a sub-agent's
            await self._leasing.rest(seat, [Payer.of(chain)])
            return
        await self._leasing.rest(seat, list(seat.payers))
        await self._unbind(self._line.seats.leave(seat))

    def tab(self, chain: Chain) -> Tab:
        _, renew = self._leasing.renewing(chain)
        return LeaseTab(Payer.of(chain), renew, self._shipper.journal.append, self._clock)

    async def remaining(self, chain: Chain) -> list[Balance]:
        await self._leasing.report(Payer.of(chain))
        ref = self._line.seats.ref(chain.tokens)
        try:
            return await self.contact.ask("POST", f"{ROOT}/balances", list[Balance], ref)
        except Denied as denied:
            raise Unreachable(denied.reason) from None

    def recorder(self, context: Context) -> Recorder:
        return self._recorders.recorder(context)

    def record(self, act: str, members: Mapping[str, object]) -> None:
        first = {"type": act, "time": self._clock()}
        self._shipper.journal.append(encode({**first, **members, **first}))

    def flushed(self, at_once: bool = False) -> asyncio.Future[None]:
        if self.strict:  # eagerly, so that it is in the turn in which the decision was written
            loop = asyncio.get_running_loop()
            return asyncio.Task(self._shipper.acknowledged(), loop=loop, eager_start=True)
        return self._shipper.journal.flushed(at_once)

    async def approval(self, petition: Petition) -> Approval:
        return await self._room.approval(petition)

    def revoked(self, chain: Chain) -> bool:
        return self.contact.revoked(chain)

    def on_revocation(self, callback: Callable[[], None]) -> None:
        self.contact.on_change.append(callback)

    def healthy(self) -> bool:
        return self.contact.trusted and self._shipper.healthy

    async def _close(self) -> None:
        async with self._stack:
            await self._chores.stop()
            await asyncio.gather(self._room.close(), self._leasing.close(), self.secrets.settle())
            await self._unbind(
                [its for seat in self._leasing.seats for its in self._line.seats.leave(seat)]
            )
            self._recorders.write_counts()

    async def _unbind(self, bindings: list[str]) -> None:
        for some in batched(bindings if self.contact.connected else (), MAX_BATCH):
            with suppress(Refusal):  # they expire with their chains
                await self._line.ask("POST", f"{ROOT}/unbindings", object, Unbinding(bindings=some))

    async def _write_counts(self) -> None:
        self._recorders.write_counts()

    async def _forget_expired(self) -> None:
        self._line.seats.forget_expired(self._clock())

    async def _ship(self, shipment: Shipment) -> Receipt:
        try:
            return await self.contact.ask("POST", f"{ROOT}/journal", Receipt, shipment)
        except Denied as denied:
            if denied.status == 409:
                raise Rejected(denied.reason, denied.hint) from None
            raise
