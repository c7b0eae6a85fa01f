"""One worker's porch and sessions, in this process, where its limits can be made small."""

import asyncio
import socket
import ssl
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from functools import partial

import pytest

from exeat.config import load
from exeat.gateway import guests as guests_module
from exeat.gateway import sources
from exeat.gateway.certificate import Certificate
from exeat.gateway.guests import Guests
from exeat.gateway.passwords import Seal
from exeat.gateway.registry import KIND
from exeat.gateway.sources import source_for
from exeat.station import Station
from policies.errors import Code, ExeatError, Refusal
from sidecar import dialler
from sidecar.authority import Authority
from sidecar.caller import MAX_LOOKUPS
from sidecar.edge import porch
from tests.support.gateway import ask, login, revoke, with_registry
from tests.support.programs import wait_until
from tests.support.upstream import reply
from tests.support.wire import PATIENCE, Wire, head
from tokenizer.secret import Secret

off = asyncio.to_thread  # the clients block


class Watched:
    """A source that counts its calls, and lets a test get in after one."""

    def __init__(self, source):
        self.source, self.calls, self.after = source, Counter(), {}

    def __getattr__(self, name):
        def call(*arguments):
            self.calls[name] += 1
            result = getattr(self.source, name)(*arguments)
            self.after.get(name, lambda: None)()
            return result

        return call


class Here:
    def connect(self, source="127.0.0.1"):
        return socket.create_connection(self.address, PATIENCE, (source, 0))


@pytest.fixture
def serving(own, monkeypatch):
    monkeypatch.setenv("EXEAT_HOME", str(own.project.home))
    monkeypatch.setattr(guests_module, "TICK", 0.02)

    @asynccontextmanager
    async def serving(idle=300, plain=False, **sections):
        own.project.write(own.config | sections)
        config, here = load(own.project.file), Here()
        with source_for(config) as source:
            ca = source.charter().ca.encode()
            context = Certificate(None, authority := Authority(ca), ["127.0.0.1"]).context
            async with Station.open(config, authority=authority) as here.station:
                here.source, here.replaced = Watched(source), asyncio.Event()
                here.guests = Guests(here.station, here.source, Seal(ca), idle, alone=True)
                sock = socket.create_server(("127.0.0.1", 0))
                here.address = sock.getsockname()
                await here.guests.listen(sock, context, plain=plain)
                keeping = asyncio.create_task(here.guests.keep(here.replaced.set))
                try:
                    yield here
                finally:
                    keeping.cancel()

    return serving


async def get(guest, here, scene, **options):
    return await off(partial(guest.get, here, scene.host, **options))


async def until(condition):
    await off(wait_until, condition, "it")


async def test_made_up_passwords_reach_neither_the_broker_nor_much_of_the_log(own, serving):
    async with serving() as here:
        guest = own.guest("writer")
        start = guest.password[:-4]
        for number in range(60):
            guest.login = login(f"{start}{number:04}" if number % 2 else f"guess-{number}")
            assert (await get(guest, here, own)).status == 407
        assert here.source.calls["admit"] == 0
        assert 'code="proxy_auth_required"} 60' in here.station.sidecar.metrics()
    assert porch.GUESS_BURST <= len(own.project.rows()) < 40
    assert own.site.received == b""


async def test_the_seal_alone_admits_nobody(own, serving):
    async with serving() as here:
        guest = own.guest("writer")
        assert (await get(guest, here, own)).status == 200
        seal = Seal((own.project.home / "keys/gateway-ca.pem").read_bytes())
        guest.login, real = login(seal.new_password(guest.id)), guest.login
        assert (await get(guest, here, own)).status == 407
        guest.login = real
        assert (await get(guest, here, own)).status == 200


async def test_a_crowd_is_admitted_once_and_a_revoked_one_is_asked_about_once(own, serving):
    async with serving() as here:
        guest, gone = own.guest("writer"), own.guest("writer")
        revoke(own.project, gone.id)
        for each, status in ((guest, 200), (gone, 407), (gone, 407)):
            answers = await asyncio.gather(*(get(each, here, own) for _ in range(3)))
            assert {answer.status for answer in answers} == {status}
        assert (here.source.calls["admit"], len(here.station.sessions)) == (2, 1)


async def test_a_revocation_during_admission_is_not_missed(own, serving, monkeypatch):
    monkeypatch.setattr(guests_module, "ROLL_CALL", 3600)
    async with serving() as here:
        guest, release = own.guest("writer"), threading.Event()
        here.source.after["admit"] = lambda: (revoke(own.project, guest.id), release.wait(30))
        assert (await get(guest, here, own)).status == 407
        release.set()
        await until(lambda: not here.guests._tasks)
        assert not here.station.sessions


async def test_a_revocation_that_was_never_announced_is_found(own, serving, monkeypatch):
    monkeypatch.setattr(guests_module, "ROLL_CALL", 0.1)
    async with serving() as here:
        guest = own.guest("writer")
        assert (await get(guest, here, own)).status == 200
        with_registry(own.project, lambda it: it._stores.papers.delete(KIND, guest.id))
        await until(lambda: not here.station.sessions)


async def test_a_worker_that_could_miss_a_revocation_serves_nobody(own, serving, monkeypatch):
    def fail():
        raise Refusal(Code.LEDGER_FAILED, "down")

    async with serving() as here:
        guest = own.guest("writer")
        with await off(guest.tunnel, here, own.host) as wire, monkeypatch.context() as patch:
            patch.setattr(sources, "LOCAL_PATIENCE", 0.1)
            here.source.after["epoch"] = fail
            assert await off(wire.read_to_end) == b""
            assert (await get(guest, here, own)).status == 503
            here.source.after.clear()
        await until(lambda: here.guests.in_touch)
        assert (await get(guest, here, own)).status == 200


async def test_an_idle_session_ends_and_comes_back_with_the_same_placeholders(own, serving):
    async with serving(idle=0.05) as here:
        guest, busy = own.guest("writer"), own.guest("writer")
        with await off(busy.tunnel, here, own.host) as wire:
            for _ in range(2):
                assert (await get(guest, here, own, token=guest.env["TOKEN"])).status == 200
                await until(lambda: len(here.station.sessions) == 1)
            assert (await off(ask, wire, "GET /", {"Host": own.host})).status == 200
        assert here.source.calls["admit"] == 3


async def test_minted_tokens_keep_a_session_from_idling(own, serving):
    async with serving(idle=0.05) as here:
        minter, other = own.guest("minter"), own.guest("writer")
        own.site.answer = reply('{"token": "%s"}' % ("minted" * 6))
        token = (await get(minter, here, own, token=minter.env["TOKEN"])).json()["token"]
        await get(other, here, own)
        await until(lambda: len(here.station.sessions) < 2)
        assert (await get(minter, here, own, token=token)).status == 200


async def test_expiry_closes_its_connections(own, serving, monkeypatch):
    class Later:
        monotonic = staticmethod(guests_module.time.monotonic)
        time = staticmethod(lambda: 2.0**40)

    async with serving() as here:
        with await off(own.guest("writer").tunnel, here, own.host) as wire:
            monkeypatch.setattr(guests_module, "time", Later)
            assert await off(wire.read_to_end) == b""


async def test_a_new_ca_is_noticed(own, serving, monkeypatch):
    monkeypatch.setattr(guests_module, "ROLL_CALL", 0.05)
    async with serving() as here:
        Authority.open(own.folder, name="new.pem")
        (own.folder / "new.pem").replace(own.project.home / "keys/gateway-ca.pem")
        await asyncio.wait_for(here.replaced.wait(), PATIENCE)


async def test_a_stand_in_address_is_one_credentials_alone(own, serving):
    async with serving() as here:
        passwords = [own.guest("writer").password.encode() for _ in range(2)]
        one, other = [await here.guests.door_for(each) for each in passwords]
        address = one._names.stand_in("api.test")
        assert (one._names.behind(address), other._names.behind(address)) == ("api.test", address)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda agents: {"project": "other"}, "another project"),
        (lambda agents: {"agents": {"reader": agents["reader"]}}, "no longer an agent"),
        (lambda agents: {"agents": agents | {"writer": {"parent": "reader"}}}, "has moved"),
        (lambda agents: {"isolation": {"verified": "vm"}}, "needs the isolation level vm"),
    ],
)
async def test_a_credential_is_judged_by_the_configuration_in_force(own, serving, change, said):
    async with serving():
        guest = own.guest("writer", isolation="container")
    async with serving(**change(own.config["agents"])) as here:
        answer = await get(guest, here, own)
    assert (answer.status, said in answer.json()["reason"]) == (403, True)


async def test_a_short_secret_is_masked_once_it_is_granted_or_rotated(own, serving):
    async with serving() as here:
        guest, own.site.answer = own.guest("reader"), reply(f"{own.weak} Autumn-2026")
        await get(own.guest("careless"), here, own)
        assert b"*" not in (await get(guest, here, own)).body
        own.config["agents"]["reader"]["secrets"] = ["weak"]
        own.project.write(own.config)
        await here.station.reload(load(own.project.file))
        assert (await get(guest, here, own)).body == b"*********** Autumn-2026"
        here.station.broker.secrets.scrubber.learn(Secret("weak", b"Autumn-2026"))
        assert (await get(guest, here, own)).body == b"*********** ***********"


async def test_a_session_ends_when_its_agent_moves(own, serving):
    async with serving() as here:
        with await off(own.guest("writer").tunnel, here, own.host) as wire:
            own.config["agents"]["writer"]["parent"] = "reader"
            own.project.write(own.config)
            await here.station.reload(load(own.project.file))
            assert await off(wire.read_to_end) == b""


async def test_one_credential_has_its_own_limit_of_connections(own, serving):
    async with serving(limits={"connections": 2}) as here:
        greedy, modest = own.guest("writer"), own.guest("writer")
        with ExitStack() as held:
            for _ in range(2):
                held.enter_context(await off(greedy.tunnel, here, own.host))
            assert (await get(greedy, here, own)).status == 429
            assert (await get(modest, here, own)).status == 200
        await until(lambda: greedy.get(here, own.host).status == 200)


async def test_one_credentials_slow_names_leave_threads_for_the_rest(own, serving, monkeypatch):
    release, asked = threading.Event(), []

    def look_up(host):
        asked.append(host)
        if host != "api.test":
            release.wait(60)
            raise OSError
        return ["127.0.0.1"]

    monkeypatch.setattr(dialler, "look_up", look_up)
    monkeypatch.setattr(dialler, "_lookups", ThreadPoolExecutor(MAX_LOOKUPS + 1))
    agents = {"writer": {"allow": [own.rule, {"host": "*.slow.test"}]}}
    async with serving(plain=True, agents=agents, upstream={"ca_file": own.ca.file}) as here:
        slow, other = own.guest("writer"), own.guest("writer")
        with ExitStack() as held:
            held.callback(release.set)
            for host in (f"{number}.slow.test" for number in range(2 * MAX_LOOKUPS)):
                request = head(f"GET http://{host}/ HTTP/1.1", {"Host": host} | slow.login)
                held.enter_context(Wire(here.connect())).send(request)
            await until(lambda: len(asked) >= MAX_LOOKUPS)
            assert (await get(other, here, own)).status == 200
            assert len(asked) == MAX_LOOKUPS + 1


async def test_strangers_make_way_and_the_busiest_source_first(own, serving, monkeypatch):
    monkeypatch.setattr(porch, "MAX_STRANGERS", 8)
    monkeypatch.setattr(porch, "STRANGER_SECONDS", 3600)
    async with serving() as here:
        guest = own.guest("writer")
        with ExitStack() as held:
            served = held.enter_context(await off(guest.tunnel, here, own.host))
            slow = held.enter_context(here.connect())
            crowd = [held.enter_context(Wire(here.connect("127.0.0.2"))) for _ in range(30)]
            assert await off(crowd[20].read_to_end) == b""
            assert (await get(guest, here, own)).status == 200
            assert (await off(ask, served, "GET /", {"Host": own.host})).status == 200
            with await off(partial(guest.trust.wrap_socket, slow, server_hostname="127.0.0.1")):
                pass


async def test_handshakes_that_lead_nowhere_slow_their_source_alone(own, serving, monkeypatch):
    def shake(source):
        sock = here.connect(source)
        guest.trust.wrap_socket(sock, server_hostname="127.0.0.1").close()

    monkeypatch.setattr(porch, "HANDSHAKE_BURST", 2)
    monkeypatch.setattr(porch, "HANDSHAKES_A_SECOND", 0)
    async with serving() as here:
        guest = own.guest("writer")
        for _ in range(2):
            await off(shake, "127.0.0.2")
        for _ in range(4):
            assert (await get(guest, here, own)).status == 200
        monkeypatch.setattr(porch, "STRANGER_SECONDS", 0.2)
        with pytest.raises((ConnectionError, ssl.SSLEOFError)):
            await off(shake, "127.0.0.2")


async def test_no_credential_is_made_that_could_not_be_served(own, serving):
    async with serving():
        with pytest.raises(ExeatError, match="will not do"):
            own.guest("writer", placeholders={"api": "a-placeholder-with-a-$"})


@pytest.mark.parametrize("opening", [b"", b"\x16\x03\x01", b"CONNECT api.test"])
async def test_a_slow_stranger_is_hung_up_on(serving, monkeypatch, opening):
    monkeypatch.setattr(porch, "STRANGER_SECONDS", 0.05)
    async with serving(plain=True) as here:
        with Wire(here.connect()) as wire:
            wire.send(opening)
            assert await off(wire.read_to_end) == b""


async def test_plain_and_socks_clients_are_told_no(own, serving):
    async with serving() as here:
        guest = own.guest("writer")
        headers = {"Host": own.host} | guest.login
        with Wire(here.connect()) as plain, Wire(here.connect()) as socks:
            answer = await off(ask, plain, f"GET https://{own.host}/", headers)
            socks.send(b"\x05\x01\x02")
            assert await off(socks.read_to_end) == b"\x05\xff"
    assert (answer.status, "only TLS" in answer.json()["reason"]) == (400, True)
    [row] = own.project.rows()
    assert f"{guest.id} was sent without it" in repr(row)
    assert own.site.received == b""


async def test_a_client_that_waits_to_be_asked_may_go_on_on_the_same_connection(own, serving):
    def converse(wire):
        wire.send(head(f"CONNECT {own.host} HTTP/1.1", {"Host": own.host}))
        challenge = wire.read_body(wire.read_head())
        for byte in head(f"CONNECT {own.host} HTTP/1.1", {"Host": own.host} | guest.login):
            wire.send(bytes([byte]))
        return challenge["Proxy-Authenticate"], wire.read_head().status

    async with serving() as here:
        guest = own.guest("writer")
        with Wire(await off(guest.secured, here)) as wire:
            assert await off(converse, wire) == ('Basic realm="exeat"', 200)
    assert own.project.rows(agent="unbound") == []


async def test_a_strangers_body_is_never_read_as_a_request(own, serving):
    async with serving(plain=True) as here:
        line, host = f"POST https://{own.host}/", {"Host": own.host}
        inner = head(f"{line} HTTP/1.1", host | own.guest("writer").login)
        with Wire(here.connect()) as wire:
            assert (await off(ask, wire, line, host, inner)).status == 407
            assert await off(wire.read_to_end) == b""
    assert own.site.received == b""
