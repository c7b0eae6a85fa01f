"""A manager that has joined a real broker, and listens on TCP: who may do what."""

import json
import re
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import exeat
from exeat.sandboxes.api import vouching
from exeat.sandboxes.api.serving import ROUTES
from exeat.service.routing import Audience
from tests.support.fleet import Fleet
from tests.support.joined import REAL, Site
from tests.support.lasting import host_processes
from tests.support.oidc import Provider
from tests.support.programs import wait_until
from tests.support.serve import Running

pytestmark = pytest.mark.slow
GUARDED = [route for route in ROUTES if Audience.ANYONE not in route.to]
OF_ONE = [route for route in GUARDED if "name" in route.path_names]
BODIES = {
    "attach": {"agent": "reviewer"},
    "restore": {"snapshot": "x"},
    "run": {"argv": ["true"]},
    "signal": {"signal": 15},
    "resize": {"rows": 1, "columns": 1},
}


class Host:
    """The manager of `site`, under the identity `token:any-host`."""

    def __init__(self, site, url):
        self.site, self.fleet, self.url = site, site.fleet, url
        trust = ssl.create_default_context(cafile=self.fleet.ca.file)
        self.http = httpx.Client(base_url=url, verify=trust, trust_env=False, timeout=60)
        self.owner = self.fleet.token("launcher", teams=["web"], name="owner")
        self.colleague = self.fleet.token("launcher", teams=["web"], name="colleague")
        self.stranger = self.fleet.token("launcher", teams=["money"], name="stranger")

    def remote(self, token):
        return exeat.Remote(self.url, token, self.fleet.ca.file)

    def sandbox(self, token, name=None, **options):
        return exeat.Sandbox(name, remote=self.remote(token), **options)

    def get(self, token, box):
        return exeat.Sandbox.get(box.id, remote=self.remote(token))

    def status(self, route, token, name="x", id="x"):
        path = route.path.format(name=name, id=id, agent="lead", snapshot="x")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        body = BODIES.get(route.handler.__name__, {})
        return self.http.request(route.method, path, json=body, headers=headers).status_code

    def statuses(self, routes, token, **names):
        return {route.handler.__name__: self.status(route, token, **names) for route in routes}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    with Provider() as provider:
        more = {
            "service": {"oidc": provider.config},
            "roles": [{"role": "launcher", "teams": ["web"], "users": ["ops@example.com"]}],
            "profiles": {"books": {"version": 1, "setup": "true", "setup_agent": "payroll"}},
        }
        with Site(folder, more, kind=Fleet) as site:
            fleet = site.fleet
            tls = dict(zip(("cert_file", "key_file"), fleet.ca.issue("127.0.0.1"), strict=True))
            own = {"sandboxes": {"listen": "127.0.0.1:0", "tls": tls}}
            project = fleet.joined(folder / "host", fleet.enrolment("any-host"), own)
            with Running(project, project.command("sandbox serve")) as running:
                said = running.wait_for(lambda: re.search(r"https://\S+", running.log), "it")
                host = Host(site, said[0])
                host.provider, host.project = provider, project
                with host.http:
                    yield host


def test_a_launcher_works_through_the_broker(host):
    with host.sandbox(host.owner, agent="lead") as box:
        curl = f'curl -sf -m 20 -H "Authorization: Bearer $TOKEN" https://{host.site.host}/x'
        assert REAL not in box.exec(f"{curl}; env", check=True).stdout
        assert host.site.api.requests[-1]["Authorization"] == f"Bearer {REAL}"
        box.write("big", data := bytes(range(256)) * 20_000)
        box.hibernate()
        assert box.exec(["wc", "-c", "big"]).stdout == f"{len(data)} big\n"
        assert box.read_bytes("big") == data
        info = box.info()
        assert (info.owner, info.team, info.visibility) == ("token:owner", "web", "private")
        far = ("--manager", host.url, "--manager-ca", host.fleet.ca.file, "--format", "jsonl")
        listed = host.fleet.exeat("sandbox list", *far, token=host.owner)
        assert json.loads(listed.stdout)["id"] == box.id
    with pytest.raises(exeat.Unavailable, match="EXEAT_MANAGER_CA"):
        exeat.Sandbox.list(remote=exeat.Remote(host.url, host.owner))


async def test_a_person_signs_in_with_oidc(host):
    remote = host.remote(host.provider.token(email="ops@example.com"))
    async with exeat.AsyncSandbox(remote=remote) as box:
        assert (await box.exec(["cat"], input="x" * 10**6)).stdout == "x" * 10**6
        assert ((info := await box.info()).owner, info.team) == ("ops@example.com", "web")


def test_every_route_needs_a_credential_and_a_role(host):
    assert {*host.statuses(GUARDED, None).values()} == {401}
    for bad in ("exeat_" + "0" * 48 + "_owner", host.fleet.enrolment("any-host"), vouching.PASS):
        assert host.status(GUARDED[0], bad) == 401
    assert {*host.statuses(GUARDED, host.provider.token(email="no@example.com")).values()} == {403}
    with host.sandbox(host.owner, visibility="everyone") as box:
        others = host.fleet.token("auditor", "approver", "author")
        found = host.statuses(GUARDED, others, name=box.id)
    allowed = {name for name, status in found.items() if status != 403}
    assert allowed == {"overview", "list_sandboxes", "get"}


@pytest.mark.parametrize(("visibility", "who"), [("private", "colleague"), ("team", "stranger")])
def test_a_sandbox_does_not_exist_for_the_wrong_owner_or_team(host, visibility, who):
    token = getattr(host, who)
    with host.sandbox(host.owner, visibility=visibility, agent="lead") as box:
        box.snapshot("x")
        box.write("x", "")
        assert exeat.Sandbox.list(remote=host.remote(token)) == []
        found = host.statuses(OF_ONE, token, name=box.id)
        assert found.pop("attach") == (404 if who == "colleague" else 403)  # for the agent
        assert {*found.values()} == {404}
        admin = host.fleet.token("admin", teams=["web"])
        assert host.get(admin, box).exec("true").exit_code == 0


def test_seeing_a_sandbox_does_not_lend_its_agent(host):
    with host.sandbox(host.owner, visibility="everyone") as box:
        theirs = host.get(host.stranger, box)
        theirs.exec("setsid sleep 54321 &", check=True)
        box.exec("sleep 54322 &", check=True)
        with theirs.start(["sleep", "600"]) as shell:
            wait_until(lambda: host_processes("sleep\x0054321"), "what it left")
            box.attach("lead")
            assert not host_processes("sleep\x0054321")
            wait_until(lambda: host_processes("sleep\x0054322"), "the owner's own")
            assert shell.wait().stopped == "killed"
        found = host.statuses(OF_ONE, host.stranger, name=box.id)
        assert (found.pop("get"), {*found.values()}) == (200, {403})
        with pytest.raises(exeat.Forbidden):
            theirs.attach("payroll")
        box.detach("lead")
        theirs.attach("payroll")
        with pytest.raises(exeat.Forbidden, match="every agent"):
            box.exec("true")
        box.detach("payroll")  # its owner is not locked out


def test_a_colleague_uses_a_teams_sandbox_and_cannot_remove_it(host):
    with host.sandbox(host.owner, visibility="team", agent="lead") as box:
        box.snapshot("x")
        theirs = host.get(host.colleague, box)
        with theirs.fork(agent="reviewer") as fork:
            assert (fork.info().owner, fork.info().visibility) == ("token:colleague", "private")
        for act in (theirs.remove, lambda: theirs.remove_snapshot("x")):
            with pytest.raises(exeat.Forbidden, match="its owner"):
                act()
        with pytest.raises(exeat.Forbidden, match="agent payroll"):
            theirs.fork(agent="payroll")
        with box.start(["cat"], stdin=True) as process:
            identifier = process._inner._path.rpartition("/")[2]
            routes = [route for route in GUARDED if "id" in route.path_names]
            assert {*host.statuses(routes, host.colleague, id=identifier).values()} == {404}
            process.close_stdin()
            assert process.wait() == exeat.Result(0, "", "")


def test_only_a_teams_own_agents_and_profiles_can_be_asked_for(host):
    for wish in (
        {"agent": "payroll"},
        {"agent": "absent"},
        {"team": "money"},
        {"profile": "books"},
    ):
        with pytest.raises(exeat.Forbidden):
            host.sandbox(host.owner, **wish)
    with host.sandbox(host.stranger, profile="books") as box:
        assert box.info().team == "money"


def test_no_key_or_name_leads_to_anothers_sandbox(host):
    made = {}
    for scope in ("conversation", "user", "shared"):
        for who in ("owner", "colleague", "stranger"):
            made[scope, who] = host.sandbox(getattr(host, who), scope=scope, key="k")
    assert [pair for pair, box in made.items() if not box.created] == [("shared", "colleague")]
    with pytest.raises(exeat.Forbidden):
        host.sandbox(host.stranger, scope="shared", key="k", team="web")
    bait = host.sandbox(host.stranger, "build", visibility="everyone")
    with pytest.raises(exeat.Conflict, match="somebody else's"):
        host.sandbox(host.owner, "build", agent="lead")
    assert bait.info().agents == ()
    (gone := host.sandbox(host.owner)).remove()
    with pytest.raises(exeat.ExeatError, match="looks like an id"):
        host.sandbox(host.stranger, gone.id, visibility="everyone")
    with pytest.raises(exeat.Conflict, match="another visibility"):
        host.sandbox(host.owner, scope="shared", key="k", visibility="private")
    for box in (bait, *made.values()):
        if box.created:
            box.remove()


def test_a_revoked_token_loses_its_command(host):
    token = host.fleet.token("launcher", teams=["web"], name="brief")
    box = host.sandbox(token)
    with box.start(["sleep", "600"]) as process:
        host.fleet.client().call("DELETE", "/v1/tokens/brief", dict)
        with pytest.raises(exeat.Unavailable):
            process.wait()
    with pytest.raises(exeat.Unauthenticated):
        box.info()
    host.get(host.fleet.admin, box).remove()


def test_an_approver_at_the_broker_lets_a_command_run(host):
    def waiting():
        return host.fleet.exeat("approvals", "--format", "jsonl").stdout

    with host.sandbox(host.owner, agent="lead") as box, ThreadPoolExecutor() as threads:
        box.hibernate()
        running = threads.submit(box.exec, "echo ran", approval=True)
        case = json.loads(wait_until(waiting, "the petition"))
        approver = host.fleet.token("approver", teams=["web"])
        assert host.fleet.exeat("approvals approve", case["id"], token=approver).returncode == 0
        assert running.result(60).stdout == "ran\n"
        assert box.exec("true").exit_code == 0  # the broker has taken the journal


def test_the_broker_acts_for_a_person_at_its_hosts(host):
    fleet, place = host.fleet, {"url": host.url, "ca_file": host.fleet.ca.file}
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        down = {"url": f"http://127.0.0.1:{unused.getsockname()[1]}"}
        host.site.change(sandboxes={"hosts": {"any-host": place, "other": place, "down": down}})
        wish = {"name": "seen", "agent": "lead"}
        made = fleet.ask("POST", "/v1/hosts/any-host/sandboxes", host.owner, wish).json
        ours, other, down = fleet.ask("GET", "/v1/hosts", host.owner).json
    host.site.change(sandboxes={"hosts": {"any-host": place}})
    assert (made["owner"], ours["sandboxes"][0]["id"]) == ("token:owner", made["id"])
    assert (ours["agents"], ours["profiles"]) == (["lead", "reviewer"], [])
    assert "did not take the broker's pass" in other["problem"]  # it was made for another host
    assert "can't reach" in down["problem"]
    path = "/v1/hosts/any-host/sandboxes/seen"
    acts = [
        ("POST", f"{path}/agents", {"agent": "reviewer"}),
        ("DELETE", f"{path}/agents/lead", None),
        ("POST", f"{path}/resume", None),
        ("POST", f"{path}/hibernate", None),
    ]
    assert [fleet.ask(how, to, host.stranger, it).status for how, to, it in acts] == [
        403,
        *[404] * 3,
    ]
    assert fleet.ask("POST", "/v1/hosts/any-host/sandboxes", host.stranger, wish).status == 403
    theirs = fleet.ask("GET", "/v1/hosts", host.stranger).json[0]
    assert (theirs["problem"], theirs["sandboxes"], theirs["agents"]) == (None, [], ["payroll"])
    for token, status in ((host.colleague, 404), (host.owner, 200)):
        assert {fleet.ask(how, where, token, body).status for how, where, body in acts} == {status}
    box = host.sandbox(host.owner, "seen")
    assert (box.info().state, box.info().agents[0].agent) == ("hibernated", "reviewer")
    box.remove()
