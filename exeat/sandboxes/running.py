"""A sandbox from one start to the next stop: its processes, its door, and the agents at that."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack, ExitStack, suppress
from pathlib import Path

from exeat.cost.shared import SharedWarden
from exeat.placement import Placement, require_floor
from exeat.runtimes.base import LastingSandbox
from exeat.sandboxes.commands import Asked
from exeat.sandboxes.execution import Execution
from exeat.sandboxes.line import Line
from exeat.sandboxes.site import Site, in_thread, seen_through
from exeat.sandboxes.terms import Conflict, OverLimit
from exeat.session import Session
from exeat.terminal import note, printable
from policies.errors import ExeatError, Refusal
from sidecar.edge.doorway import Doorway
from sidecar.listeners import Listeners

BOOT_PATIENCE = 330  # seconds; an emulated machine on a busy host may take minutes


class Running:
    """One call at a time may start it, bind or unbind. `halt` may come at any time."""

    sandbox: LastingSandbox
    warden: SharedWarden
    _door: Doorway

    def __init__(self, site: Site, identifier: str, placement: Placement) -> None:
        self.id = identifier
        self.placement = placement
        self.sessions: dict[str, Session] = {}
        self.line = Line(self._break)
        self._site = site
        self._undo = ExitStack()
        self._chores: list[asyncio.Task[None]] = []
        self._halting: asyncio.Task[None] | None = None
        self._is_served = False
        self._last_words = self._failure = ""

    @property
    def is_alive(self) -> bool:
        return self._halting is None and self.line.is_open

    @property
    def commands(self) -> int:
        return sum(not execution.exit for execution in self.line.executions.values())

    async def start(self, files: Path, *, writable: bool) -> None:
        try:
            await self._start(files, writable)
        except BaseException:
            await self.halt("failed")
            raise

    async def bind(
        self, agent: str, task: str | None, by: str, placeholders: Mapping[str, str]
    ) -> Session:
        """Raises `Refusal` if the sandbox is under the agent's floor."""
        signed = await self._site.sign(agent, task)
        try:
            self._site.require_standing(chain := signed.held.chain)
            require_floor(signed.config, chain, self.placement.isolation, "this sandbox")
        except Refusal:
            await self._site.give_back(signed)
            raise
        session = await self._site.station.admit(
            signed.identity,
            held=signed.held,
            sandbox=self.id,
            runtime=self.placement.runtime.name,
            placement=self.placement,
            launched_by=by,
            placeholders=placeholders,
        )
        try:
            session.family.keep_apart()
            await self.warden.open(agent, session.caller)
            self._require_alive()
            session.enter(self._door)
        except BaseException:
            await session.end()
            self.warden.forget(agent)
            raise
        self.sessions[agent] = session
        self._choose_default()
        return session

    async def unbind(self, agent: str, cause: str) -> None:
        if not (session := self.sessions.pop(agent, None)):
            return
        root, executions = session.family.root, self._stop_all(agent, cause)
        session.sidecar.dismiss([member.caller for member in (root, *root.descendants())])
        try:
            for execution in executions:
                await execution.gone.wait()
            # Only now, or a process that it left would pass for the agent that remains.
            self._choose_default()
            await self.warden.catch_up()
        finally:
            await seen_through(self._settle(agent, session, None))

    async def exec(self, asked: Asked, agent: str | None) -> Execution:
        config, session = self._site.config, self.sessions[agent] if agent else None
        if session:  # a reload may have removed the agent, or raised its floor
            config.choose_agent(agent)
            require_floor(config, session.chain, self.placement.isolation, "this sandbox")
            self._site.require_standing(session.chain)
        await self.warden.clear(agent)
        self._require_alive()
        if len(self.line.executions) >= (limit := config.sandboxes.max_commands):
            raise OverLimit(
                f"{limit} commands are running in this sandbox, or have left a process running",
                "end some, or raise sandboxes.max_commands",
            )
        order = asked.as_order(config, session, str(self._door.address))
        execution = self.line.start(order, agent, asked.timeout)
        if not asked.stdin and not asked.terminal:
            execution.close_stdin()
        return execution

    async def halt(self, cause: str) -> None:
        """Returns once every process has gone, and every account is settled."""
        await seen_through(self._begin_halt(cause))

    async def _start(self, files: Path, writable: bool) -> None:
        site, station = self._site, self._site.station
        sandbox, cgroup = await in_thread(site.build, files, self.placement, writable, self._undo)
        laid = await in_thread(site.files_to_lay)
        listeners = await sandbox.listeners()
        for warning in sandbox.warnings:
            site.warn_once(warning)
        self.sandbox, executions = sandbox, self.line.executions
        self.warden = SharedWarden(
            station.broker,
            site.config.prices,
            sandbox.pid,
            cgroup,
            site.processes,
            lambda: {each.agent for each in executions.values() if not each.gone.is_set()},
        )
        await seen_through(self._open_door(listeners))
        await in_thread(sandbox.reside, laid, self.line.theirs)
        self.line.listen()
        chores = (self._watch(), self.warden.keep_charging(self._cut_off))
        self._chores = [*map(asyncio.create_task, chores)]
        with suppress(TimeoutError):
            await asyncio.wait_for(self.line.answered.wait(), BOOT_PATIENCE)
        if not (self.line.answered.is_set() and self.is_alive):
            await self.halt("failed")
            why = self._failure or self._last_words or "it did not answer"
            raise ExeatError(f"the sandbox did not start: {why}", "see `exeat doctor`")
        await self.warden.catch_up()

    async def _open_door(self, listeners: Listeners) -> None:
        station, runtime = self._site.station, self.placement.runtime.name
        self._door = await station.open_door(listeners, sandbox=self.id, runtime=runtime)
        self._is_served = True

    def _choose_default(self) -> None:
        """With two agents, what shows no password could be either's, so it is neither's."""
        if self.is_alive:
            callers = [session.caller for session in self.sessions.values()]
            self._door.give_to(callers[0] if len(callers) == 1 else self._door.keeper)

    def _stop_all(self, agent: str, cause: str) -> list[Execution]:
        its = [each for each in self.line.executions.values() if each.agent == agent]
        for execution in its:
            execution.stop(cause)
        return its

    def _cut_off(self, agent: str, refusal: Refusal) -> None:
        self._stop_all(agent, refusal.code.value)

    def _require_alive(self) -> None:
        if not self.is_alive:
            raise Conflict("the sandbox has just stopped", "try again, which starts it")

    async def _watch(self) -> None:
        try:
            await self.sandbox.wait(lambda: None)
        except ExeatError as error:
            self._failure = error.reason
            if self.is_alive and self.line.answered.is_set():
                note(f"the sandbox {self.id}: {printable(error.reason)}")
        self._break()

    def _break(self) -> None:
        self._begin_halt("crashed")

    def _begin_halt(self, cause: str) -> asyncio.Task[None]:
        if self._halting is None:
            self._halting = self._site.begin(self._halt(cause))
        return self._halting

    async def _halt(self, cause: str) -> None:
        """Each step is taken though another fails. An error here would meet every later act."""
        sessions, self.sessions = self.sessions, {}
        for execution in self.line.executions.values():
            execution.doom(cause)  # it may exit by itself, once its network has gone
        if cause == "crashed":  # nothing more that it says is heard
            self._last_words = printable(self.line.close(cause))
        try:
            async with AsyncExitStack() as afterwards:
                for agent, session in reversed(sessions.items()):
                    afterwards.push_async_callback(self._settle, agent, session, cause)
                afterwards.push_async_callback(self._end_processes, cause)
                if self._is_served:
                    self._site.station.close_door(self._door)
                if sessions:
                    await self.warden.catch_up()
        except Exception as error:
            note(f"warning: the sandbox {self.id} did not stop cleanly: {error}")

    async def _end_processes(self, cause: str) -> None:
        self.line.close(cause)
        if self._chores:
            watching, charging = self._chores
            self.sandbox.stop()
            charging.cancel()
            await asyncio.wait(self._chores, timeout=BOOT_PATIENCE)
            watching.cancel()
        await in_thread(self._undo.close)

    async def _settle(self, agent: str, session: Session, cause: str | None) -> None:
        """The last charge comes first, since a broker takes none once the session has ended."""
        try:
            await self.warden.close(agent, cause)
        finally:
            await session.end()
