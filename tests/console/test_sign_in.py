import http.client
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest

from exeat.cli import main
from exeat.console import entrance
from exeat.service import authentication, lanes
from policies.errors import ExeatError
from tests.console.visitors import Visitor
from tests.support.fleet import TWO_TEAMS, InProcess
from tests.support.oidc import Provider
from tests.support.programs import free_port, wait_until

BROWSER = {"Sec-Fetch-Mode": "navigate"}


@pytest.fixture(scope="module")
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, provider):
    roles = [{"role": "auditor", "teams": ["web"], "users": ["ops@example.com"]}]
    config = TWO_TEAMS | {"service": {"oidc": provider.config}, "roles": roles}
    with InProcess(tmp_path_factory.mktemp("fleet"), config) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with InProcess(tmp_path_factory.mktemp("local"), TWO_TEAMS, face="console") as local:
        local.entrance = local.service.part(entrance.Entrance)
        local.link = lambda: local.entrance.link().removeprefix(local.url)
        yield local


def by_provider(visitor, start="/sign-in/provider", **changes):
    """Where the provider sends the browser back to."""
    url = urlsplit(visitor.get(start).headers["Location"])
    query = {name: value for name, [value] in parse_qs(url.query).items()} | changes
    line = http.client.HTTPConnection(url.netloc, timeout=30)
    try:
        line.request("GET", f"{url.path}?{urlencode(query)}")
        back = urlsplit(line.getresponse().headers["Location"])
    finally:
        line.close()
    return f"{back.path}?{back.query}"


def signed_in(visitor):
    return visitor.get("/agents").status == 200


def test_a_person_comes_back_from_the_provider_to_the_page_they_wanted(fleet):
    visitor = Visitor(fleet)
    form = visitor.get(visitor.get("/log?agent=web&since=7d").headers["Location"]).text
    start = re.search(r'/sign-in/provider[^"]*', form)[0]
    reply = visitor.get(by_provider(visitor, start))
    assert reply.headers["Location"] == "/log?agent=web&since=7d"
    cookie = reply.headers["Set-Cookie"]
    assert all(word in cookie for word in ("__Host-", "HttpOnly", "Secure", "SameSite=Lax"))
    assert "auditor of web" in visitor.get("/log").text


@pytest.mark.parametrize("changed", ["state", "nonce", "code_challenge"])
def test_an_answer_to_another_attempt_signs_nobody_in(fleet, changed):
    visitor = Visitor(fleet)
    assert visitor.get(by_provider(visitor, **{changed: "another"})).status == 401
    assert not signed_in(visitor)


def test_a_browser_that_started_no_sign_in_ends_none(fleet):
    back, victim = by_provider(Visitor(fleet), state="x"), Visitor(fleet)
    assert victim.get(back).status == victim.get(back.replace("state=x", "state=")).status == 401
    assert not signed_in(victim)


def test_a_person_with_no_role_is_told_so(fleet, provider, monkeypatch):
    monkeypatch.setattr(provider, "user", {"sub": "u-2", "email": "guest@example.com"})
    visitor = Visitor(fleet)
    assert "has no role" in visitor.get(by_provider(visitor)).text
    assert not signed_in(visitor)


def test_only_a_good_api_token_from_our_own_form_signs_in(fleet):
    visitor, good = Visitor(fleet), fleet.token("auditor")
    for token, headers, status in (
        ("exeat_" + "0" * 48 + "_ops", {}, 401),
        ("\u202e", {}, 401),
        (fleet.enrolment("any-host"), {}, 403),
        (good, {"Origin": "https://elsewhere.test"}, 403),
        (good, {"Origin": "null"}, 403),
        (good, {"Sec-Fetch-Site": "cross-site"}, 403),
    ):
        reply = visitor.post("/sign-in/token", headers, token=token, csrf="")
        assert (reply.status, token in reply.text, signed_in(visitor)) == (status, False, False)
    visitor.post("/sign-in/token", {"Origin": fleet.url}, token=f" {good}\n", csrf="")
    assert signed_in(visitor)


@pytest.mark.parametrize(
    "page", ["//other.test", "/\\other.test", "https://other.test", "/\t/other.test", "/log\n"]
)
def test_a_sign_in_leads_to_no_other_site(fleet, page):
    reply = Visitor(fleet).post("/sign-in/token", token=fleet.admin, next=page, csrf="")
    assert reply.headers["Location"] == "/"


def test_a_copy_of_the_cookie_is_dead_after_signing_out(fleet):
    visitor, copy = Visitor(fleet, fleet.admin), Visitor(fleet)
    copy.cookies |= visitor.cookies
    assert signed_in(copy)
    visitor.post("/sign-out")
    assert not signed_in(copy)


def test_each_face_has_only_its_own_ways_in(fleet, local):
    assert Visitor(fleet).get("/sign-in/link?key=").status == 404
    assert Visitor(local).post("/sign-in/token", token=local.admin, csrf="").status == 404


def test_a_link_works_once_and_only_while_it_is_the_newest(local, monkeypatch):
    visitor, old, link = Visitor(local), local.link(), local.link()
    assert visitor.get(old).status == 401
    assert (visitor.get(link).status, signed_in(visitor)) == (303, True)
    assert [Visitor(local).get(it).status for it in (link, "/sign-in/link?key=")] == [401, 401]
    monkeypatch.setattr(entrance, "LIFE", -1)
    assert Visitor(local).get(local.link()).status == 401


def test_a_browser_gets_its_cookie_only_under_the_consoles_own_name(local):
    visitor, link, name = Visitor(local), local.link(), local.entrance.host
    wrong = visitor.get("/sign-in/link?key=guess", BROWSER)
    assert name not in f"{wrong.headers}{wrong.text}"
    moved = urlsplit(visitor.get(link, BROWSER).headers["Location"])
    assert (moved.hostname, visitor.cookies) == (name, {})
    visitor.get(link, BROWSER | {"Host": moved.netloc})
    assert signed_in(visitor)


@pytest.mark.parametrize("host", ["rebound.test", "127.0.0.1.rebound.test"])
def test_a_name_that_was_pointed_at_loopback_gets_nothing(local, host):
    visitor = Visitor(local)
    assert visitor.get(local.link(), {"Host": host}).status == 403
    assert not signed_in(visitor)


def on_ipv6(port=0):
    return socket.create_server(("::1", port), family=socket.AF_INET6)


def test_nobody_else_can_listen_where_a_browser_looks_first(local, tmp_path):
    """It tries ::1 for a name under .localhost, and would take the unspent link there."""
    try:
        squatter = on_ipv6(port := free_port())
    except OSError:
        pytest.skip("loopback has no IPv6")
    second = InProcess(tmp_path, face="console")
    second.url = f"http://127.0.0.1:{port}"
    with squatter, pytest.raises(ExeatError, match="another program has"), second:
        pass
    with pytest.raises(OSError, match="in use"), on_ipv6(urlsplit(local.url).port):
        pass


def test_a_provider_that_hangs_keeps_out_nobody_with_a_token(fleet, provider, monkeypatch):
    answer, hanging, over = provider.answer, [], threading.Event()

    def hang(*request):
        hanging.append(request)
        over.wait(60)
        return answer(*request)

    def come_back(state):
        (visitor := Visitor(fleet)).cookies |= {"__Host-exeat-attempt": state}
        return visitor.get(f"/sign-in/callback?state={state}&code={state}")

    monkeypatch.setattr(provider, "answer", hang)
    monkeypatch.setattr("exeat.office.provider.TIMEOUT", 60)
    leaving, returning = lanes.THREADS["strangers"], authentication.THREADS["new"]
    token = fleet.token("approver")
    with ThreadPoolExecutor(leaving + returning + 1) as crowd:
        try:
            for _ in range(leaving):
                crowd.submit(Visitor(fleet).get, "/sign-in/provider")
            crowd.map(come_back, map(str, range(returning)))
            wait_until(lambda: len(hanging) == leaving + returning, "the crowd")
            assert signed_in(crowd.submit(Visitor, fleet, token).result(20))
        finally:
            over.set()


def test_the_command_says_why_it_has_nothing_to_serve(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("EXEAT_HOME", str(tmp_path))
    assert main(["console", "--demo"]) == 2
    assert "run `exeat demo` first" in capsys.readouterr().err
    (file := tmp_path / "exeat.yaml").write_text("version: 1\nbroker: {url: 'https://broker.test'}")
    assert main(["console", "-c", str(file)]) == 2
    assert "open https://broker.test" in capsys.readouterr().err
