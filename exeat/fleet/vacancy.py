"""A sidecar that has started with no chain waits here for `exeat bind`."""

import asyncio
import re
import secrets
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from typing import Protocol

from broker.remote.line import Denied
from broker.remote.wire import ROOT
from broker.scope import Scope
from broker.stores.config import StoresConfig
from broker.stores.opening import open_stores
from exeat.fleet.charter import joined, latest
from exeat.fleet.identities import Bound
from exeat.fleet.link import line_to
from exeat.fleet.vacancies import Order, Outcome, Vacancies, Waiting
from exeat.identity import Identity
from exeat.session import Session
from exeat.station import Station
from exeat.terminal import note
from policies.errors import ExeatError, Refusal
from policies.model import NAME_PATTERN

POLL = 0.1  # seconds between looks at this machine's own store
RETRY = 1.0

type Admit = Callable[[Identity], Awaitable[Session]]


async def await_binding(station: Station, sandbox: str, admit: Admit) -> Session:
    """The launcher is told once `admit` has returned. If that raises, the wait goes on."""
    if not re.fullmatch(NAME_PATTERN, sandbox):
        hint = "use up to 64 letters, digits, dots, hyphens and underscores"
        raise ExeatError(f"{sandbox[:80]!r} will not do as a sandbox's name", hint)
    key = secrets.token_hex(16)
    if station.config.broker:
        return await _wait(_AtBroker(station, sandbox, key), key, admit)
    with closing(await asyncio.to_thread(open_stores, StoresConfig(), station.home)) as stores:
        return await _wait(_Here(station, sandbox, key, Vacancies(stores)), key, admit)


class _Board(Protocol):
    async def next_order(self) -> Order | None: ...

    async def identity(self, order: Order) -> Identity: ...

    async def answer(self, outcome: Outcome) -> None: ...

    async def withdraw(self) -> None: ...


async def _wait(board: _Board, key: str, admit: Admit) -> Session:
    try:
        while True:
            if (order := await board.next_order()) is None:
                continue
            session, error = None, ""
            try:
                session = await admit(await board.identity(order))
            except (ExeatError, OSError) as fault:
                note(f"can't take {order.agent}, and still waiting: {(error := str(fault)[:2000])}")
            with suppress(Refusal):  # the launcher is then told that it had no answer
                await board.answer(Outcome(key=key, order=order.id, error=error))
            if session:
                return session
    except asyncio.CancelledError:
        with suppress(Refusal):
            await board.withdraw()
        raise


class _Here:
    def __init__(self, station: Station, sandbox: str, key: str, vacancies: Vacancies) -> None:
        self._station, self._sandbox, self._key, self._vacancies = station, sandbox, key, vacancies

    async def next_order(self) -> Order | None:
        runs, offer = Scope(self._station.config.project), self._vacancies.offer
        order = await asyncio.to_thread(offer, self._sandbox, "", self._key, "", runs)
        await asyncio.sleep(0 if order else POLL)
        return order

    async def identity(self, order: Order) -> Identity:
        identity = Identity.of(self._station.config, order.agent, order.task)
        identity.launched_by = order.by
        return identity

    async def answer(self, outcome: Outcome) -> None:
        await asyncio.to_thread(self._vacancies.answer, self._sandbox, "", outcome)

    async def withdraw(self) -> None:
        await asyncio.to_thread(self._vacancies.withdraw, self._sandbox, "", self._key)


class _AtBroker:
    def __init__(self, station: Station, sandbox: str, key: str) -> None:
        self._station, self._sandbox, self._key = station, sandbox, key
        self._line, self._path = line_to(station.config), f"{ROOT}/vacancies/{sandbox}"

    async def next_order(self) -> Order | None:
        try:
            orders = await self._line.ask("POST", self._path, list[Order], Waiting(key=self._key))
        except Refusal as refusal:
            if isinstance(refusal, Denied) and refusal.status == 409:
                raise
            await asyncio.sleep(RETRY)
            return None
        return orders[0] if orders else None

    async def identity(self, order: Order) -> Identity:
        station = self._station
        if order.agent not in joined(station.config, station.home).charter.runs:
            # The news of it may be on its way.
            await station.reload(await asyncio.to_thread(latest, station.config, station.home))
        return Bound(order.agent, order.task, (self._sandbox, self._key))

    async def answer(self, outcome: Outcome) -> None:
        await self._line.ask("PUT", self._path, object, outcome)

    async def withdraw(self) -> None:
        await self._line.ask("DELETE", self._path, object, Waiting(key=self._key), timeout=2)
