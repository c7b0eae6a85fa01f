"""The launcher's side of `exeat run` in a sandbox: it makes the child's sandbox beside it.

The caller is not trusted. It chooses no path that is resolved out here: the sibling's files follow
the plan that was made for the first sandbox, before any agent ran.
"""

import asyncio
import os
import signal
import socket
import stat
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, ValidationError

from exeat.admission import sandbox_variables
from exeat.config import Config
from exeat.cost.warden import Warden
from exeat.desk import door
from exeat.desk.family import Family, Member
from exeat.desk.furnishing import furnish
from exeat.desk.orders import Order, malformed
from exeat.placement import Placement, place_sibling
from exeat.runtimes.base import Command, Limits, Sandbox, SandboxWithSiblings, readable
from exeat.runtimes.streams import RELAYED
from exeat.summary import summarise
from exeat.terminal import note
from policies.errors import ExeatError, Refusal
from policies.model import Model
from sidecar.entry import unidentified

PATIENCE = 30  # seconds, for a caller to say what it wants
MAX_WAITING = 256  # callers at one door that have not said it yet

# The caller's words are resolved by a program that is already wholly inside the sibling. Its init
# still holds the host's Python as /proc/self/exe.
_START = ("/bin/sh", "-c", 'cd -- "$1" 2>/dev/null; shift; exec "$@"', "exeat")
_FAILED = "the sibling sandbox failed, and the launcher has printed why"


class _Run(Model):
    kind: Literal["run"]
    name: str
    grant: str | None
    options: dict[Literal["allow", "deny", "capabilities", "secrets", "budget", "ttl"], list[str]]
    read_only: bool
    argv: list[str] = Field(min_length=1)
    folder: str
    environ: dict[str, str]
    env: list[str]
    piped: list[Literal[0, 1, 2]]


class Siblings:
    def __init__(
        self, family: Family, files: Mapping[Path, bytes], placement: Placement, warden: Warden
    ) -> None:
        self._family = family
        self._files = files
        self._sandboxes = {family.root.caller.sandbox: (placement, warden)}

    async def run(self, owner: Member, sandbox: Sandbox, command: Command) -> int:
        """The first sandbox's command. Returns once every sibling has gone too."""
        if not isinstance(sandbox, SandboxWithSiblings):
            return await sandbox.run(command)
        self._family.offers_siblings = True
        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self._answer(owner, sandbox))
            try:
                return await sandbox.run(command)
            except ExeatError as error:
                failure = error  # raised outside the group, which would wrap it
            finally:
                answering.cancel()
        raise failure

    async def _answer(self, owner: Member, sandbox: SandboxWithSiblings) -> None:
        """Until cancelled, which ends the siblings that were asked for at this door."""
        sandbox.door.setblocking(False)
        waiting = asyncio.Semaphore(MAX_WAITING)
        async with asyncio.TaskGroup() as visits:
            while True:
                await waiting.acquire()
                await readable(sandbox.door)
                try:
                    caller = sandbox.door.accept()[0]
                except OSError:  # out of descriptors, most likely
                    waiting.release()
                    await asyncio.sleep(0.1)
                else:
                    visits.create_task(self._visit(owner, sandbox, caller, waiting))

    async def _visit(
        self,
        owner: Member,
        beside: SandboxWithSiblings,
        caller: socket.socket,
        waiting: asyncio.Semaphore,
    ) -> None:
        with ExitStack() as stack, suppress(EOFError, TimeoutError):
            stack.enter_context(caller).setblocking(False)
            try:
                message, pipes = await asyncio.wait_for(_receive(caller), PATIENCE)
            finally:
                waiting.release()
            stack.callback(door.close_all, pipes)
            actor = owner
            try:
                asked = _checked(message, pipes)
                actor = _actor(owner, asked.environ)
                await self._start(actor, beside, asked, caller, pipes)
            except EOFError:
                pass
            except ExeatError as error:
                if isinstance(error, Refusal) and not actor.ended.is_set():
                    self._family.record_refusal(actor, error)
                _tell(caller, "failed", reason=error.reason, hint=error.hint)
            except Exception as error:  # one caller's trouble must not end its parent
                note(f"a sibling sandbox failed: {error!r}")
                _tell(caller, "failed", reason=_FAILED, hint="")

    async def _start(
        self,
        parent: Member,
        beside: SandboxWithSiblings,
        asked: _Run,
        caller: socket.socket,
        pipes: list[int],
    ) -> None:
        family = self._family
        order = Order.from_options(asked.name, asked.grant, asked.options.items())
        # With no secrets in the configuration, so that no error tells of their sources.
        variables = sandbox_variables(Config(family.config.project), asked.env, asked.environ)
        if "PATH" in asked.environ:
            variables.setdefault("PATH", asked.environ["PATH"])
        command = Command([*_START, asked.folder, *asked.argv], variables, self._files)
        above, its_warden = self._sandboxes[parent.caller.sandbox]
        placement = place_sibling(family.config, None if order.keys else order.name, above)
        read_only = asked.read_only or placement.profile.workspace == "ro"
        # With its parent's profile it shares its parent's limits, and ends when its parent does.
        own = placement is not above
        limits, ttl = (placement.limits, placement.profile.ttl) if own else (Limits(), None)
        with ExitStack() as undo:
            async with family.delegating(
                parent, order, confined=True, profile=placement.label
            ) as child:
                warden = Warden(child.caller.chain, limits, ttl, family.config.prices, its_warden)
                undo.callback(warden.close)
                sandbox = beside.sibling(read_only=read_only)
            undo.pop_all()
        self._sandboxes[child.caller.sandbox] = placement, warden
        streams = dict[int, int](zip(asked.piped, pipes, strict=True))
        life = asyncio.create_task(self._live(child, sandbox, command, caller, streams, pipes))
        ended = asyncio.create_task(child.ended.wait())
        try:
            await asyncio.wait((life, ended), return_when=asyncio.FIRST_COMPLETED)
        finally:
            ended.cancel()
            life.cancel()
            family.end(child)
            try:
                await _finish(life, sandbox, warden)
            finally:
                del self._sandboxes[child.caller.sandbox]
        if life.cancelled():
            raise ExeatError(f"{child.caller.chain.path} has been ended")
        if isinstance(error := life.exception(), ExeatError) and not isinstance(error, Refusal):
            note(f"a sibling sandbox failed: {error}")  # it may name the host's files
            raise ExeatError(_FAILED)
        lines = summarise(child.caller.refusals, child.caller.refused).splitlines()
        lines += [f"exeat: {line}" for line in warden.last_words]
        _tell(caller, "exited", code=warden.exit_code(life.result()), summary="\n".join(lines))

    async def _live(
        self,
        child: Member,
        sandbox: SandboxWithSiblings,
        command: Command,
        caller: socket.socket,
        streams: dict[int, int],
        pipes: list[int],
    ) -> int:
        listeners = await sandbox.listeners()
        child.address = "{}:{}".format(*listeners.proxy.getsockname())
        self._family.member(child.caller)  # raises if it was ended meanwhile
        await self._family.sidecar.attach(child.caller, listeners)
        _, warden = self._sandboxes[child.caller.sandbox]
        async with warden.watching(sandbox, child.caller, self._family.broker):
            return await self._attend(child, sandbox, command, caller, streams, pipes)

    async def _attend(
        self,
        child: Member,
        sandbox: SandboxWithSiblings,
        command: Command,
        caller: socket.socket,
        streams: dict[int, int],
        pipes: list[int],
    ) -> int:
        master = await sandbox.start(furnish(command, child, self._family.config), streams)
        door.close_all(pipes)
        early = []
        if master is not None:
            _tell(caller, "terminal", [master])
            os.close(master)
            while (message := await _next(caller))["kind"] != "go":
                early = [message]
            sandbox.proceed()
        exited = asyncio.create_task(sandbox.wait(lambda: _tell(caller, "stopped")))
        tasks = (
            exited,
            asyncio.create_task(_relay_signals(caller, sandbox, early)),
            asyncio.create_task(self._answer(child, sandbox)),
        )
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        code: int = (exited if exited in done else done.pop()).result()  # the others only raise
        return code


async def _finish(life: asyncio.Task[int], sandbox: Sandbox, warden: Warden) -> None:
    """Even if cancelled meanwhile: the trust record counts on every process having gone."""

    async def finish() -> None:
        await asyncio.gather(life, return_exceptions=True)
        await asyncio.to_thread(sandbox.close)
        await asyncio.to_thread(warden.close)

    finishing = asyncio.create_task(finish())
    try:
        await asyncio.shield(finishing)
    finally:
        await asyncio.shield(finishing)


def _checked(message: dict[str, Any], pipes: list[int]) -> _Run:
    with suppress(ValidationError):
        asked = _Run.model_validate(message)
        are_pipes = all(stat.S_ISFIFO(os.fstat(pipe).st_mode) for pipe in pipes)
        if are_pipes and len(set(asked.piped)) == len(asked.piped) == len(pipes):
            return asked
    raise malformed("the launcher does not understand this request", "use the sandbox's own exeat")


def _actor(owner: Member, environ: Mapping[str, str]) -> Member:
    """A sub-agent that shares the sandbox is known by its proxy password, as at the gate."""
    password = None
    with suppress(ValueError):
        password = urlsplit(environ.get("HTTPS_PROXY", "")).password
    if not password:
        return owner
    for member in owner.descendants():
        if member.password == password and member.caller.sandbox == owner.caller.sandbox:
            return member
    raise unidentified()


async def _relay_signals(
    caller: socket.socket, sandbox: SandboxWithSiblings, early: list[dict[str, Any]]
) -> Any:
    """Raises `EOFError` when the caller has gone."""
    while True:
        number = (early.pop() if early else await _next(caller)).get("signal")
        if type(number) is int and number in (*RELAYED, signal.SIGCONT):
            sandbox.signal(number)


async def _receive(caller: socket.socket) -> tuple[dict[str, Any], list[int]]:
    while True:
        await readable(caller)
        with suppress(BlockingIOError):
            return door.receive(caller)


async def _next(caller: socket.socket) -> dict[str, Any]:
    message, descriptors = await _receive(caller)
    door.close_all(descriptors)
    return message


def _tell(caller: socket.socket, kind: str, descriptors: Sequence[int] = (), **fields: Any) -> None:
    with suppress(OSError, ValueError):  # a caller that does not read is not waited for
        door.send(caller, kind, descriptors, **fields)
