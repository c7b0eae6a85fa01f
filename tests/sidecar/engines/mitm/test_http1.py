"""HTTP/1 under `--engine mitmproxy`: where mitmproxy's own parsers are lax, or fall short."""

import pytest

from tests.support.programs import wait_until
from tests.support.upstream import chunked_reply, reply
from tests.support.wire import chunk, head


@pytest.fixture
def sidecar(bed):
    return bed.serve("mitmproxy")


def get(site, path="/", *fields):
    return head(f"GET {path} HTTP/1.1", [("Host", site.authority), *fields])


def answer(wire):
    return wire.read_body(wire.read_head())


@pytest.mark.parametrize(
    "text",
    [
        "GET  / HTTP/1.1\r\nHOST\r\n\r\n",
        "GET /\tHTTP/1.1\r\nHOST\r\n\r\n",
        "GET / HTTP/2.0\r\nHOST\r\n\r\n",
        "GET /\r\n",
        "GET / HTTP/1.1\nHOST\n\n",
        "GET / HTTP/1.1\r\nHOST\r\nX-Note : a\r\n\r\n",
        "GET / HTTP/1.1\r\nHOST\r\nX-Note: a\r\n b\r\n\r\n",
        "GET / HTTP/1.1\r\nHOST\r\nX-Note: a\rX-More: b\r\n\r\n",
        "GET / HTTP/1.1\r\nHOST\r\nno colon\r\n\r\n",
        "PUT / HTTP/1.1\r\nHOST\r\nTransfer-Encoding: \x0bchunked\r\n\r\n0\r\n\r\n",
        "PUT / HTTP/1.1\r\nHOST\r\nTransfer-Encoding: identity\r\n\r\n",
        "PUT / HTTP/1.1\r\nHOST\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
        # The gate would refuse this one for its host, and leave the connection open.
        "PUT / HTTP/1.1\r\nHost: h2.test\r\nTransfer-Encoding:\r\nContent-Length: 0\r\n\r\n",
    ],
    ids=repr,
)
def test_a_malformed_request_is_recorded_and_ends_its_connection(bed, sidecar, text):
    wire = sidecar.tunnel(bed.h1)

    wire.send(text.replace("HOST", f"Host: {bed.h1.authority}").encode() + get(bed.h1))

    refusal = answer(wire).json()
    assert sidecar.row(decision_id=refusal["decision_id"]).code == "malformed_request"
    assert wire.read_to_end() == b""
    assert bed.h1.received == b""


@pytest.mark.parametrize(
    ("start", "code"),
    [
        ("X-Long: ", "headers_too_large"),
        ("Transfer-Encoding: chunked\r\n\r\n1;", "malformed_request"),
        ("Transfer-Encoding: chunked\r\n\r\n0\r\nX-Long: ", "headers_too_large"),
    ],
    ids=["header", "chunk extension", "trailer"],
)
def test_no_line_is_read_without_limit(bed, sidecar, start, code):
    wire = sidecar.tunnel(bed.h1)

    wire.send(f"PUT / HTTP/1.1\r\nHost: {bed.h1.authority}\r\n{start}{'a' * 70_000}")

    assert answer(wire).json()["code"] == code


def test_requests_are_read_the_same_byte_by_byte_and_after_empty_lines(bed, sidecar):
    upload = head("PUT /b HTTP/1.1", {"Host": bed.plain.authority, "Transfer-Encoding": "chunked"})
    text = get(bed.plain, "/a") + b"\r\n\r\n" + upload + chunk(b"body") + b"0\r\n\r\n"

    for pieces in ([text], [bytes([byte]) for byte in text]):
        wire = sidecar.tunnel(bed.plain)
        for piece in pieces:
            wire.send(piece)
        assert [answer(wire).body, answer(wire).body] == [b"ok", b"ok"]

    assert [(r.target, r.body) for r in bed.plain.requests] == [("/a", b""), ("/b", b"body")] * 2


@pytest.mark.parametrize(
    "text",
    [
        "SECRET\r\n\r\n",
        "HTTP/1.1 SECRET OK\r\n\r\n",
        "HTTP/1.1 2_0_0 OK\r\nContent-Length: 0\r\n\r\n",
        "HTTP/1.1 200 OK\r\nSECRET\r\n\r\n",
        "HTTP/1.1 103 Early Hints\r\nSECRET\r\n\r\n",
        "HTTP/1.1 200 OK\r\nContent-Length: SECRET\r\n\r\n",
        "HTTP/1.1 200 OK\r\nContent-Encoding : gzip\r\nContent-Length: 0\r\n\r\n",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nSECRET\r\n",
    ],
    ids=repr,
)
def test_a_malformed_reply_is_refused_and_not_quoted(bed, sidecar, text):
    bed.h1.answer = text.replace("SECRET", bed.token)
    wire = sidecar.tunnel(bed.h1)

    wire.send(get(bed.h1, "/", sidecar.bearer))

    assert answer(wire).json()["code"] == "upstream_protocol"
    assert bed.token.encode() not in wire.received


def test_bytes_behind_a_reply_are_never_the_next_reply(bed, sidecar):
    bed.h1.answer = lambda request, wire: reply(request.target) + reply(b"forged")
    wire = sidecar.tunnel(bed.h1)

    wire.send(get(bed.h1, "/a") + get(bed.h1, "/b"))

    assert [answer(wire).body, answer(wire).body] == [b"/a", b"/b"]


def test_a_replys_trailers_fail_closed(bed, sidecar):
    bed.h1.answer = chunked_reply([b"body\n"], trailers={"X-Sum": "7"})
    wire = sidecar.tunnel(bed.h1)

    wire.send(get(bed.h1))

    assert "HTTP/1 trailers" in answer(wire).json()["reason"]


def test_a_requests_trailers_fail_closed(bed, sidecar):
    wire = sidecar.tunnel(bed.h1)
    wire.send(head("PUT / HTTP/1.1", {"Host": bed.h1.authority, "Transfer-Encoding": "chunked"}))
    wait_until(lambda: bed.h1.requests, "the head")

    wire.send(chunk(b"body") + head("0", {"X-Sum": "7"}))

    assert "HTTP/1 trailers" in answer(wire).json()["reason"]
    wait_until(lambda: not bed.h1.open_connections, "the upload to be broken off")
    assert not bed.h1.requests[0].complete
