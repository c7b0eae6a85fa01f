"""A name is looked up once, after the decision, and only an address that was checked is dialled.

The resolver and the network are fakes: no address here is ever sent a packet.
"""

import socket

import pytest

from tests.conformance.harness.doors import doors
from tests.conformance.harness.world import TOKEN, Site
from tests.support.upstream import reply

pytestmark = doors(ways=["connect", "absolute"])

PUBLIC, ALSO_PUBLIC, METADATA = "93.184.216.34", "2606:2800:220:1::1", "169.254.169.254"
NOT_PUBLIC = [
    *("127.0.0.1", "0.0.0.0", "10.0.0.1", "172.16.0.1", "192.168.0.1", "100.64.0.1", METADATA),
    *("168.63.129.16", "198.18.0.1", "224.0.0.1", "::1", "::", "fe80::1", "fd00:ec2::254"),
    *("::ffff:10.0.0.1", "64:ff9b::a9fe:a9fe", "2002:7f00:1::"),
]


@pytest.fixture
def allowing(embed, world):
    def allowing(*rules):
        secret = {"source": "env:REAL_TOKEN", "env": "TOKEN", "hosts": "api.test"}
        sections = {"upstream": {"hosts": {}}, "secrets": {"token": secret}}
        gate = embed(world.config(lead={"allow": list(rules)}, **sections))
        return gate, gate.exeat

    return allowing


def on(host, port=443):
    return Site(host, port, "http" if port == 80 else "https")


def test_what_is_dialled_is_what_was_checked_though_dns_changes(allowing, api):
    gate, network = allowing("api.test")
    network.answers["api.test"] = [[PUBLIC], [METADATA]]
    api.answer = reply("ok", 200, {"Connection": "close"})

    assert gate.get(on("api.test"), "/first", gate.bearer).status == 200
    assert network.looked_up == ["api.test"]
    assert gate.get(on("api.test")).status in (200, 403)

    assert set(network.dialled) == {(PUBLIC, 443)}
    assert (api.requests[0]["Host"], api.requests[0]["Authorization"]) == (
        "api.test",
        f"Bearer {TOKEN}",
    )
    assert gate.row(path="/first").address == PUBLIC


def test_only_the_public_addresses_of_an_answer_are_tried(allowing):
    gate, network = allowing("api.test")
    network.answers["api.test"] = [["10.0.0.1", PUBLIC, METADATA, ALSO_PUBLIC]]
    network.dead = {PUBLIC}

    assert gate.get(on("api.test")).status == 200
    assert network.dialled == [(PUBLIC, 443), (ALSO_PUBLIC, 443)]


def test_an_address_that_is_not_public_is_refused_by_any_name_or_spelling(allowing):
    gate, network = allowing("*")
    for number, address in enumerate(NOT_PUBLIC):
        network.answers[name := f"host{number}.test"] = [[address]]
        assert gate.refusal(gate.get(on(name))) == "address_not_allowed", address
    for spelling in (METADATA, "2852039166", "0xa9.0xfe.43518", "[::ffff:a9fe:a9fe]", "10.1", "0"):
        assert gate.refusal(gate.get(on(spelling, 80))) == "address_not_allowed", spelling
    assert network.dialled == []


def test_a_granted_range_opens_that_range_for_that_host_alone(allowing):
    ranges = ["10.20.0.0/16", "169.254.0.0/16"]
    gate, network = allowing({"host": "*.wild.test", "addresses": ranges}, "other.test")
    network.answers = {
        "a.wild.test": [["10.20.0.7"]],
        "outside.wild.test": [["10.21.0.7"]],
        "metadata.wild.test": [[METADATA]],
        "other.test": [["10.20.0.7"]],
    }

    statuses = [gate.get(on(name)).status for name in network.answers]

    assert statuses == [200, 403, 403, 403]
    assert network.dialled == [("10.20.0.7", 443)]


def test_a_failure_of_dns_or_of_the_dial_refuses(allowing):
    gate, network = allowing("*.wild.test")
    network.dead = {PUBLIC}
    network.answers = {
        "a.wild.test": [socket.gaierror(socket.EAI_AGAIN, "try again"), [ALSO_PUBLIC]],
        "dead.wild.test": [[PUBLIC]],
    }

    for name in ("a.wild.test", "unknown.wild.test"):
        assert gate.refusal(gate.get(on(name))) == "dns_failed"
    assert network.dialled == []
    assert gate.refusal(gate.get(on("dead.wild.test"))) == "upstream_unreachable"
    assert gate.get(on("a.wild.test")).status == 200


def test_a_refused_name_is_never_looked_up(allowing):
    gate, network = allowing({"host": "api.test", "methods": "GET"}, "other.test")

    assert gate.get(on("stolen-data.unlisted.test")).status == 403
    assert gate.get(on("api.test", 8443)).status == 403
    assert gate.request(on("api.test"), "POST").status == 403
    assert gate.get(on("other.test"), "/", gate.bearer).status == 403

    assert network.looked_up == network.dialled == []


def test_any_host_never_carries_a_secret(allowing):
    gate, network = allowing("*")

    assert gate.refusal(gate.get(on("api.test"), "/", gate.bearer)) == "not_allowed"
    assert network.looked_up == network.dialled == []
