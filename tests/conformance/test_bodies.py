"""Bytes and their framing survive the trip, in both directions."""

import gzip
import os
import threading

import pytest

from tests.conformance.harness.doors import HTTP1, doors
from tests.support.programs import wait_until
from tests.support.upstream import chunked_head, chunked_reply, hang_up, reply
from tests.support.wire import PATIENCE, chunk, head

LARGE = os.urandom(1_500_000) + b"\r\n0\r\n\r\n" + bytes(range(256))
PIECES = [LARGE[:1], LARGE[1:70_000], LARGE[70_000:]]


def test_a_large_binary_body_survives_both_ways(gate, world, api):
    api.answer = lambda request, _: reply(request.body)

    answer = gate.request(world.api, "PUT", "/", gate.bearer, LARGE)

    assert api.requests[0]["Content-Length"] == answer["Content-Length"] == str(len(LARGE))
    assert api.requests[0].body == LARGE
    assert answer.body == LARGE


def test_a_body_of_no_declared_length_survives_both_ways(gate, world, api):
    api.answer = chunked_reply(PIECES)
    client = gate.open(world.api)

    answer = client.request("POST", "/", gate.bearer, PIECES)

    assert api.requests[0]["Transfer-Encoding"] == "chunked"
    assert api.requests[0].body == LARGE
    assert answer.body == LARGE
    assert answer.complete and client.get().complete


def test_a_gzip_upload_is_sent_as_it_came(gate, world, api):
    body = gzip.compress(b"text " * 1000)

    assert gate.request(world.api, "POST", "/", {"Content-Encoding": "gzip"}, body).status == 200
    assert (api.requests[0]["Content-Encoding"], api.requests[0].body) == ("gzip", body)


@pytest.mark.parametrize(("method", "body"), [("POST", b""), ("POST", []), ("GET", b"a query")])
def test_an_empty_or_unusual_body_keeps_the_connection_in_step(gate, world, api, method, body):
    client = gate.open(world.api)

    assert client.request(method, "/first", body=body).body == b"ok"
    assert client.get("/second").body == b"ok"
    assert [(sent.target, sent.body) for sent in api.requests] == [
        ("/first", body or b""),
        ("/second", b""),
    ]


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_a_reply_that_ends_with_its_connection_survives(gate, world, api, version):
    def until_close(_, wire):
        wire.send(head(f"HTTP/{version} 200 OK", {}) + LARGE[:200_000])
        hang_up(wire)

    api.answer = until_close

    answer = gate.get(world.api)

    assert answer.complete and answer.body == LARGE[:200_000]
    assert gate.row(status=200).outcome == "complete"


BODILESS = {
    "head": ("HEAD", 200, {"Content-Length": "12345"}),
    "head-chunked": ("HEAD", 200, {"Transfer-Encoding": "chunked"}),
    "head-gzip": ("HEAD", 200, {"Content-Length": "99", "Content-Encoding": "gzip"}),
    "204": ("GET", 204, {}),
    "304": ("GET", 304, {"Content-Length": "12345", "Content-Encoding": "gzip"}),
}


@pytest.mark.parametrize(("method", "status", "headers"), BODILESS.values(), ids=BODILESS)
def test_a_reply_with_no_body_keeps_its_headers(gate, world, api, method, status, headers):
    api.answer = head(f"HTTP/1.1 {status} Fine", headers)
    client = gate.open(world.api)
    if gate.door.http2 and status == 304:
        api.answer = api.answer.replace(b"12345", b"0")  # the h2 library knows only of HEAD

    answer = client.request(method)
    api.answer = reply("next")

    assert (answer.status, answer.body, answer.complete) == (status, b"", True)
    assert answer["Content-Encoding"] == headers.get("Content-Encoding")
    assert method != "HEAD" or answer["Content-Length"] == headers.get("Content-Length")
    assert client.get().body == b"next"


def test_a_refused_head_request_has_no_body(gate, world):
    client = gate.open(world.api)

    assert client.request("HEAD", "/private/x")["Exeat-Denied"] == "denied_by_rule"
    assert client.get().body == b"ok"


def test_early_hints_come_before_the_reply(gate, world, api):
    hints_arrived = threading.Event()

    def hint_first(_, wire):
        wire.send(head("HTTP/1.1 103 Early Hints", {"Link": "</style.css>"}))
        assert hints_arrived.wait(PATIENCE)
        return reply("page")

    api.answer = hint_first
    client = gate.open(world.api)
    client.start("GET")

    hints = client.read_any_head()
    hints_arrived.set()

    assert (hints.status, hints["Link"]) == (103, "</style.css>")
    assert client.read_body(client.read_head()).body == b"page"


@doors(["auto", "http2"])
def test_a_replys_trailers_survive(gate, world, api):
    api.answer = chunked_reply([b"data"], {"Trailer": "x-sum"}, {"x-sum": "abc"})

    answer = gate.get(world.api, "/", {"TE": "trailers"})

    assert (answer.body, answer.trailers, answer.complete) == (b"data", [("x-sum", "abc")], True)


@doors(["auto", "http2"])
def test_a_requests_trailers_survive(gate, world, api):
    client = gate.open(world.api)
    client.start("PUT", "/", {"Trailer": "x-sum"}, has_body=True)
    client.send(b"data")
    client.finish({"x-sum": "abc"})

    assert client.read_head().status == 200
    assert (api.requests[0].body, api.requests[0].trailers) == (b"data", [("x-sum", "abc")])


@doors(["mitmproxy"])
def test_mitmproxy_cannot_read_an_http1_replys_trailers_and_fails_closed(gate, world, api):
    api.answer = chunked_reply([b"data"], trailers={"x-sum": "abc"})

    answer = gate.get(world.api, "/", {"TE": "trailers"})

    assert answer.status == 502 or not answer.complete
    assert gate.row(path="/").code == "upstream_protocol"


@doors(["mitmproxy"])
def test_mitmproxy_cannot_read_an_http1_requests_trailers_and_fails_closed(gate, world, api):
    client = gate.open(world.api)
    client.start("PUT", has_body=True)
    client.send(b"data")
    client.finish({"x-sum": "abc"})

    assert gate.refusal(client.read_body(client.read_head())) == "malformed_request"
    assert not any(sent.complete for sent in api.requests)


def test_repeated_and_unusual_headers_survive(gate, world, api):
    fields = [("x-list", "one"), ("x-list", "two"), ("x-empty", ""), ("x-latin", "caf\xe9")]
    api.answer = head("HTTP/1.1 200 OK", [("content-length", "0"), *fields])

    answer = gate.get(world.api, "/", fields)

    assert api.requests[0].headers[1:] == answer.headers[1:] == fields


def test_expect_100_continue_is_answered(gate, world, api):
    client = gate.open(world.api)
    client.start("PUT", "/", {"Expect": "100-continue", "Content-Length": 4}, has_body=True)

    assert client.read_any_head().status == 100
    client.send(b"data")
    client.finish()

    assert client.read_head().status == 200
    assert api.requests[0].body == b"data"


@pytest.mark.parametrize("expect", [{"Expect": "100-continue"}, {}], ids=["expect", "no-expect"])
def test_a_refusal_comes_before_the_upload(gate, world, expect):
    client = gate.open(world.api)
    client.start("PUT", "/private/x", expect | {"Content-Length": 1 << 30}, has_body=True)

    answer = client.read_body(client.read_head())

    assert (gate.refusal(answer), answer.interim) == ("denied_by_rule", [])
    assert not world.dialled


def test_a_refusal_reaches_a_client_that_uploads_regardless(gate, world):
    assert (
        gate.refusal(gate.request(world.api, "PUT", "/private/x", body=LARGE)) == "denied_by_rule"
    )
    assert not world.dialled


def test_an_upstreams_reply_may_come_before_the_upload_ends(gate, world, api):
    def refuse_at_once(wire):
        wire.read_head()
        wire.send(reply("too large", 413))
        wire.read_to_end()

    api.converse = refuse_at_once
    client = gate.open(world.api)
    client.start("PUT", "/", {"Content-Length": 1 << 20}, has_body=True)
    client.send(b"the start")

    answer = client.read_body(client.read_head())

    assert (answer.status, answer.body) == (413, b"too large")


def test_an_upload_is_streamed_and_one_that_is_given_up_never_looks_whole(gate, world, api):
    client = gate.open(world.api)
    client.start("POST", "/", has_body=True)
    client.send(b"the start")
    wait_until(lambda: b"the start" in api.received, "the start of the upload")

    client.close()

    wait_until(lambda: not api.open_connections, "the upstream's connection to end")
    assert not api.requests[0].complete
    assert gate.row(method="POST").code == "client_closed"


@pytest.mark.parametrize(
    "opening",
    [reply(b"part\n" * 9)[:-40], chunked_head() + chunk(b"part\n")],
    ids=["length", "chunked"],
)
def test_a_reply_that_the_upstream_cuts_short_never_looks_whole(gate, world, api, opening):
    part_arrived = threading.Event()

    def cut_short(_, wire):
        wire.send(opening)
        assert part_arrived.wait(PATIENCE)
        hang_up(wire)

    api.answer = cut_short
    client = gate.open(world.api)
    client.start("GET")
    client.read_until(answer := client.read_head(), b"part\n")
    part_arrived.set()

    assert not client.read_body(answer).complete
    assert gate.row(status=200).code == "upstream_closed"


@doors(HTTP1)
def test_an_offer_of_h2c_is_declined_and_its_body_kept(gate, world):
    offer = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "AAMAAABk",
    }
    client = gate.open(world.plain)

    assert client.request("POST", "/first", offer, b"as Java sends it").body == b"ok"
    assert client.get("/second").body == b"ok"

    first, second = world.plain.upstream.requests
    assert (first.body, first["Upgrade"], second.target) == (b"as Java sends it", None, "/second")


@doors(HTTP1)
def test_an_http_1_0_client_is_never_sent_chunks(gate, world, api):
    api.answer = chunked_reply([b"one ", b"two"])
    client = gate.open(world.api)

    answer = client.exchange(client.head("GET").replace(b"HTTP/1.1", b"HTTP/1.0"))

    assert (answer["Transfer-Encoding"], answer.body) == (None, b"one two")


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_the_next_request_succeeds_after_the_upstream_closed_an_idle_connection(
    gate, world, api, method
):
    client = gate.open(world.api)
    assert client.get("/first").status == 200
    api.hang_up()
    assert gate.get(world.plain).status == 200  # by now the sidecar has seen the close

    assert (
        client.request(method, "/second", body=b"once" if method == "POST" else None).status == 200
    )
    assert [sent.target for sent in api.requests] == ["/first", "/second"]


@pytest.fixture
def closes_on_reuse(api):
    """The upstream closes just as a second request arrives, which no proxy can foresee."""

    def answer(_, wire):
        return reply("ok") if wire.received.count(b" HTTP/1.1\r\n") == 1 else hang_up(wire)

    api.answer = answer


@pytest.mark.usefixtures("closes_on_reuse")
def test_a_safe_request_that_meets_a_closing_connection_is_sent_again(gate, world, api):
    client = gate.open(world.api)

    assert [client.get(path).status for path in ("/first", "/second")] == [200, 200]
    assert [sent.target for sent in api.requests] == ["/first", "/second", "/second"]


@pytest.mark.usefixtures("closes_on_reuse")
@pytest.mark.parametrize("body", [b"pay", b""])
def test_nothing_unsafe_is_sent_twice(gate, world, api, body):
    client = gate.open(world.api)
    assert client.get("/first").status == 200

    answer = client.request("POST", "/pay", body=body)

    assert answer.status == 200 or gate.refusal(answer) == "upstream_closed"
    assert [sent.target for sent in api.requests] == ["/first", "/pay"]


def test_an_upstream_connection_is_used_again(gate, world, api):
    client = gate.open(world.api)

    assert [client.get().status for _ in range(5)] == [200] * 5
    assert len(api.connections) == 1
