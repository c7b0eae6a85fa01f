"""Several agents behind one sidecar, coming and going while a listener stays."""

import asyncio
import base64
import socket
from contextlib import asynccontextmanager

import pytest

from exeat.config import load
from exeat.identity import Identity
from exeat.station import Station
from sidecar.listeners import Listeners
from tests.support.serve import Project
from tests.support.upstream import Upstream


@pytest.fixture
def upstream():
    with Upstream() as server:
        yield server


def agents(upstream, **methods):
    rule = {"host": f"127.0.0.1:{upstream.port}", "addresses": ["127.0.0.1/32"]}
    return {"agents": {name: {"allow": [rule | {"methods": m}]} for name, m in methods.items()}}


@pytest.fixture
def project(tmp_path, monkeypatch, upstream):
    project = Project(tmp_path, agents(upstream, coder=["GET", "POST"], reviewer=["GET"]))
    monkeypatch.setenv("EXEAT_HOME", str(project.home))
    return project


@asynccontextmanager
async def opened(project, credential=None):
    async with Station.open(load(project.file)) as station:
        listeners = Listeners(socket.create_server(("127.0.0.1", 0)))
        yield station, await station.open_door(listeners, sandbox="box", credential=credential)


async def admitted(station, name, task=None):
    return await station.admit(Identity.of(station.config, name, task), sandbox="box")


def login(password):
    basic = base64.b64encode(f"x:{password}".encode()).decode()
    return f"Proxy-Authorization: Basic {basic}\r\n" if password else ""


async def status(door, upstream, method="GET", password=None):
    reader, writer = await asyncio.open_connection(*door.address)
    host = f"127.0.0.1:{upstream.port}"
    head = f"{method} http://{host}/ HTTP/1.1\r\nHost: {host}\r\nContent-Length: 0\r\n"
    writer.write(f"{head}{login(password)}\r\n".encode())
    line = await reader.readline()
    writer.close()
    return int(line.split()[1])


async def test_with_no_agent_all_is_refused_and_recorded(project, upstream):
    async with opened(project) as (_, door):
        assert await status(door, upstream) == 403
    [row] = project.rows()
    assert (row.agent, row.code, row.sandbox) == ("unbound", "not_bound", "box")
    assert upstream.received == b""


async def test_an_agent_is_bound_later_and_leaves_again(project, upstream):
    async with opened(project) as (station, door):
        session = await admitted(station, "coder")
        password = session.enter(door, default=True)
        assert await status(door, upstream, "POST") == 200
        await session.end()
        assert await status(door, upstream, "POST") == 403
        assert await status(door, upstream, "POST", password) == 407
    assert len(project.rows(decision="allow")) == 1


async def test_a_password_gives_its_own_agents_rights_and_none_gives_none(project, upstream):
    async with opened(project) as (station, door):
        coder = (await admitted(station, "coder")).enter(door)
        reviewer = (await admitted(station, "reviewer")).enter(door)
        got = [await status(door, upstream, "POST", each) for each in (coder, reviewer, None, "x")]
    assert got == [200, 403, 407, 407]


async def test_a_doors_own_password_names_its_default(project, upstream):
    async with opened(project, credential="own") as (station, door):
        assert await status(door, upstream, password="own") == 403
        (await admitted(station, "reviewer")).enter(door, default=True)
        assert await status(door, upstream, password="own") == 200
        assert await status(door, upstream) == 407


async def test_ending_closes_that_agents_idle_connections_alone(project, upstream):
    async with opened(project) as (station, door):
        sessions = [await admitted(station, name) for name in ("coder", "reviewer")]
        streams = []
        for session in sessions:
            reader, writer = await asyncio.open_connection(*door.address)
            line = f"CONNECT 127.0.0.1:{upstream.port} HTTP/1.1\r\n"
            writer.write(f"{line}{login(session.enter(door))}\r\n".encode())
            assert b" 200 " in await reader.readuntil(b"\r\n\r\n")
            streams.append((reader, writer))
        await sessions[0].end()
        assert await asyncio.wait_for(streams[0][0].read(), 5) == b""
        streams[1][1].write(f"GET / HTTP/1.1\r\nHost: 127.0.0.1:{upstream.port}\r\n\r\n".encode())
        assert b" 200 " in await streams[1][0].readline()


async def test_an_agent_that_cannot_follow_a_reload_keeps_no_other_from_it(project, upstream):
    async with opened(project) as (station, door):
        coder = (await admitted(station, "coder")).enter(door)
        task = (await admitted(station, "reviewer", "T-1")).enter(door)
        narrower = agents(upstream, coder=["GET"], reviewer=["GET"])
        narrower["agents"]["T-1"] = {"parent": "reviewer"}  # the task's account is now taken
        project.write(narrower)
        await station.reload(load(project.file))
        assert await status(door, upstream, "POST", coder) == 403
        assert await status(door, upstream, "GET", coder) == 200
        assert await status(door, upstream, "GET", task) == 403
