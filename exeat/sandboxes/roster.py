"""Which sandboxes there are: making them, finding them, and reaping them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from exeat.placement import default_profile, floor_of, place_lasting, strongest
from exeat.sandboxes import making
from exeat.sandboxes.box import Box
from exeat.sandboxes.orders import check_order, life_of, new_record, slot_of
from exeat.sandboxes.pool import Pools
from exeat.sandboxes.running import Running
from exeat.sandboxes.site import Site, in_thread
from exeat.sandboxes.store import FIRST_FILES, clear_away, new_id
from exeat.sandboxes.terms import Conflict, NotFound, Order, OverLimit
from exeat.sandboxes.trees import remove_tree
from exeat.terminal import note
from policies.errors import ExeatError

MANAGER = "exeat"  # who is recorded for what nobody asked for
TICK = 0.25  # seconds
RETRY = 10  # seconds, after a chore has failed


class Roster:
    def __init__(self, site: Site) -> None:
        self.boxes: dict[str, Box] = {}
        self.pools = Pools(site)
        self._site = site
        self._known: dict[str, Box] = {}  # by id, name and slot, which has characters no name has
        self._making: dict[str, asyncio.Event] = {}  # likewise
        self._unmade = 0
        self._not_before: dict[Box, float] = {}
        self._aside: dict[Path, int] = {}

    async def recover(self) -> None:
        self._aside = await in_thread(self._site.store.find_aside)
        self._clear_aside(time.time())
        for record in await in_thread(lambda: list(self._site.store.recover())):
            self._add(box := Box(self._site, record))
            if record.persistence == "ephemeral":
                await self.remove(box, MANAGER, "recovered")

    def find(self, name: str) -> Box:
        if name not in self._known or name.startswith("["):
            raise NotFound(f"there is no sandbox {name[:80]!r}", "`exeat sandbox list` shows them")
        return self._known[name]

    async def obtain(self, order: Order) -> tuple[Box, bool]:
        check_order(order)
        wanted = slot_of(order) or order.name or ""
        while wanted in self._making:
            await self._making[wanted].wait()
        if wanted in self._known:
            return self._known[wanted], False
        return await self.create(order), True

    async def create(self, order: Order) -> Box:
        with self._reserved(order):
            site, profile, least = self._site, order.profile, "none"
            if order.agent is not None:
                chain = await site.look_at(order.agent, order.task)
                profile = profile or default_profile(site.config, chain)
                least = floor_of(site.config, chain)
            life = life_of(order, site.config, profile)
            warm = self.pools.claim(profile, least)
            running = warm or await making.make(site, profile, least)
            return await self._enrol(order, running, life, warm=warm is not None)

    async def fork(self, source: Box, order: Order, snapshot: str | None) -> Box:
        """The caller holds the source's turn."""
        site, its, least = self._site, source.record, source.record.isolation
        if order.profile not in (None, its.profile):
            raise ExeatError("a fork has the profile of its source", "leave out the profile")
        if seat := its.agents.get(order.agent or ""):
            if order.task not in (None, seat.task):  # each task has an account of its own
                reason = f"a fork gets no fresh budget, so it goes on as {seat.path}"
                raise Conflict(reason, "leave out the task")
            order = replace(order, task=seat.task)
        with self._reserved(order):
            if order.agent is not None:
                chain = await site.look_at(order.agent, order.task)
                least = strongest(least, floor_of(site.config, chain))
            life, identifier = life_of(order, site.config, its.profile), new_id()
            placement = await in_thread(place_lasting, site.config, its.profile, least)
            try:
                await in_thread(lambda: site.store.make(identifier, with_files=False))
                await source.copy(snapshot, site.store.folder(identifier) / FIRST_FILES)
                running = await making.start(site, identifier, FIRST_FILES, placement)
            except BaseException:
                await in_thread(site.store.remove, identifier)
                raise
            return await self._enrol(order, running, life, forked_from=its.id)

    async def remove(self, box: Box, by: str, cause: str) -> None:
        """Its name is free only once its record has gone, or a crash could leave two with it."""
        folder, until = await box.remove(by, cause)
        for key in _keys(box):
            del self._known[key]
        del self.boxes[box.record.id]
        if until:
            self._aside[folder] = until
        else:
            await in_thread(remove_tree, folder)

    async def keep_tidy(self) -> None:
        while True:
            self.pools.tend()
            self._clear_aside(now := time.time())
            self._not_before = {box: at for box, at in self._not_before.items() if at > now}
            for box in list(self.boxes.values()):
                if not box.turn.locked() and box not in self._not_before and self._chore(box, now):
                    self._site.begin(self._tidy(box))
            await asyncio.sleep(TICK)

    async def close(self) -> None:
        async def put_away(box: Box) -> None:
            async with box.turn:
                if box.is_removed:
                    return
                if box.record.persistence == "ephemeral":
                    await self.remove(box, MANAGER, "shutdown")
                    return
                await box.hibernate(MANAGER, "shutdown")
                if not box.is_saved:
                    await box.save()

        await self.pools.close()
        await self._site.settle()
        each = map(put_away, list(self.boxes.values()))
        for failure in filter(None, await asyncio.gather(*each, return_exceptions=True)):
            note(f"warning: a sandbox was not put away: {failure}")

    @contextmanager
    def _reserved(self, order: Order) -> Iterator[None]:
        """Its name, slot and place are taken before anything is awaited."""
        check_order(order)
        slot = slot_of(order)
        for key, what in ((order.name, f"a sandbox {order.name}"), (slot, "one with that key")):
            if key in self._known or key in self._making:
                raise Conflict(f"there is {what} already", "use that one, or remove it")
        if len(self.boxes) + self._unmade >= (limit := self._site.config.sandboxes.max_sandboxes):
            reason = f"this project has {limit} sandboxes"
            raise OverLimit(reason, "remove some, or raise sandboxes.max_sandboxes")
        taken = dict.fromkeys(filter(None, (order.name, slot)), done := asyncio.Event())
        self._making |= taken
        self._unmade += 1
        try:
            yield
        finally:
            self._unmade -= 1
            for key in taken:
                del self._making[key]
            done.set()

    async def _enrol(
        self,
        order: Order,
        running: Running,
        life: int,
        *,
        warm: bool = False,
        forked_from: str | None = None,
    ) -> Box:
        site, placement = self._site, running.placement
        try:
            record = new_record(order, running.id, placement, life)
            record.warm, record.forked_from = warm, forked_from
            box = Box(site, record, running)
            if order.agent is not None:
                await box.attach(order.agent, order.task, order.owner)
            box.is_saved = False  # the next tick flushes it
            site.store.save(record.id, record.model_dump_json(), flush=False)
        except BaseException:
            await making.discard(site, running)
            raise
        self._add(box)
        how = {"warm": warm, "forked_from": forked_from, "profile": placement.label}
        box.journal("fork" if forked_from else "create", order.owner, None, **how)
        if order.agent is not None:
            box.journal("attach", order.owner, order.agent)
        return box

    def _clear_aside(self, now: float) -> None:
        for folder in [folder for folder, until in self._aside.items() if until <= now]:
            del self._aside[folder]
            self._site.begin(in_thread(clear_away, folder))

    def _add(self, box: Box) -> None:
        self.boxes[box.record.id] = box
        self._known |= dict.fromkeys(_keys(box), box)

    def _chore(self, box: Box, now: float) -> Callable[[], Awaitable[None]] | None:
        running, is_ephemeral = box.running, box.record.persistence == "ephemeral"
        if now >= box.record.expires_at:
            return lambda: self.remove(box, MANAGER, "ttl")
        if running and not running.is_alive:
            return lambda: box.hibernate(MANAGER, "crashed")
        if is_ephemeral and box.is_idle(now):
            return lambda: self.remove(box, MANAGER, "idle")
        if running and (running.warden.is_exhausted or box.is_idle(now)):
            cause = "budget_spent" if running.warden.is_exhausted else "idle"
            return lambda: box.hibernate(MANAGER, cause)
        return None if box.is_saved else box.save

    async def _tidy(self, box: Box) -> None:
        async with box.turn:
            try:
                if not box.is_removed and (chore := self._chore(box, time.time())):
                    await chore()
            except Exception as error:
                self._not_before[box] = time.time() + RETRY
                note(f"warning: the sandbox {box.record.name} can't be tidied: {error}")


def _keys(box: Box) -> set[str]:
    return set(filter(None, (box.record.id, box.record.name, box.record.slot)))
