"""A rejected shipment stops a whole gateway, so nothing that an agent can say may cause one."""

import asyncio
import socket
from contextlib import suppress

import pytest

from exeat.identity import Identity
from policies.errors import Code
from tests.support.brokers import decide

pytestmark = pytest.mark.slow

TEXTS = ["", "\0", "\n", "\u2028", "\ud800", '","hash":"', "\\", "é" * 5000, "x" * 100_000]
STATUSES = [b"99999999999", b"-200", b"+200", b"2_0_0", b"9" * 30, b"000", b"999"]


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


async def is_shipped(agent):
    await agent.broker._shipper.acknowledged()
    return agent.broker.healthy()


async def test_any_text_or_value_in_a_decision_is_taken(site):
    values = [*TEXTS, 2**64, -(2**63), 1e308, 5e-324, float("nan"), b"\xff", {1: 2, "1": 3}]
    values += [[0] * 5000, *map(nested, (200, 251, 252, 253, 254, 255, 900))]
    async with site.sidecar() as agent:
        recorder = agent.session.caller.standing.recorder
        for text in TEXTS:
            recorder.decision(
                code=Code.NOT_ALLOWED,
                **dict.fromkeys(("protocol", "method", "host", "path"), text),
                port=0,
                query=[text] * 40,
                detail={text: text, f"{text}\ud801": 1, "launched_by": text},
            )
        for value in values:
            decision = decide(recorder, detail={"mcp": value})
            recorder.outcome(decision, status=None, bytes_sent=0, bytes_received=0)
        assert await is_shipped(agent)


def send(agent, data):
    with socket.create_connection(agent.address, timeout=10) as line, suppress(OSError):
        line.sendall(data)
        line.recv(100)


@pytest.mark.parametrize("engine", ["auto", "mitmproxy"])
async def test_odd_requests_and_an_upstream_in_league_with_them_are_recorded(site, engine):
    targets = [b"a.test:-1", b"a.test:99999999999", b"\xff\x00:1", b"[::1%\n]:1", b"a" * 9000]
    async with site.station(engine=engine) as station:
        agent = await site.seat(station, Identity.of(station.config, "lead"))
        for target in targets:
            for start in (b"CONNECT %b", b"GET http://%b/\xff?\xfe=1", b"M\xff http://%b/"):
                head = start % target + b" HTTP/1.1\r\nHost: %b\r\n\r\n" % target
                await asyncio.to_thread(send, agent, head)
        for status in STATUSES:
            site.api.answer = b"HTTP/1.1 %b OK\r\nContent-Length: 0\r\n\r\n" % status
            with suppress(Exception):  # the client may not read it
                await agent.get()
        assert len(site.api.requests) >= len(STATUSES)
        assert await is_shipped(agent)
