"""One replica's news for the sidecars that listen to it."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from broker.remote.wire import News
from broker.revocations import Revocation
from broker.scope import Scope
from broker.stores.interface import REVOCATIONS, Message
from exeat.fleet.claims import Claims
from exeat.fleet.drafting import Editions
from exeat.service.errors import Unavailable
from exeat.service.revisions import Rulebook
from exeat.service.service import Service
from policies.errors import ExeatError, Refusal

POLL = 0.25  # seconds between reads, in case a hint is lost
STALE = 2.0  # a replica that has read nothing for so long hangs up, so that another is tried
POLICY_POLL = 1.0  # seconds between reads of which revisions are in force
RECALLS = "recalls"  # a topic: somebody waits for blocks, as {"account": [issuer, project, path]}
RECALL_EVERY = 0.25  # seconds, for each account

type Account = tuple[str, str, str]

log = logging.getLogger(__name__)


class _Listener:
    def __init__(self, runs: Scope) -> None:
        self.runs = runs
        self.woken = asyncio.Event()
        self.recalls: set[Account] = set()


class Herald:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._listeners: set[_Listener] = set()
        self._newcomers: set[_Listener] = set()
        self._hinted = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "herald")  # so that a revocation waits in no queue
        self._read_at = -STALE  # when the last read that succeeded began
        self._policy_read_at = -POLICY_POLL
        self._version = self._edition = ""
        self._revocations: list[Revocation] = []
        self._recalled: dict[Account, float] = {}

    async def keep_watch(self) -> None:
        loop, events = asyncio.get_running_loop(), self._service.stores.events
        self._service.on_reload.append(self._hinted.set)
        cancels = [
            events.subscribe(REVOCATIONS, lambda _: loop.call_soon_threadsafe(self._hinted.set)),
            events.subscribe(RECALLS, lambda it: loop.call_soon_threadsafe(self._pass_on, it)),
        ]
        try:
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._hinted.wait(), POLL)
                self._hinted.clear()
                if self._listeners:
                    await self._look()
        finally:
            self._thread.shutdown(wait=False)
            for cancel in cancels:
                cancel()

    async def hang_up_on_drain(self) -> None:
        await self._service.draining.wait()
        for listener in self._listeners:
            listener.woken.set()

    def recall(self, account: Account) -> None:
        """Ask every sidecar to give back what it holds of an account. It blocks."""
        now = time.monotonic()
        if now >= self._recalled.get(account, 0):
            recent = {each: until for each, until in list(self._recalled.items()) if until > now}
            self._recalled = recent | {account: now + RECALL_EVERY}
            self._service.stores.events.publish(RECALLS, {"account": list(account)})

    async def news(self, runs: Scope, every: float) -> AsyncGenerator[News]:
        """It starts from a fresh read, so that changing replicas never undoes a revocation."""
        opened, told, listener = time.monotonic(), None, _Listener(runs)
        self._listeners.add(listener)
        try:
            while self._read_at < opened:
                if time.monotonic() > opened + STALE or self._service.draining.is_set():
                    raise Unavailable("this replica can't read what is revoked")
                self._newcomers.add(listener)
                self._hinted.set()
                await _woken(listener, POLL)
            while time.monotonic() < self._read_at + STALE and not self._service.draining.is_set():
                recalls, listener.recalls = list(listener.recalls), set()
                news = News(at=self._read_at - opened, edition=self._edition, recalls=recalls)
                if told != self._version:
                    told, news = self._version, self._with_revocations(news, runs)
                yield news
                await _woken(listener, every)
        finally:
            self._listeners.discard(listener)
            self._newcomers.discard(listener)

    async def _look(self) -> None:
        loop = asyncio.get_running_loop()
        began, before = time.monotonic(), (self._version, self._edition)
        try:
            self._version, self._revocations, self._edition = await loop.run_in_executor(
                self._thread, self._read
            )
        except Exception as error:
            if began < self._read_at + 2 * POLL:
                log.error("sidecars get no news from this replica: %s", error)
            return
        self._read_at = began
        changed = before != (self._version, self._edition)
        for listener in self._listeners if changed else self._newcomers:
            listener.woken.set()
        self._newcomers.clear()

    def _read(self) -> tuple[str, list[Revocation], str]:
        version, listed, _ = self._service.part(Claims).revocations()
        try:
            # They are in another store, from which this replica alone may be cut off.
            if (now := time.monotonic()) >= self._policy_read_at + POLICY_POLL:
                self._service.part(Rulebook).follow_pushes()
                self._policy_read_at = now
            return version, listed, self._service.part(Editions).current().name
        except ExeatError as error:  # a file that can't be read must not hold up a revocation
            if isinstance(error, Refusal) and error.code.status == 503:
                raise
            return version, listed, self._edition

    def _with_revocations(self, news: News, runs: Scope) -> News:
        links = [each.subject for each in self._revocations if each.kind == "link"]
        paths = [
            (it.issuer, it.project, it.subject) for it in self._revocations if it.kind == "path"
        ]
        return news.model_copy(
            update={"links": links, "paths": [each for each in paths if _concerns(runs, each)]}
        )

    def _pass_on(self, message: Message) -> None:
        account = tuple(message["account"])
        for listener in self._listeners:
            if _concerns(listener.runs, account):
                listener.recalls.add(account)
                listener.woken.set()


def _concerns(runs: Scope, account: Account) -> bool:
    """Whether it is in a tree of agents of which the sidecar may run any."""
    issuer, _, path = account
    return runs.roots is None or any(
        its == issuer and root.partition("/")[0] in ("", path.partition("/")[0])
        for its, root in runs.roots
    )


async def _woken(listener: _Listener, seconds: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(listener.woken.wait(), seconds)
    listener.woken.clear()
