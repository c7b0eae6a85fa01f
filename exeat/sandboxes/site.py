"""What all of one manager's sandboxes share: the station, the store, and the templates."""

import asyncio
import os
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from broker.chains import Chain
from broker.minting import Held
from exeat.admission import sandbox_spec
from exeat.config import Config
from exeat.cost.cgroups import Cgroup
from exeat.cost.hierarchies import usable_folders
from exeat.cost.processes import ProcessTable
from exeat.desk.furnishing import trust_files
from exeat.identity import Identity
from exeat.placement import Placement
from exeat.profiles import Profile
from exeat.runtimes.base import LastingSandbox, Limits, Mount
from exeat.runtimes.namespace.templates import Templates
from exeat.runtimes.programs import require_out_of_reach
from exeat.sandboxes.store import Store
from exeat.sandboxes.terms import WORKSPACE
from exeat.station import Station
from exeat.terminal import note
from exeat.trust import once_writable, sandbox_may_write
from policies.budgets import caps_compute
from policies.errors import Code, ExeatError, Refusal

REUSE = 600  # seconds for which a chain that has been signed is given to more sandboxes

# Not the loop's own, where a few long copies would hold up the sidecar's look-ups.
_THREADS = ThreadPoolExecutor(32, "sandboxes")


class Signed(NamedTuple):
    identity: Identity
    held: Held
    config: Config
    good_until: float


class Site:
    def __init__(self, station: Station, store: Store) -> None:
        self.station = station
        self.store = store
        self.templates = Templates()
        self.processes = ProcessTable()
        self.is_closing = False
        self._laying = threading.Lock()
        self._warned: set[str] = set()
        self._signed: dict[tuple[str, str | None], Signed] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        if any(needs_cgroup(self.config, each) for each in (None, *self.config.profiles.values())):
            usable_folders()  # under cgroups v2, this process must ask while it has no child

    @property
    def config(self) -> Config:
        return self.station.config

    def record(self, act: str, identifier: str, by: str, **members: object) -> None:
        about = {"act": act, "sandbox": identifier, "by": by, "project": self.config.project}
        self.station.record("sandbox", about | members)

    def warn_once(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            note(f"warning: {warning}")

    async def sign(self, agent: str, task: str | None) -> Signed:
        """The agent's chain under the configuration in force. Admit it, or else `give_back` it."""
        broker, now = self.station.broker, time.time()
        signed = self._signed.get((agent, task))
        if signed and (now > signed.good_until or broker.revoked(signed.held.chain)):
            signed = None
        while signed is None or signed.config is not self.config:
            if signed:
                await self.give_back(signed)
            config = self.config
            identity = Identity.of(config, agent, task)
            held = await asyncio.to_thread(identity.hold, config, self.station.home)
            good_until = now + min(REUSE, (held.chain.expires_at - now) / 10)
            signed = Signed(identity, held, config, good_until)
            if not config.broker:  # a broker's binding ends with the session that it was for
                self._signed = {k: its for k, its in self._signed.items() if its.good_until > now}
                self._signed[agent, task] = signed
        return signed

    async def give_back(self, signed: Signed) -> None:
        if signed.config.broker:
            await self.station.broker.release(signed.held.chain)

    async def look_at(self, agent: str, task: str | None) -> Chain:
        """For its floor and its profile. Raises if it has been revoked."""
        await self.give_back(signed := await self.sign(agent, task))
        self.require_standing(signed.held.chain)
        return signed.held.chain

    def require_standing(self, chain: Chain) -> None:
        if self.station.broker.revoked(chain):
            raise Refusal(Code.CHAIN_REVOKED, f"{chain.path} has been revoked", "stop this work")

    def files_to_lay(self) -> dict[Path, bytes]:
        """It blocks. The first call makes them, and the others wait for that."""
        with self._laying:
            return trust_files(self.station.ca_pem, self.config, self.station.home)

    def build(
        self, files: Path, placement: Placement, writable: bool, undo: ExitStack
    ) -> tuple[LastingSandbox, Cgroup | None]:
        """It blocks, and so does closing `undo`, which ends every process."""
        config, home, profile = self.config, self.station.home, placement.profile
        isolated = profile.model_copy(update={"workspace": "isolated"})
        # The name is no agent's. The home that goes by it is replaced below.
        spec = sandbox_spec(config, ".lasting", (), home, os.environ, profile=isolated)
        if any(mount.target == Path(WORKSPACE) for mount in spec.shared):
            raise ExeatError(
                f"the profile {placement.name} has a mount at {WORKSPACE}, where a lasting sandbox "
                "keeps its own files",
                f"mount it elsewhere, such as {WORKSPACE}/shared",
            )
        if shared := [mount.source for mount in spec.shared if mount.writable]:
            undo.enter_context(sandbox_may_write(shared, home))
        if placement.image and placement.image.startswith("/"):
            exposed = [*once_writable(home), *shared]
            require_out_of_reach("the image", Path(placement.image), exposed)
        cgroup = Cgroup.make(placement.limits) if needs_cgroup(config, profile) else None
        if cgroup:
            undo.callback(cgroup.close)
        spec = replace(
            spec,
            home=files / "home",
            own=(Mount(files / "workspace", Path(WORKSPACE), writable),),
            helpers=(),
            image=placement.image,
            limits=placement.limits,
            cgroups=cgroup.leaves if cgroup else (),
            templates=self.templates,
        )
        sandbox = placement.runtime.create(spec)
        undo.callback(sandbox.close)
        if not isinstance(sandbox, LastingSandbox):
            raise ExeatError(f"the sandboxes of the runtime {placement.runtime.name} can't last")
        return sandbox, cgroup

    def begin[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Work that must not stop half-way, whatever becomes of whoever asked for it."""
        task = asyncio.Task(work, loop=asyncio.get_running_loop(), eager_start=True)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def complete[T](self, work: Coroutine[Any, Any, T]) -> T:
        if self.is_closing:
            work.close()
            raise Refusal(Code.SHUTTING_DOWN, "the manager of sandboxes is shutting down")
        task = self.begin(work)
        try:
            if not task.done():
                await asyncio.wait([task])  # which passes no cancellation on
            return task.result()
        except asyncio.CancelledError:
            task.add_done_callback(_report_unheard)
            raise
        except OSError as error:
            raise ExeatError(f"can't keep the sandbox's files: {error.strerror or error}") from None

    async def settle(self) -> None:
        """Until all that was begun is over."""
        while pending := [task for task in self._tasks if not task.done()]:
            await asyncio.wait(pending)


async def seen_through[T](work: Awaitable[T]) -> T:
    """If cancelled, it still waits for the work's end before it says so."""
    future = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(future)
    finally:
        if not future.done():
            await asyncio.wait([future])


async def in_thread[*Args, T](work: Callable[[*Args], T], *args: *Args) -> T:
    return await seen_through(asyncio.get_running_loop().run_in_executor(_THREADS, work, *args))


def _report_unheard(task: asyncio.Task[Any]) -> None:
    """Its caller has gone. A refusal is then of no interest, but a fault is."""
    error = None if task.cancelled() else task.exception()
    if error and not isinstance(error, ExeatError):
        note(f"warning: a change to a sandbox failed: {error!r}")


def needs_cgroup(config: Config, profile: Profile | None) -> bool:
    """Any agent may be attached later, so any agent's cap counts."""
    limits = Limits(profile.cpus, profile.memory, profile.processes) if profile else Limits()
    agents = config.agents.values()
    budgets = [budget for agent in agents for budget in (agent.budget, agent.task_budget)]
    return limits != Limits() or config.prices is not None or caps_compute(budgets)
