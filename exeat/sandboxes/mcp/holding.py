"""The sandboxes that one MCP server may touch: those that it made, and those that it was given.

The model's names are this server's own, so it can't reach another sandbox by guessing one.
"""

import asyncio
import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from exeat.sandboxes.client.awaited import AsyncSandbox
from exeat.sandboxes.client.errors import OverLimit
from exeat.sandboxes.client.remote import Remote
from exeat.sandboxes.terms import SandboxInfo
from exeat.service.errors import Conflict, Forbidden, NotFound
from policies.errors import ExeatError

DEFAULT = "default"


@dataclass(frozen=True, slots=True, kw_only=True)
class Terms:
    """What whoever started the server chose. The model chooses none of it."""

    agent: str
    task: str | None = None
    profile: str | None = None
    key: str | None = None
    given: Sequence[str] = ()
    ttl: int | None = None
    max_sandboxes: int = 8
    max_output: int = 32_000
    approval: bool = False
    config: Path | None = None
    remote: Remote | None = None


class Holding:
    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._given: dict[str, AsyncSandbox] = {}
        self._made: dict[str, AsyncSandbox] = {}
        self._turn = asyncio.Lock()
        whose = ascii((terms.agent, terms.task, terms.key or os.urandom(16).hex()))
        self._prefix = f"mcp/{hashlib.sha256(whose.encode()).hexdigest()[:32]}/"

    async def open(self, me: str) -> None:
        """`me` is the name under which the manager knows this process."""
        for name in self.terms.given:
            box = await self._existing(name)
            self._require_alone(await box.info())
            await box.attach(self.terms.agent, task=self.terms.task)
            self._given[name] = box
        for info in await AsyncSandbox.list(config=self.terms.config, remote=self.terms.remote):
            if (info.owner, info.scope) == (me, "conversation") and info.key.startswith(
                self._prefix
            ):
                self._made[info.key.removeprefix(self._prefix)] = await self._existing(info.id)

    async def close(self) -> None:
        """Without a key nothing could find them again."""
        for box in self._made.values() if self.terms.key is None else ():
            with suppress(ExeatError):
                await box.remove()

    async def describe(self) -> dict[str, SandboxInfo]:
        found = {}
        for name, box in (self._made | self._given).items():
            try:
                found[name] = await box.info()
            except NotFound:  # it has expired, or somebody has removed it
                self._made.pop(name, None)
                self._given.pop(name, None)
        return found

    async def find(self, name: str | None) -> AsyncSandbox:
        """With no name: the first that was given, or else one that is made when first needed."""
        name = name or next(iter(self.terms.given), DEFAULT)
        if name == DEFAULT:
            async with self._turn:
                if DEFAULT not in await self.describe():
                    await self._make(DEFAULT, None)
        if not (box := self._given.get(name) or self._made.get(name)):
            raise NotFound(f"there is no sandbox {name!r}", "list_sandboxes shows them")
        self._require_alone(info := await box.info())
        if not info.agents:  # a fork would have the agent again, and outside its task's budget
            raise Forbidden(f"{self.terms.agent} has been detached from the sandbox {name}")
        return box

    async def make(self, name: str, source: AsyncSandbox | None = None) -> None:
        async with self._turn:
            if name in await self.describe():
                raise Conflict(f"there is a sandbox {name} already", "choose another name")
            await self._make(name, source)

    async def remove(self, name: str) -> None:
        if name in self._given:
            raise Forbidden(f"the sandbox {name} was given to this server, so it stays")
        if name not in self._made:
            raise NotFound(f"there is no sandbox {name!r}", "list_sandboxes shows them")
        with suppress(NotFound):  # it has expired
            self._require_alone(await (box := self._made[name]).info())
            await box.remove()
        self._made.pop(name, None)

    async def _make(self, name: str, source: AsyncSandbox | None) -> None:
        terms, key = self.terms, self._prefix + name
        if len(self._made) >= terms.max_sandboxes:
            raise OverLimit(f"this server may make {terms.max_sandboxes} sandboxes", "remove one")
        if source:
            self._made[name] = await source.fork(key=key, ttl=terms.ttl)
            return
        self._made[name] = await AsyncSandbox(
            agent=terms.agent,
            task=terms.task,
            profile=terms.profile,
            key=key,
            ttl=terms.ttl,
            config=terms.config,
            remote=terms.remote,
        )

    async def _existing(self, name: str) -> AsyncSandbox:
        terms = self.terms
        return await AsyncSandbox.get(
            name, agent=terms.agent, config=terms.config, remote=terms.remote
        )

    def _require_alone(self, info: SandboxInfo) -> None:
        """Agents in one sandbox can take each other's rights."""
        ours = (self.terms.agent, self.terms.task)
        if others := [each.path for each in info.agents if (each.agent, each.task) != ours]:
            reason = f"{others[0]} is attached to the sandbox {info.name} too"
            raise Forbidden(reason, "a person must detach it, or give this server a fork")
