"""A placeholder becomes its secret in its declared place, toward its hosts, and nowhere else."""

import base64
import re
from urllib.parse import parse_qs

import pytest

from tests.conformance.harness.doors import doors, each_engine
from tests.conformance.harness.gate import basic
from tests.conformance.harness.world import KEY, SHAPED, TOKEN
from tests.support.programs import wait_until
from tests.support.upstream import reply

STRANGERS = "ghp_Str4ngerStr4ngerStr4ngerStr4nger0000"


@pytest.mark.parametrize("login", [("x-access-token", "{}"), ("{}", "x-oauth-basic"), ("{}", "")])
def test_a_token_sent_as_basic_is_swapped_in_user_or_password(gate, world, api, login):
    def header(token):
        return basic(*(half.format(token) for half in login))

    assert gate.get(world.api, "/", {"Authorization": header(gate.env["TOKEN"])}).status == 200
    assert api.requests[0]["Authorization"] == header(TOKEN)


def test_each_secret_is_swapped_in_its_own_header(gate, world, api):
    headers = {"authorization": f"token {gate.env['SHAPED']}", "X-API-KEY": gate.env["KEY"]}

    assert gate.get(world.api, "/", headers).status == 200

    assert (api.requests[0]["Authorization"], api.requests[0]["X-Api-Key"]) == (
        f"token {SHAPED}",
        KEY,
    )
    assert sorted(gate.row(decision="allow").secrets) == ["key", "shaped"]


@doors(["auto"], ["connect", "captured"])
def test_a_placeholder_has_the_shape_that_an_sdk_checks(gate):
    assert re.fullmatch(r"ghp_[A-Za-z0-9]{36}", gate.env["TOKEN"])
    assert re.fullmatch(r"acme_[0-9a-f]{32}", gate.env["SHAPED"])
    assert not any(secret in str(gate.env) for secret in (TOKEN, KEY, SHAPED))


def test_a_secret_in_a_query_parameter_is_escaped(gate, world, api):
    assert gate.get(world.api, f"/find?q=a+b%26c&api_key={gate.env['KEY']}&z=%7e").status == 200

    query = api.requests[0].target.partition("?")[2]
    assert parse_qs(query) == {"q": ["a b&c"], "api_key": [KEY], "z": ["~"]}
    assert query.startswith("q=a+b%26c&api_key=") and query.endswith("&z=%7e")


@pytest.mark.parametrize("site", ["api", "other"])
def test_a_placeholder_quoted_in_a_body_passes_unchanged(gate, world, api, site):
    history = f'{{"role": "tool", "content": "Authorization: Bearer {gate.env["TOKEN"]}"}}'.encode()
    client = gate.open(getattr(world, site))
    headers = gate.bearer if site == "api" else {}

    assert client.request("POST", "/chat", headers, history).status == 200
    assert client.request("POST", "/chat", headers, [history[:60], history[60:]]).status == 200

    assert [sent.body for sent in api.requests] == [history, history]


def test_a_placeholder_in_an_undeclared_place_is_never_swapped(gate, world, api):
    token, key = gate.env["TOKEN"], gate.env["KEY"]
    path = f"/gists/{token}?description={token}&note={key}"
    headers = {"User-Agent": token, "Cookie": f"a={token}", "X-Note": basic("user", token)}

    assert gate.get(world.api, path, headers | gate.bearer).status == 200

    [sent] = api.requests
    assert (sent.target, {name: sent[name] for name in headers}) == (path, headers)
    assert world.heard.count(TOKEN.encode()) == 1  # in Authorization


def test_a_placeholder_in_another_secrets_place_is_never_swapped(gate, world):
    client = gate.open(world.api)

    client.get("/", {"X-Api-Key": gate.env["TOKEN"]})
    client.get(f"/uploads/x?api_key={gate.env['TOKEN']}")
    client.get("/uploads/x", {"Authorization": f"Bearer {gate.env['KEY']}"})

    assert b"/uploads/x" in world.heard
    assert TOKEN.encode() not in world.heard and KEY[:3].encode() + b"&" not in world.heard


def test_a_placeholder_toward_another_host_is_refused_as_misuse(gate, world):
    client = gate.open(world.other)
    for path, headers in (
        ("/", gate.bearer),
        ("/", {"Authorization": basic("user", gate.env["TOKEN"])}),
        ("/", {"X-Api-Key": gate.env["KEY"]}),
        (f"/?api_key={gate.env['KEY']}", {}),
    ):
        assert gate.refusal(client.get(path, headers)) == "placeholder_misuse"

    assert gate.rows(4, code="placeholder_misuse", host="other.test", decision="deny")
    assert not world.dialled


@each_engine
@pytest.mark.parametrize("link", ["lead", "worker"])
def test_a_placeholder_from_an_agent_without_that_secret_is_refused_as_misuse(gate, world, link):
    gate.configure(world.config(**{link: {"secrets": ["key"]}}))

    assert gate.refusal(gate.get(world.api, "/", gate.bearer)) == "placeholder_misuse"
    assert not world.dialled


def test_somebody_elses_key_is_refused(gate, world):
    client = gate.open(world.api)
    ours = list(gate.bearer.items())
    for path, headers in (
        ("/", [("Authorization", f"Bearer {STRANGERS}")]),
        ("/", [("Authorization", basic("user", STRANGERS))]),
        ("/", [("Authorization", basic(STRANGERS, gate.env["TOKEN"]))]),
        ("/", [("Authorization", f"Bearer {STRANGERS}, Bearer {gate.env['TOKEN']}")]),
        ("/", [*ours, ("Authorization", f"Bearer {STRANGERS}")]),
        ("/", [*ours, ("X-Api-Key", STRANGERS)]),
        ("/", [*ours, ("Private-Token", STRANGERS)]),
        (f"/?access_token={STRANGERS}", ours),
        (f"/?api%5Fkey={STRANGERS}", []),
    ):
        assert gate.refusal(client.get(path, headers)) == "foreign_credential", (path, headers)
    assert not world.dialled


def test_neither_somebody_elses_key_nor_an_override_gets_through_as_a_trailer(gate, world):
    client = gate.open(world.api)
    client.start("POST", "/", has_body=True)
    client.send(b"data")
    keys = {"Authorization": f"Bearer {STRANGERS}", "X-Api-Key": STRANGERS}
    client.finish(keys | {"X-HTTP-Method-Override": "DELETE"})

    client.read_body(client.read_head())
    assert STRANGERS.encode() not in world.heard and b"DELETE" not in world.heard


def test_a_rule_can_allow_a_services_own_token_for_some_paths(gate, world, api):
    issued = {"Authorization": "Bearer issued-by-the-service-0123456789"}
    client = gate.open(world.api)

    assert client.get("/uploads/1", issued).status == 200
    assert gate.refusal(client.get("/other", issued)) == "foreign_credential"
    assert client.get("/uploads/../other", issued).status in (400, 403)

    assert [sent["Authorization"] for sent in api.requests] == [issued["Authorization"]]


def test_a_host_with_no_brokered_secret_takes_any_credential(gate, world, api):
    assert gate.get(world.other, "/", {"Authorization": f"Bearer {STRANGERS}"}).status == 200
    assert api.requests[0]["Authorization"] == f"Bearer {STRANGERS}"


def test_plain_http_never_gets_a_secret(gate, world):
    client = gate.open(world.plain)

    assert gate.refusal(client.get("/", gate.bearer)) == "unsafe_for_secret"
    assert gate.refusal(client.get(f"/?api_key={gate.env['KEY']}")) == "unsafe_for_secret"
    assert not world.dialled


@doors(["http2"], ["connect"])
def test_plain_http_that_calls_itself_https_never_gets_a_secret(gate, world):
    assert gate.get(world.plain, "/", gate.bearer | {":scheme": "https"}).status in (400, 403)
    assert not world.dialled


@pytest.mark.parametrize("fault", ["another-name", "expired", "unknown-ca"])
def test_an_upstream_with_a_bad_certificate_never_gets_a_secret(gate, world, api, fault):
    ca = world.stranger_ca if fault == "unknown-ca" else world.ca
    name = "other.test" if fault == "another-name" else "api.test"
    api.tls = ca.server_context(name, days=-1 if fault == "expired" else 1)

    answer = gate.get(world.api, "/", gate.bearer)

    assert (gate.refusal(answer), answer.status) == ("upstream_tls_failed", 502)
    assert world.dialled and not world.heard


def test_an_upstream_that_will_not_speak_tls_never_gets_a_secret(gate, world, api):
    def answer_in_the_clear(wire):
        wire.send(reply("plain"))
        wire.read_to_end()

    api.tls, api.converse = None, answer_in_the_clear

    assert gate.refusal(gate.get(world.api, "/", gate.bearer)) == "upstream_tls_failed"
    assert TOKEN.encode() not in world.heard


def test_trace_never_gets_a_secret(gate, world):
    client = gate.open(world.api)

    assert gate.refusal(client.request("TRACE", "/", gate.bearer)) == "unsafe_for_secret"
    overridden = gate.bearer | {"X-HTTP-Method-Override": "TRACE"}
    assert gate.refusal(client.get("/", overridden)) == "unsafe_for_secret"
    assert not world.dialled


@pytest.mark.slow
@each_engine
def test_a_secret_rotates_under_a_running_agent(gate, world, api, tmp_path):
    old, new = "ghp_" + "0ld" * 12, "ghp_" + "n3w" * 12
    (source := tmp_path / "token").write_text(old)
    secret = {"source": f"file:{source}", "env": "TOKEN", "hosts": str(world.api), "refresh": "1s"}
    gate.configure(world.config(secrets={"token": secret}))
    client = gate.open(world.api)

    def sent():
        assert client.get("/", gate.bearer).status == 200
        return api.requests[-1]["Authorization"]

    assert sent() == f"Bearer {old}"
    (draft := tmp_path / "draft").write_text(new)
    draft.replace(source)
    wait_until(lambda: sent() == f"Bearer {new}", "the new value")

    api.answer = reply(f"{old} {new}")
    assert client.get().body == b"*" * 40 + b" " + b"*" * 40


@each_engine
def test_a_placeholder_is_never_forwarded_when_its_secret_cannot_be_read(gate, world, tmp_path):
    secret = {"source": f"file:{tmp_path / 'token'}", "env": "TOKEN", "hosts": str(world.api)}
    gate.configure(world.config(secrets={"token": secret}))

    answer = gate.get(world.api, "/", gate.bearer)

    assert (gate.refusal(answer), answer.status) == ("secret_unavailable", 503)
    assert not world.dialled


def test_records_hold_the_request_before_the_swap_and_no_query_values(gate, world, api):
    query = f"?api_key={gate.env['KEY']}&search=private-words&bare-private-words"
    api.answer = reply(TOKEN, 500, {"X-Echo": TOKEN})
    gate.get(world.api, f"/allowed{query}", {"Authorization": basic("me", gate.env["TOKEN"])})
    gate.get(world.api, f"/private/x{query}", gate.bearer)
    gate.get(
        world.api,
        f"/mismatched{query}",
        gate.bearer | {":authority" if gate.door.http2 else "Host": world.other},
    )
    gate.get(world.api, f"/strangers{query}", {"Authorization": f"Bearer {STRANGERS}"})
    api.answer = f"HTTP/1.1 {TOKEN}\r\n\r\n".encode()
    assert TOKEN not in str(gate.get(world.api, f"/broken{query}", gate.bearer))

    gate.row(path="/broken")
    row = gate.row(path="/allowed")
    assert (row.query, sorted(row.secrets)) == (("api_key", "search"), ["key", "token"])
    kept = [*gate.project.home.glob("journal/*"), *gate.project.home.glob("*.db*")]
    written = gate.exeat.log.encode() + b"".join(path.read_bytes() for path in kept)
    assert b"/mismatched" in written
    injected = base64.b64encode(f"me:{TOKEN}".encode()).decode()
    for text in (TOKEN, injected, KEY, "k3y%26", STRANGERS, "private-words", gate.env["KEY"]):
        assert text.encode() not in written
