"""Nothing crosses between two credentials at one worker, on either engine."""

import json
import time

import pytest

from tests.support.gateway import Gateway, ask, revoke
from tests.support.programs import wait_until
from tests.support.upstream import chunked_head, reply
from tests.support.wire import Wire, chunk, head

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["auto", "mitmproxy"])
def gateway(request, shared):
    with Gateway(shared.project, "--engine", request.param) as served:
        yield served
    assert "Traceback" not in served.log


def test_each_is_recorded_as_itself_and_gets_the_real_secret(scene, gateway):
    guest = scene.guest("reader", task="T-1", isolation="vm")
    assert guest.get(gateway, scene.host, token=guest.env["TOKEN"]).status == 200
    [request] = scene.site.requests
    assert request["Authorization"] == f"Bearer {scene.real}"
    assert guest.password.encode() not in scene.site.received
    row = scene.project.row(sandbox=guest.id)
    assert (row.agent, row.launched_by, row.isolation) == ("reader/T-1", "ops", "vm")


def test_a_cached_decision_is_not_anothers(scene, gateway):
    writer, reader = scene.guest("writer"), scene.guest("reader")
    got = [each.get(gateway, scene.host, method="POST").status for each in (writer, reader) * 2]
    assert got == [200, 403, 200, 403]
    assert len(scene.site.requests) == 2


def test_a_placeholder_is_worthless_with_another_credential_of_the_same_agent(scene, gateway):
    one, other = scene.guest("writer"), scene.guest("writer")
    assert one.get(gateway, scene.host, token=one.env["TOKEN"]).status == 200
    answer = other.get(gateway, scene.host, token=one.env["TOKEN"])
    assert answer["Exeat-Denied"] == "foreign_credential"
    assert len(scene.site.requests) == 1


def test_upstream_connections_and_tls_sessions_are_each_credentials_own(scene, gateway):
    one, other = scene.guest("writer"), scene.guest("writer")
    seen = []

    def answer(request, wire):
        seen.append((scene.site.connections.index(wire), wire.sock.session_reused))
        return reply(headers={"Connection": "close"} if request.target == "/last" else {})

    scene.site.answer = answer
    for guest, path in ((one, "/"), (other, "/"), (one, "/last"), (one, "/")):
        assert guest.get(gateway, scene.host, path).status == 200
    # The last two show that connections and sessions are reused, within one credential.
    assert seen == [(0, False), (1, False), (0, False), (2, True)]


def test_a_resumed_session_with_the_gateway_is_no_credential(scene, gateway):
    writer = scene.guest("writer")
    line, host = f"POST https://{scene.host}/", {"Host": scene.host}
    with Wire(writer.secured(gateway)) as first:
        assert ask(first, line, host | writer.login).status == 200
        session = first.sock.session
    sock = writer.trust.wrap_socket(gateway.connect(), server_hostname="127.0.0.1", session=session)
    with Wire(sock) as second:
        assert ask(second, line, host).status == 407
        assert sock.session_reused


def test_a_minted_token_is_worthless_with_another_credential(scene, gateway):
    one, other, real = scene.guest("minter"), scene.guest("minter"), "minted" * 6
    scene.site.answer = reply(json.dumps({"token": real}))
    minted = one.get(gateway, scene.host, token=one.env["TOKEN"]).json()["token"]
    scene.site.answer = reply()
    assert other.get(gateway, scene.host, token=minted).status == 403
    assert one.get(gateway, scene.host, token=minted).status == 200
    assert minted != real
    sent = [each["Authorization"] for each in scene.site.requests]
    assert sent == [f"Bearer {scene.real}", f"Bearer {real}"]


def test_one_credential_cannot_choose_what_is_masked_for_another(scene, gateway):
    minter, other, text = (
        scene.guest("minter"),
        scene.guest("minter"),
        b"a line of the other's page",
    )
    scene.site.answer = reply(b'{"token": "%b"}' % text)
    assert text not in minter.get(gateway, scene.host, token=minter.env["TOKEN"]).body
    scene.site.answer = reply(text)
    assert other.get(gateway, scene.host).body == text
    assert minter.get(gateway, scene.host).body == b"*" * len(text)


def test_a_mask_confirms_no_guess_at_anothers_secret(scene, gateway):
    guesser, owner, writer = (scene.guest(name) for name in ("reader", "careless", "writer"))
    guesses = f"Spring-2026 {scene.weak}".encode()
    scene.site.answer = reply(guesses)
    assert owner.get(gateway, scene.host).body == b"Spring-2026 ***********"
    assert guesser.get(gateway, scene.host).body == guesses
    scene.site.answer = reply(scene.real)  # which nobody could guess
    assert {each.get(gateway, scene.host).body for each in (writer, owner)} == {b"*" * 40}


@pytest.mark.parametrize("secured", [False, True])
def test_a_kept_connection_belongs_to_its_first_credential(scene, gateway, secured):
    writer, reader = scene.guest("writer"), scene.guest("reader")
    for first, expected in ((writer, 200), (reader, 403)):
        second = reader if first is writer else writer
        with Wire(first.secured(gateway) if secured else gateway.connect()) as wire:
            logins = (first.login, second.login, {}, first.login)
            line = f"POST https://{scene.host}/"
            got = [ask(wire, line, {"Host": scene.host} | each).status for each in logins]
        assert got == [expected, 407, 407, expected]
    assert len(scene.site.requests) == 2
    assert b"Proxy-Authorization" not in scene.site.received


def test_a_password_inside_a_tunnel_names_nobody(scene, gateway):
    writer, reader = scene.guest("writer"), scene.guest("reader")
    assert writer.get(gateway, scene.host).status == 200
    with reader.tunnel(gateway, scene.host) as wire:
        assert ask(wire, "POST /", {"Host": scene.host} | writer.login).status == 403


def test_revoking_ends_one_credentials_streams_and_no_others(scene, gateway):
    def endless(_, wire):
        wire.send(chunked_head())
        while True:
            wire.send(chunk(b"event\n"))
            time.sleep(0.05)

    gone, kept = scene.guest("writer"), scene.guest("writer")
    scene.site.answer = endless
    cut, going, idle = (each.tunnel(gateway, scene.host) for each in (gone, kept, gone))
    with cut, going, idle:
        for wire in (cut, going):
            wire.send(head("GET / HTTP/1.1", {"Host": scene.host}))
            wire.read_until(b"event")
        revoke(scene.project, gone.id)
        assert scene.project.row(sandbox=gone.id).code == "chain_revoked"
        assert not cut.read_to_end().endswith(b"0\r\n\r\n")
        assert idle.read_to_end() == b""
        wait_until(lambda: scene.site.open_connections == 1, "its upstream connection to close")
        for _ in range(30):
            going.read_until(b"event")
    refused = gone.get(gateway, scene.host)
    assert refused.status == 407
    assert f"{gone.id} has expired or been revoked" in refused.json()["reason"]


def test_large_bodies_survive_both_layers_of_tls(scene, gateway):
    body = bytes(range(256)) * 20_000
    scene.site.answer = lambda request, _: reply(request.body)
    with scene.guest("writer").tunnel(gateway, scene.host) as wire:
        assert ask(wire, "POST /", {"Host": scene.host}, body).body == body
