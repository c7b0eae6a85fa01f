"""A sidecar's host that has a valid token, and keeps, forges or makes up all else."""

import json
import time

import pytest

from broker.leases import hour_of
from broker.minting import extend
from broker.records import Position, seal
from exeat.fleet import bindings, claims, custody
from policies.grants import Grant
from tests.support.archives import context
from tests.support.asker import Asker, minted
from tests.support.joined import REAL
from tests.support.token_endpoints import PEM, GitHubServer

pytestmark = pytest.mark.slow


@pytest.fixture
def web(site):
    return Asker(site)


def test_presenting_a_bound_chain_does_not_keep_a_secret_that_was_taken_away(site, web):
    web.bind("lead")
    presented = web.present(web.held).json["id"]
    assert web.secret(presented) == REAL
    site.change(agents={"lead": {"allow": [site.rule]}})
    assert web.secret(presented) == "placeholder_misuse"
    assert web.secret(web.present(web.held).json["id"]) == "placeholder_misuse"


def test_naming_a_link_after_an_allowed_child_does_not_present_its_parent(site, web):
    web.bind("lead")
    forged = extend(web.held, "reviewer", Grant(secrets=("token",)), None, time.time())
    early = web.present(forged).json["id"]
    site.change(identities=[{"tokens": ["web"], "agents": ["reviewer"]}])
    assert web.present(forged).status == 403
    assert web.secret(early) == "chain_revoked"
    assert web.present(minted(site, "reviewer")).status == 200


@pytest.mark.parametrize("cap", ["budget", "task_budget"])
def test_an_old_chain_is_held_to_the_budget_in_force(site, web, cap):
    writer, lead = web.post("writers").json["writer"], web.bind("lead", task=cap)
    site.change(agents={"lead": {cap: {"bytes": 50}}})
    ceiling, _, _, shortfall = web.lease(writer, lead, 100).json[0]["granted"]["bytes"]
    assert (ceiling, bool(shortfall)) == (0, True)


def test_an_old_chain_gets_a_token_no_wider_than_the_grant_in_force(site, web, tmp_path):
    (tmp_path / "app.pem").write_text(PEM)
    with GitHubServer(site.ca) as github:
        app = {"kind": "github-app", "app_id": "7", "installation_id": 42, "owner": "acme"}
        app |= {"permissions": {"contents": "write"}, "api_url": github.url, "git": False}
        app |= {"source": f"file:{tmp_path / 'app.pem'}", "hosts": [github.host]}

        def allow(**rule):
            lead = {"allow": [{"host": github.host, **rule}], "secrets": ["app"]}
            hosts = {"hosts": {"mint.test": "127.0.0.1"}}
            site.change(secrets={"app": app}, agents={"lead": lead}, upstream=hosts)

        allow()
        lead = web.bind("lead")
        assert github.minted[web.secret(lead, "app")][1]["permissions"]["contents"] == "write"
        allow(methods=["GET"], paths=["/repos/acme/app/**"])
        asked = github.minted[web.secret(lead, "app")][1]
    assert (asked["permissions"]["contents"], asked["repositories"]) == ("read", ["app"])


def test_requests_are_never_taken_on_credit_from_a_parents_rate(site, web):
    rated = {"lead": {"budget": {"rate": "100/s"}}}
    site.change(agents=rated | {"reviewer": {"parent": "lead", "budget": {"rate": "2/min"}}})
    writer, reviewer = web.post("writers").json["writer"], web.bind("reviewer")
    claim = {"requests": [0, 0, 0, 1, 10**9, 0, True]}
    lease = {"chain": {"binding": reviewer}, "id": "c" * 24, "hour": hour_of(time.time())}
    lease |= {"claims": claim, "last": False, "serial": 1}
    [leased] = web.post(f"writers/{writer}/leases", {"leases": [lease]}).json
    assert leased["granted"]["requests"][0] == 0


def ship(asker, **members):
    """The status of a new journal with one context."""
    writer = asker.post("writers").json["writer"]
    header = {"type": "segment", "time": 0, "v": 1, "number": 1, "writer": writer}
    records = [json.dumps(each).encode() for each in (header, context(**members))]
    lines = seal(records, Position())[0].decode()
    return asker.post("journal", {"writer": writer, "part": 1, "offset": 0, "lines": lines}).status


def test_records_name_only_a_launcher_that_the_broker_bound_the_agent_for(site, web):
    web.bind("lead")
    assert ship(web, launched_by="token:web") == 200
    assert ship(web, launched_by="approver@example.com") == 409
    web.bind_at_the_order_of("ops", "lead", "T-9")
    assert ship(web, agent="lead/T-9/helper", launched_by="token:ops") == 200
    assert ship(web, agent="lead", launched_by="token:ops") == 409
    (other := Asker(site, "web-2")).bind("lead")
    assert ship(other, agent="lead/T-9", launched_by="token:ops") == 409


def test_a_former_gateway_does_not_keep_its_say_by_renewing(site, web):
    site.change(identities=[{"tokens": ["web"], "agents": ["lead"], "gateway": True}])
    before = web.bind("lead", task="gated")
    assert ship(web, agent="lead/gated", launched_by="whoever made the credential") == 200
    site.restore()
    assert web.ask_for("lead", task="gated", follows=before).json["launched_by"] == "token:web"


def test_large_chains_fill_neither_a_replicas_memory_nor_its_stores(site, monkeypatch):
    web = Asker(site, "web-large")
    lead, now = web.bind("lead"), time.time()
    rules = [{"host": "a.test", "paths": [f"/{n}/{'x' * 200}"]} for n in range(100)]
    grant = Grant.model_validate({"allow": rules, "secrets": ["token"]})
    large = [extend(web.held, f"n{n}", grant, None, now) for n in range(8)]
    monkeypatch.setattr(claims, "MAX_REMEMBERED", 100_000)
    for held in large:
        assert web.secret(lead, more=held.chain.tokens[1:]) == REAL
    known = site.fleet.service.part(claims.Claims)._known.values()
    assert sum(len(more[-1]) for each in known for more in each.extensions) <= 100_000
    monkeypatch.setattr(bindings, "BURST", 6)
    monkeypatch.setattr(bindings, "A_SECOND", 0.001)
    assert [web.present(held).status for held in large[:2]] == [200, 429]


def test_one_identity_cannot_take_all_places_for_agents_own_secrets(site, monkeypatch, tmp_path):
    (tmp_path / "app.pem").write_text(PEM)
    monkeypatch.setattr(custody, "MAX_EACH", 2)
    with GitHubServer(site.ca) as github:
        app = {"kind": "github-app", "app_id": "7", "installation_id": 42, "owner": "acme"}
        app |= {"permissions": {"contents": "read"}, "api_url": github.url, "git": False}
        site.change(
            secrets={"app": app | {"source": f"file:{tmp_path}/app.pem", "hosts": [github.host]}},
            agents={"lead": {"allow": [{"host": github.host}], "secrets": ["app"]}},
            upstream={"hosts": {"mint.test": "127.0.0.1"}},
        )
        greedy, other = Asker(site, "web-greedy"), Asker(site, "web-2")
        lead = greedy.bind("lead")
        given = [greedy.secret(lead, "app", holder=letter * 32) for letter in "abc"]
        assert given == [*github.minted, *github.minted, "secret_unavailable"]
        assert other.secret(other.bind("lead"), "app") in github.minted
