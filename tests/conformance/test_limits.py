"""One agent can't starve the sidecar, fill its disk or reach its own ports."""

from contextlib import suppress

import pytest

from tests.conformance.harness.doors import HTTP1, doors, each_engine
from tests.conformance.harness.gate import TurnedAway
from tests.conformance.harness.world import Site
from tests.support.programs import wait_until
from tests.support.wire import head


def test_a_large_head_within_the_limit_passes(gate, world, api):
    headers = {f"x-{number}": "v" * 500 for number in range(100)}

    assert gate.get(world.api, "/?" + "q" * 8000, headers).status == 200
    assert dict(api.requests[0].headers[1:]) == headers


@pytest.mark.parametrize(
    "headers",
    [{"x-long": "v" * 70_000}, {f"x-{number}": "v" for number in range(1000)}],
    ids=["long", "many"],
)
def test_a_head_over_the_limit_is_refused(gate, world, headers):
    try:
        assert gate.refusal(gate.get(world.api, "/", headers)) == "headers_too_large"
    except EOFError:
        assert gate.door.http2  # RFC 9113 section 10.5.1: its connection may be ended
    assert not world.dialled


@doors(HTTP1)
@pytest.mark.parametrize(
    "endless", [b"GET /", b"GET / HTTP/1.1\r\nX-Long: "], ids=["path", "header"]
)
def test_a_head_that_never_ends_is_refused_at_the_limit(gate, world, endless):
    answer = gate.open(world.api).exchange(endless + b"a" * 400_000)

    assert gate.refusal(answer) == "headers_too_large"


@doors(HTTP1)
def test_trailers_have_a_limit(gate, world, api):
    client = gate.open(world.api)
    client.start("POST", has_body=True)
    client.send(b"data")

    answer = client.exchange(head("0", {f"x-{number}": "v" * 1000 for number in range(600)}))

    assert answer.status == 400
    assert not any(sent.complete for sent in api.requests)


@doors(["auto"], ["connect"])
def test_a_connect_that_never_ends_is_refused_at_the_limit(gate, world):
    wire = gate.to_proxy()
    with suppress(OSError):
        wire.send(f"CONNECT {world.api} HTTP/1.1\r\nX-Long: " + "a" * 400_000)

    assert wire.read_head().status == 400


@pytest.mark.slow
@doors(HTTP1, ["connect"])
def test_a_client_that_stalls_before_its_request_is_dropped(gate, world):
    gate.configure(world.config(limits={"header_timeout": "1s"}))
    openings = (b"", b"CONNECT api.te", b"\5\1", f"GET http://{world.plain}/ HTTP/1.1\r\nHo")
    wires = [gate.to_proxy() for _ in openings]
    for wire, opening in zip(wires, openings, strict=True):
        wire.send(opening)

    assert not any(b" 200 " in wire.read_to_end() for wire in wires)
    assert not world.dialled


@each_engine
def test_connections_over_the_limit_are_refused_until_one_closes(start, world):
    gate = start(world.config(limits={"connections": 5}))
    clients = [gate.open(world.api) for _ in range(5)]

    answer = (wire := gate.to_proxy()).read_body(wire.read_head())

    assert (gate.refusal(answer), answer.status) == ("too_many_connections", 429)
    assert int(answer["Retry-After"]) > 0
    assert all(client.get().status == 200 for client in clients)

    def let_in():
        with suppress(TurnedAway, EOFError, ConnectionError):
            return gate.get(world.api).status == 200

    clients[0].close()
    wait_until(let_in, "room for a connection")


@doors(["http2"], ["connect"])
def test_http2_streams_count_toward_the_limit(start, world, api):
    gate = start(world.config(limits={"connections": 5}))
    api.answer = None
    client = gate.open(world.api)
    for _ in range(5):
        client.start("GET")
    wait_until(lambda: len(api.requests) == 5, "five open requests")

    assert gate.refusal(client.get()) == "too_many_connections"
    assert len(api.requests) == 5


@pytest.mark.slow
@doors(["auto"], ["connect"])
def test_a_flood_of_refusals_is_counted_and_hides_nothing_else(start, world):
    gate, flood = start(world.config()), 6000
    client = gate.open(world.api)
    for _ in range(flood // 100):
        client.wire.send(client.head("GET", "/private/" + "x" * 500) * 100)
        assert all(client.exchange(b"").status == 403 for _ in range(100))

    assert client.get("/allowed").status == 200
    assert gate.refusal(gate.get(world.other, "/misuse", gate.bearer)) == "placeholder_misuse"
    gate.exeat.stop()

    refusals = gate.project.rows(code="denied_by_rule")
    assert sum(row.count for row in refusals) == flood
    assert len(refusals) < flood / 3
    assert gate.project.rows(path="/allowed") and gate.project.rows(path="/misuse")


@pytest.mark.slow
@each_engine
def test_the_sidecar_never_dials_itself_or_its_admin_port(start, world):
    gate = start(world.config(), "--admin", "127.0.0.1:0")
    ports = (gate.exeat.proxy[1], gate.exeat.admin[1])
    hosts = ("api.test", "127.0.0.1")
    gate.reload(
        world.config(lead={"allow": [Site(h, p, "http").rule() for h in hosts for p in ports]})
    )
    for port in ports:
        for host in (*hosts, "2130706433", "[::ffff:127.0.0.1]"):
            assert gate.refusal(gate.get(Site(host, port, "http"), "/metrics")) == "self_dial"

    tunnels = [Site("db.test", port, "http") for port in ports]
    gate.reload(world.config(lead={"allow": [site.rule(protocol="tcp") for site in tunnels]}))
    for site in tunnels:
        with pytest.raises(TurnedAway) as turned_away:
            gate.dial(site.host, site.port)
        assert gate.refusal(turned_away.value.reply) == "self_dial"

    assert (gate.admin("/healthz").status, gate.admin("/readyz").status) == (200, 200)
    assert b'exeat_refusals_total{code="self_dial"} 10\n' in gate.admin("/metrics").body


@doors(HTTP1, ["absolute"])
@pytest.mark.parametrize("path", ["/metrics", "/healthz"])
def test_the_proxys_port_serves_no_pages_of_its_own(gate, world, path):
    client = gate.open(world.api)
    client.absolute = False

    assert gate.refusal(client.get(path)) == "malformed_request"
    assert not world.dialled
