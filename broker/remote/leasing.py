"""Budget from a ledger that is a network away: larger blocks, renewed together and early."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import count
from weakref import WeakSet

from broker.allowance import BlockAllowance, Renew, Reserve
from broker.allowances import Allowances
from broker.chains import Chain
from broker.chores import Chore, Chores
from broker.leases import UNCAPPED, Claim, Granted, Payer, Renewal
from broker.remote.batches import Batches
from broker.remote.contact import Contact, uptime
from broker.remote.line import Denied, Unreachable
from broker.remote.seats import Seat, Seats, not_bound
from broker.remote.wire import Lease, Leased, Leases, News
from policies.errors import Refusal

RESERVE = Reserve(bytes=2 * 1024 * 1024, requests=256)
BELIEVED = 0.25  # seconds for which a broker that did not answer is not asked again
PACED_TICK = 0.25  # under a rate, a block that lies idle slows others down


class Leasing:
    def __init__(self, contact: Contact, seats: Seats, clock: Callable[[], float]) -> None:
        self.seats = WeakSet[Seat]()
        """Those that this broker has served."""
        self._contact = contact
        self._seats = seats
        self._steady = Allowances(clock, RESERVE)
        self._paced = Allowances(clock)
        self._batches = Batches(self._send, lambda ask: ask[1].chain.size)
        self._serials = count(1)
        self._away: tuple[float, str] | None = None  # until when that is believed, and why
        self._errands: set[asyncio.Task[None]] = set()
        contact.on_news.append(self._recall)
        contact.on_lapse.append(self._start_over)

    def start(self, chores: Chores) -> None:
        chores.every(self._contact.terms.report, self._report_steady)
        chores.every(PACED_TICK, self._report_paced)

    def allowance(self, chain: Chain) -> BlockAllowance:
        payer, (seat, renew) = Payer.of(chain), self.renewing(chain)
        pool = self._pool(payer)
        if (allowance := pool.get((seat, payer))) is None:
            allowance = pool.add((seat, payer), payer, renew)
            if seat and pool is self._steady and not seat.payers[payer].more:
                allowance.prefetch()
        return allowance

    def renewing(self, chain: Chain) -> tuple[Seat | None, Renew]:
        seat, ref = self._seats.find(chain.tokens) or (None, None)
        if seat and ref:
            seat.payers[Payer.of(chain)] = ref
            self.seats.add(seat)
        return seat, partial(self._renew, seat)

    async def report(self, payer: Payer) -> None:
        """So that the last request shows in a balance."""
        await _each(each.report for each in self._leasing() if each.payer[:2] == payer[:2])

    async def rest(self, seat: Seat, payers: Iterable[Payer]) -> None:
        held = (self._pool(payer).get((seat, payer)) for payer in payers)
        await _each(allowance.rest for allowance in held if allowance)

    async def close(self) -> None:
        await asyncio.gather(self._steady.close(), self._paced.close())

    def _pool(self, payer: Payer) -> Allowances:
        return self._paced if any(cap.pace for cap in payer.caps) else self._steady

    def _leasing(self) -> Iterator[BlockAllowance]:
        return iter([*self._steady.leasing, *self._paced.leasing])

    async def _report_steady(self) -> None:
        await _each(allowance.report for allowance in self._steady.tick())

    async def _report_paced(self) -> None:
        await _each(allowance.report for allowance in self._paced.tick())

    def _recall(self, news: News) -> None:
        if not (accounts := set(news.recalls)):
            return
        holding = [
            allowance
            for allowance in self._leasing()
            if any(cap[:3] in accounts for cap in allowance.payer.caps)
        ]
        for allowance in holding:
            allowance.give_back()
        self._errands.add(errand := asyncio.create_task(_each(each.report for each in holding)))
        errand.add_done_callback(self._errands.discard)

    def _start_over(self) -> None:
        for allowance in self._leasing():
            allowance.start_over()

    async def _renew(self, seat: Seat | None, renewal: Renewal) -> Mapping[str, Granted]:
        allowance = self._pool(renewal.payer).get((seat, renewal.payer))
        if seat is None or not seat.bindings:
            if allowance:
                allowance.start_over()
            raise not_bound()
        # Or all who queue for one block would wait out the broker's silence, one after another.
        if (away := self._away) and uptime() < away[0] and not renewal.last:
            raise Unreachable(away[1])
        lease = Lease(
            chain=seat.payers[renewal.payer],
            id=renewal.lease,
            hour=renewal.hour,
            claims={meter: _row(claim) for meter, claim in renewal.claims.items()},
            last=renewal.last,
            serial=next(self._serials),
        )
        leased = await self._batches.ask((self._contact.terms.writer, lease))
        if leased.void and allowance and allowance.lease == renewal.lease:
            allowance.start_over()
        if leased.fault:
            raise leased.fault.refusal()
        return leased.granted

    async def _send(self, asks: list[tuple[str, Lease]]) -> list[Leased]:
        """A renewal made for a writer that has since lapsed is granted nothing, and made anew."""
        contact = self._contact
        writer = contact.terms.writer
        body = Leases(leases=[lease for its, lease in asks if its == writer])
        try:
            answers = iter(await contact.ask("POST", contact.path("/leases"), list[Leased], body))
        except Unreachable as error:
            self._away = uptime() + BELIEVED, error.cause
            raise
        except Denied as denied:
            if denied.status != 409:
                raise Unreachable(denied.reason) from None
            await contact.start_over(writer)
            answers = iter(())
        void = Leased(void=True)
        return [next(answers, void) if its == writer else void for its, _ in asks]


def _row(claim: Claim) -> tuple[int, int, int, int, int, int, bool]:
    need = min(claim.need, UNCAPPED)  # an agent may declare any length
    return claim.spent, claim.ceiling, claim.reported, need, claim.take, claim.want, claim.queues


async def _each(steps: Iterable[Chore]) -> None:
    async def quietly(step: Chore) -> None:
        with suppress(Refusal):  # it stays due
            await step()

    await asyncio.gather(*map(quietly, steps))
