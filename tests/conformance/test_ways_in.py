"""Ordinary clients get in, however they come."""

import ssl
from contextlib import suppress

import pytest

from tests.conformance.harness.clients import Http1Client, Http2Client
from tests.conformance.harness.doors import HTTP1, TUNNELLED, doors
from tests.conformance.harness.gate import TurnedAway, basic
from tests.conformance.harness.world import TOKEN
from tests.support.programs import unavailable
from tests.support.upstream import reply
from tests.support.wire import Wire, head

edge = doors(["auto"], TUNNELLED)  # for what is settled before an engine is chosen


def test_an_allowed_request_is_swapped_sent_and_recorded(gate, world, api):
    api.answer = reply("hello", 201, {"X-Reply": "yes"})

    answer = gate.request(world.api, "POST", "/a/b?c=d", gate.bearer | {"X-Mine": "1"}, b"body")

    assert (answer.status, answer["X-Reply"], answer.body) == (201, "yes", b"hello")
    [sent] = api.requests
    assert (sent.method, sent.target, sent.body) == ("POST", "/a/b?c=d", b"body")
    assert {name.lower(): value for name, value in sent.headers} == {
        "host": str(world.api),
        "authorization": f"Bearer {TOKEN}",
        "x-mine": "1",
        "content-length": "4",
    }
    row = gate.row(path="/a/b")
    assert (row.agent, row.decision, row.method, row.status) == (
        "lead/worker",
        "allow",
        "POST",
        201,
    )
    assert (row.host, row.port, row.secrets) == ("api.test", api.port, ("token",))


def test_plain_http_is_judged_like_https(gate, world):
    client = gate.open(world.plain)

    assert client.get("/open").body == b"ok"
    assert gate.refusal(client.get("/private/x")) == "denied_by_rule"
    assert [sent.target for sent in world.plain.upstream.requests] == ["/open"]


def test_a_refused_host_is_told_why_inside_its_connection(gate, world):
    answer = gate.get(world.api.named("unlisted.test"), "/x")

    assert (gate.refusal(answer), answer.status) == ("not_allowed", 403)
    assert "unlisted.test" in answer.json()["hint"]
    assert gate.row(host="unlisted.test").decision == "deny"
    assert not world.dialled


@pytest.mark.parametrize("host", ["v6.test", "[::1]"])
@doors(ways=["connect", "absolute", "socks"])
def test_an_ipv6_upstream_is_reached(gate, world, host):
    site = (world.v6 or unavailable("this machine has no IPv6")).named(host)

    assert gate.open(site, name=host.strip("[]")).get().body == b"ok"
    assert site.upstream.requests[0]["Host"] == str(site)
    assert gate.row(decision="allow").address == "::1"


@doors(ways=["captured"])
def test_a_captured_client_reaches_an_ipv6_upstream_by_name(gate, world):
    assert gate.get(world.v6 or unavailable("this machine has no IPv6")).body == b"ok"
    assert gate.row(decision="allow").address == "::1"


@doors(["auto"], ["captured"])
def test_a_client_that_ignores_proxy_variables_is_given_its_runtimes_switch(gate):
    assert gate.env["NODE_USE_ENV_PROXY"] == "1"
    assert "-Dhttps.proxyHost=127.0.0.1" in gate.env["JAVA_TOOL_OPTIONS"]


@doors(["auto"], ["captured"])
@pytest.mark.parametrize("name", ["localhost", "127.0.0.1"])
def test_a_server_on_the_sandboxs_own_localhost_is_not_proxied(gate, name):
    with gate.exeat.open("listen", "127.0.0.1", 0) as listener:
        gate.dial(name, listener.getsockname()[1]).send(b"direct")
        with Wire(listener.accept()[0]) as server:
            assert server.read(6) == b"direct"

    assert name in gate.env["NO_PROXY"].split(",")
    assert gate.rows(0) == []


@doors(HTTP1, ["absolute"])
def test_https_with_no_connect_may_change_hosts_and_is_judged_each_time(gate, world, api):
    client = gate.open(world.api)
    assert client.get("/first", gate.bearer).body == b"ok"

    client.authority = str(world.other)
    assert gate.refusal(client.get("/second", gate.bearer)) == "placeholder_misuse"
    assert client.get("/third").body == b"ok"

    assert [(sent.target, sent["Host"]) for sent in api.requests] == [
        ("/first", str(world.api)),
        ("/third", str(world.other)),
    ]


def test_headers_meant_for_the_proxy_go_no_further(gate, world, api):
    headers = {"Proxy-Authorization": basic("user", "for-the-proxy")}
    if not gate.door.http2:
        headers |= {"Proxy-Connection": "keep-alive", "Connection": "X-Hop", "X-Hop": "1"}

    assert gate.get(world.api, "/", headers).status == 200
    assert [name.lower() for name, _ in api.requests[0].headers] == ["host"]


@doors(HTTP1, ["connect"])
def test_a_request_sent_right_behind_connect_is_kept(gate, world):
    client = Http1Client(gate.to_proxy(), "http", str(world.plain))
    client.wire.send(head(f"CONNECT {world.plain} HTTP/1.1", {}) + client.head("GET", "/early"))

    assert client.wire.read_head().status == 200
    assert client.exchange(b"").body == b"ok"


@edge
def test_strict_x509_accepts_the_leaf_and_its_authority(gate, world):
    assert gate.tls_context().verify_flags & ssl.VERIFY_X509_STRICT

    leaf = gate.open(world.api).wire.sock.getpeercert()

    assert leaf["subjectAltName"] == (("DNS", "api.test"),)


@edge
def test_a_client_that_does_not_trust_the_ca_is_recorded(gate, world):
    wire = gate.dial("api.test", world.api.port)
    with pytest.raises(ssl.SSLCertVerificationError):
        world.ca.client_context().wrap_socket(wire.sock, server_hostname="api.test")

    assert gate.row(host="api.test").code == "client_tls_failed"
    assert not world.dialled


class Trickle:
    """A TLS socket whose ClientHello arrives in pieces, each read before the next is sent."""

    def __init__(self, wire, context, name, between):
        self._wire, self._in, self._out = wire, ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._in, self._out, server_hostname=name)
        with suppress(ssl.SSLWantReadError):
            self._tls.do_handshake()
        self.hello = self._out.read()
        for start, end in ((0, 1), (1, 4), (4, 700), (700, 17000), (17000, None)):
            wire.send(self.hello[start:end])
            between()
        self._drive(self._tls.do_handshake)

    def sendall(self, data):
        self._tls.write(data)
        self._wire.send(self._out.read())

    def recv(self, size):
        return self._drive(lambda: self._tls.read(size))

    def _drive(self, step):
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                self._wire.send(self._out.read())
                self._in.write(self._wire.read_some())


PADDING = [f"{number:03}" + "x" * 200 for number in range(100)]


@doors(ways=TUNNELLED)
def test_a_large_client_hello_split_over_packets_is_reassembled(gate, world):
    other = gate.open(world.plain)
    context = gate.tls_context([*PADDING, "h2" if gate.door.http2 else "http/1.1"])

    tls = Trickle(gate.dial("api.test", world.api.port), context, "api.test", other.get)

    assert len(tls.hello) > 16384  # more than one record
    client = (Http2Client if gate.door.http2 else Http1Client)(Wire(tls), "https", str(world.api))
    assert client.get().body == b"ok"


@edge
def test_a_large_client_hello_is_reassembled_for_an_opaque_tunnel(gate, world):
    context = world.ca.client_context()
    context.set_alpn_protocols([*PADDING, "http/1.1"])
    wire = gate.dial("pinned.test", world.pinned.port)

    tls = Trickle(wire, context, "pinned.test", gate.open(world.plain).get)

    assert Http1Client(Wire(tls), "https", str(world.pinned)).get().body == b"ok"


@edge
@pytest.mark.parametrize("site", ["api", "pinned"])
def test_a_client_hello_has_a_limit(gate, world, site):
    site = getattr(world, site)
    wire = gate.dial(site.host, site.port)
    hello = b"\1" + (8 << 20).to_bytes(3) + bytes(1 << 20)
    with suppress(OSError):
        for at in range(0, 1 << 20, 16384):
            wire.send(b"\x16\3\1\x40\0" + hello[at : at + 16384])

    wire.read_to_end()
    assert gate.row(host=site.host).code == "client_tls_failed"
    assert not world.dialled


@doors(["auto"], ["socks"])
@pytest.mark.parametrize("command", [2, 3], ids=["bind", "udp"])
def test_socks_offers_nothing_but_connect(gate, world, command):
    wire = gate.to_proxy()
    wire.send(b"\5\1\0" + bytes([5, command, 0, 1, 127, 0, 0, 1]) + world.api.port.to_bytes(2))

    assert wire.read(2) == b"\5\0"
    assert wire.read_to_end()[1] != 0
    assert gate.row(decision="deny").code == "malformed_request"


@doors(HTTP1, ["connect"])
def test_a_proxy_credential_is_asked_for_on_a_connection_that_stays_open(start, world):
    gate = start(world.config(), "--credential")
    right = {"Proxy-Authorization": basic("exeat", gate.exeat.password)}
    wrong = {"Proxy-Authorization": basic("exeat", gate.exeat.password[:-1])}
    site = world.plain

    def challenged(answer):
        assert answer["Proxy-Authenticate"].startswith("Basic ")
        return (gate.refusal(answer), answer.status) == ("proxy_auth_required", 407)

    tunnel = Http1Client(gate.to_proxy(), "http", str(site))
    for login in ({}, wrong):
        assert challenged(tunnel.exchange(head(f"CONNECT {site} HTTP/1.1", login)))
    direct = Http1Client(gate.to_proxy(), "http", str(site))
    direct.absolute = True
    for login in ({}, wrong):
        assert challenged(direct.get("/", login))
    gate.door = gate.door._replace(way="socks")
    for password in (None, "wrong"):
        with pytest.raises(TurnedAway):
            gate.dial(site.host, site.port, password)
    assert not world.dialled

    tunnel.wire.send(head(f"CONNECT {site} HTTP/1.1", right))
    assert tunnel.wire.read_head().status == 200
    assert tunnel.get().body == b"ok"
    assert direct.get("/", right).body == b"ok"
    assert challenged(direct.get())  # one request's credential does not vouch for the next
    by_socks = gate.dial(site.host, site.port, gate.exeat.password)
    assert Http1Client(by_socks, "http", str(site)).get().body == b"ok"

    assert len(site.upstream.requests) == 3
    assert b"proxy-auth" not in world.heard.lower()
