"""One lasting sandbox, and each change in its life. The caller holds `turn` for all of them."""

import asyncio
import math
import os
import time
from pathlib import Path

from exeat.placement import find_profile, place_lasting, require_floor
from exeat.sandboxes import making
from exeat.sandboxes.commands import Asked
from exeat.sandboxes.execution import Execution
from exeat.sandboxes.running import Running
from exeat.sandboxes.site import Site, in_thread
from exeat.sandboxes.store import Record, Seat, Shelved
from exeat.sandboxes.terms import (
    Attachment,
    Conflict,
    NotFound,
    OverLimit,
    SandboxInfo,
    Snapshot,
    State,
)
from exeat.sandboxes.trees import Quota, copy_tree, remove_tree
from exeat.session import Session
from exeat.spelling import suggest
from exeat.terminal import note
from policies.errors import ExeatError
from policies.units import format_duration

CHECKPOINTS = 3  # automatic snapshots that are kept
MAX_AGENTS = 64
MAX_KEPT = 7 * 86400  # seconds for which files outlast a TTL, which nobody may have meant for them


class Box:
    def __init__(self, site: Site, record: Record, running: Running | None = None) -> None:
        self.record = record
        self.running = running
        self.turn = asyncio.Lock()
        self.is_saved = True
        self.is_removed = False
        self._site = site
        self._folder = site.store.folder(record.id)
        self._is_starting = False
        self._idle = (
            running.placement.profile if running else find_profile(site.config, None)
        ).idle

    @property
    def workspace(self) -> Path:
        return self._folder / self.record.files / "workspace"

    @property
    def used_at(self) -> float:
        return max(self.record.used_at, self.running.line.ended_at if self.running else 0)

    def is_idle(self, now: float) -> bool:
        if profile := self._site.config.profiles.get(self.record.profile or ""):
            self._idle = profile.idle  # and it stays so, should a reload remove the profile
        return not (self.running and self.running.commands) and now > self.used_at + self._idle

    def info(self) -> SandboxInfo:
        record, running = self.record, self.running
        state: State = "running" if running and running.is_alive else "hibernated"
        seats, shelf = record.agents.items(), record.snapshots.items()
        return SandboxInfo(
            state="starting" if self._is_starting else state,
            agents=tuple(Attachment(agent, it.task, it.path, it.by) for agent, it in seats),
            snapshots=tuple(_described(name, shelved) for name, shelved in shelf),
            commands=running.commands if running else 0,
            used_at=self.used_at,
            **{name: getattr(record, name) for name in _SHOWN},
        )

    def journal(self, act: str, by: str, agent: str | None = None, **members: object) -> None:
        """A broker takes `agent` only from a sidecar that it has bound to that agent."""
        if agent:
            members["attachment"] = self.record.agents[agent].path
        if agent and self.running and (session := self.running.sessions.get(agent)):
            members |= {"issuer": session.chain.issuer, "agent": session.chain.path}
        self._site.record(act, self.record.id, by, name=self.record.name, **members)

    async def save(self, **changes: object) -> None:
        """The changes are made only if they reach the disk."""
        record = self.record.model_copy(update={"used_at": self.used_at, **changes})
        await in_thread(self._site.store.save, record.id, record.model_dump_json())
        self.record, self.is_saved = record, True

    async def wake(self, by: str) -> Running:
        if self.running and self.running.is_alive:
            return self.running
        await self.hibernate(by, "crashed")
        site, record, self._is_starting = self._site, self.record, True
        try:
            # Never under weaker isolation than that in which its files were written.
            where = await in_thread(place_lasting, site.config, record.profile, record.isolation)
            self.running = running = await making.start(site, record.id, record.files, where)
        finally:
            self._is_starting = False
        record.runtime, record.isolation = where.runtime.name, where.isolation
        self.journal("resume", by)
        for agent, seat in record.agents.items():
            try:
                await self._bind(running, agent, seat)
            except ExeatError as error:  # its next command tries again, and is told
                note(f"warning: {agent} has no network in the sandbox {record.name}: {error}")
        self.is_saved = False
        return running

    async def hibernate(self, by: str, cause: str) -> None:
        if self.running is None:
            return
        await self.running.halt(cause)
        self.record.used_at, self.running, self.is_saved = self.used_at, None, False
        self.journal("hibernate", by, cause=cause)
        if self.record.persistence == "checkpoint":
            try:
                await self._checkpoint(by)
            except (ExeatError, OSError) as error:
                note(f"warning: the sandbox {self.record.name} has no new checkpoint: {error}")

    async def attach(self, agent: str, task: str | None, by: str) -> bool:
        """Returns whether it is new. The caller saves the record."""
        record, site = self.record, self._site
        if seat := record.agents.get(agent):
            if seat.task != task:
                raise Conflict(f"{agent} is attached already, as {seat.path}", "detach it first")
            return False
        if len(record.agents) >= MAX_AGENTS:
            raise OverLimit(f"a sandbox may have {MAX_AGENTS} agents", "detach one")
        placeholders: dict[str, str] = {}
        if self.running and self.running.is_alive:
            session = await self.running.bind(agent, task, by, {})
            chain, placeholders = session.chain, _placeholders(session)
        else:
            chain = await site.look_at(agent, task)
            require_floor(site.config, chain, record.isolation, "this sandbox")
        seat = Seat(task=task, path=chain.path, by=by, placeholders=placeholders)
        record.agents[agent], self.is_saved = seat, False
        return True

    async def detach(self, agent: str, by: str) -> None:
        self._seat(agent)
        self.journal("detach", by, agent)
        if self.running:
            await self.running.unbind(agent, "detached")
        del self.record.agents[agent]
        self.is_saved = False
        await self.save()

    async def exec(self, asked: Asked, agent: str | None, by: str) -> Execution:
        if agent is None and len(agents := self.record.agents) > 1:
            reason = f"the sandbox {self.record.name} has several agents: {', '.join(agents)}"
            raise Conflict(reason, "name the one that runs this")
        agent = next(iter(self.record.agents), None) if agent is None else agent
        seat = None if agent is None else self._seat(agent)
        running = await self.wake(by)
        if agent and seat and agent not in running.sessions:
            await self._bind(running, agent, seat)
        execution = await running.exec(asked, agent)
        # Only the program: its arguments may hold what should not be kept.
        self.journal("exec", by, agent, program=asked.argv[0][:200])
        return execution

    async def snapshot(self, name: str | None, by: str, *, automatic: bool = False) -> Snapshot:
        shelf, limit = self.record.snapshots, self._site.config.sandboxes.max_snapshots
        folder = f"snapshot-{os.urandom(6).hex()}"
        name = name or (folder.replace("snapshot", "checkpoint") if automatic else folder)
        if name in shelf:
            raise Conflict(f"{self.record.name} has a snapshot {name} already", "remove it first")
        if not automatic and sum(not each.automatic for each in shelf.values()) >= limit:
            reason = f"a sandbox may have {limit} snapshots"
            raise OverLimit(reason, "remove one, or raise sandboxes.max_snapshots")
        size = await self.copy(None, self._folder / folder)
        shelved = Shelved(folder=folder, created_at=time.time(), size=size, automatic=automatic)
        await self.save(snapshots={**shelf, name: shelved})
        self.journal("snapshot", by, snapshot=name, bytes=size)
        return _described(name, shelved)

    async def remove_snapshot(self, name: str, by: str) -> None:
        folder, shelf = self._shelved(name).folder, self.record.snapshots
        await self.save(snapshots={key: each for key, each in shelf.items() if key != name})
        self.journal("remove_snapshot", by, snapshot=name)
        await in_thread(remove_tree, self._folder / folder)

    async def restore(self, name: str, by: str) -> None:
        """The files change in one step, as the record does."""
        old, new = self.record.files, f"files-{os.urandom(6).hex()}"
        await self.copy(name, self._folder / new)
        was_running = self.running is not None
        await self.hibernate(by, "restored")
        await self.save(files=new)
        self.journal("restore", by, snapshot=name)
        await in_thread(remove_tree, self._folder / old)
        if was_running:
            await self.wake(by)

    async def copy(self, snapshot: str | None, target: Path) -> int:
        """A snapshot's files, or else the present ones. Returns their size."""
        source = self._shelved(snapshot).folder if snapshot is not None else self.record.files
        limits = self._site.config.sandboxes
        quota = Quota(limits.max_snapshot, limits.max_files, "max_snapshot")
        await in_thread(copy_tree, self._folder / source, target, quota)
        return quota.bytes

    async def remove(self, by: str, cause: str) -> tuple[Path, int]:
        """Returns the folder that is left for the caller to delete, and until when it is kept."""
        record, store, folder, until = self.record, self._site.store, self._folder, 0
        if self.running:
            await self.running.halt(cause)
        if cause == "ttl" and record.persistence != "ephemeral":
            kept = min(math.ceil(record.expires_at - record.created_at), MAX_KEPT)
            folder = await in_thread(store.set_aside, record.id, until := int(time.time()) + kept)
            note(
                f"the sandbox {record.name} has reached its ttl, and its files are kept for "
                f"{format_duration(kept)} in {folder / record.files / 'workspace'}"
            )
        else:
            await in_thread(store.forget, record.id)
        self.is_removed = True
        self.journal("remove", by, cause=cause)
        return folder, until

    async def _bind(self, running: Running, agent: str, seat: Seat) -> None:
        session = await running.bind(agent, seat.task, seat.by, seat.placeholders)
        seat.placeholders = _placeholders(session)

    async def _checkpoint(self, by: str) -> None:
        await self.snapshot(None, by, automatic=True)
        automatic = [name for name, each in self.record.snapshots.items() if each.automatic]
        for name in automatic[:-CHECKPOINTS]:
            await self.remove_snapshot(name, by)

    def _seat(self, agent: str) -> Seat:
        if agent not in self.record.agents:
            reason = f"{agent[:80]!r} is not attached to the sandbox {self.record.name}"
            raise NotFound(reason, "attach it first")
        return self.record.agents[agent]

    def _shelved(self, name: str) -> Shelved:
        if name not in (shelf := self.record.snapshots):
            reason = f"the sandbox {self.record.name} has no snapshot {name[:80]!r}"
            raise NotFound(reason, suggest(name, shelf, "snapshots"))
        return shelf[name]


_SHOWN = (
    *("id", "name", "owner", "team", "visibility", "scope", "key", "profile", "runtime"),
    *("isolation", "persistence", "warm", "forked_from", "created_at", "expires_at"),
)


def _placeholders(session: Session) -> dict[str, str]:
    return {name: session.placeholders.of(name) for name in session.secrets}


def _described(name: str, shelved: Shelved) -> Snapshot:
    return Snapshot(name, shelved.created_at, shelved.size, shelved.automatic)
