"""Replies are passed on as they come, for as long as they take, at the pace of the reader."""

import queue
import threading
import time
import zlib
from contextlib import suppress

import pytest

from tests.conformance.harness.doors import doors, each_engine
from tests.conformance.harness.streams import Events
from tests.support.programs import wait_until
from tests.support.upstream import chunked_head, reply
from tests.support.wire import PATIENCE, chunk, head

FLOOD = 128 << 20
BUFFERED = 40 << 20  # more than the kernel holds for two connections
PIECE = b"." * 65535 + b"\n"


def test_each_server_sent_event_is_passed_on_at_once(gate, world):
    events = Events(gate, world.api, gate.bearer)

    for data in ("one", '{"text": "ghp_"}', "x" * 50_000):
        assert events.passes(data)

    assert events.finish()


def test_each_compressed_event_is_passed_on_at_once(gate, world, api):
    packer, outbox = zlib.compressobj(wbits=31), queue.Queue()

    def stream(_, wire):
        wire.send(chunked_head({"Content-Type": "text/event-stream", "Content-Encoding": "gzip"}))
        while part := outbox.get(timeout=PATIENCE):
            wire.send(chunk(part))

    api.answer = stream
    client = gate.open(world.api)
    client.start("GET", "/", gate.bearer)
    answer = client.read_head()
    for event in (b"data: one\n\n", b"data: two\n\n"):
        outbox.put(part := packer.compress(event) + packer.flush(zlib.Z_SYNC_FLUSH))
        client.read_until(answer, part)
    outbox.put(None)

    assert zlib.decompressobj(31).decompress(answer.body) == b"data: one\n\ndata: two\n\n"


def test_a_client_that_leaves_ends_the_upstreams_work(gate, world, api):
    api.answer = None  # it thinks for ever
    client = gate.open(world.api)
    client.start("GET", "/thinking")
    wait_until(lambda: api.requests, "the request")

    client.wire.reset()

    wait_until(lambda: not api.open_connections, "the upstream's connection to end")
    assert gate.row(path="/thinking").code == "client_closed"


@pytest.mark.slow
@each_engine
def test_only_silence_ends_a_request_and_never_its_total_time(gate, world):
    gate.configure(world.config(limits={"header_timeout": "2s", "idle_timeout": "3s"}))
    events = Events(gate, world.api)
    gave_up = threading.Event()

    def think_aloud(_, wire):
        while not gave_up.wait(0.2):
            wire.send(b"HTTP/1.1 102 Processing\r\n\r\n")
        return reply("thought about it")

    world.other_port.upstream.answer = lambda request, wire: (
        think_aloud(request, wire) if request.target == "/slow" else None
    )
    slow, silent = gate.open(world.other_port), gate.open(world.other_port)
    slow.start("GET", "/slow")
    silent.start("GET", "/silent")

    wait_until(lambda: events.passes("tick") and gate.ended(path="/silent"), "the idle limit")
    gave_up.set()

    answer = silent.read_body(silent.read_head())
    assert (gate.refusal(answer), answer.status) == ("upstream_timeout", 504)
    assert slow.read_body(slow.read_head()).body == b"thought about it"
    assert events.finish()


class Flood:
    """Sends far more than any buffer should hold, and counts how much was taken."""

    def __init__(self):
        self.sent = 0

    def pour(self, send):
        with suppress(OSError, EOFError):
            while self.sent < FLOOD:
                send(PIECE)
                self.sent += len(PIECE)

    def until_stalled(self):
        """A busy machine may seem to stall sooner, which can't fail a test."""
        before = wait_until(lambda: self.sent, "the flood to begin")
        while time.sleep(0.25) or self.sent != before:
            before = self.sent
        return before


@each_engine
def test_a_slow_reader_holds_the_upstream_back(gate, world, api):
    flood = Flood()
    opening = head("HTTP/1.1 200 OK", {"Content-Length": FLOOD})
    api.answer = lambda _, wire: wire.send(opening) or flood.pour(wire.send)
    client = gate.open(world.api)
    client.start("GET")
    answer = client.read_head()

    stalled = flood.until_stalled()
    assert stalled < BUFFERED
    while flood.sent == stalled:
        client.read_until(answer, b"\n")
        answer.body = b""


@each_engine
def test_a_slow_upstream_holds_the_upload_back(gate, world, api):
    flood, may_read = Flood(), threading.Event()
    api.converse = lambda wire: may_read.wait(PATIENCE) and wire.read_to_end()
    client = gate.open(world.api)
    client.start("PUT", "/", {"Content-Length": FLOOD}, has_body=True)
    (pouring := threading.Thread(target=flood.pour, args=(client.send,))).start()

    try:
        stalled = flood.until_stalled()
        assert stalled < BUFFERED
        may_read.set()
        wait_until(lambda: flood.sent > stalled, "the upload to go on")
    finally:
        flood.sent = FLOOD
        may_read.set()
        pouring.join()


@doors(["auto"], ["connect"])
def test_a_slow_reader_holds_a_tunnel_back(gate, world):
    flood = Flood()
    world.tcp.upstream.converse = lambda wire: flood.pour(wire.send)
    wire = gate.dial("db.test", world.tcp.port)

    stalled = flood.until_stalled()
    assert stalled < BUFFERED
    while flood.sent == stalled:
        wire.read_some()
