"""Every route that there is, called from the wrong team.

The caller is its own team's admin, and so has every role there; or it is that team's sidecar.
"""

import gzip
import http.client
import json
import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit

import pytest

from exeat.fleet.vacancies import Order, Vacancies
from exeat.office.tokens import digest
from exeat.service.credentials import Credentials
from exeat.service.routing import Audience
from exeat.service.serving import route_table
from tests.support.programs import ROOT
from tests.support.tenants import TEAMS, Tenant, holdings, pod_token, two_tenants

ROUTES = {f"{route.method} {route.path}": route for route in route_table("broker")}
KEY = "c" * 32


@dataclass
class Lists:
    """Each team is shown its own, and nothing of the other's."""

    query: str = ""
    body: object = None


@dataclass
class Guards:
    """A request about one team's thing, which works for that team and does nothing for the other.

    `ask(it)` gives the path's parts, `query` and `body`. `status` is the other team's answer.
    """

    status: int
    ask: Callable
    by: str = ""


@dataclass
class WholeFleet:
    """It takes the role in every team."""

    body: object = None


@dataclass
class NoTeams:
    """Teams do not apply. It is still called, and must name neither."""

    why: str
    body: object = None
    by: str = ""


@dataclass
class Elsewhere:
    file: str
    test: str


def agent(it, **more):
    return {"body": {"agent": it.agent, **more}}


def case(it):
    return {"id": it.case}


def presented(it):
    return {"body": {"links": it.links}}


def waiting(it, order=None):
    """As the sidecar's long poll leaves it."""
    service = it.fleet.service
    who, vacancies = service.part(Credentials).bearer(it.host), Vacancies(service.stores)
    vacancies.offer(it.name, who.id, KEY, who.name, who.runs)
    if order:
        paper = service.stores.papers.get("vacancy", it.name)
        order = Order(id=order, agent=it.agent, task=None, by="ops").model_dump()
        service.stores.papers.put("vacancy", it.name, paper.body | {"order": order})
    return {"sandbox": it.name, "body": {"key": KEY}}


def gateway_proof(it):
    issued = it.credential
    return {"body": {"id": issued["credential"]["id"], "sha256": digest(issued["password"])}}


def wants(it):
    return {"body": {"wants": [{"chain": it.chain, "holder": KEY, "names": [f"{it.team}-key"]}]}}


def inquiry(it):
    return {"body": {"acting": {"agent": it.agent}, "method": "GET", "url": "https://a.test/"}}


PUBLIC = NoTeams("it is the same for everybody")
SIGNING_IN = NoTeams("it is about the caller alone")
LOG_PROOF = NoTeams("the log is one chain; this tells of its segments, and of no record")
SANDBOX_PAGE = Elsewhere(
    "tests/console/test_access.py", "test_a_sandbox_is_seen_and_changed_as_its_visibility_allows"
)
AT_A_HOST = Elsewhere(
    "tests/exeat/harness/test_fleet.py", "test_the_broker_acts_for_a_person_at_its_hosts"
)
GATEWAYS = "all teams share the gateways' CA and its list, so `identities:` must say `gateway`"
WRITER = "/v1/sidecar/writers/{writer}"
VACANCY = "/v1/sidecar/vacancies/{sandbox}"
SANDBOX = "/v1/hosts/{host}/sandboxes"

TABLE = {
    # Anybody's.
    "GET /healthz": PUBLIC,
    "GET /readyz": PUBLIC,
    "GET /metrics": PUBLIC,
    "GET /openapi.json": PUBLIC,
    "GET /v1/keys/issuer": PUBLIC,
    "GET /v1/sign-in": PUBLIC,
    # Tokens and Rego.
    "GET /v1/me": Lists(),
    "GET /v1/tokens": Lists(),
    "POST /v1/tokens": Guards(403, lambda it: {"body": it.token_order}),
    "DELETE /v1/tokens/{name}": Guards(404, lambda it: {"name": it.token}),
    "GET /v1/policy/revisions": Lists(),
    "POST /v1/policy/revisions": Guards(
        403, lambda it: {"query": {"team": it.team}, "body": it.bundle}
    ),
    "DELETE /v1/policy": Guards(403, lambda it: {"query": {"team": it.team}}),
    "POST /v1/policy/revisions/{number}/restore": Guards(404, lambda it: {"number": it.revision}),
    # The office.
    "GET /v1/accounts": Lists(),
    "POST /v1/top-ups": Guards(404, lambda it: agent(it, amounts={"bytes": 1})),
    "GET /v1/approvals": Lists(),
    "GET /v1/approvals/{id}": Guards(404, case),
    "POST /v1/approvals/{id}/approve": Guards(404, case),
    "POST /v1/approvals/{id}/deny": Guards(404, case),
    "GET /v1/revocations": Lists(),
    "POST /v1/revocations": Guards(404, lambda it: agent(it, task=it.name, unseen=True)),
    "POST /v1/revocations/undo": Guards(404, lambda it: {"body": it.revoked}),
    "POST /v1/chains/show": Lists(),
    "POST /v1/chains/tip": Guards(403, presented),
    "POST /v1/check": Guards(404, inquiry),
    "POST /v1/delegations": Guards(404, lambda it: {"body": it.delegation}),
    "POST /v1/delegations/draft": Guards(
        403, lambda it: {"body": it.delegation | {"acting": {"links": it.links}}}
    ),
    "POST /v1/delegations/signed": Guards(403, lambda it: {"body": it.links}),
    "POST /v1/secrets/check": Lists(),
    "POST /v1/bindings": Guards(403, lambda it: agent(it, sandbox=waiting(it, KEY)["sandbox"])),
    "GET /v1/credentials": Lists(),
    "POST /v1/credentials": Guards(403, agent),
    "DELETE /v1/credentials/{id}": Guards(404, lambda it: it.credential["credential"]),
    # The log.
    "GET /v1/audit/requests": Lists(),
    "GET /v1/audit/requests/new": Lists(),
    "GET /v1/audit/acts": Lists("limit=1000"),
    "GET /v1/audit/acts/new": Lists("limit=1000"),
    "GET /v1/audit/totals": Lists("by=agent&by=host&by=secret"),
    "GET /v1/audit/decisions/{id}": Guards(404, lambda it: {"id": it.decision}),
    "GET /v1/audit/findings": Lists(),
    "POST /v1/audit/sql": Lists(body={"query": "SELECT * FROM requests"}),
    "GET /v1/audit/reconciliation": Lists(),
    "GET /v1/audit/index": LOG_PROOF,
    "DELETE /v1/audit/index": WholeFleet(),
    "GET /v1/collectors": WholeFleet(),
    "GET /v1/proof/keys": PUBLIC,
    "GET /v1/proof/verify": LOG_PROOF,
    "GET /v1/proof/checkpoint": LOG_PROOF,
    "GET /v1/proof/bundle": Lists(),
    "POST /v1/proof/prune": WholeFleet(),
    # Sidecars. The caller is given even the ids that only the other team's sidecar would know.
    "GET /v1/sidecar/charter": Lists(),
    "GET /v1/sidecar/news": Lists(),
    "POST /v1/sidecar/bindings": Guards(403, lambda it: agent(it, holder=it.holder)),
    "POST /v1/sidecar/presentations": Guards(403, lambda it: {"body": it.presentation}),
    "POST /v1/sidecar/standings": Guards(403, lambda it: {"body": it.chain}),
    "POST /v1/sidecar/balances": Guards(403, lambda it: {"body": it.chain}),
    "POST /v1/sidecar/secrets": Guards(200, wants),
    "POST /v1/sidecar/unbindings": Guards(
        204, lambda it: {"body": {"bindings": [it.chain["binding"]]}}
    ),
    "POST /v1/sidecar/writers": NoTeams("a writer is its maker's, and holds nothing yet"),
    f"POST {WRITER}/heartbeat": Guards(409, lambda it: {"writer": it.writer}),
    f"DELETE {WRITER}": Guards(204, lambda it: {"writer": it.writer}),
    f"POST {WRITER}/leases": Guards(409, lambda it: {"writer": it.writer, "body": it.leases}),
    f"POST {WRITER}/cases": Guards(409, lambda it: {"writer": it.writer, "body": it.filing}),
    f"GET {WRITER}/cases": Guards(409, lambda it: {"writer": it.writer}),
    f"PUT {WRITER}/cases": Guards(
        409, lambda it: {"writer": it.case and it.writer, "body": {"cases": []}}
    ),
    f"DELETE {WRITER}/cases/{{case}}": Guards(
        409, lambda it: {"writer": it.writer, "case": it.case}
    ),
    "POST /v1/sidecar/journal": Guards(
        409, lambda it: {"body": {"writer": it.writer, "part": 1, "offset": 0}}
    ),
    f"POST {VACANCY}": Guards(409, lambda it: waiting(it, KEY)),
    f"PUT {VACANCY}": Guards(
        204, lambda it: waiting(it, KEY) | {"body": {"key": KEY, "order": KEY}}
    ),
    f"DELETE {VACANCY}": Guards(204, waiting),
    "POST /v1/sidecar/callers": NoTeams(
        "it tells only whose a credential is, to one who holds it", {"credential": "x"}
    ),
    # Gateways and pods.
    "POST /v1/sidecar/gateway/charter": NoTeams(GATEWAYS, by="pod"),
    "GET /v1/sidecar/gateway/epoch": NoTeams(GATEWAYS, by="pod"),
    "POST /v1/sidecar/gateway/standing": NoTeams(GATEWAYS, {"ids": ["0" * 16]}, by="pod"),
    "POST /v1/sidecar/gateway/admissions": Guards(403, gateway_proof, by="pod"),
    "POST /v1/sidecar/pod/authority": PUBLIC,
    "POST /v1/sidecar/pod/credential": Guards(403, agent, by="pod"),
    "POST /v1/sidecar/pod/departure": Guards(
        204, lambda it: {"body": {"password": it.pod_password}}, by="pod"
    ),
    # The console.
    "GET /static/{name}": PUBLIC,
    "GET /sign-in": SIGNING_IN,
    "POST /sign-in/token": SIGNING_IN,
    "GET /sign-in/provider": SIGNING_IN,
    "GET /sign-in/callback": SIGNING_IN,
    "POST /sign-out": SIGNING_IN,
    "GET /": Lists(),
    "GET /findings": Lists(),
    "GET /findings/gravest": Lists(),
    "GET /secrets": Lists(),
    "GET /agents": Lists(),
    "GET /agents/revoke": Guards(404, lambda it: {"query": {"project": "test", "agent": it.agent}}),
    "POST /agents/revoke": Guards(
        404, lambda it: {"body": {"agent": it.links and f"{it.agent}/{it.name}"}}
    ),
    "POST /agents/restore": Guards(404, agent),
    "GET /check": Lists(),
    "GET /approvals": Lists(),
    "GET /approvals/{id}": Guards(404, case),
    "POST /approvals/{id}/approve": Guards(404, case),
    "POST /approvals/{id}/deny": Guards(404, case),
    "GET /log": Lists(),
    "GET /log.csv": Lists(),
    "GET /log/{id}": Guards(404, lambda it: {"id": it.decision}),
    "GET /acts": Lists(),
    "GET /integrity": LOG_PROOF,
    "POST /integrity": LOG_PROOF,
    # Lasting sandboxes, which need a manager.
    "GET /sandboxes": SANDBOX_PAGE,
    "POST /sandboxes/create": SANDBOX_PAGE,
    "POST /sandboxes/attach": SANDBOX_PAGE,
    "POST /sandboxes/detach": SANDBOX_PAGE,
    "POST /sandboxes/hibernate": SANDBOX_PAGE,
    "POST /sandboxes/resume": SANDBOX_PAGE,
    "GET /v1/hosts": AT_A_HOST,
    f"POST {SANDBOX}": AT_A_HOST,
    f"POST {SANDBOX}/{{name}}/agents": AT_A_HOST,
    f"DELETE {SANDBOX}/{{name}}/agents/{{agent}}": AT_A_HOST,
    f"POST {SANDBOX}/{{name}}/hibernate": AT_A_HOST,
    f"POST {SANDBOX}/{{name}}/resume": AT_A_HOST,
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with two_tenants(tmp_path_factory.mktemp("teams")) as fleet:
        yield fleet


@pytest.fixture
def teams(fleet):
    return [Tenant(fleet, team) for team in TEAMS]


def of_kind(kind):
    return pytest.mark.parametrize("name", [name for name in TABLE if type(TABLE[name]) is kind])


def tokens_of(tenant, name):
    """Each that the route lets in, the usual one first."""
    to = ROUTES[name].to
    if by := getattr(TABLE[name], "by", ""):
        return [getattr(tenant, by)]
    sidecars = [tenant.host, tenant.pod] if Audience.SIDECAR in to else []
    return sidecars + ([] if to == (Audience.SIDECAR,) else [tenant.admin])


def call(fleet, name, token, /, query="", body=None, **parts):
    """The status and the text, of a stream that has no end only its first line."""
    route, url = ROUTES[name], urlsplit(fleet.url)
    path = re.sub(r"\{(\w+)\}", lambda part: str(parts.get(part[1], 1)), route.path)
    query = query if isinstance(query, str) else urlencode(query)
    body = body(token) if callable(body) else body
    if body is not None and not isinstance(body, bytes):
        body = urlencode(body) if route.page else json.dumps(body)
    with closing(http.client.HTTPConnection(url.hostname, url.port, timeout=60)) as line:
        line.request(route.method, f"{path}?{query}", body, {"Authorization": f"Bearer {token}"})
        reply = line.getresponse()
        data = reply.readline() if route.path.endswith("/news") else reply.read()
    return reply.status, (gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data).decode()


def words_of(team, text):
    return set(re.findall(rf"\b(?:{team}|{team.upper()})\b[\w-]*(?:\.test)?", text))


def test_every_route_has_an_entry():
    assert sorted(ROUTES.keys() ^ TABLE.keys()) == []


@of_kind(Lists)
def test_a_team_is_shown_its_own_and_no_other(fleet, teams, name):
    for own, other in (teams, teams[::-1]):
        for token in tokens_of(own, name):
            status, text = call(fleet, name, token, **vars(TABLE[name]))
            assert status == 200, text[-900:]
            assert words_of(own.team, text) - (
                {f"{own.team}-admin"} if ROUTES[name].page else set()
            )
            assert not words_of(other.team, text)


@of_kind(Guards)
def test_what_works_for_a_team_does_nothing_for_another(fleet, teams, name):
    (stranger, owner), entry = teams, TABLE[name]
    request = entry.ask(owner)
    for token in tokens_of(stranger, name):
        before = holdings(fleet, owner.team)
        refused = status, text = call(fleet, name, token, **request)
        assert status == entry.status, text[-900:]
        assert holdings(fleet, owner.team) == before
        known = f"{request} {owner.agent} {owner.name}"  # a refusal may repeat what it was asked
        assert words_of(owner.team, text) <= words_of(owner.team, known)

    served = status, text = call(fleet, name, tokens_of(owner, name)[0], **request)
    # An order gets as far as the sidecar, which here has one already.
    assert status == 409 if name == "POST /v1/bindings" else status < 400, text
    assert served != refused or holdings(fleet, owner.team) != before


@of_kind(WholeFleet)
def test_what_spans_teams_is_for_no_one_team(fleet, teams, name):
    assert call(fleet, name, teams[0].admin, body=TABLE[name].body)[0] == 403
    assert call(fleet, name, fleet.admin, body=TABLE[name].body)[0] < 300


@of_kind(NoTeams)
def test_what_has_no_team_names_none(fleet, teams, name):
    stranger, other = teams
    status, text = call(fleet, name, tokens_of(stranger, name)[0], body=TABLE[name].body)
    assert status < 400 or Audience.ANYONE in ROUTES[name].to, text
    assert not words_of(other.team, text)


@of_kind(Elsewhere)
def test_the_rest_have_tests_of_their_own(name):
    assert f"def {TABLE[name].test}(" in (ROOT / TABLE[name].file).read_text()


def test_its_own_writer_gives_a_sidecar_no_hold_on_anothers_chain_or_request(fleet, teams):
    stranger, owner = teams
    theirs = {"writer": stranger.writer, "case": owner.case}
    before = holdings(fleet, owner.team)
    for name, body in (
        (f"POST {WRITER}/leases", owner.leases),
        (f"POST {WRITER}/cases", owner.filing | {"id": KEY}),
        (f"POST {WRITER}/cases", stranger.filing | {"id": owner.case}),
        (f"DELETE {WRITER}/cases/{{case}}", None),
    ):
        call(fleet, name, stranger.host, body=body, **theirs)
        assert holdings(fleet, owner.team) == before, name


def test_a_pod_that_no_rule_names_is_told_nothing(fleet):
    pod = pod_token("elsewhere")
    assert call(fleet, "GET /v1/sidecar/charter", pod)[0] == 403
    assert call(fleet, "POST /v1/sidecar/writers", pod)[0] == 403
