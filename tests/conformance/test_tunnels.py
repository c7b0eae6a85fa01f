"""Opaque tunnels open only by a rule of their own, and only where nobody has to see inside."""

import os
import ssl
from contextlib import suppress

import pytest

from tests.conformance.harness.clients import Http1Client
from tests.conformance.harness.doors import TUNNELLED, doors
from tests.conformance.harness.gate import TurnedAway
from tests.conformance.harness.streams import echo
from tests.support.programs import program, wait_until

each_way = doors(["auto"], TUNNELLED)  # no engine has a part in a tunnel
reloadable = doors(["auto"], ["connect", "socks"])


def turned_away(gate, site, opening=b"SSH-2.0-client\r\n"):
    """The code with which a connection that is not HTTP was refused."""
    with suppress(TurnedAway):
        wire = gate.dial(site.host, site.port)
        wire.send(opening)
        assert wire.read_to_end() == b""
    row = gate.row(host=site.host, port=site.port)
    assert row.decision == "deny"
    return row.code


def pinned_client(gate, world, site, name):
    """It trusts the upstream's own authority, and not the sidecar's."""
    context, wire = world.ca.client_context(), gate.dial(site.host, site.port)
    context.check_hostname = False
    context.load_cert_chain(*world.ca.issue("client.test"))
    wire.sock = context.wrap_socket(wire.sock, server_hostname=name)
    return Http1Client(wire, "https", str(site))


@each_way
def test_a_tcp_tunnel_carries_any_bytes_and_is_metered(gate, world):
    upstream, data = world.tcp.upstream, os.urandom(50_000) + gate.env["TOKEN"].encode()
    upstream.converse = lambda wire: wire.send(b"SSH-2.0-server\r\n") or echo(wire)
    wire = gate.dial("db.test", upstream.port)

    assert wire.read(16) == b"SSH-2.0-server\r\n"  # before the client has said a word
    wire.send(data)
    assert wire.read(len(data)) == upstream.received == data
    wire.close()

    row = gate.row(host="db.test")
    assert (row.protocol, row.decision, row.outcome) == ("tcp", "allow", "complete")
    assert (row.bytes_sent, row.bytes_received) == (len(data), len(data) + 16)


@each_way
def test_a_client_that_has_finished_sending_still_gets_its_answer(gate, world):
    world.tcp.upstream.converse = lambda wire: wire.send(wire.read_to_end().upper())
    wire = gate.dial("db.test", world.tcp.port)

    wire.send(b"all that i have")
    wire.finish_sending()

    assert wire.read_to_end() == b"ALL THAT I HAVE"


@each_way
def test_an_upstream_that_has_finished_sending_still_gets_the_rest(gate, world):
    def listen_on(wire):
        wire.send(b"go ahead")
        wire.finish_sending()
        wire.read_to_end()

    upstream = world.tcp.upstream
    upstream.converse = listen_on
    wire = gate.dial("db.test", upstream.port)
    assert wire.read_to_end() == b"go ahead"

    wire.send(b"the rest")
    wire.close()

    wait_until(lambda: not upstream.open_connections, "the tunnel to end")
    assert upstream.received == b"the rest"
    assert gate.row(host="db.test").bytes_sent == 8


@each_way
def test_a_goodbye_to_an_upstream_that_has_gone_costs_none_of_its_answer(gate, world):
    upstream, answer = world.tcp.upstream, os.urandom(20_000)
    upstream.converse = lambda wire: wire.send(answer)
    wire, other = gate.dial("db.test", upstream.port), gate.open(world.plain)
    wait_until(lambda: upstream.connections and not upstream.open_connections, "its last byte")

    for _ in range(3):
        other.get()  # the sidecar has now read all that was sent
        with suppress(OSError):
            wire.send(b"goodbye")

    assert wire.read_to_end() == answer
    wire.close()
    assert gate.row(host="db.test").outcome == "complete"


@each_way
def test_a_tls_tunnel_serves_pinned_and_mutual_tls(gate, world):
    upstream = world.pinned.upstream
    upstream.tls = world.ca.server_context("pinned.test")
    upstream.tls.load_verify_locations(world.ca.file)
    upstream.tls.verify_mode = ssl.CERT_REQUIRED
    client = pinned_client(gate, world, world.pinned, "pinned.test")

    assert client.get("/", gate.bearer).body == b"ok"
    client.close()

    assert upstream.requests[0]["Authorization"] == gate.bearer["Authorization"]
    row = gate.row(host="pinned.test")
    assert (row.protocol, row.path, row.decision) == ("tls", "", "allow")
    assert row.bytes_sent > len(upstream.received) and row.bytes_received > 500


@each_way
@pytest.mark.parametrize("name", ["api.test", "pinned.test.other.test", None])
def test_a_tls_tunnel_is_refused_if_its_server_name_disagrees(gate, world, name):
    with pytest.raises(OSError):
        pinned_client(gate, world, world.pinned, name)

    assert gate.row(host="pinned.test").code == "host_mismatch"
    assert not world.dialled


@each_way
def test_a_tls_tunnel_carries_nothing_but_tls(gate, world):
    assert turned_away(gate, world.pinned) == "not_allowed"
    assert not world.dialled


@each_way
@pytest.mark.parametrize("site", ["other", "closed_port"])
@pytest.mark.parametrize("opening", [b"SSH-2.0-client\r\n", b"\x10\x0c\0\4MQTT"])
def test_no_tunnel_opens_without_a_rule_for_one(gate, world, site, opening):
    assert turned_away(gate, getattr(world, site), opening) in ("not_allowed", "tunnel_not_allowed")
    assert not world.dialled


@reloadable
@pytest.mark.parametrize("link", ["lead", "worker"])
@pytest.mark.parametrize("sees", ["a deny rule", "an HTTP rule"])
def test_no_tunnel_opens_where_a_link_would_have_to_see_inside(gate, world, link, sees):
    sites = {"tcp": world.tcp, "tls": world.pinned}
    tunnels = [site.rule(protocol=protocol) for protocol, site in sites.items()]
    links = {"lead": {"allow": tunnels}, "worker": {"allow": tunnels}}
    if sees == "a deny rule":
        links[link]["deny"] = [{"host": site.host, "paths": "/admin/**"} for site in sites.values()]
    else:
        links[link]["allow"] = [site.rule(paths="/public/**") for site in sites.values()]
    gate.configure(world.config(**links))

    assert turned_away(gate, world.tcp) in ("not_allowed", "tunnel_not_allowed")
    with pytest.raises(ssl.SSLCertVerificationError):
        pinned_client(gate, world, world.pinned, "pinned.test")
    assert gate.get(world.pinned, "/admin/x").status == 403
    assert not world.dialled


@doors(["auto"], ["connect"])
@pytest.mark.parametrize(
    ("rules", "code"),
    [
        ('deny contains "no" if input.request.path == "/admin"', "tunnel_not_allowed"),
        ('deny contains "no" if { r := input.request; r.method == "PUT" }', "tunnel_not_allowed"),
        ('deny contains "no" if input.request.host == "db.test"', "denied_by_org"),
        ('deny contains "no" if input.request.host == "other.test"', None),
        ('deny contains "no" if input.request.path == "/admin"\ntunnel := true', None),
    ],
    ids=["path", "alias", "this-host", "another-host", "permitted"],
)
def test_no_tunnel_opens_where_the_teams_rego_would_have_to_see_inside(
    gate, world, tmp_path, rules, code
):
    program("opa")
    (rego := tmp_path / "org.rego").write_text(f"package exeat.org\n{rules}\n")
    gate.configure(world.config(policy={"rego": rego}))
    world.tcp.upstream.converse = lambda wire: wire.send(b"open")

    if code:
        assert turned_away(gate, world.tcp) == code
        assert not world.dialled
    else:
        assert gate.dial("db.test", world.tcp.port).read(4) == b"open"


@reloadable
def test_a_tunnel_to_a_private_address_needs_its_grant(gate, world):
    gate.configure(world.config(lead={"allow": [world.tcp.rule(protocol="tcp", addresses=[])]}))

    assert turned_away(gate, world.tcp) == "address_not_allowed"
    assert not world.dialled
