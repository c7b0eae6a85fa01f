"""`Sandbox`. Its docstrings stand for `AsyncSandbox` too."""

import builtins
from collections.abc import Mapping
from typing import Self

from exeat.sandboxes.client.awaited import AsyncSandbox, Words
from exeat.sandboxes.client.line import StrPath
from exeat.sandboxes.client.pace import Blocking, at_once
from exeat.sandboxes.client.process import MAX_OUTPUT, Process
from exeat.sandboxes.client.remote import Remote
from exeat.sandboxes.client.results import Result
from exeat.sandboxes.terms import FileInfo, SandboxInfo, Scope, Snapshot, Visibility


class _Inner(AsyncSandbox):
    _pace = Blocking()


class Sandbox:
    """A lasting sandbox, found or made, with `agent` attached. Threads may share one.

        with exeat.Sandbox(agent="reviewer") as box:
            print(box.exec(["git", "--version"]).stdout)

    With a `name`, a `key` or a `scope` it outlasts the `with`, and the same words find it again.
    With none, leaving the `with` removes it. `ttl` is in seconds. The manager is that of `config`,
    by default ./exeat.yaml, and is started if it is not running.
    """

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
        self._inner = _Inner(
            name,
            agent=agent,
            task=task,
            profile=profile,
            key=key,
            scope=scope,
            team=team,
            visibility=visibility,
            ttl=ttl,
            config=config,
            remote=remote,
        )
        at_once(self._inner.__aenter__())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        at_once(self._inner.__aexit__())

    def __repr__(self) -> str:
        return f"<Sandbox {self.name}>"

    @property
    def id(self) -> str:
        return self._inner.id

    @property
    def name(self) -> str:
        return self._inner.name

    @property
    def created(self) -> bool:
        """Whether it was made just now, and not found."""
        return self._inner.created

    @classmethod
    def get(
        cls,
        name: str,
        *,
        agent: str | None = None,
        config: StrPath | None = None,
        remote: Remote | None = None,
    ) -> Self:
        """One that exists, by its name or id. `agent` is not attached, but runs its commands."""
        return cls._around(at_once(_Inner.get(name, agent=agent, config=config, remote=remote)))

    @classmethod
    def list(
        cls, *, config: StrPath | None = None, remote: Remote | None = None
    ) -> builtins.list[SandboxInfo]:
        """Those that the caller may see, oldest first."""
        return at_once(_Inner.list(config=config, remote=remote))

    def info(self) -> SandboxInfo:
        return at_once(self._inner.info())

    def exec(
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
        """Run a list of words, or a script for `/bin/sh`, to its end. It wakes the sandbox.

        With `check`, any exit code but 0 raises `CommandFailed`. With `approval`, it first waits
        for a person. Of a stream that is longer than `max_output` bytes, the middle is left out.
        """
        return at_once(
            self._inner.exec(
                command,
                agent=agent,
                cwd=cwd,
                env=env,
                input=input,
                timeout=timeout,
                check=check,
                approval=approval,
                max_output=max_output,
            )
        )

    def start(
        self,
        command: Words,
        *,
        agent: str | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        stdin: bool = False,
        terminal: tuple[int, int] | None = None,
    ) -> Process:
        """Start a command, to read its output as it comes. `terminal` is rows and columns."""
        starting = self._inner.start(
            command, agent=agent, cwd=cwd, env=env, timeout=timeout, stdin=stdin, terminal=terminal
        )
        return Process(at_once(starting))

    def read_bytes(self, path: str, *, offset: int = 0, limit: int | None = None) -> bytes:
        return at_once(self._inner.read_bytes(path, offset=offset, limit=limit))

    def read_text(self, path: str) -> str:
        """What is not UTF-8 is replaced."""
        return at_once(self._inner.read_text(path))

    def write(self, path: str, content: str | bytes, *, mode: int = 0o644) -> None:
        """It appears whole or not at all. Folders on the way are made."""
        at_once(self._inner.write(path, content, mode=mode))

    def list_files(self, path: str = "") -> builtins.list[FileInfo]:
        return at_once(self._inner.list_files(path))

    def upload(self, source: StrPath, path: str) -> None:
        """Copy a file to `path`, or what a folder holds into the folder `path`."""
        at_once(self._inner.upload(source, path))

    def download(self, path: str, target: StrPath) -> builtins.list[str]:
        """The reverse of `upload`. Returns the links that lead out, which are not copied."""
        return at_once(self._inner.download(path, target))

    def attach(self, agent: str, *, task: str | None = None) -> None:
        at_once(self._inner.attach(agent, task=task))

    def detach(self, agent: str) -> None:
        """Its processes, connections, placeholders and leases have ended when this returns."""
        at_once(self._inner.detach(agent))

    def hibernate(self) -> None:
        """Stop the processes and the compute charges, and keep the files."""
        at_once(self._inner.hibernate())

    def resume(self) -> None:
        at_once(self._inner.resume())

    def snapshot(self, name: str | None = None) -> Snapshot:
        return at_once(self._inner.snapshot(name))

    def restore(self, snapshot: str) -> None:
        """Every process ends, and the files become the snapshot's."""
        at_once(self._inner.restore(snapshot))

    def remove_snapshot(self, snapshot: str) -> None:
        at_once(self._inner.remove_snapshot(snapshot))

    def fork(
        self,
        name: str | None = None,
        *,
        agent: str | None = None,
        snapshot: str | None = None,
        key: str | None = None,
        visibility: Visibility | None = None,
        ttl: int | None = None,
    ) -> Self:
        """A new sandbox with a copy of the files, and `agent` or else this object's own."""
        forking = self._inner.fork(
            name, agent=agent, snapshot=snapshot, key=key, visibility=visibility, ttl=ttl
        )
        return self._around(at_once(forking))

    def remove(self) -> None:
        """Delete it, with its files and snapshots."""
        at_once(self._inner.remove())

    @classmethod
    def _around(cls, inner: _Inner) -> Self:
        box = object.__new__(cls)
        box._inner = inner
        return box
