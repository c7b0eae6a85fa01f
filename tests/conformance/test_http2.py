"""HTTP/2 from end to end, and how a connection comes to speak it."""

import pytest

from tests.conformance.harness.clients import Http1Client, Http2Client
from tests.conformance.harness.doors import HTTP1, TUNNELLED, doors
from tests.conformance.harness.world import TOKEN
from tests.support.upstream import chunked_reply

BOTH = ["h2", "http/1.1"]


@doors(HTTP1, TUNNELLED)
def test_a_client_that_offers_both_gets_http2_only_where_a_rule_says_so(gate, world):
    usual, asked = gate.open(world.api, alpn=BOTH), gate.open(world.h2, alpn=BOTH)

    assert (type(usual), type(asked)) == (Http1Client, Http2Client)
    assert usual.get().body == asked.get().body == b"ok"
    assert world.h2.upstream.requests[0].line[2] == "HTTP/2"


@doors(HTTP1)
def test_a_client_with_no_http2_still_reaches_a_host_whose_rule_asks_for_it(gate, world):
    assert gate.get(world.h2, "/", gate.bearer).body == b"ok"
    assert world.h2.upstream.requests[0]["Authorization"] == f"Bearer {TOKEN}"


@doors(["http2"])
def test_http2_is_swapped_and_scrubbed_with_its_trailers(gate, world):
    upstream, stars = world.h2.upstream, "*" * len(TOKEN)
    upstream.answer = chunked_reply([f"<{TOKEN}>".encode()], {"x-a": TOKEN}, {"x-b": TOKEN})
    client = gate.open(world.h2)
    client.start("POST", "/", gate.bearer | {"te": "trailers"}, has_body=True)
    client.send(b"data")
    client.finish({"x-sum": "abc"})

    answer = client.read_body(client.read_head())

    [sent] = upstream.requests
    assert (sent.line[2], sent["Host"]) == ("HTTP/2", str(world.h2))
    assert (sent["Authorization"], sent["TE"]) == (f"Bearer {TOKEN}", "trailers")
    assert (sent.body, sent.trailers) == (b"data", [("x-sum", "abc")])
    assert (answer["x-a"], answer.trailers) == (stars, [("x-b", stars)])
    assert answer.body == f"<{stars}>".encode()


@doors(["http2"])
@pytest.mark.parametrize("host", ["other", "api"])
def test_a_connection_is_not_shared_with_another_authority(gate, world, host):
    client = gate.open(world.h2)

    assert gate.refusal(client.get("/", {":authority": getattr(world, host)})) == "host_mismatch"
    assert client.get().body == b"ok"
    assert world.dialled == len(world.h2.upstream.requests) == 1
