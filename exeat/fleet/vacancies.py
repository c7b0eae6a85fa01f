"""Sidecars that wait for an agent, and launchers' orders for them. All but `fill` blocks."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from broker.chains import LOCAL_ISSUER
from broker.remote.wire import Id, Reply
from broker.scope import Scope
from broker.stores.interface import Paper
from exeat.service.errors import Conflict, NotFound
from policies.errors import ExeatError
from policies.model import Model, Name

if TYPE_CHECKING:
    from broker.stores.opening import Stores

KIND = "vacancy"
LASTS = 20  # seconds, unless its sidecar says again that it waits
PATIENCE = 20  # seconds for which a launcher waits for the sidecar
ARRIVAL = 1.5  # and for one that is just starting
PAUSE = 0.05


class Wish(Model):
    """What a launcher asks for."""

    sandbox: Name
    agent: Name
    task: Name | None = None

    def path(self, agents: str) -> str:
        """Given the agent's own."""
        return f"{agents}/{self.task}" if self.task else agents


class Order(Reply):
    id: str
    agent: str
    task: str | None
    by: str


class Waiting(Model):
    key: Id
    """Made by the sidecar, so that another of its identity can't take its order."""


class Outcome(Waiting):
    order: Id
    error: Annotated[str, Field(max_length=2000)] = ""


class Vacancy(Reply):
    version: Literal[1] = 1
    owner: str
    sidecar: str
    project: str | None
    roots: list[tuple[str, str]] | None
    order: Order | None = None
    error: str | None = None
    """The order's outcome, once there is one: empty if it was carried out."""

    @property
    def runs(self) -> Scope:
        return Scope(self.project, None if self.roots is None else frozenset(self.roots))


class Vacancies:
    def __init__(self, stores: "Stores") -> None:
        self._papers, self._events = stores.papers, stores.events

    def offer(self, sandbox: str, identity: str, key: str, name: str, runs: Scope) -> Order | None:
        """Say that the sidecar waits, and take its order if there is one."""
        roots = None if runs.roots is None else sorted(runs.roots)
        fresh = Vacancy(
            owner=_owner(identity, key), sidecar=name, project=runs.project, roots=roots
        )
        paper, vacancy = self._read(sandbox)
        if vacancy and vacancy.owner != fresh.owner:
            hint = f"choose another name; that of one that was killed is free after {LASTS} s"
            raise Conflict(f"another sidecar waits as {sandbox}", hint)
        if not paper or (paper.expires or 0) < time.time() + LASTS * 3 / 4:
            told = {"order": vacancy.order, "error": vacancy.error} if vacancy else {}
            self._write(sandbox, fresh.model_copy(update=told), paper)
        return vacancy.order if vacancy and vacancy.error is None else None

    def ordered(self, sandbox: str, identity: str, key: str) -> Order | None:
        _, vacancy = self._read(sandbox)
        return vacancy.order if vacancy and vacancy.owner == _owner(identity, key) else None

    def answer(self, sandbox: str, identity: str, outcome: Outcome) -> None:
        while True:
            paper, vacancy = self._read(sandbox)
            if not vacancy or vacancy.owner != _owner(identity, outcome.key):
                return
            if not vacancy.order or vacancy.order.id != outcome.order:
                return
            if self._write(sandbox, vacancy.model_copy(update={"error": outcome.error}), paper):
                return

    def withdraw(self, sandbox: str, identity: str, key: str) -> None:
        paper, vacancy = self._read(sandbox)
        if paper and vacancy and vacancy.owner == _owner(identity, key):
            self._papers.delete(KIND, sandbox, if_version=paper.version)

    async def fill(
        self, wish: Wish, project: str, path: str, by: str, record: Callable[[str], object]
    ) -> None:
        """Returns once the sidecar serves the agent at `path`. `record` is told its identity."""
        order = Order(id=secrets.token_hex(8), agent=wish.agent, task=wish.task, by=by)
        began, record = time.monotonic(), cache(record)
        while not await asyncio.to_thread(self._place, wish.sandbox, order, project, path, record):
            if time.monotonic() > began + ARRIVAL:
                reason = f"no sidecar that may run {path} waits as {wish.sandbox}"
                raise NotFound(reason, "`exeat serve --unbound` prints the name that it waits by")
            await asyncio.sleep(PAUSE)
        while not await asyncio.to_thread(self._is_carried_out, wish.sandbox, order):
            if time.monotonic() > began + PATIENCE:
                reason = f"{wish.sandbox} has not said that it took {order.agent}"
                raise Conflict(reason, "see its log")
            await asyncio.sleep(PAUSE)

    def _place(
        self, sandbox: str, order: Order, project: str, path: str, record: Callable[[str], object]
    ) -> bool:
        paper, vacancy = self._read(sandbox)
        # One that may not run the agent is as one that is not there: it may be another team's.
        if not (paper and vacancy and vacancy.runs.covers(LOCAL_ISSUER, project, path)):
            return False
        if vacancy.order and not vacancy.error:
            raise Conflict(f"{sandbox} has been given an agent already")
        record(vacancy.sidecar)  # first, so that nothing is bound without a record
        if not self._write(
            sandbox, vacancy.model_copy(update={"order": order, "error": None}), paper
        ):
            return self._place(sandbox, order, project, path, record)
        self._events.publish(KIND, {"sandbox": sandbox})
        return True

    def _is_carried_out(self, sandbox: str, order: Order) -> bool:
        paper, vacancy = self._read(sandbox)
        if not (paper and vacancy and vacancy.order == order) or vacancy.error is None:
            return False
        if vacancy.error:
            raise ExeatError(f"{sandbox} could not take {order.agent}: {vacancy.error}")
        self._papers.delete(KIND, sandbox, if_version=paper.version)
        return True

    def _read(self, sandbox: str) -> tuple[Paper | None, Vacancy | None]:
        paper = self._papers.get(KIND, sandbox)
        return paper, Vacancy.model_validate(paper.body) if paper else None

    def _write(self, sandbox: str, vacancy: Vacancy, old: Paper | None) -> bool:
        body, version = vacancy.model_dump(mode="json"), old.version if old else 0
        expires = time.time() + LASTS
        return bool(self._papers.put(KIND, sandbox, body, expires=expires, if_version=version))


def _owner(identity: str, key: str) -> str:
    return hashlib.sha256(f"{key} {identity}".encode()).hexdigest()
