"""The sidecar and the upstream always agree on where a message ends."""

from contextlib import suppress

import pytest

from tests.conformance.harness.doors import HTTP1, TUNNELLED, doors
from tests.support.programs import wait_until
from tests.support.upstream import chunked_head, hang_up, reply
from tests.support.wire import chunk

http1, http2 = doors(HTTP1), doors(["http2"])


@http1
def test_each_pipelined_request_is_judged(gate, world, api):
    api.answer = lambda request, _: reply(request.target)
    client = gate.open(world.api)
    client.wire.send(
        client.head("GET", "/one")
        + client.head("GET", "/private/two")
        + client.head("POST", "/three", {"Content-Length": 4})
        + b"body"
        + client.head("DELETE", "/four")
        + client.head("GET", "/five")
    )

    one, two, three, four, five = (client.exchange(b"") for _ in range(5))

    assert [one.body, three.body, five.body] == [b"/one", b"/three", b"/five"]
    assert gate.refusal(two) == gate.refusal(four) == "denied_by_rule"
    assert [sent.target for sent in api.requests] == ["/one", "/three", "/five"]


@http1
def test_the_body_of_a_refused_request_is_never_read_as_a_request(gate, world):
    client = gate.open(world.api)
    inner = client.head("GET", "/inner")
    client.wire.send(client.head("POST", "/private/x", {"Content-Length": len(inner)}))
    assert gate.refusal(client.exchange(b"")) == "denied_by_rule"

    with suppress(EOFError):  # it may close, or skip the body
        client.exchange(inner + client.head("GET", "/next"))
    assert b"/inner" not in world.heard


@http1
def test_a_length_named_as_hop_by_hop_still_frames_the_body(gate, world, api):
    client = gate.open(world.api)
    inner = client.head("GET", "/private/inner")

    client.request("POST", "/", {"Connection": "Content-Length, Host"}, inner)
    client.get("/next")

    assert [(sent.body, sent["Host"]) for sent in api.requests] == [
        (inner, str(world.api)),
        (b"", str(world.api)),
    ]


AMBIGUOUS = {
    "length-and-chunked": b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n",
    "chunked-and-length": b"Transfer-Encoding: chunked\r\nContent-Length: 5\r\n",
    "two-lengths": b"Content-Length: 5\r\nContent-Length: 6\r\n",
    "listed-lengths": b"Content-Length: 5, 6\r\n",
    "signed-length": b"Content-Length: +5\r\n",
    "hex-length": b"Content-Length: 0x5\r\n",
    "huge-length": b"Content-Length: 18446744073709551621\r\n",
    "chunked-twice": b"Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n",
    "chunked-not-last": b"Transfer-Encoding: chunked, identity\r\n",
    "unknown-coding": b"Transfer-Encoding: xchunked\r\n",
    "stacked-coding": b"Transfer-Encoding: gzip, chunked\r\n",
    "space-before-colon": b"Transfer-Encoding : chunked\r\n",
    "folded": b"X-Note: a\r\n Transfer-Encoding: chunked\r\n",
    "bare-cr": b"X-Note: a\rTransfer-Encoding: chunked\r\n",
    "nul": b"X-Note: a\0\r\nTransfer-Encoding: chunked\r\n",
}


@http1
@pytest.mark.parametrize("fields", AMBIGUOUS.values(), ids=AMBIGUOUS)
def test_ambiguous_framing_is_refused_and_the_connection_closed(gate, world, fields):
    client = gate.open(world.plain)
    opening = client.head("POST").removesuffix(b"\r\n") + fields + b"\r\n"

    answer = client.exchange(opening + chunk(b"") + client.head("GET", "/smuggled"))

    assert (gate.refusal(answer), answer.status) == ("malformed_request", 400)
    assert client.wire.read_to_end() == b""
    assert not world.heard


BAD_CHUNKS = {
    "overlong": b"2\r\nabcd\r\n",
    "signed": b"+2\r\nab\r\n",
    "prefixed": b"0x2\r\nab\r\n",
    "overflowing": b"10000000000000002\r\nab\r\n",
    "line-end-in-extension": b"2;x\nxx\r\nab\r\n",
}


@http1
@pytest.mark.parametrize("body", BAD_CHUNKS.values(), ids=BAD_CHUNKS)
def test_a_malformed_chunk_ends_the_request_and_the_connection(gate, world, body):
    client, upstream = gate.open(world.plain), world.plain.upstream
    client.start("POST", has_body=True)
    client.send(b"good")
    wait_until(lambda: b"good" in world.heard, "the first chunk")

    answer = client.exchange(body + chunk(b"") + client.head("GET", "/smuggled"))

    assert gate.refusal(answer) == "malformed_request"
    assert client.wire.read_to_end() == b""
    wait_until(lambda: not upstream.open_connections, "the upstream's connection to end")
    assert [sent.complete for sent in upstream.requests] == [False]


@http1
@pytest.mark.parametrize("version", [b" HTTP/0.9", b" HTTP/2.0", b""])
def test_another_version_of_http_is_refused(gate, world, version):
    client = gate.open(world.api)

    assert client.exchange(client.head("GET").replace(b" HTTP/1.1", version)).status == 400
    assert not world.heard


@doors(HTTP1, TUNNELLED)
def test_a_request_with_no_host_is_refused(gate, world):
    assert gate.open(world.api).exchange(b"GET / HTTP/1.1\r\n\r\n").status == 400
    assert not world.heard


@doors(HTTP1, TUNNELLED)
@pytest.mark.parametrize("site", ["api", "plain"])
def test_a_connect_inside_a_connection_opens_nothing(gate, world, site):
    client = gate.open(getattr(world, site))

    assert client.exchange(client.head("CONNECT", str(world.closed_port))).status == 400
    assert not world.dialled


SMUGGLED = "x\r\n\r\nGET /private/smuggled HTTP/1.1\r\nHost: api.test"
NOT_HTTP2 = {
    "line-end-in-value": {"x-note": SMUGGLED},
    "line-end-in-name": {"x: y\r\nx-note": "z"},
    "line-end-in-path": {":path": f"/ HTTP/1.1\r\nx-note: {SMUGGLED}"},
    "line-end-in-query": {":path": "/?a\r\nx-note:z"},
    "space-in-method": {":method": "GET /private/smuggled HTTP/1.1\r\nx-note:"},
    "chunked": {"transfer-encoding": "chunked"},
    "url-as-path": {":path": "https://other.test/"},
}


@http2
@pytest.mark.parametrize("headers", NOT_HTTP2.values(), ids=NOT_HTTP2)
def test_http2_cannot_write_a_request_of_its_own_to_an_http1_upstream(gate, world, headers):
    with suppress(EOFError):  # RFC 9113 section 8.1.1: a stream error will do
        assert gate.get(world.api, "/", headers).status == 400
    assert not world.heard


@http2
@pytest.mark.parametrize("declared", [0, 2, 500])
def test_an_http2_body_that_is_not_its_declared_length_never_looks_whole(gate, world, declared):
    client = gate.open(world.api)
    with suppress(EOFError):
        client.start("POST", "/", {"content-length": declared}, has_body=True)
        client.send(b"xx" + SMUGGLED.encode() + b"\r\n\r\n")
        client.finish()
        assert client.read_head().status == 400 or declared == 0

    assert gate.get(world.api, "/next").body == b"ok"
    assert not any("smuggled" in sent.target for sent in world.api.upstream.requests)


@http2
def test_an_http2_trailer_cannot_write_a_request_of_its_own(gate, world):
    client = gate.open(world.api)
    with suppress(EOFError):
        client.start("POST", has_body=True)
        client.send(b"data")
        client.finish({"x-sum": SMUGGLED})
        assert client.read_head().status == 400
    assert b"smuggled" not in world.heard


@http2
def test_each_http2_stream_is_judged(gate, world, api):
    api.answer = lambda request, _: reply(request.target)
    client, streams = gate.open(world.api), {}
    for path in ("/one", "/private/two", "/three"):
        client.start("GET", path, gate.bearer)
        streams[path] = client.stream

    answers = {}
    for path, client.stream in streams.items():
        answers[path] = client.read_body(client.read_head())

    assert (answers["/one"].body, answers["/three"].body) == (b"/one", b"/three")
    assert gate.refusal(answers["/private/two"]) == "denied_by_rule"
    assert sorted(sent.target for sent in api.requests) == ["/one", "/three"]


BAD_REPLIES = {
    "not-http": b"SSH-2.0-OpenSSH\r\n\r\n",
    "two-lengths": reply("ok", 200, {"content-length": "3"}),
    "length-and-chunked": chunked_head({"Content-Length": "5"}) + chunk(b""),
    "endless-head": b"HTTP/1.1 200 OK\r\nX-Long: " + b"a" * (2 << 20),
}


@pytest.mark.parametrize("answer", BAD_REPLIES.values(), ids=BAD_REPLIES)
def test_an_ambiguous_reply_is_refused(gate, world, api, answer):
    api.answer = answer

    assert gate.refusal(gate.get(world.api)) == "upstream_protocol"


def test_an_upstream_that_closes_without_a_reply_is_a_502(gate, world, api):
    api.answer = lambda _, wire: hang_up(wire)

    assert gate.refusal(gate.get(world.api)) == "upstream_closed"
    assert len(api.requests) == 1


@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_a_surplus_reply_is_never_taken_for_the_next(gate, world, api, method):
    first = reply("first") if method == "GET" else reply("first").removesuffix(b"first")
    api.answer = first + reply("planted")
    client = gate.open(world.api)
    assert client.request(method).status == 200

    api.answer = reply("second")
    assert client.get().body == b"second"


def test_an_upstream_cannot_pass_its_reply_off_as_a_refusal(gate, world, api):
    api.answer = reply("{}", 403, {"Exeat-Denied": "not_allowed", "Alt-Svc": 'h3=":443"'})

    answer = gate.get(world.api)

    assert (answer.status, answer["Exeat-Denied"], answer["Alt-Svc"]) == (403, None, None)
