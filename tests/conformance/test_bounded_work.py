"""One sandbox's input can't take the time or the memory that others need."""

import ssl
import struct
from unittest.mock import Mock

import pytest

from policies.errors import Refusal
from policies.paths import readings
from sidecar.edge.names import Names
from sidecar.engines.http1.upstream import UpstreamConnection
from sidecar.gate.messages import Outgoing
from sidecar.stream import Stream
from tests.conformance.harness.doors import doors
from tests.support.upstream import reply


def test_a_dns_packet_of_many_long_questions_is_not_read():
    first, again = b"\1a" * 126 + b"\0\0\1\0\1", b"\xc0\x0c\0\1\0\1"
    assert Names().answer(struct.pack("!6H", 1, 0, 1001, 0, 0, 0) + first + again * 1000) is None


def test_a_path_may_be_long_or_have_many_readings_but_not_both():
    long, odd = "/" + "%FF" * 5000, "/a//b/../c%2Fd%5Ce"
    assert len(readings(long + "/a%2Fb")) == 2
    assert len(readings(odd)) > 20
    with pytest.raises(Refusal, match="too long to be read in so many ways"):
        readings(long + odd)


@pytest.mark.parametrize("full", [False, True])
def test_a_connection_whose_upload_is_stuck_serves_no_other(full):
    stream, pool = Stream(), Mock()
    stream.connection_made(Mock(is_closing=lambda: False, get_write_buffer_size=lambda: 0))
    connection = UpstreamConnection(pool, Mock(), stream, "127.0.0.1")
    connection.begin(Mock(), Outgoing(b"POST", b"/", [], 4, b"Host: a", 0), b"body", ())

    if full:
        stream.pause_writing()
    stream.data_received(reply())

    assert pool.put.called is not full


@doors(["auto"], ["connect"])
def test_a_server_name_that_is_not_ascii_is_recorded_and_not_logged(gate, world):
    hello = ssl.MemoryBIO()
    tls = ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), hello, server_hostname="odd.test")
    with pytest.raises(ssl.SSLWantReadError):
        tls.do_handshake()
    wire = gate.dial(world.api.host, world.api.port)

    wire.send(hello.read().replace(b"odd.test", b"\xffdd.test"))
    wire.read_to_end()

    assert gate.row(host=world.api.host).code == "client_tls_failed"
    assert "UnicodeDecodeError" not in gate.exeat.log
