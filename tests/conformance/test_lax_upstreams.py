"""Upstreams that read less, or read otherwise, than the RFCs ask."""

from http.server import BaseHTTPRequestHandler

import pytest

from tests.conformance.harness.doors import doors, each_engine
from tests.conformance.harness.world import TOKEN
from tests.support.programs import wait_until
from tests.support.upstream import reply
from tests.support.wire import head

one_door = doors(["auto"], ["connect"])


def serve_like_python(upstream):
    """With the standard library's server. Returns each path that it acts on, and its token."""
    served = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            served.append((self.path, self.headers["Authorization"]))
            self.wfile.write(reply())

        do_HEAD = do_OPTIONS = do_GET

        def do_POST(self):
            self.wfile.write(reply(status=404))

    upstream.converse = lambda wire: Handler(wire.sock, ("client", 0), None)
    return served


@each_engine
@pytest.mark.parametrize("method", ["GET", "HEAD", "OPTIONS"])
def test_a_body_that_the_upstream_ignores_is_not_its_next_request(gate, world, api, method):
    served = serve_like_python(api)
    client = gate.open(world.api)

    assert client.request(method, "/one", body=b"GET /private/x HTTP/1.1\r\nX: ").status == 200
    assert client.get("/two", gate.bearer).status == 200

    assert served == [("/one", None), ("/two", f"Bearer {TOKEN}")]


@each_engine
def test_a_body_that_was_turned_down_unread_gets_no_other_requests_secret(gate, world, api):
    served = serve_like_python(api)
    client = gate.open(world.api)

    assert client.request("POST", "/one", body=b"GET /private/x HTTP/1.1\r\nX: ").status == 404
    assert client.get("/two", gate.bearer).status == 200

    assert [path for path, token in served if token] == ["/two"]


@one_door
@pytest.mark.parametrize(
    "path", ["/keys.json%0A", "/keys.json%0d%0a", "/pri%09vate/x", "/pr%C4%B1vate"]
)
def test_characters_that_a_router_overlooks_hide_no_path(gate, world, path):
    assert gate.refusal(gate.get(world.api, path)) == "denied_by_rule"
    assert world.heard == b""


@one_door
def test_a_reply_that_switches_protocols_leaves_no_connection_behind(gate, world, api):
    api.answer = head("HTTP/1.1 101 Switching", {"Connection": "Upgrade", "Upgrade": "other"})
    assert gate.request(world.api, "HEAD").status == 502

    api.answer = reply("ok")
    assert gate.get(world.api).body == b"ok"


@one_door
def test_the_body_of_an_interim_reply_does_not_join_the_final_one(gate, world, api):
    api.answer = head("HTTP/1.1 199 Odd", {"Content-Length": 5}) + b"extra" + reply("ok")

    assert gate.refusal(gate.get(world.api)) == "upstream_protocol"


@one_door
def test_an_upstream_can_tell_that_its_tunnel_was_cut(gate, world):
    endings = []

    def listen(wire):
        try:
            while True:
                wire.read_some()
        except EOFError as end:
            endings.append("reset" if end.__cause__ else "whole")

    world.tcp.upstream.converse = listen
    gate.dial("db.test", world.tcp.port).send(b"the first half")
    wait_until(lambda: world.tcp.upstream.received, "the upload to begin")

    gate.reload(world.config() | {"agents": {"worker": {}}})

    assert wait_until(lambda: endings, "the tunnel to end") == ["reset"]
