"""The managers that a console reaches, each on behalf of whoever has signed in."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from exeat.config.access import Role
from exeat.sandboxes.api import vouching
from exeat.sandboxes.api.bodies import Obtained, Overview, Wish
from exeat.sandboxes.client.line import Line, path_of
from exeat.sandboxes.client.local import Local
from exeat.sandboxes.client.pace import Awaiting
from exeat.sandboxes.client.remote import Remote
from exeat.sandboxes.terms import SandboxInfo
from exeat.service.errors import Forbidden, NotFound, Unauthenticated, Unavailable
from exeat.service.principal import Principal
from exeat.service.service import Service
from policies.errors import ExeatError

LOCAL = "local"
SURVEY_SECONDS = 5
MAX_ANSWER = 8 * 2**20  # bytes; a host is not trusted, and this is parsed on the broker's loop

_INFO, _INFOS = TypeAdapter(SandboxInfo), TypeAdapter(list[SandboxInfo])


class HostView(BaseModel):
    host: str
    problem: str | None = None
    sandboxes: list[SandboxInfo] = []
    agents: list[str] = []
    """Those that the caller may attach."""
    profiles: list[str] = []


class Hosts:
    """The manager decides who may do what. These only say who is asking."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def survey(self, who: Principal) -> list[HostView]:
        names = [LOCAL] * self._has_local() + [*self._service.config.sandboxes.hosts]
        return await asyncio.gather(*(self._view(who, host) for host in dict.fromkeys(names)))

    async def create(self, who: Principal, host: str, wish: Wish) -> SandboxInfo:
        async with self._line(who, host) as line:
            answer = await line.call("POST", "/v1/sandboxes", wish.model_dump())
            return Obtained.model_validate(answer).sandbox

    async def attach(
        self, who: Principal, host: str, name: str, agent: str, task: str | None = None
    ) -> SandboxInfo:
        body = {"agent": agent, "task": task}
        return await self._change(who, host, "POST", path_of(name, "agents"), body)

    async def detach(self, who: Principal, host: str, name: str, agent: str) -> SandboxInfo:
        return await self._change(who, host, "DELETE", path_of(name, "agents", agent))

    async def hibernate(self, who: Principal, host: str, name: str) -> SandboxInfo:
        return await self._change(who, host, "POST", path_of(name, "hibernate"))

    async def resume(self, who: Principal, host: str, name: str) -> SandboxInfo:
        return await self._change(who, host, "POST", path_of(name, "resume"))

    async def _change(
        self, who: Principal, host: str, method: str, path: str, body: Any = None
    ) -> SandboxInfo:
        async with self._line(who, host) as line:
            return _INFO.validate_python(await line.call(method, path, body))

    async def _view(self, who: Principal, host: str) -> HostView:
        config, is_local = self._service.config, self._is_local(host)
        try:
            if is_local and not self._is_in_use():  # looking at a page starts no manager
                return HostView(host=host, agents=[*config.agents], profiles=[*config.profiles])
            async with self._line(who, host, None if is_local else SURVEY_SECONDS) as line:
                about = Overview.model_validate(await line.call("GET", "/v1/manager"))
                found = _INFOS.validate_python(await line.call("GET", "/v1/sandboxes"))
        except ExeatError as error:
            return HostView(host=host, problem=str(error))
        return HostView(host=host, sandboxes=found, agents=about.agents, profiles=about.profiles)

    @asynccontextmanager
    async def _line(
        self, who: Principal, host: str, seconds: float | None = None
    ) -> AsyncIterator[Line]:
        try:
            async with self._target(who, host) as target:
                async with asyncio.timeout(seconds or vouching.PASS_SECONDS):
                    yield Line(target, Awaiting(), MAX_ANSWER)
        except TimeoutError:
            raise Unavailable(f"the host {host} did not answer in time") from None
        except ValidationError:
            raise Unavailable(f"the answer of the host {host} can't be read") from None
        except Unauthenticated:  # the host's word must not sign anybody out here
            hint = f"set sandboxes.hosts.{host}.identity to the name that it joins under"
            raise Unavailable(f"the host {host} did not take the broker's pass", hint) from None

    @asynccontextmanager
    async def _target(self, who: Principal, host: str) -> AsyncIterator[Local | Remote]:
        if self._is_local(host):
            who.require(Role.ADMIN)  # the socket gives every right
            yield self._local()
            return
        if not (listed := self._service.config.sandboxes.hosts.get(host)):
            raise NotFound(f"there is no host {host[:80]!r}", "add it to sandboxes.hosts")
        if not (caller := vouching.caller_of(who)):
            raise Forbidden(f"{who.name} may not use sandboxes")
        papers, identity = self._service.stores.papers, listed.identity or f"token:{host}"
        word = await asyncio.to_thread(vouching.issue_pass, papers, caller, identity)
        try:
            yield Remote(listed.url, word, listed.ca_file)
        finally:
            await asyncio.to_thread(vouching.end_pass, papers, word)

    def _has_local(self) -> bool:
        return self._service.face == "console" and self._service.config.named is not None

    def _is_local(self, host: str) -> bool:
        return host == LOCAL and self._has_local()

    def _local(self) -> Local:
        return Local.of(self._service.config.named, self._service.home)

    def _is_in_use(self) -> bool:
        """Whether a manager has ever run for this file."""
        return self._local().lock.exists()
