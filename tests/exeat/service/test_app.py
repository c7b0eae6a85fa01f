"""The framework, with routes of its own."""

import asyncio
from dataclasses import dataclass

import aiohttp
import pytest
from aiohttp import web

from exeat.config.access import Role
from exeat.office.client import BrokerClient
from exeat.service import listening
from exeat.service.app import Api
from exeat.service.errors import Conflict, Forbidden, Unauthenticated, Unavailable
from exeat.service.listening import Site, bind, url_of
from exeat.service.principal import Principal
from exeat.service.routing import route
from policies.errors import Code, ExeatError, Refusal
from policies.model import Model

AUDITOR = Principal("ops", "person", roles={Role.AUDITOR: frozenset(["web"])})
ERRORS = {
    "conflict": Conflict("taken", "choose another"),
    "refusal": Refusal(Code.RATE_LIMITED, "too fast", "wait", retry_after=7),
}


class Wanted(Model):
    hosts: list[str] = []
    limit: int = 5


@dataclass
class World:
    who: object = AUDITOR
    url: str = ""


@route("POST", "/things/{number}", to=Role.AUDITOR, max_body=100)
def thing(number: int, query: Wanted, body: Wanted) -> list[object]:
    return [number, query, body]


@route("GET", "/fail/{how}", to=Role.AUDITOR)
def fail(how: str) -> None:
    raise ERRORS.get(how) or KeyError("hush-hush")


@route("GET", "/stream/{how}", to=Role.AUDITOR)
async def stream(request: web.Request, how: str) -> web.StreamResponse:
    reply = web.StreamResponse()
    await reply.prepare(request)
    await reply.write(b"first\n")
    if how == "broken":
        raise ExeatError("the disk has gone")
    return await asyncio.Future()


@pytest.fixture
async def world():
    async def authenticate(_):
        if isinstance(world.who, Exception):
            raise world.who
        return world.who

    world, listener = World(), bind("127.0.0.1:0", tls=False)
    site = Site(Api([thing, fail, stream], world, authenticate, recheck=0.02).app, 0)
    await site.start(listener, None)
    world.url, world.port = url_of(listener, tls=False), listener.getsockname()[1]
    async with aiohttp.ClientSession(world.url) as world.http:
        yield world
    await site.stop()


async def test_a_handler_gets_what_it_names_as_the_types_it_names(world):
    reply = await world.http.post("/things/7?hosts=a&hosts=b", json={"limit": 1})
    assert await reply.json() == [7, {"hosts": ["a", "b"], "limit": 5}, {"hosts": [], "limit": 1}]
    assert reply.headers["Cache-Control"] == "no-store"


@pytest.mark.parametrize(
    ("path", "body", "status", "said"),
    [
        ("/things/x", b"{}", 400, "integer"),
        ("/things/1?limt=3", b"{}", 400, "limt"),
        ("/things/1", b'{"limit": "hush-hush"}', 400, "limit"),
        ("/things/1", b"[" * 90, 400, "JSON"),
        ("/things/1", b" " * 101, 413, "100 bytes"),
        ("/nothing", b"", 404, "/nothing"),
    ],
)
async def test_bad_input_is_named_and_not_repeated(world, path, body, status, said):
    reply = await world.http.post(path, data=body)
    assert reply.status == status
    assert said in (await reply.json())["reason"]
    assert "hush" not in await reply.text()


async def test_a_body_with_no_length_has_the_same_limit(world):
    async def pieces():
        for _ in range(3):
            yield b" " * 50

    assert (await world.http.post("/things/1", data=pieces())).status == 413


async def test_another_site_can_change_nothing(world):
    reply = await world.http.post("/things/1", headers={"Sec-Fetch-Site": "cross-site"})
    assert reply.status == 403


@pytest.mark.parametrize("how", ERRORS)
async def test_a_client_raises_what_the_handler_raised(world, how):
    with pytest.raises(type(ERRORS[how])) as caught:
        await asyncio.to_thread(BrokerClient(world.url).get, f"/fail/{how}", object)
    assert vars(caught.value) == vars(ERRORS[how])


async def test_a_bug_tells_the_log_and_not_the_caller(world, caplog):
    reply = await world.http.get("/fail/bug")
    assert reply.status == 500
    assert "hush" not in await reply.text()
    assert "hush" in caplog.text


async def test_a_stream_that_fails_does_not_look_whole(world):
    with pytest.raises(Unavailable):
        await asyncio.to_thread(BrokerClient(world.url).get, "/stream/broken", bytes)


@pytest.mark.parametrize(
    "change", [Unauthenticated("revoked"), Forbidden("unlisted"), Principal("ops", "person")]
)
async def test_a_stream_outlasts_an_outage_and_not_its_callers_rights(world, change):
    reply = await world.http.get("/stream/endless")
    assert await reply.content.readline() == b"first\n"
    world.who = Unavailable("a store is down")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(reply.content.read(), 0.2)
    world.who = change
    with pytest.raises(aiohttp.ClientPayloadError):
        await asyncio.wait_for(reply.content.read(), 20)


async def test_a_connection_that_never_finishes_its_headers_is_closed(world, monkeypatch):
    monkeypatch.setattr(listening, "GREETING_SECONDS", 0.05)
    reader, writer = await asyncio.open_connection("127.0.0.1", world.port)
    writer.write(b"GET / HTTP/1.1\r\n")
    assert await asyncio.wait_for(reader.read(), 20) == b""
    writer.close()


def test_a_handler_cannot_ask_for_what_nobody_gives():
    with pytest.raises(TypeError, match="user"):
        route("GET", "/", to=Role.ADMIN)(lambda user: None)


def test_tokens_never_travel_in_clear():
    with pytest.raises(ExeatError, match="in clear"):
        bind("0.0.0.0:0", tls=False)
    with pytest.raises(ExeatError, match="loopback only"):
        BrokerClient("http://broker.test")
