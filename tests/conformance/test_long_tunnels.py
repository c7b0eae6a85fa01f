"""Past its first megabyte a tunnel's download is spliced, and every promise must still hold."""

import os
import time

from tests.conformance.harness.doors import doors

one_way = doors(["auto"], ["connect"])

DOWNLOAD = os.urandom(24_000_000)


def downloading(gate, world):
    world.tcp.upstream.converse = lambda wire: wire.read(2) and wire.send(DOWNLOAD)
    wire = gate.dial("db.test", world.tcp.port)
    wire.send(b"go")
    return wire


@one_way
def test_it_arrives_whole_and_is_charged_exactly_though_the_reader_stalls(gate, world):
    wire, received = downloading(gate, world), b""

    for _ in range(3):
        received += wire.read(3_000_000)
        time.sleep(0.1)  # every buffer on the way fills up
    received += wire.read_to_end()
    wire.close()

    assert received == DOWNLOAD
    assert gate.row(host="db.test").bytes_received == len(DOWNLOAD)


@one_way
def test_it_stops_at_the_budget(gate, world):
    gate.configure(world.config(worker={"budget": {"bytes": 10_000_000}}))

    received = downloading(gate, world).read_to_end()

    assert 1_000_000 < len(received) <= 10_000_000
    assert DOWNLOAD.startswith(received)
    assert gate.row(host="db.test").code == "budget_spent"


@one_way
def test_it_ends_when_the_client_goes_away(gate, world):
    wire = downloading(gate, world)

    wire.read(5_000_000)
    wire.close()

    assert 5_000_000 <= gate.row(host="db.test").bytes_received < len(DOWNLOAD)
