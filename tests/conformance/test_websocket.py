"""A WebSocket is judged and swapped at its handshake, then metered and scrubbed."""

import threading
from contextlib import suppress

import pytest

from tests.conformance.harness import websocket as ws
from tests.conformance.harness.doors import HTTP1, doors
from tests.conformance.harness.world import KEY, TOKEN
from tests.support.programs import wait_until
from tests.support.upstream import reply
from tests.support.wire import PATIENCE

SECRET, STARS = TOKEN.encode(), b"*" * len(TOKEN)
http1 = doors(HTTP1)


def shake_hands(gate, site, path="/socket", headers=None):
    client = gate.open(site)
    assert client.get(path, ws.OFFER | (headers or {})).status == 101
    return client.wire


@http1
def test_a_websocket_is_swapped_at_its_handshake_and_metered(gate, world, api):
    api.answer = ws.echo
    wire = shake_hands(gate, world.api, "/socket", gate.bearer | {"X-Api-Key": gate.env["KEY"]})
    for message in (b"hello", bytes(range(256)) * 200, gate.env["TOKEN"].encode()):
        wire.send(ws.frame(message, ws.BINARY, masked=True))
        assert ws.read_message(wire) == message
    wire.close()

    [sent] = api.requests
    assert (sent["Authorization"], sent["X-Api-Key"]) == (f"Bearer {TOKEN}", KEY)
    assert sent["Sec-WebSocket-Key"] == ws.OFFER["Sec-WebSocket-Key"]
    row = gate.row(path="/socket")
    assert (row.status, row.outcome) == (101, "complete")
    assert row.bytes_sent == len(api.received)
    assert row.bytes_received == api.connections[0].sent


@http1
def test_a_websocket_handshake_is_judged_like_any_request(gate, world):
    assert gate.refusal(gate.get(world.api, "/private/x", ws.OFFER)) == "denied_by_rule"
    assert gate.refusal(gate.get(world.plain, "/", ws.OFFER | gate.bearer)) == "unsafe_for_secret"
    assert not world.dialled


@http1
def test_frames_right_behind_the_101_are_kept(gate, world, api):
    api.answer = ws.switching() + ws.frame(b"first") + ws.frame(b"second")

    wire = shake_hands(gate, world.api)

    assert [ws.read_message(wire), ws.read_message(wire)] == [b"first", b"second"]


@http1
def test_frames_right_behind_the_handshake_are_kept(gate, world, api):
    api.answer = ws.echo
    client = gate.open(world.api)

    answer = client.exchange(client.head("GET", "/", ws.OFFER) + ws.frame(b"eager", masked=True))

    assert (answer.status, ws.read_message(client.wire)) == (101, b"eager")


@http1
def test_a_declined_handshake_opens_no_raw_connection(gate, world, api):
    client = gate.open(world.api)
    behind = client.head("GET", "/private/smuggled")
    api.answer = reply("no sockets here", 426)

    assert client.exchange(client.head("GET", "/", ws.OFFER) + behind).status == 426
    with suppress(EOFError):  # the connection may have been closed
        assert gate.refusal(client.exchange(behind)) == "denied_by_rule"
    assert b"smuggled" not in world.heard


@pytest.mark.parametrize("protocol", ["websocket", "h2c"])
def test_an_unrequested_101_is_refused(gate, world, api, protocol):
    api.answer = ws.switching(Upgrade=protocol) + b"raw bytes"

    assert gate.refusal(gate.get(world.api)) == "upstream_protocol"


@http1
@pytest.mark.parametrize("asked", ["websocket", "tcp"])
def test_a_101_to_anything_but_a_websocket_is_refused(gate, world, api, asked):
    api.answer = ws.switching(Upgrade="tcp")

    answer = gate.get(world.api, "/", ws.OFFER | {"Upgrade": asked})

    assert gate.refusal(answer) == "upstream_protocol"


@http1
def test_an_echo_in_frames_never_arrives(gate, world, api):
    ping_arrived = threading.Event()

    def echo_the_secret(_, wire):
        wire.send(ws.switching(**{"X-Echo": TOKEN}) + ws.frame(b"whole " + SECRET))
        wire.send(ws.frame(SECRET, ws.PING) + ws.frame(b"split " + SECRET[:15], final=False))
        assert ping_arrived.wait(PATIENCE)
        wire.send(ws.frame(SECRET[15:30], ws.CONTINUATION, final=False))
        wire.send(ws.frame(SECRET[30:], ws.CONTINUATION) + ws.frame(b"\3\xe8" + SECRET, ws.CLOSE))

    api.answer = echo_the_secret
    wire = shake_hands(gate, world.api, headers=gate.bearer)

    assert ws.read_message(wire) == b"whole " + STARS
    assert ws.read_frame(wire) == (ws.PING, STARS, True)
    ping_arrived.set()
    assert ws.read_message(wire) == b"split " + STARS
    assert ws.read_frame(wire) == (ws.CLOSE, b"\3\xe8" + STARS, True)
    assert SECRET not in wire.received
    wire.close()
    assert gate.row(path="/socket").scrubbed


@http1
def test_compressed_frames_are_neither_offered_nor_accepted(gate, world, api):
    deflate = {"Sec-WebSocket-Extensions": "permessage-deflate"}
    api.answer = ws.switching(**deflate)

    assert gate.refusal(gate.get(world.api, "/", ws.OFFER | deflate)) == "unscannable_reply"
    assert api.requests[0]["Sec-WebSocket-Extensions"] is None


@http1
@pytest.mark.parametrize(
    "hidden", [ws.frame(SECRET, masked=True), ws.frame(b"deflated", 0x41)], ids=["masked", "rsv1"]
)
def test_a_frame_that_cannot_be_scanned_ends_the_websocket(gate, world, api, hidden):
    def when_asked(_, wire):
        wire.send(ws.switching())
        ws.read_message(wire)
        return hidden

    api.answer = when_asked
    wire = shake_hands(gate, world.api)

    wire.send(ws.frame(b"go", masked=True))

    assert wire.read_to_end() == b""
    assert gate.row(path="/socket").code == "unscannable_reply"


@http1
def test_a_close_at_either_end_reaches_the_other(gate, world, api):
    api.answer = ws.echo
    wire = shake_hands(gate, world.api)
    api.hang_up()
    assert wire.read_to_end() == b""

    wire = shake_hands(gate, world.api)
    wire.send(ws.frame(b"last words", masked=True))
    wire.close()
    wait_until(lambda: not api.open_connections, "the upstream's connection to end")
    assert api.received.endswith(ws.frame(b"last words", masked=True))
