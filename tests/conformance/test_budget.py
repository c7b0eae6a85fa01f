"""Every byte is charged to each agent on the chain, and no budget is overdrawn."""

import gzip
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from broker.accounts import list_accounts
from tests.conformance.harness import websocket as ws
from tests.conformance.harness.doors import HTTP1, PROXIED, doors, each_engine
from tests.conformance.harness.streams import Tunnel
from tests.support.upstream import chunked_reply, hang_up, reply
from tests.support.wire import chunk, head

LIMIT = 300_000
CHUNKED = len(b"Transfer-Encoding: chunked\r\n")
BUDGET = {"budget": {"bytes": LIMIT, "per": "total"}}
DOWNLOAD = b"a line of the download\n" * 50_000


def test_the_row_counts_the_bytes_that_the_upstream_counted(gate, world, api):
    squeezed = reply(gzip.compress(bytes(90_000)), 200, {"Content-Encoding": "gzip"})
    client = gate.open(world.api)
    for path, method, body, api.answer in (
        ("/get", "GET", None, reply("hello", 404)),
        ("/put", "PUT", os.urandom(300_000), reply(os.urandom(200_000))),
        ("/gzip", "GET", None, squeezed),
        ("/head", "HEAD", None, head("HTTP/1.1 200 OK", {"Content-Length": 5000})),
        ("/hints", "GET", None, head("HTTP/1.1 103 Hints", {"Link": "</a>"}) + reply("ok")),
    ):
        before = len(api.received)
        assert client.request(
            method, f"{path}?api_key={gate.env['KEY']}", gate.bearer, body
        ).complete

        row = gate.row(path=path)
        assert (row.bytes_sent, row.bytes_received) == (len(api.received) - before, len(api.answer))


def test_chunk_framing_is_not_charged(gate, world, api):
    api.answer = chunked_reply([b"a" * 10, b"b" * 5000])

    gate.request(world.api, "POST", "/", body=[b"c" * 7, b"d" * 3000])

    row = gate.row(method="POST")
    assert row.bytes_sent == len(api.requests[0].head) - CHUNKED + 3007
    assert row.bytes_received == api.answer.index(b"\r\n\r\n") + 4 + 5010


@pytest.mark.slow
@each_engine
def test_each_agent_is_charged_what_the_upstreams_counted(start, world, api):
    gate = start(world.config())
    api.answer = reply(os.urandom(400_000))
    gate.request(world.api, "PUT", "/", gate.bearer, os.urandom(100_000))
    gate.get(world.api, "/private/x")
    Tunnel(gate, world.tcp).passes("x" * 20_000)
    counted = len(world.heard) + sum(w.sent for u in world.upstreams for w in u.connections)
    gate.hang_up()
    gate.exeat.stop()

    def listed(command):
        lines = gate.project.exeat(command, "--format", "jsonl").stdout.splitlines()
        return [json.loads(line) for line in lines]

    used = {account["agent"]: account["bytes_used"] for account in listed("budget")}
    assert used == {"lead": counted, "lead/worker": counted}
    assert sum(row.bytes_sent + row.bytes_received for row in gate.project.rows()) == counted


def until_close(_, wire):
    wire.send(b"HTTP/1.1 200 OK\r\n\r\n" + DOWNLOAD)
    hang_up(wire)


@doors(ways=PROXIED)
@pytest.mark.parametrize(
    "answer",
    [reply(DOWNLOAD), chunked_reply([DOWNLOAD]), until_close],
    ids=["length", "chunked", "close"],
)
def test_a_budget_that_runs_out_mid_download_is_an_error(gate, world, api, answer):
    gate.configure(world.config(worker=BUDGET))
    api.answer = answer

    download = gate.get(world.api, "/download")

    assert download.status == 402 or not download.complete
    assert len(download.body) < LIMIT
    row = gate.row(path="/download")
    assert row.code == "budget_spent"
    assert row.bytes_sent + row.bytes_received <= LIMIT

    after = gate.get(world.api, "/after")
    assert (gate.refusal(after), after.status) == ("budget_spent", 402)
    assert len(api.requests) == 1


@doors(["auto"], ["captured"])
def test_a_captured_download_is_cut_by_an_ancestors_budget(start, world, api):
    gate = start(world.config(lead=BUDGET))
    api.answer = until_close

    download = gate.get(world.api)

    assert download.status == 402 or not download.complete
    assert gate.row(path="/").code == "budget_spent"


@doors(HTTP1, ["connect"])
def test_an_http_1_0_client_sees_an_error_too(gate, world, api):
    gate.configure(world.config(worker=BUDGET))
    world.plain.upstream.answer = chunked_reply([DOWNLOAD])
    client = gate.open(world.plain)

    with suppress(EOFError):  # the reset may overtake the head
        download = client.exchange(client.head("GET").replace(b"HTTP/1.1", b"HTTP/1.0"))
        assert download.status == 402 or not download.complete
    assert gate.row(path="/").code == "budget_spent"


@each_engine
def test_an_upload_too_large_for_the_budget_is_refused_before_it_starts(gate, world):
    gate.configure(world.config(lead=BUDGET))
    client = gate.open(world.api)
    client.start("PUT", "/", {"Content-Length": LIMIT + 1}, has_body=True)

    assert gate.refusal(client.read_body(client.read_head())) == "budget_spent"
    assert not world.dialled


@each_engine
def test_an_upload_of_no_declared_length_stops_at_the_budget(gate, world, api):
    gate.configure(world.config(worker=BUDGET))

    answer = gate.request(world.api, "PUT", body=[bytes(30_000)] * 20)

    assert gate.refusal(answer) == "budget_spent"
    assert len(world.heard) <= LIMIT + 20 * len(chunk(b"")) * 2
    assert not any(sent.complete for sent in api.requests)


@doors(HTTP1, ["connect"])
def test_a_websocket_stops_at_the_budget(gate, world, api):
    gate.configure(world.config(worker=BUDGET))
    api.answer = ws.switching() + ws.frame(DOWNLOAD[:50_000]) * 20
    client = gate.open(world.api)

    client.get("/", ws.OFFER)

    assert len(client.wire.read_to_end()) < LIMIT
    assert gate.row(path="/").code == "budget_spent"


@doors(["auto"], ["connect", "socks"])
def test_a_tunnel_stops_at_the_budget(gate, world):
    gate.configure(world.config(worker=BUDGET))
    world.tcp.upstream.converse = lambda wire: wire.read(2) and wire.send(DOWNLOAD)
    wire = gate.dial("db.test", world.tcp.port)

    wire.send(b"go")

    assert len(wire.read_to_end()) <= LIMIT
    assert gate.row(host="db.test").code == "budget_spent"


@each_engine
def test_connections_that_race_never_overdraw(gate, world, api):
    gate.configure(world.config(worker=BUDGET))
    api.answer = reply(DOWNLOAD[:50_000])
    clients = [gate.open(world.api) for _ in range(16)]

    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda client: client.get(), clients))

    assert sum(len(answer.body) for answer in answers if answer.status == 200) <= LIMIT
    assert any(answer.status != 200 or not answer.complete for answer in answers)
    gate.rows(16)
    assert all(
        each.bytes_used <= LIMIT for each in list_accounts(gate.project.home, gate.project.name)
    )
