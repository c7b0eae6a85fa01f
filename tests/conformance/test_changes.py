"""Reload, revocation, expiry and shutdown, with connections open."""

import signal
import ssl
from contextlib import suppress

import pytest

from tests.conformance.harness.doors import PROXIED, Door, doors, each_door, each_engine
from tests.conformance.harness.streams import Events, open_streams
from tests.support.programs import program, wait_until
from tests.support.wire import PATIENCE

reloadable = doors(ways=PROXIED)


@reloadable
def test_a_reload_drops_no_connection_that_is_still_allowed(gate, world):
    client, streams = gate.open(world.api), open_streams(gate, world)
    assert client.get("/newly-denied").status == 200

    gate.reload(world.config(worker={"deny": [{"host": "api.test", "paths": "/newly-denied"}]}))

    assert gate.refusal(client.get("/newly-denied")) == "denied_by_rule"
    assert client.get("/", gate.bearer).status == 200
    assert all(stream.passes("still here") for stream in streams)
    assert streams[0].finish()
    assert world.heard.count(b"/newly-denied") == 1


@reloadable
def test_a_reload_that_takes_a_host_away_ends_its_open_streams(gate, world):
    client, streams = gate.open(world.api), open_streams(gate, world)
    assert client.get().status == 200

    gate.reload(world.config(worker={"allow": [world.other.rule()]}))

    assert all(stream.is_cut() for stream in streams)
    assert gate.row(path="/events").code == "not_allowed"
    assert gate.refusal(client.get("/after")) == "not_allowed"
    assert b"/after" not in world.heard


@each_engine
@pytest.mark.parametrize("taken", ["secret", "address"])
def test_a_reload_that_takes_a_secret_or_an_address_away_ends_its_streams(gate, world, taken):
    client, events = gate.open(world.api), Events(gate, world.api, gate.bearer)
    assert client.get("/", gate.bearer).status == 200  # which leaves a connection in the pool
    less = {"secrets": []} if taken == "secret" else {"allow": [world.api.rule(addresses=[])]}
    code = "placeholder_misuse" if taken == "secret" else "address_not_allowed"

    gate.reload(world.config(worker=less))

    assert events.is_cut()
    assert gate.row(path="/events").code == code
    assert gate.refusal(client.get("/after", gate.bearer)) == code
    assert b"/after" not in world.heard


@each_engine
def test_a_reload_that_distrusts_a_ca_leaves_no_connection_verified_by_it(gate, world):
    client = gate.open(world.api)
    assert client.get().status == 200

    gate.reload(world.config(upstream={"ca_file": world.stranger_ca.file}))

    assert gate.refusal(client.get("/after", gate.bearer)) == "upstream_tls_failed"
    assert b"/after" not in world.heard


@each_engine
def test_new_rego_is_in_force_on_an_open_connection(gate, world, tmp_path):
    program("opa")
    client, events = gate.open(world.api), Events(gate, world.api)
    assert client.get("/events").status == 200
    rule = 'deny contains "no events today" if input.request.path == "/events"'
    (rego := tmp_path / "org.rego").write_text(f"package exeat.org\n{rule}\n")

    gate.reload(world.config(policy={"rego": rego}))

    assert events.is_cut()
    answer = client.get("/events")
    assert (gate.refusal(answer), answer.json()["reason"]) == ("denied_by_org", "no events today")
    assert gate.refusal(client.get("/x/../%65vents")) == "denied_by_org"
    assert client.get().status == 200


@each_engine
def test_a_bad_file_during_a_reload_leaves_the_last_good_policy(gate, world, tmp_path):
    program("opa")
    client, events = gate.open(world.api), Events(gate, world.api)
    (rego := tmp_path / "org.rego").write_text("package exeat.org\ndeny contains if {")
    no_denials = {"deny": []}
    gate.reloaded = True

    for bad in (
        "version: 1\nagents: [unclosed",
        "",
        world.config(lead=no_denials, surprise=True),
        world.config(lead=no_denials, policy={"rego": rego}),
        world.config(lead=no_denials, upstream={"ca_file": tmp_path / "missing.pem"}),
    ):
        assert gate.exeat.reload(bad).startswith("reload failed")
        assert client.get().status == 200
        assert gate.refusal(client.get("/private/x")) == "denied_by_rule"
        assert events.passes("still here")
    assert events.finish()


@pytest.mark.slow
@pytest.mark.parametrize("door", [*each_door(ways=["connect"]), Door("auto", "captured")], ids=str)
def test_revocation_ends_open_streams_and_refuses_the_next_request(gate, world):
    client, streams = gate.open(world.api), open_streams(gate, world)
    assert client.get().status == 200

    assert gate.project.exeat("revoke", "--agent", "lead").returncode == 0
    try:
        assert all(stream.is_cut() for stream in streams)
        assert gate.row(path="/events").code == "chain_revoked"
        assert gate.refusal(client.get("/after")) == "chain_revoked"
        assert b"/after" not in world.heard
    finally:
        assert gate.project.exeat("revoke", "--agent", "lead", "--undo").returncode == 0
        wait_until(lambda: client.get().status == 200, "the agent to be restored")


@each_engine
def test_expiry_ends_open_streams_and_refuses_the_next_request(embed, world):
    gate = embed(world.config(lead={"ttl": "1h"}))
    client, streams = gate.open(world.api), open_streams(gate, world)
    assert client.get("/same").status == 200

    gate.exeat.skip(3600)

    assert gate.refusal(client.get("/same")) == "chain_expired"
    assert all(stream.is_cut() for stream in streams)
    assert gate.row(path="/events").code == "chain_expired"
    assert world.heard.count(b"/same") == 1


@doors(["auto"], ["connect"])
def test_leaves_are_renewed_before_they_expire(embed, world):
    gate = embed(world.config())

    def expiry():
        wire, context = gate.dial("api.test", world.api.port), gate.tls_context()
        context.verify_flags |= 0x200000  # X509_V_FLAG_NO_CHECK_TIME: this clock has not moved
        with context.wrap_socket(wire.sock, server_hostname="api.test") as tls:
            return ssl.cert_time_to_seconds(tls.getpeercert()["notAfter"])

    for _ in range(40):
        assert expiry() > gate.exeat.now() + 3600
        gate.exeat.skip(12 * 3600)


@pytest.mark.slow
@each_engine
def test_sigterm_lets_open_requests_finish_and_takes_no_more(start, world, api):
    gate = start(world.config(), "--drain", "60s", "--admin", "127.0.0.1:0")
    idle, events = gate.open(world.api), Events(gate, world.api)
    assert idle.get().status == 200

    gate.exeat.process.send_signal(signal.SIGTERM)
    wait_until(lambda: gate.admin("/readyz").status == 503, "the drain to begin")

    with pytest.raises(ConnectionRefusedError):
        gate.to_proxy()
    with suppress(EOFError):  # an idle connection may simply have been closed
        assert gate.refusal(idle.get("/late")) == "shutting_down"
    assert events.passes("still here") and events.finish()
    assert gate.exeat.process.wait(PATIENCE) == 0
    assert gate.row(path="/events").outcome == "complete"
    assert b"/late" not in world.heard


@pytest.mark.slow
@each_engine
def test_what_outlasts_the_drain_is_cut_and_recorded(start, world):
    gate = start(world.config(), "--drain", "0")
    streams = open_streams(gate, world)

    assert gate.exeat.stop() == 0

    assert all(stream.is_cut() for stream in streams)
    assert gate.rows(len(streams), code="shutting_down")
    assert gate.project.exeat("audit verify").returncode == 0
