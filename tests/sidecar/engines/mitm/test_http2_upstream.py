"""Sharing a connection to an HTTP/2 upstream, and what that upstream may do to it."""

import json
import logging

import pytest
from h2.errors import ErrorCodes
from h2.settings import SettingCodes
from hpack import NeverIndexedHeaderTuple

from sidecar.engines.mitm.http2 import ClientLayer


@pytest.fixture
def client(bed, sidecar):
    return sidecar.http2(bed.h2)


def test_requests_that_come_together_share_one_connection(bed, sidecar, client):
    other = sidecar.http2(bed.h2)
    asked = [(c, c.open(bed.h2.fields(f"/{n}"))) for n, c in enumerate([client, other] * 10)]
    server = bed.h2.accept()

    for request in reversed([server.next_request() for _ in asked]):
        server.reply(request, request[":path"].encode())

    assert [c.wait_for_end(stream).body for c, stream in asked] == [b"/%d" % n for n in range(20)]
    assert len(bed.h2.connections) == 1


def test_a_secret_is_swapped_in_unindexed_and_scrubbed_from_all_that_returns(bed, sidecar, client):
    stream = client.open(bed.h2.fields("/", sidecar.bearer))
    server = bed.h2.accept()
    request = server.next_request()

    server.headers(request, [(":status", "103"), ("link", bed.token)])
    server.headers(request, [(":status", "200"), ("x-seen", bed.token)])
    server.send(request, bed.token.encode())
    server.headers(request, [("x-seen", bed.token)], end=True)

    assert request.fields[-1] == ("authorization", f"Bearer {bed.token}")
    assert isinstance(request.fields[-1], NeverIndexedHeaderTuple)
    assert client.wait_for_end(stream).ended
    assert stream.interim and stream.trailers and len(stream.body) == len(bed.token)
    assert bed.token not in repr(stream)


def test_no_header_is_logged_when_a_program_logs_everything(caplog):
    caplog.set_level(logging.DEBUG)

    ClientLayer(1024).h2_conn.send_headers(1, [(b":method", b"GET"), (b"x-key", b"a-real-key")])

    assert "a-real-key" not in caplog.text


def test_http2_without_tls_goes_on_as_http2(bed, sidecar):
    client = sidecar.http2(bed.h2c)
    stream = client.open(bed.h2c.fields())
    server = bed.h2c.accept()

    server.reply(request := server.next_request(), b"plain")

    assert client.wait_for_end(stream).body == b"plain"
    assert (request[":scheme"], request[":authority"]) == ("http", bed.h2c.authority)


def test_an_upstream_that_lacks_it_is_named_as_the_cause(bed, sidecar):
    bed.plain.converse = lambda wire: wire.send(b"HTTP/1.1 400 Bad Request\r\n\r\n")
    client = sidecar.http2(bed.plain)

    refused = client.wait_for_end(client.open(bed.plain.fields()))

    assert json.loads(refused.body)["reason"] == "the upstream did not answer in HTTP/2"


def test_a_full_connection_gets_a_neighbour(bed, client):
    streams = [client.open(bed.h2.fields()) for _ in range(3)]
    first = bed.h2.accept({SettingCodes.MAX_CONCURRENT_STREAMS: 2})
    second = bed.h2.accept()

    for server, request in [(s, s.next_request()) for s in (first, first, second)]:
        server.reply(request, b"ok")

    assert [client.wait_for_end(stream).body for stream in streams] == [b"ok"] * 3


def test_after_goaway_taken_requests_finish_and_the_rest_move(bed, client):
    taken = client.open(bed.h2.fields("/taken"))
    old = bed.h2.accept()
    request = old.next_request()
    moved = client.open(bed.h2.fields("/moved"))
    old.next_request()

    old.go_away(last=request.number)
    new = bed.h2.accept()
    new.reply(new.next_request(), b"from the new")
    old.reply(request, b"from the old")

    assert client.wait_for_end(taken).body == b"from the old"
    assert client.wait_for_end(moved).body == b"from the new"
    assert old.wait_for_goaway().error_code == ErrorCodes.NO_ERROR


def test_a_refused_get_is_sent_again(bed, client):
    stream = client.open(bed.h2.fields())
    server = bed.h2.accept()

    server.reset(server.next_request(), ErrorCodes.REFUSED_STREAM)
    server.reply(server.next_request(), b"second time")

    assert client.wait_for_end(stream).body == b"second time"


def test_a_refused_upload_is_the_clients_to_send_again(bed, sidecar, client):
    stream = client.open(bed.h2.fields("/declined", method="POST"), end=False)
    client.send(stream, b"once", end=True)
    server = bed.h2.accept()

    server.reset(server.next_request(), ErrorCodes.REFUSED_STREAM)

    assert client.wait_for_end(stream).reset == ErrorCodes.REFUSED_STREAM
    assert sidecar.row(path="/declined").code == "upstream_closed"


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_when_a_reused_connection_drops_only_a_safe_request_is_repeated(bed, client, method):
    first = client.open(bed.h2.fields())
    server = bed.h2.accept()
    server.reply(server.next_request())
    client.wait_for_end(first)
    stream = client.open(bed.h2.fields(method=method))
    server.next_request()

    bed.h2.hang_up()

    if method == "GET":
        server = bed.h2.accept()
        server.reply(server.next_request(), b"again")
        assert client.wait_for_end(stream).body == b"again"
    else:
        assert client.wait_for_end(stream)["exeat-denied"] == "upstream_closed"
        assert len(bed.h2.connections) == 1


def test_a_cancelled_upload_is_cancelled_upstream_and_never_ended(bed, client):
    stream = client.open(bed.h2.fields(method="POST"), end=False)
    server = bed.h2.accept()
    request = server.next_request()

    client.reset(stream, ErrorCodes.NO_ERROR)

    assert server.wait_for_end(request).reset == ErrorCodes.CANCEL
    assert not request.ended


@pytest.mark.parametrize(
    "stop",
    [
        lambda server, request: server.reset(request, ErrorCodes.NO_ERROR),
        lambda server, request: server.headers(request, [("x-sum", "7")], end=True),
        lambda server, request: server.send(request, b"", end=True),
        lambda server, request: server.wire.finish_sending(),
    ],
    ids=["reset", "trailers", "end", "close"],
)
def test_a_reply_that_stops_short_never_ends_cleanly(bed, client, stop):
    stream = client.open(bed.h2.fields())
    server = bed.h2.accept()
    server.headers(request := server.next_request(), [(":status", "200"), ("content-length", "9")])
    server.send(request, b"half\n")
    client.wait(lambda: stream.body)

    stop(server, request)

    assert client.wait_for_end(stream).reset == ErrorCodes.INTERNAL_ERROR
    assert not stream.ended


@pytest.mark.parametrize(
    "fields",
    [
        [(":status", "200"), ("x-note", "SECRET\r\nx-more: b")],
        [(":status", "200"), ("Content-Encoding", "SECRET")],
        [(":status", "200"), ("content-length", "SECRET")],
        [(":status", "200"), (":SECRET", "a")],
        [(":status", "SECRET")],
        [(":status", "+200")],
        [(":status", "101")],
    ],
    ids=str,
)
def test_a_malformed_reply_is_refused_and_not_quoted(bed, sidecar, client, fields):
    stream = client.open(bed.h2.fields("/", sidecar.bearer))
    server = bed.h2.accept()

    fields = [[part.replace("SECRET", bed.token) for part in field] for field in fields]
    server.headers(server.next_request(), fields)

    assert client.wait_for_end(stream)["exeat-denied"] == "upstream_protocol"
    assert bed.token not in repr(stream)


def test_after_a_reload_open_streams_finish_and_new_ones_dial_afresh(bed, sidecar, client):
    before = client.open(bed.h2.fields())
    old = bed.h2.accept()
    request = old.next_request()

    assert sidecar.served.reload(bed.config(limits={"idle_timeout": 800})).startswith("reloaded")
    after = client.open(bed.h2.fields())
    new = bed.h2.accept()
    new.reply(new.next_request(), b"new")
    old.reply(request, b"old")

    assert [client.wait_for_end(stream).body for stream in (before, after)] == [b"old", b"new"]
    assert old.wait_for_goaway()
