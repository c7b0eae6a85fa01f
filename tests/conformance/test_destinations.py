"""A host has one spelling, and a rule binds its host and port."""

import pytest

from tests.conformance.harness.doors import HTTP1, PROXIED, TUNNELLED, doors
from tests.conformance.harness.gate import TurnedAway
from tests.conformance.harness.world import LOOPBACK, TOKEN
from tests.support.upstream import reply


@pytest.mark.parametrize("spelling", ["API.Test", "api.test.", "API.TEST."])
def test_other_spellings_of_a_host_are_that_host(gate, world, api, spelling):
    client = gate.open(world.api.named(spelling), name="api.test")

    assert gate.refusal(client.get("/private/x")) == "denied_by_rule"
    assert client.get("/open", gate.bearer).status == 200

    [sent] = api.requests
    assert (sent["Host"], sent["Authorization"]) == (str(world.api), f"Bearer {TOKEN}")
    assert gate.row(path="/open").host == "api.test"


@doors(ways=["socks", "captured"])  # HTTP's own grammar has no room for one
@pytest.mark.parametrize(
    ("spelling", "name"),
    [("BÜCHER.test", "xn--bcher-kva.test"), ("\uff41pi\u3002test", "api.test")],
    ids=["umlaut", "full-width"],
)
def test_a_unicode_host_is_its_ascii_form(gate, world, api, spelling, name):
    client = gate.open(world.api.named(spelling), name=name)
    client.authority = str(world.api.named(name))

    assert client.get().status == 200
    assert api.requests[0]["Host"] == client.authority
    assert gate.row(decision="allow").host == name


def test_a_look_alike_of_an_allowed_host_is_another_host(gate, world):
    cyrillic = "\u0430pi.test".encode("idna").decode()

    assert gate.refusal(gate.get(world.api.named(cyrillic))) == "not_allowed"
    assert not world.dialled


NOT_HOSTS = [
    *("api.test..", ".api.test", "api..test", "[api.test]", "api.test\0.other.test", "api.test\t"),
    *("api.test\x7f", "api%2etest", "other.test@api.test", "api.test#.wild.test", "*.wild.test"),
    *("other.test\\.wild.test", "a" * 64 + ".wild.test", "[::1%25lo]"),
]


@doors(["auto"], ["connect", "socks"])
def test_a_target_outside_the_host_grammar_is_refused(gate, world):
    for spelling in NOT_HOSTS:
        with pytest.raises(TurnedAway):
            gate.dial(spelling, world.api.port)
            pytest.fail(f"{spelling!r} was let in")
    assert gate.rows(len(NOT_HOSTS), decision="deny", status=400)
    assert not world.dialled


def test_a_request_outside_the_host_grammar_is_refused(gate, world):
    for spelling in NOT_HOSTS:
        client = gate.open(world.api)
        client.authority = f"{spelling}:{world.api.port}"
        try:
            assert client.get().status == 400, spelling
        except EOFError:
            assert gate.door.http2, spelling  # RFC 9113 section 8.1.1: a stream error
    assert not world.dialled


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("a.wild.test", 200),
        ("a.b.wild.test", 200),
        ("wild.test", 403),
        ("notwild.test", 403),
        ("a.wild.test.other.test", 403),
    ],
)
def test_wildcards_match_whole_labels(gate, world, api, host, status):
    assert gate.get(world.api.named(host)).status == status
    assert len(api.requests) == (status == 200)


@doors(ways=PROXIED)
@pytest.mark.parametrize(
    "spelling", ["2130706433", "0x7f.1", "0177.0.0.1", "127.1", "[::ffff:127.0.0.1]"]
)
def test_other_spellings_of_an_address_are_that_address(gate, world, api, spelling):
    granted = gate.open(world.api.named(spelling), name="127.0.0.1").get()
    elsewhere = gate.open(world.closed_port.named(spelling), name="127.0.0.1").get()

    assert granted.status == 200
    assert api.requests[0]["Host"] == f"127.0.0.1:{api.port}"
    assert gate.refusal(elsewhere) == "not_allowed"
    assert [row.host for row in gate.rows(2)] == ["127.0.0.1", "127.0.0.1"]
    assert world.dialled == 1


def test_an_allowed_hosts_other_ports_are_closed(gate, world):
    assert gate.refusal(gate.get(world.closed_port)) == "not_allowed"
    assert not world.dialled


def test_a_secret_is_not_for_its_hosts_other_ports(gate, world):
    client = gate.open(world.other_port)

    assert gate.refusal(client.get("/", gate.bearer)) == "placeholder_misuse"
    assert not world.dialled
    assert client.get().status == 200


def test_a_deny_rule_with_no_port_covers_every_port(gate, world):
    assert gate.refusal(gate.get(world.other_port, "/private/x")) == "denied_by_rule"
    assert not world.dialled


def test_a_private_address_needs_its_own_grant(gate, world):
    answer = gate.get(world.api.named("unaddressed.test"))

    assert gate.refusal(answer) == "address_not_allowed"
    assert gate.row(host="unaddressed.test").decision == "deny"
    assert not world.dialled


@doors(ways=["connect"])
@pytest.mark.parametrize("lacking", ["lead", "worker"])
def test_a_private_address_needs_the_grant_of_every_link(gate, world, lacking):
    links = {name: {"allow": [world.api.rule()]} for name in ("lead", "worker")}
    links[lacking] = {"allow": [world.api.rule(addresses=[])]}
    gate.configure(world.config(**links))

    assert gate.refusal(gate.get(world.api)) == "address_not_allowed"
    assert not world.dialled


@doors(ways=["connect", "absolute"])
def test_one_named_private_service_does_not_open_the_rest(gate, world, api):
    anything_public = [f"*:{site.port}" for site in (world.api, world.closed_port)]
    service = {"host": str(world.api), "addresses": LOOPBACK}
    gate.configure(world.config(lead={"allow": [service, *anything_public]}))

    assert gate.get(world.api).status == 200
    for site in (world.other, world.api.named("127.0.0.1"), world.closed_port):
        assert gate.refusal(gate.get(site)) == "address_not_allowed"
    assert (len(api.requests), world.dialled) == (1, 1)


@pytest.mark.parametrize("named", ["other", "other_port"])
def test_a_host_header_that_disagrees_with_the_target_is_refused(gate, world, api, named):
    client = gate.open(world.api)
    assert client.get("/first").status == 200

    header = ":authority" if gate.door.http2 else "Host"
    answer = client.get("/second", gate.bearer | {header: getattr(world, named)})

    assert (gate.refusal(answer), answer.status) == ("host_mismatch", 400)
    assert b"/second" not in world.heard


@doors(ways=TUNNELLED)
@pytest.mark.parametrize("host", ["api", "other"])
def test_a_server_name_that_disagrees_with_the_target_is_refused(gate, world, host):
    client = gate.open(world.api, name="other.test")
    client.authority = str(getattr(world, host))

    assert gate.refusal(client.get()) == "host_mismatch"
    assert not world.dialled


@doors(HTTP1, TUNNELLED)
@pytest.mark.parametrize("url", ["https://{other}/", "http://{api}/"])
def test_a_url_that_disagrees_with_the_target_is_refused(gate, world, url):
    answer = gate.get(world.api, url.format(api=world.api, other=world.other))

    assert gate.refusal(answer) == "host_mismatch"
    assert not world.dialled


def test_two_hosts_in_one_request_are_refused(gate, world):
    hosts = [("Host", world.other)]  # beside :authority
    if not gate.door.http2:
        hosts.insert(0, ("Host", world.api))
    try:
        assert gate.get(world.api, "/", hosts).status == 400
    except EOFError:
        assert gate.door.http2
    assert not world.dialled


@pytest.mark.parametrize("status", [301, 307])
def test_redirects_are_returned_and_never_followed(gate, world, api, status):
    location = f"https://{world.other_port}/elsewhere"
    api.answer = reply("moved", status, {"Location": location})

    answer = gate.get(world.api, "/", gate.bearer)

    assert (answer.status, answer["Location"], answer.body) == (status, location, b"moved")
    assert world.dialled == 1
