"""What a sandbox may send over HTTP/2, frame by frame."""

import json

import pytest
from h2.errors import ErrorCodes
from hyperframe.frame import ContinuationFrame, HeadersFrame

from sidecar.engines.mitm.http2 import MAX_STREAMS
from sidecar.engines.mitm.http2_client import MAX_RESETS
from tests.support.programs import wait_until
from tests.support.upstream import chunked_head, chunked_reply, reply
from tests.support.wire import chunk


def changed(fields, **pseudo):
    """None takes a pseudo-header out."""
    fields = [(name, pseudo.get(name[1:], value)) for name, value in fields]
    return [field for field in fields if field[1] is not None]


MALFORMED = {
    "a line end in a value": lambda f: [*f, ("x-note", "a\r\nx-more: b")],
    "a line end in a name": lambda f: [*f, ("x\r\nx-more", "b")],
    "a NUL in a value": lambda f: [*f, ("x-note", "a\0b")],
    "a name in upper case": lambda f: [*f, ("X-Note", "a")],
    "transfer-encoding": lambda f: [*f, ("transfer-encoding", "chunked")],
    "an upgrade": lambda f: [*f, ("connection", "upgrade"), ("upgrade", "websocket")],
    "a late pseudo-header": lambda f: [*f, ("x-note", "a"), (":path", "/private/a")],
    "two paths": lambda f: [*f, (":path", "/private/a")],
    "an unknown pseudo-header": lambda f: [*f, (":protocol", "websocket")],
    "no scheme": lambda f: changed(f, scheme=None),
    "no authority": lambda f: changed(f, authority=None),
    "a space in the path": lambda f: changed(f, path="/a HTTP/1.1"),
    "a URL for a path": lambda f: changed(f, path=f"https://{dict(f)[':authority']}/"),
    "a space in the method": lambda f: changed(f, method="GET /private/a"),
    "CONNECT": lambda f: changed(f, method="CONNECT", scheme=None, path=None),
    "a host that is not the authority": lambda f: [*f, ("host", "plain.test")],
    "a length with no body": lambda f: [*f, ("content-length", "5")],
}


@pytest.mark.parametrize("spoil", MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_request_is_refused_on_its_own_stream(bed, sidecar, spoil):
    client = sidecar.http2(bed.h1)

    refused = client.wait_for_end(client.open(spoil(bed.h1.fields())))

    assert (refused[":status"], refused["exeat-denied"]) == ("400", "malformed_request")
    assert sidecar.row(decision_id=json.loads(refused.body)["decision_id"]).decision == "deny"
    assert bed.h1.received == b""
    assert client.wait_for_end(client.open(bed.h1.fields())).body == b"ok"


@pytest.mark.parametrize("pseudo", [{"scheme": "http"}, {"authority": "h2.test"}], ids=str)
def test_scheme_and_authority_must_be_those_of_the_connection(bed, sidecar, pseudo):
    client = sidecar.http2(bed.h1)

    refused = client.wait_for_end(client.open(changed(bed.h1.fields(), **pseudo)))

    assert refused["exeat-denied"] == "host_mismatch"
    assert bed.h1.received == b""


def test_a_request_is_rewritten_for_an_http1_upstream(bed, sidecar):
    client = sidecar.http2(bed.h1)
    more = [("host", bed.h1.authority), ("cookie", "a=1"), sidecar.bearer, ("cookie", "b=2")]

    stream = client.open(bed.h1.fields("/up", *more, method="POST"), end=False)
    client.send(stream, b"no length was declared")
    client.headers(stream, [("x-sum", "7")], end=True)

    assert client.wait_for_end(stream).body == b"ok"
    [request] = bed.h1.requests
    assert request.headers == [
        ("Host", bed.h1.authority),
        ("authorization", f"Bearer {bed.token}"),
        ("cookie", "a=1; b=2"),
        ("Transfer-Encoding", "chunked"),
    ]
    assert (request.body, request.trailers) == (b"no length was declared", [("x-sum", "7")])


def test_an_http1_upstreams_trailers_arrive_scrubbed(bed, sidecar):
    bed.h1.answer = chunked_reply([b"body"], trailers={"X-Sum": "7", "X-Seen": bed.token})
    client = sidecar.http2(bed.h1)

    stream = client.wait_for_end(client.open(bed.h1.fields("/", sidecar.bearer)))

    assert (stream.body, stream.trailers[0]) == (b"body", ("x-sum", "7"))
    assert bed.token not in repr(stream)


def test_a_trailer_cannot_carry_a_second_request_to_an_http1_upstream(bed, sidecar):
    client = sidecar.http2(bed.h1)
    stream = client.open(bed.h1.fields(method="POST"), end=False)
    wait_until(lambda: bed.h1.requests, "the head")

    client.headers(stream, [("x-sum", "7\r\n\r\nGET /private/a HTTP/1.1")], end=True)

    assert client.wait_for_end(stream)["exeat-denied"] == "malformed_request"
    wait_until(lambda: not bed.h1.open_connections, "the upload to be broken off")
    assert b"private" not in bed.h1.received
    assert not bed.h1.requests[0].complete


def test_a_body_longer_than_its_length_does_not_reach_the_upstream(bed, sidecar):
    client = sidecar.http2(bed.h1)
    stream = client.open(bed.h1.fields("/long", ("content-length", "2"), method="POST"), end=False)
    wait_until(lambda: bed.h1.requests, "the head")

    client.send(stream, b"okGET /private/a HTTP/1.1\r\n\r\n")

    assert client.wait_for_goaway().error_code == ErrorCodes.PROTOCOL_ERROR
    assert sidecar.row(path="/long").code == "malformed_request"
    assert b"private" not in bed.h1.received


def test_early_hints_and_100_continue_come_before_the_reply(bed, sidecar):
    bed.h1.answer = b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + reply(b"done")
    client = sidecar.http2(bed.h1)

    stream = client.open(bed.h1.fields("/", ("expect", "100-continue"), method="PUT"), end=False)
    client.wait(lambda: stream.interim)
    client.send(stream, b"upload", end=True)

    assert client.wait_for_end(stream).body == b"done"
    assert stream.interim == [[(":status", "100")], [(":status", "103"), ("link", "</a>")]]


def test_a_reply_that_is_cut_short_is_reset(bed, sidecar):
    bed.h1.answer = chunked_head() + chunk(b"half\n")
    client = sidecar.http2(bed.h1)
    stream = client.open(bed.h1.fields())
    client.wait(lambda: stream.body)

    bed.h1.hang_up()

    assert client.wait_for_end(stream).reset == ErrorCodes.INTERNAL_ERROR
    assert not stream.ended


def test_a_refused_head_request_has_no_body(bed, sidecar):
    client = sidecar.http2(bed.h1)

    refused = client.wait_for_end(client.open(bed.h1.fields("/private/a", method="HEAD")))

    assert (refused[":status"], refused.body) == ("403", b"")


def test_a_head_over_the_limit_is_refused_on_its_own_stream(bed, sidecar):
    client = sidecar.http2(bed.h1)
    large = [(f"x-{n}", "a" * 1000) for n in range(70)]

    refused = client.wait_for_end(client.open(bed.h1.fields("/", *large)))

    assert refused["exeat-denied"] == "headers_too_large"
    assert client.wait_for_end(client.open(bed.h1.fields())).body == b"ok"


@pytest.mark.parametrize(("size", "count"), [(16000, 20), (0, 100)], ids=["large", "empty"])
def test_endless_continuation_frames_end_the_connection(bed, sidecar, size, count):
    client = sidecar.http2(bed.h1)

    client.wire.send(HeadersFrame(1).serialize())
    client.wire.send(ContinuationFrame(1, bytes(size)).serialize() * count)

    assert client.wait_for_goaway().error_code != ErrorCodes.NO_ERROR


def test_a_head_that_unpacks_to_megabytes_ends_the_connection(bed, sidecar):
    client = sidecar.http2(bed.h1)

    client.open(bed.h1.fields("/", *[("x-again", "a" * 3000)] * 1000))

    assert client.wait_for_goaway().error_code == ErrorCodes.ENHANCE_YOUR_CALM
    assert sidecar.row(code="headers_too_large", path="").decision == "deny"


def test_cancelling_streams_without_end_ends_the_connection(bed, sidecar):
    client = sidecar.http2(bed.h1)

    for _ in range(2 * MAX_RESETS):
        stream = client.open(bed.h1.fields("/private/a"), end=False, flush=False)
        client.h2.reset_stream(stream.number, ErrorCodes.CANCEL)
    client.flush()

    assert client.wait_for_goaway().last_stream_id < stream.number


def test_more_streams_than_were_offered_end_the_connection(bed, sidecar):
    client = sidecar.http2(bed.h1)
    assert client.h2.remote_settings.max_concurrent_streams == MAX_STREAMS
    client.h2.remote_settings.max_concurrent_streams = 10_000
    client.h2.remote_settings.acknowledge()

    for _ in range(MAX_STREAMS + 1):
        client.open(bed.h1.fields("/private/a"), end=False, flush=False)
    client.flush()

    assert client.wait_for_goaway().error_code == ErrorCodes.PROTOCOL_ERROR


@pytest.mark.slow
def test_a_head_must_be_finished_in_time(bed):
    sidecar = bed.serve(header_timeout=1, connections=8)
    idle, slow = sidecar.http2(bed.h1), sidecar.http2(bed.h1)

    slow.wire.send(HeadersFrame(1, b"\x82").serialize())

    assert slow.wait_for_goaway().error_code == ErrorCodes.PROTOCOL_ERROR
    assert idle.wait_for_end(idle.open(bed.h1.fields())).body == b"ok"
