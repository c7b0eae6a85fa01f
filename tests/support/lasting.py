"""A real manager of lasting sandboxes, in the test's own loop.

async with Yard(tmp_path, monkeypatch, {"agents": {...}}) as yard:
    await yard.create("box", agent="coder")
    assert await yard.out("box", "echo hello") == "hello"
"""

import asyncio
import json
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from exeat.config import load
from exeat.sandboxes.manager import Manager
from exeat.sandboxes.terms import Order
from exeat.station import Station
from tests.support.serve import Project

BY = "ops"


class Ran(NamedTuple):
    code: int
    out: str
    err: str
    stopped: str | None


class Yard:
    """It may be entered again, as a manager that has been restarted."""

    def __init__(self, folder, monkeypatch, config=None, project=None):
        self.project = project or Project(folder, config or {})
        self.top = self.project.home / "sandboxes" / self.project.name
        monkeypatch.setenv("EXEAT_HOME", str(self.project.home))
        monkeypatch.setenv("PATH", "/usr/bin:/bin")
        monkeypatch.chdir(self.project.work)

    async def __aenter__(self):
        async with AsyncExitStack() as stack:
            self.station = await stack.enter_async_context(Station.open(load(self.project.file)))
            self.manager = await stack.enter_async_context(Manager.open(self.station))
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def reload(self, config):
        self.project.write(config)
        await self.station.reload(load(self.project.file))

    async def create(self, name=None, **options):
        return await self.manager.create(Order(owner=BY, name=name, **options))

    async def start(self, name, script, **options):
        return await self.manager.exec(name, ["bash", "-c", script], by=BY, **options)

    async def run(self, name, script, **options):
        return await finish(await self.start(name, script, **options))

    async def out(self, name, script, **options):
        ran = await self.run(name, script, **options)
        assert ran.code == 0, ran
        return ran.out.strip()

    async def write(self, name, path, content, **options):
        await self.manager.write_file(name, path, chunks(content), by=BY, **options)

    async def read(self, name, path):
        return await gathered(await self.manager.read_file(name, path, by=BY))

    async def state(self, name):
        return (await self.manager.get(name)).state

    async def workspace(self, name):
        [folder] = (self.top / (await self.manager.get(name)).id).glob("files-*/workspace")
        return folder

    def folders(self):
        return sorted(path.name for path in self.top.iterdir() if path.is_dir())

    def records(self, kind):
        files = sorted(self.project.home.rglob("*.jsonl"))
        lines = (json.loads(line) for file in files for line in file.read_text().splitlines())
        records = (line.get("record", line) for line in lines)
        return [record for record in records if record.get("type") == kind]


async def finish(execution):
    said = {"stdout": b"", "stderr": b""}
    async for output in execution:
        said[output.stream] += output.data
    ended = await execution.wait()
    return Ran(ended.code, said["stdout"].decode(), said["stderr"].decode(), ended.stopped)


async def chunks(content):
    yield content


async def gathered(download):
    return b"".join([chunk async for chunk in download])


async def until(condition, what, seconds=60):
    """`condition` is a coroutine function."""
    deadline = time.monotonic() + seconds
    while not (value := await condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        await asyncio.sleep(0.05)
    return value


def host_processes(marker):
    """Those on the host whose command line has `marker`."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            found += [int(folder.name)] * (marker.encode() in (folder / "cmdline").read_bytes())
    return found
