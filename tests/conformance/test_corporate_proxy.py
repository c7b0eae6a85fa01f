"""Chaining through a corporate proxy, which is a real Squid."""

import pytest

from policies.hosts import Endpoint
from tests.conformance.harness.doors import doors, each_engine
from tests.conformance.harness.streams import Tunnel
from tests.conformance.harness.world import NAMES, PROXY_LOGIN, TOKEN
from tests.support.ca import Ca
from tests.support.programs import wait_until
from tests.support.squid import Squid
from tests.support.upstream import reply

one_door = doors(["auto"], ["connect"])


@pytest.fixture(scope="module")
def corporate_ca(tmp_path_factory):
    return Ca(tmp_path_factory.mktemp("corporate"))


@pytest.fixture(scope="module")
def squid(corporate_ca):
    with Squid(corporate_ca, PROXY_LOGIN, [n for n in NAMES if n != "other.test"]) as squid:
        yield squid


@pytest.fixture
def chain(gate, world, squid, corporate_ca):
    """Puts Squid behind the gate, and returns a wait for the log line of a site's tunnel."""

    def chain(scheme="http", source="env:REAL_PROXY_LOGIN", lead=(), **settings):
        port = squid.tls_port if scheme == "https" else squid.port
        proxy = {"url": f"{scheme}://proxy.test:{port}", "credentials": "login"}
        proxy |= {"ca_file": corporate_ca.file, **settings}
        login = {"source": source, "env": "PROXY_LOGIN", "hosts": f"proxy.test:{port}"}
        gate.configure(world.config(lead, upstream={"proxy": proxy}, secrets={"login": login}))
        seen = len(squid.log)

        def tunnelled(target):
            for upstream in world.upstreams:
                upstream.hang_up()
            return wait_until(lambda: f"exeat CONNECT {target} 200" in squid.log[seen:], target)

        return tunnelled

    return chain


@each_engine
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_request_goes_through_the_proxy_to_the_address_checked(gate, world, api, chain, scheme):
    tunnelled = chain(scheme)
    api.answer = lambda request, _: reply(request.body)
    body = b"there and back\n" * 100_000

    assert gate.request(world.api, "PUT", "/", gate.bearer, body).body == body

    assert api.requests[0]["Authorization"] == f"Bearer {TOKEN}"
    assert b"proxy-authorization" not in world.heard.lower()
    assert gate.row(method="PUT").bytes_sent == len(api.received)
    assert tunnelled(f"127.0.0.1:{api.port}")


@one_door
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_plain_http_and_tunnels_go_through_the_proxy_too(gate, world, chain, scheme):
    tunnelled = chain(scheme)

    assert gate.get(world.plain).body == b"ok"
    assert Tunnel(gate, world.tcp).passes("hello")

    assert tunnelled(f"127.0.0.1:{world.plain.port}") and tunnelled(f"127.0.0.1:{world.tcp.port}")


@each_engine
def test_policy_still_decides_behind_the_proxy(gate, world, chain):
    chain()

    assert gate.refusal(gate.get(world.api, "/private/x")) == "denied_by_rule"
    assert gate.refusal(gate.get(world.api.named("unaddressed.test"))) == "address_not_allowed"
    assert not world.dialled


@each_engine
def test_the_proxys_ca_is_trusted_only_for_what_goes_through_it(
    gate, world, api, chain, corporate_ca
):
    chain(bypass=["other.test"])
    api.tls = corporate_ca.server_context("api.test", "other.test")  # as when it inspects TLS

    assert gate.get(world.api).status == 200
    assert gate.refusal(gate.get(world.other)) == "upstream_tls_failed"
    api.hang_up()
    api.tls = world.stranger_ca.server_context("api.test")
    assert gate.refusal(gate.get(world.api.named("a.wild.test"))) == "upstream_tls_failed"
    assert len(api.requests) == 1


@one_door
def test_a_proxy_with_an_untrusted_certificate_is_not_used(gate, world, chain):
    chain("https", ca_file=world.stranger_ca.file)

    assert gate.refusal(gate.get(world.api)) == "upstream_tls_failed"
    assert not world.dialled


@one_door
def test_a_wrong_password_is_named_and_never_gone_round(gate, world, chain, tmp_path):
    (login := tmp_path / "login").write_text("exeat:a-wrong-password")
    chain(source=f"file:{login}")

    answer = gate.get(world.api)

    assert gate.refusal(answer) == "upstream_unreachable"
    assert "407" in answer.json()["reason"] and "credentials" in answer.json()["hint"]
    assert b"a-wrong-password" not in answer.body and answer["Proxy-Authenticate"] is None
    assert not world.dialled


@each_engine
def test_the_proxys_password_is_not_the_agents(gate, world, api, chain):
    chain()
    api.answer = reply(PROXY_LOGIN)

    assert gate.get(world.api).body == b"*" * len(PROXY_LOGIN)
    assert "PROXY_LOGIN" not in gate.exeat.env_file.read_text()


@each_engine
def test_a_proxy_that_resolves_is_given_the_name(embed, world, squid):
    proxy = {"url": f"http://127.0.0.1:{squid.port}", "credentials": "login", "resolves": True}
    login = {"source": "env:REAL_PROXY_LOGIN", "env": "PROXY_LOGIN", "hosts": "proxy.test"}
    allow = [str(site) for site in (world.api, world.other, world.api.named("127.0.0.1"))]
    sections = {"upstream": {"proxy": proxy, "hosts": {}}, "secrets": {"login": login}}
    gate = embed(world.config({"allow": allow}, **sections))
    gate.exeat.ours.append(Endpoint("127.0.0.1", squid.port))

    assert gate.get(world.api, "/", gate.bearer).status == 200
    assert "403" in gate.get(world.other).json()["reason"]  # Squid's own rule
    by_address = gate.get(world.api.named("127.0.0.1"))

    assert gate.refusal(by_address) == "address_not_allowed"
    assert (gate.exeat.looked_up, set(gate.exeat.dialled)) == ([], {("127.0.0.1", squid.port)})
    assert [sent["Authorization"] for sent in world.api.upstream.requests] == [f"Bearer {TOKEN}"]
