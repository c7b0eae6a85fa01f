"""Back-pressure reaches the sender of each stream, and no other."""

import random

import pytest
from h2.errors import ErrorCodes
from h2.settings import SettingCodes

from sidecar.engines.mitm.http2 import CLIENT_WINDOW, UPSTREAM_WINDOW
from tests.support.programs import wait_until
from tests.support.serve import Project
from tests.support.upstream import reply

BULK = random.Random(1).randbytes(4 * UPSTREAM_WINDOW) + b"\n"
WINDOW = SettingCodes.INITIAL_WINDOW_SIZE


def relay(sender, outgoing, receiver, incoming, sent):
    """Send the rest of BULK, with one thread playing both ends."""
    while sent < len(BULK):
        sent += sender.send_what_fits(outgoing, BULK[sent:])
        receiver.sync()
        sender.sync()
    sender.send(outgoing, b"", end=True)
    return receiver.wait_for_end(incoming).body


def test_a_slow_reader_holds_back_its_own_reply_alone(bed, sidecar):
    client = sidecar.http2(bed.h2)
    slow = client.open(bed.h2.fields("/slow"))
    client.held.add(slow.number)
    server = bed.h2.accept()
    server.headers(download := server.next_request(), [(":status", "200")])

    sent = server.send_until_stalled(download, BULK, client.sync)
    assert sent < 2 * UPSTREAM_WINDOW

    neighbour = client.open(bed.h2.fields("/neighbour"))
    server.headers(other := server.next_request(), [(":status", "200")])
    assert relay(server, other, client, neighbour, 0) == BULK

    client.release(slow)
    assert relay(server, download, client, slow, sent) == BULK


def test_a_slow_upstream_holds_back_its_own_upload_alone(bed, sidecar):
    client = sidecar.http2(bed.h2)
    slow = client.open(bed.h2.fields("/slow", method="PUT"), end=False)
    server = bed.h2.accept()
    server.held.add((upload := server.next_request()).number)

    sent = client.send_until_stalled(slow, BULK, server.sync)
    assert sent < 2 * CLIENT_WINDOW

    neighbour = client.open(bed.h2.fields("/neighbour", method="PUT"), end=False)
    assert relay(client, neighbour, server, server.next_request(), 0) == BULK

    server.release(upload)
    assert relay(client, slow, server, upload, sent) == BULK


def test_an_upload_waits_while_there_is_no_upstream_yet(bed, sidecar):
    client = sidecar.http2(bed.h2)
    stream = client.open(bed.h2.fields(method="PUT"), end=False)

    sent = client.send_until_stalled(stream, BULK, client.sync)
    assert sent < 2 * CLIENT_WINDOW

    server = bed.h2.accept()
    assert relay(client, stream, server, server.next_request(), sent) == BULK


@pytest.mark.parametrize("window", [65535, 2**31 - 1], ids=["by window", "by socket"])
def test_a_slow_reader_holds_back_an_http1_upstream(bed, sidecar, window):
    stalled = []

    def pour(request, wire):
        wire.send(b"HTTP/1.1 200 OK\r\n\r\n")
        wire.sock.settimeout(0.5)
        try:
            for _ in range(32):
                wire.send(BULK)
        except TimeoutError:
            stalled.append(True)
        else:
            stalled.append(False)

    bed.h1.answer = pour
    sidecar.http2(bed.h1, {WINDOW: window}).open(bed.h1.fields())

    assert wait_until(lambda: stalled, "the upstream to stop") == [True]


def test_a_refused_upload_is_answered_at_once_and_may_still_be_finished(bed, sidecar):
    client = sidecar.http2(bed.h2)
    stream = client.open(bed.h2.fields("/private/a", method="PUT"), end=False)

    assert client.wait_for_end(stream)[":status"] == "403"
    client.send(stream, BULK[: 2 * CLIENT_WINDOW], end=True)

    assert stream.reset is None
    assert bed.h2.connections == []


@pytest.mark.slow
def test_a_refused_upload_that_never_ends_is_stopped(bed, sidecar):
    client = sidecar.http2(bed.h2)
    stream = client.open(bed.h2.fields("/private/a", method="PUT"), end=False)

    client.wait(lambda: stream.reset is not None)

    assert (stream.ended, stream.reset) == (True, ErrorCodes.NO_ERROR)


def test_a_reply_that_just_fills_the_window_ends(bed, sidecar):
    bed.h1.answer = reply(b"123456789\n")
    client = sidecar.http2(bed.h1, {WINDOW: 5})
    client.held.add((stream := client.open(bed.h1.fields())).number)
    client.wait(lambda: stream.body)

    client.h2.increment_flow_control_window(5, stream.number)
    client.flush()

    assert client.wait_for_end(stream).body == b"123456789\n"


def test_a_window_may_shrink_below_nothing(bed, sidecar):
    client = sidecar.http2(bed.h2)
    client.held.add((stream := client.open(bed.h2.fields())).number)
    server = bed.h2.accept()
    server.headers(request := server.next_request(), [(":status", "200")])
    server.send(request, b"first\n")
    client.wait(lambda: stream.body)

    client.h2.update_settings({WINDOW: 2})
    client.sync()
    server.send(request, b"second\n", end=True)
    server.sync()
    client.h2.update_settings({WINDOW: 100})
    client.flush()

    assert client.wait_for_end(stream).body == b"first\nsecond\n"


@pytest.mark.slow
def test_draining_waits_for_a_reply_that_waits_for_window(bed, sidecar, tmp_path):
    with Project(tmp_path, bed.config(), {"REAL": bed.token}).serve("lead", "--drain", "20") as own:
        client = type(sidecar)(bed, own).http2(bed.h1, {WINDOW: 0})
        stream = client.open(bed.h1.fields())
        client.wait(lambda: stream.fields)

        own.process.terminate()
        own.wait_for(lambda: "draining" in own.log, "the drain")
        client.sync()
        client.h2.increment_flow_control_window(100, stream.number)
        client.flush()

        assert client.wait_for_end(stream).body == b"ok"


@pytest.mark.slow
def test_replies_left_unread_count_against_the_sandboxs_limit(bed):
    sidecar = bed.serve(header_timeout=1, connections=8)
    hoarder = sidecar.http2(bed.h1, {WINDOW: 0})
    for _ in range(8):
        stream = hoarder.open(bed.h1.fields())
        hoarder.wait(lambda stream=stream: stream.fields)
    client = sidecar.http2(bed.h1)

    assert client.wait_for_end(client.open(bed.h1.fields()))[":status"] == "429"

    hoarder.reset(stream, ErrorCodes.CANCEL)
    hoarder.sync()
    assert client.wait_for_end(client.open(bed.h1.fields())).body == b"ok"
