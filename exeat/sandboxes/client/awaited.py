"""`AsyncSandbox`, which also does the work of `Sandbox`."""

import builtins
import os
from base64 import b64encode
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

from exeat.sandboxes.client.line import Line, StrPath, path_of, target_of
from exeat.sandboxes.client.pace import Awaiting, Pace
from exeat.sandboxes.client.process import MAX_OUTPUT, AsyncProcess
from exeat.sandboxes.client.remote import Remote
from exeat.sandboxes.client.results import Result, built, info_of
from exeat.sandboxes.terms import FileInfo, SandboxInfo, Scope, Snapshot, Visibility
from exeat.service.errors import NotFound
from policies.errors import ExeatError

type Words = str | Sequence[StrPath]
"""A program and its arguments, or else a script for `/bin/sh`."""


class AsyncSandbox:
    """As `Sandbox`. It is found or made by `await`, or by `async with`."""

    _pace: ClassVar[Pace] = Awaiting()

    id: str
    name: str
    created: bool
    """Whether it was made just now, and not found."""

    def __init__(
        self,
        name: str | None = None,
        *,
        agent: str | None = None,
        task: str | None = None,
        profile: str | None = None,
        key: str | None = None,
        scope: Scope | None = None,
        team: str | None = None,
        visibility: Visibility | None = None,
        ttl: int | None = None,
        config: StrPath | None = None,
        remote: Remote | None = None,
    ) -> None:
        self._line = Line(target_of(config, remote), self._pace)
        self._agent = agent
        scope = scope_for(scope, key)
        self._is_temporary = name is None and scope is None
        wish = {"name": name, "agent": agent, "task": task, "profile": profile, "key": key}
        more = {"scope": scope, "team": team, "visibility": visibility, "ttl": ttl}
        self._wish: dict[str, object] | None = {**wish, **more, "reuse": name is not None}

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._wish is not None:
            answer = await self._line.call("POST", "/v1/sandboxes", self._wish)
            self._become(answer["sandbox"], created=answer["created"])
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._is_temporary:
            with suppress(NotFound):
                await self.remove()

    def __repr__(self) -> str:
        return f"<AsyncSandbox {'not yet awaited' if self._wish else self.name}>"

    @classmethod
    async def get(
        cls,
        name: str,
        *,
        agent: str | None = None,
        config: StrPath | None = None,
        remote: Remote | None = None,
    ) -> Self:
        box = cls(name, agent=agent, config=config, remote=remote)
        box._become(await box._line.call("GET", path_of(name)), created=False)
        return box

    @classmethod
    async def list(
        cls, *, config: StrPath | None = None, remote: Remote | None = None
    ) -> builtins.list[SandboxInfo]:
        line = Line(target_of(config, remote), cls._pace)
        return [*map(info_of, await line.call("GET", "/v1/sandboxes"))]

    async def info(self) -> SandboxInfo:
        return info_of(await self._line.call("GET", self._path()))

    async def exec(
        self,
        command: Words,
        *,
        agent: str | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        input: str | bytes | None = None,
        timeout: float | None = None,
        check: bool = False,
        approval: bool = False,
        max_output: int = MAX_OUTPUT,
    ) -> Result:
        data = input.encode() if isinstance(input, str) else input
        more = {"input": (data and b64encode(data).decode()) or None, "approval": approval}
        async with await self._start(command, agent, cwd, env, timeout, more) as process:
            result = await process.wait(max_output=max_output)
        return result.check() if check else result

    async def start(
        self,
        command: Words,
        *,
        agent: str | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        stdin: bool = False,
        terminal: tuple[int, int] | None = None,
    ) -> AsyncProcess:
        size = terminal and {"rows": terminal[0], "columns": terminal[1]}
        more = {"stdin": stdin, "terminal": size}
        return await self._start(command, agent, cwd, env, timeout, more)

    async def read_bytes(self, path: str, *, offset: int = 0, limit: int | None = None) -> bytes:
        content = bytearray()
        with await self._line.open("GET", self._path("file"), path=path) as reply:
            while (limit is None or len(content) < limit) and (piece := await reply.piece()):
                content += piece[offset:]
                offset = max(0, offset - len(piece))
        return bytes(content[:limit])

    async def read_text(self, path: str) -> str:
        return (await self.read_bytes(path)).decode(errors="replace")

    async def write(self, path: str, content: str | bytes, *, mode: int = 0o644) -> None:
        data = content.encode() if isinstance(content, str) else content
        await self._line.call("PUT", self._path("file"), data, path=path, mode=mode)

    async def list_files(self, path: str = "") -> builtins.list[FileInfo]:
        found = await self._line.call("GET", self._path("folder"), path=path)
        return [built(FileInfo, each) for each in found]

    async def upload(self, source: StrPath, path: str) -> None:
        from exeat.sandboxes.client import copying

        content, mode = await self._pace.do(partial(copying.packed, Path(source)))
        with content:
            if mode is None:
                await self._line.call("PUT", self._path("archive"), content, path=path)
            else:
                await self._line.call("PUT", self._path("file"), content, path=path, mode=mode)

    async def download(self, path: str, target: StrPath) -> builtins.list[str]:
        from exeat.sandboxes.client import copying

        is_folder, do = await self._is_folder(path), self._pace.do
        route = self._path("archive" if is_folder else "file")
        with copying.spool() as content, await self._line.open("GET", route, path=path) as reply:
            while piece := await reply.piece():
                await do(partial(content.write, piece))
            if is_folder:
                return await do(partial(copying.place_folder, content, Path(target)))
            mode = int(reply.headers[b"exeat-mode"], 8)
            await do(partial(copying.place_file, content, Path(target), mode))
        return []

    async def attach(self, agent: str, *, task: str | None = None) -> None:
        await self._line.call("POST", self._path("agents"), {"agent": agent, "task": task})

    async def detach(self, agent: str) -> None:
        await self._line.call("DELETE", self._path("agents", agent))

    async def hibernate(self) -> None:
        await self._line.call("POST", self._path("hibernate"))

    async def resume(self) -> None:
        await self._line.call("POST", self._path("resume"))

    async def snapshot(self, name: str | None = None) -> Snapshot:
        answer = await self._line.call("POST", self._path("snapshots"), {"name": name})
        return built(Snapshot, answer)

    async def restore(self, snapshot: str) -> None:
        await self._line.call("POST", self._path("restore"), {"snapshot": snapshot})

    async def remove_snapshot(self, snapshot: str) -> None:
        await self._line.call("DELETE", self._path("snapshots", snapshot))

    async def fork(
        self,
        name: str | None = None,
        *,
        agent: str | None = None,
        snapshot: str | None = None,
        key: str | None = None,
        visibility: Visibility | None = None,
        ttl: int | None = None,
    ) -> Self:
        agent, scope = agent or self._agent, scope_for(None, key)
        wish = {"name": name, "agent": agent, "snapshot": snapshot, "scope": scope, "key": key}
        more = {"visibility": visibility, "ttl": ttl}
        answer = await self._line.call("POST", self._path("forks"), {**wish, **more})
        fork = object.__new__(type(self))
        fork._line, fork._agent, fork._is_temporary = self._line, agent, not (name or scope)
        fork._become(answer, created=True)
        return fork

    async def remove(self) -> None:
        await self._line.call("DELETE", self._path())

    def _become(self, info: Mapping[str, str], *, created: bool) -> None:
        self.id, self.name, self.created, self._wish = info["id"], info["name"], created, None

    def _path(self, *more: str) -> str:
        if self._wish is not None:
            raise ExeatError("this sandbox has not been made yet", "await it, or use `async with`")
        return path_of(self.id, *more)

    async def _is_folder(self, path: str) -> bool:
        above, _, name = path.rstrip("/").rpartition("/")
        if name in ("", ".") or path.rstrip("/") == "/workspace":
            return True
        with suppress(NotFound):
            found = await self.list_files(above)
            return any((each.name, each.kind) == (name, "folder") for each in found)
        return False

    async def _start(
        self,
        command: Words,
        agent: str | None,
        cwd: str | None,
        env: Mapping[str, str] | None,
        timeout: float | None,
        more: Mapping[str, object],
    ) -> AsyncProcess:
        words = ("/bin/sh", "-c", command) if isinstance(command, str) else command
        body = {
            "argv": [*map(os.fsdecode, words)],
            "agent": self._agent if agent is None else agent,
        }
        rest = {"cwd": cwd, "env": dict(env) if env else None, "timeout": timeout}
        reply = await self._line.open("POST", self._path("commands"), {**body, **rest, **more})
        return AsyncProcess(self._line, reply)


def scope_for(scope: Scope | None, key: str | None) -> Scope | None:
    return scope or (None if key is None else "conversation")
