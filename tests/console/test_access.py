"""A broker's console, on Redis and PostgreSQL, with two teams that each have a real sidecar."""

import csv
import io
import re
from functools import partial
from types import SimpleNamespace

import pytest

from exeat.config.access import Role
from exeat.console.rendering import POLICY
from exeat.runtimes.registry import DEFAULT_RUNTIME, find_runtime
from exeat.service.routing import Audience
from exeat.service.serving import route_table
from tests.console.visitors import Agent, Visitor
from tests.support.fleet import TWO_TEAMS, InProcess
from tests.support.programs import free_port, unavailable, wait_until
from tests.support.serve import Running
from tests.support.stores import StoreServers

pytestmark = pytest.mark.slow

PAGES = [each for each in route_table("broker") if each.page and Audience.ANYONE not in each.to]
EVERYBODY = "author launcher approver auditor"
# Written out, so that a route that is opened wider fails here. Admins may do everything.
ROLES = {
    "GET": {
        "auditor": "/log /log.csv /log/{id} /findings /findings/gravest /secrets /acts /integrity",
        "approver": "/approvals/{id}",
        "approver auditor": "/approvals",
        "approver launcher": "/agents/revoke",
        EVERYBODY: "/ /agents /check /sandboxes",
    },
    "POST": {
        "auditor": "/integrity",
        "approver": "/approvals/{id}/approve /approvals/{id}/deny",
        "approver launcher": "/agents/revoke",
        "launcher": " ".join(
            f"/sandboxes/{act}" for act in ("create", "attach", "detach", "hibernate", "resume")
        ),
        "admin": "/agents/restore",
        EVERYBODY: "/sign-out",
    },
}


def name(route):
    return f"{route.method} {route.path}"


@pytest.fixture(scope="module")
def world(tmp_path_factory, site):
    folder = tmp_path_factory.mktemp("fleet")
    hosts = {"any-host": {"url": f"http://127.0.0.1:{(port := free_port())}"}}
    config = TWO_TEAMS | site.config | {"sandboxes": {"hosts": hosts}}
    with (
        StoreServers() as servers,
        InProcess(folder, config | {"stores": servers.fresh()}) as fleet,
    ):
        machine = fleet.joined(folder / "machine", fleet.enrolment("any-host"))
        with machine.serve("web") as one, machine.serve("data") as other:
            web, data = Agent(one, "shop.test", site.port), Agent(other, "lake.test", site.port)
            assert web.send("GET", "/basket") == data.send("GET", "/depths") == (200, None)
            assert data.send("GET", "/stray", host="shop.test")[0] == 403
            admin = Visitor(fleet, fleet.admin)
            wanted = ("/basket", "/stray")
            wait_until(lambda: all(it in admin.get("/log").text for it in wanted), "the records")
            visitors = {}

            def visitor(role, team="*"):
                if (role, team) not in visitors:
                    visitors[role, team] = Visitor(fleet, fleet.token(role, teams=[team]))
                return visitors[role, team]

            manager = machine.command("sandbox serve", "--listen", f"127.0.0.1:{port}")
            world = SimpleNamespace(fleet=fleet, web=web, data=data, admin=admin, visitor=visitor)
            world.manager = partial(Running, machine, manager)
            yield world


@pytest.fixture
def held(world):
    """The path of a case of the data team's, and its request."""
    request = world.data.begin("DELETE", "/depths?which=all", b"every last row")
    found = wait_until(
        lambda: re.search(r"/approvals/\w+", world.admin.get("/approvals").text), "it"
    )
    yield found[0], request
    world.admin.post(f"{found[0]}/deny")
    request.result(60)


@pytest.mark.parametrize("route", PAGES, ids=name)
def test_a_page_is_refused_to_strangers_and_to_each_wrong_role(world, route):
    [right] = [roles for roles, paths in ROLES[route.method].items() if route.path in paths.split()]
    path = route.path.replace("{id}", "1")
    stranger = Visitor(world.fleet)
    reply = stranger.get(path) if route.method == "GET" else stranger.post(path, csrf="")
    assert (reply.status, reply.headers["Location"][:8]) == (303, "/sign-in")
    for role in {*Role} - {*right.split(), "admin"}:
        visitor = world.visitor(role)
        reply = visitor.get(path) if route.method == "GET" else visitor.post(path)
        assert (reply.status, f"may not {route.method}" in reply.text) == (403, True), role
    for role in right.split() if route.method == "GET" else ():
        assert world.visitor(role).get(path).status in (200, 303, 404), role


@pytest.mark.parametrize("route", [each for each in PAGES if each.method == "POST"], ids=name)
def test_no_action_is_taken_for_another_site(world, route):
    path, admin, form = route.path.replace("{id}", "1"), world.admin, {"agent": "web"}
    for csrf in ("", "0" * 64, world.visitor("auditor").csrf):
        reply = admin.post(path, csrf=csrf, **form)
        assert (reply.status, "did not come from" in reply.text) == (403, True)
    assert admin.post(path, {"Sec-Fetch-Site": "same-site"}, **form).status == 403
    assert "Revoked" not in admin.get("/agents").text


def test_another_site_may_link_to_a_page_but_not_start_an_export(world):
    elsewhere = {"Sec-Fetch-Site": "cross-site"}
    assert world.admin.get("/agents", elsewhere).status == 200
    reply = world.admin.get("/v1/proof/bundle", elsewhere)
    assert (reply.status, "another site" in reply.text) == (403, True)


LISTINGS = ("/", "/log", "/log.csv", "/findings", "/findings/gravest", "/secrets", "/agents")


@pytest.mark.parametrize("path", [*LISTINGS, "/check"])
def test_a_team_is_shown_nothing_of_another(world, path):
    theirs = re.compile(r"lake\b|>data<|,data,")
    assert theirs.search(world.visitor("auditor", "data").get(path).text)
    reply = world.visitor("auditor", "web").get(path)
    assert reply.status == 200
    assert not theirs.search(reply.text)


def test_naming_another_teams_things_finds_nothing(world):
    link = re.search(r'href="(/log/[^"]+)"', world.admin.get("/log?agent=data").text)[1]
    own, other = world.visitor("auditor", "data"), world.visitor("auditor", "web")
    assert (own.get(link).status, other.get(link).status) == (200, 404)
    assert "/depths" not in other.get("/log?agent=data&project=test").text
    question = "/check?agent=data&url=https://lake.test/"
    assert (own.get(question).status, other.get(question).status) == (200, 404)


def test_only_its_own_team_revokes_and_restores_an_agent(world):
    form, page = {"project": "test", "agent": "data"}, "/agents/revoke?project=test&agent=data"
    other = world.visitor("admin", "web")
    assert (other.get(page).status, other.post("/agents/revoke", **form).status) == (404, 404)
    assert "Revoked" not in world.admin.get("/agents").text
    assert "/agents/revoke" not in world.visitor("auditor", "data").get("/agents").text

    own = world.visitor("launcher", "data")
    assert (own.get(page).status, own.post("/agents/revoke", **form).status) == (200, 303)
    assert "/agents/restore" not in own.get("/agents").text
    assert other.post("/agents/restore", **form).status == 404
    assert "Revoked" in own.get("/agents").text
    assert world.visitor("admin", "data").post("/agents/restore", **form).status == 303
    assert "token:launcher" in world.visitor("auditor", "data").get("/acts?kind=revoke").text
    assert "token:launcher" not in other.get("/acts?kind=revoke").text
    wait_until(lambda: world.data.send("GET", "/depths")[0] == 200, "the sidecar to hear of it")


def test_only_an_approver_of_its_team_reads_and_answers_a_held_request(world, held):
    case, request = held
    other = world.visitor("approver", "web")
    assert not re.search('lake|class="count"', other.get("/approvals").text)
    answers = other.get(case), other.post(f"{case}/approve"), other.post(f"{case}/deny")
    assert [reply.status for reply in answers] == [404] * 3
    listed = world.visitor("auditor", "data").get("/approvals").text
    assert "lake.test" in listed
    assert not re.search(f"which=all|last row|{case}", listed)

    own = world.visitor("approver", "data")
    assert "every last row" in own.get(case).text
    assert not request.done()
    assert own.post(f"{case}/deny", reason="not today").status == 303
    assert request.result(60) == (403, "approval_denied")


def test_an_approval_for_a_time_is_listed_until_it_is_withdrawn(world, held):
    case, request = held
    unread = world.data.begin("DELETE", "/depths?which=all", b"another body")
    told = "1 other request that waits now would go too"
    wait_until(lambda: told in world.admin.get(case).text, "its like")
    world.admin.post(f"{case}/approve", seconds=900)
    assert request.result(60) == unread.result(60) == (200, None)
    listed = world.admin.get("/approvals").text.partition("Approved for a time")[2]
    page = re.search(r"/approvals/\w+", listed)[0]
    assert "Withdraw the approval" in world.admin.get(page).text
    world.admin.post(f"{page}/deny")
    assert "Nothing is waiting" in (after := world.admin.get("/approvals").text)
    assert "Approved for a time" not in after


def test_a_sandbox_is_seen_and_changed_as_its_visibility_allows(world):
    if problems := find_runtime(DEFAULT_RUNTIME).problems():
        unavailable(str(problems[0]))
    own, other = world.visitor("launcher", "data"), world.visitor("launcher", "web")
    colleague, host = world.visitor("auditor", "data"), {"host": "any-host"}
    assert 'role="alert"' in own.get("/sandboxes").text
    with world.manager() as manager:
        manager.wait_for(lambda: "managing" in manager.log, "the manager")
        for name, visibility in (("secluded", "private"), ("communal", "team")):
            form = {"name": name, "visibility": visibility, "agent": "data", "team": ""}
            assert other.post("/sandboxes/create", **host, **form).status in (403, 404)
            assert own.post("/sandboxes/create", **host, **form).status == 303
        assert own.post("/sandboxes/create", **host, visibility="all").status == 400

        def seen(visitor):
            return sorted(re.findall("<strong><bdi>(.*?)<", visitor.get("/sandboxes").text))

        assert list(map(seen, (own, colleague, other))) == [
            ["communal", "secluded"],
            ["communal"],
            [],
        ]
        assert "<button" not in colleague.get("/sandboxes").text.partition("<main")[2]
        for act, agent in (
            ("attach", "web"),
            ("detach", "data"),
            ("hibernate", ""),
            ("resume", ""),
        ):
            assert other.post(f"/sandboxes/{act}", **host, id="communal", agent=agent).status == 404
        assert own.post("/sandboxes/attach", **host, id="communal", agent="web").status in (
            403,
            404,
        )
        assert own.post("/sandboxes/hibernate", **host, id="communal").status == 303
        assert "Hibernated" in colleague.get("/sandboxes").text


def test_the_menu_has_only_what_a_role_may_open(world):
    def menu(role):
        nav = world.visitor(role).get("/agents").text.partition("</nav>")[0].partition("<nav")[2]
        return re.findall(r'href="(.*?)"', nav)

    assert menu("author") == ["/agents", "/sandboxes", "/check"]
    assert menu("approver") == ["/agents", "/approvals", "/sandboxes", "/check"]


def test_a_download_has_what_the_filter_matches(world):
    reply = world.admin.get("/log.csv?agent=data&decision=deny&code=placeholder_misuse")
    assert [row["path"] for row in csv.DictReader(io.StringIO(reply.text))] == ["/stray"]
    assert "attachment" in reply.headers["Content-Disposition"]


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("/log?since=teatime", "is not a time"),
        ("/?host=a/b", "is not a host"),
        ("/log?cursor=x", "not a cursor"),
        ("/log?hots=shop.test", "hots"),
        ("/log.csv?decision=maybe", "not a decision"),
        ("/check?agent=web&url=shop.test&trust=x", "trust"),
    ],
)
def test_a_bad_filter_is_explained_on_a_page(world, path, said):
    reply = world.admin.get(path)
    assert (reply.status, reply.headers["Content-Security-Policy"]) == (400, POLICY)
    assert said in reply.text


def test_a_live_page_is_sent_again_only_when_its_filter_has_news(world):
    page = "/log?path=/awaited"
    seen = {"Exeat-Seen": re.search(r'data-seen="(.*?)"', world.admin.get(page).text)[1]}
    assert world.admin.get(page, seen).status == 204
    world.web.send("GET", "/awaited")
    wait_until(lambda: world.admin.get(page, seen).status == 200, "the news")
    assert world.visitor("auditor", "data").get(page, seen).status == 204
