"""Two replicas of a gateway, joined to a real broker."""

import json
import time

import pytest

from exeat.gateway.passwords import digest
from exeat.gateway.terms import Issued
from tests.support.fleet import Fleet
from tests.support.gateway import Gateway, Guest
from tests.support.programs import wait_until
from tests.support.upstream import chunked_head
from tests.support.wire import chunk, head

pytestmark = pytest.mark.slow

ROUTES = "/v1/sidecar/gateway"
ACCESS = {
    "teams": {"web": {"agents": ["writer", "reader"]}, "data": {"agents": ["minter"]}},
    "identities": [
        {"tokens": ["gateway*"], "agents": ["writer", "reader"], "gateway": True},
        {"tokens": ["ci"], "agents": "*"},
    ],
    "gateway": {"url": "https://localhost:8443"},
}


@pytest.fixture(scope="module")
def fleet(shared):
    with Fleet(shared.folder / "fleet", shared.config | ACCESS) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def replicas(shared, fleet):
    one, other = (fleet.joined(shared.folder / name, fleet.enrolment("gateway")) for name in "ab")
    with Gateway(one, "--workers", 2) as first, Gateway(other) as second:
        yield first, second
    assert "Traceback" not in first.log + second.log + fleet.log


def launcher(fleet, team="web"):
    return fleet.token("launcher", teams=[team], name=f"{team}-launcher")


def guest_of(fleet, agent, team="web"):
    client = fleet.client(token=launcher(fleet, team))
    return Guest(client.post("/v1/credentials", Issued, {"agent": agent}))


def proof(guest):
    return {"id": guest.id, "sha256": digest(guest.password.encode())}


def test_one_credential_works_at_every_replica_and_is_recorded_as_its_launchers(
    scene, fleet, replicas
):
    guest = guest_of(fleet, "writer")
    for replica in replicas * 2:
        assert guest.get(replica, scene.host, token=guest.env["TOKEN"]).status == 200
    assert [each["Authorization"] for each in scene.site.requests] == [f"Bearer {scene.real}"] * 4
    wait_until(lambda: len(fleet.project.rows(sandbox=guest.id)) == 4, "the shipped records")
    assert {row.launched_by for row in fleet.project.rows(sandbox=guest.id)} == {
        "token:web-launcher"
    }


def test_revoking_ends_streams_at_every_replica(scene, fleet, replicas):
    def endless(_, wire):
        wire.send(chunked_head())
        while True:
            wire.send(chunk(b"event\n"))
            time.sleep(0.05)

    guest, scene.site.answer = guest_of(fleet, "writer"), endless
    wires = [guest.tunnel(replica, scene.host) for replica in replicas]
    for wire in wires:
        wire.send(head("GET / HTTP/1.1", {"Host": scene.host}))
        wire.read_until(b"event")
    done = fleet.exeat("credential revoke", guest.id, token=launcher(fleet))
    assert done.returncode == 0, done.stderr
    wait_until(lambda: scene.site.open_connections == 0, "the streams to end")
    for wire, replica in zip(wires, replicas, strict=True):
        wire.close()
        assert guest.get(replica, scene.host).status == 407


def test_a_gateway_serves_only_the_agents_of_its_rule(scene, fleet, replicas):
    answer = guest_of(fleet, "minter", "data").get(replicas[1], scene.host)
    assert answer["Exeat-Denied"] == "chain_invalid"
    assert "may not serve" in replicas[1].log


def test_the_commands_keep_to_the_team(fleet):
    made = fleet.exeat("credential new", "--agent", "reader", token=launcher(fleet))
    id, other = json.loads(made.stdout)["id"], launcher(fleet, "data")
    assert id in fleet.exeat("credential list", token=launcher(fleet)).stdout
    assert id in fleet.ask("GET", "/v1/credentials", fleet.token("auditor", teams=["web"])).text
    assert id not in fleet.ask("GET", "/v1/credentials", other).text
    assert fleet.ask("DELETE", f"/v1/credentials/{id}", other).status == 404
    for agent in ("reader", "absent"):
        assert fleet.ask("POST", "/v1/credentials", other, {"agent": agent}).status == 403
    for role in ("auditor", "approver", "author"):
        token = fleet.token(role)
        assert fleet.ask("POST", "/v1/credentials", token, {"agent": "reader"}).status == 403
        assert fleet.ask("DELETE", f"/v1/credentials/{id}", token).status == 403
    assert fleet.ask("DELETE", f"/v1/credentials/{id}", launcher(fleet)).status == 200


def test_only_a_gateways_identity_gets_the_key_or_a_chain(fleet):
    guest = guest_of(fleet, "writer")
    calls = [
        ("POST", "charter", None),
        ("POST", "admissions", proof(guest)),
        ("GET", "epoch", None),
        ("POST", "standing", {"ids": [guest.id]}),
    ]
    callers = {None: 401, guest.password: 401, fleet.enrolment("ci"): 403, fleet.admin: 403}
    for token, status in (callers | {fleet.enrolment("gateway"): 200}).items():
        got = [fleet.ask(method, f"{ROUTES}/{name}", token, body) for method, name, body in calls]
        assert [each.status for each in got] == [status] * len(calls), [each.text for each in got]
        assert ("PRIVATE KEY" in got[0].text) == (status == 200)
    asking = {"holder": "A" * 43, "agent": "writer"}
    assert fleet.ask("POST", "/v1/sidecar/bindings", guest.password, asking).status == 401
    assert fleet.ask("GET", "/v1/credentials", guest.password).status == 401


def test_a_sidecar_that_may_not_be_a_gateway_is_told_why(fleet, tmp_path):
    done = fleet.joined(tmp_path, fleet.enrolment("ci")).exeat("serve", "--gateway")
    assert (done.returncode, "gateway: true" in done.stderr) == (2, True)
