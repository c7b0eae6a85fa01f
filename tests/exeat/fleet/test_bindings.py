"""What the broker gives a sidecar that asks it directly, and what it does not."""

import json
import time

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from broker.minting import extend
from policies.grants import Grant
from tests.support.asker import Asker, minted
from tests.support.joined import OTHER, REAL

pytestmark = pytest.mark.slow


@pytest.fixture
def web(site):
    return Asker(site)


def test_a_bound_chain_gets_its_own_secrets_and_no_others(site, web):
    lead = web.bind("lead")
    assert web.secret(lead) == REAL
    assert web.secret(lead, "other") == web.secret(lead, "nothing") == "placeholder_misuse"
    assert web.secret(web.bind("reviewer")) == "placeholder_misuse"


def test_a_link_that_the_sidecar_adds_can_only_narrow(site, web):
    lead, now = web.bind("lead"), time.time()
    greedy = extend(web.held, "greedy", Grant(secrets=("token", "other")), None, now).chain.tokens
    modest = extend(web.held, "modest", Grant(), None, now).chain.tokens
    assert web.secret(lead, "token", greedy[1:]) == REAL
    assert web.secret(lead, "other", greedy[1:]) == "placeholder_misuse"
    assert web.secret(lead, "token", modest[1:]) == "placeholder_misuse"
    assert web.secret(lead, "other", minted(site, "payroll").chain.tokens) == "chain_invalid"


def test_an_identity_runs_only_its_own_agents_and_learns_of_no_others(site, web):
    payroll, missing = web.ask_for("payroll"), web.ask_for("missing")
    assert payroll.status == missing.status == 403
    assert payroll.text.replace("payroll", "missing") == missing.text
    assert Asker(site, "nobody").ask_for("lead").status == 403
    charter = web.post("charter", method="GET").text
    assert [word for word in ("payroll", "other", "file:", REAL) if word in charter] == []


def test_a_binding_is_of_no_use_to_another_identity_or_once_it_has_ended(site, web):
    lead = web.bind("lead")
    assert Asker(site, "web-2").secret(lead) == "not_bound"
    assert web.secret(web.held.chain.id) == "not_bound"
    Asker(site, "web-2").post("unbindings", {"bindings": [lead]})
    assert web.secret(lead) == REAL
    web.post("unbindings", {"bindings": [lead]})
    assert web.secret(lead) == "not_bound"


def test_a_chain_is_no_credential(site, web):
    lead = web.bind("lead")
    for token in (web.held.chain.tokens[0], lead):
        web.token = token
        assert web.post("secrets", {"wants": []}).status == 401


def test_a_chain_file_is_bound_only_with_a_fresh_proof_by_its_key_for_this_identity(site, web):
    held = minted(site, "lead")
    assert web.present(held, key=Ed25519PrivateKey.generate()).status == 403
    assert web.present(held, identity="somebody else").status == 403
    assert web.present(held, age=3600).status == 403
    assert web.present(minted(site, "payroll")).status == 403
    assert web.secret(web.present(held).json["id"]) == REAL


def test_an_expired_or_revoked_chain_gets_no_secret_and_no_budget(site, web):
    writer = web.post("writers").json["writer"]
    revoked = web.bind("lead", task="revoked")
    assert web.lease(writer, revoked, 100).json[0]["granted"]["bytes"][0] == 100
    site.fleet.service.stores.revocations.revoke("test", "lead/revoked", by="ops")
    assert web.secret(revoked) == "chain_revoked"
    assert web.lease(writer, revoked, 100, spent=60).json[0]["fault"]["code"] == "chain_revoked"
    [account] = [
        a for a in site.fleet.service.stores.ledger.accounts() if a.agent == "lead/revoked"
    ]
    assert (account.bytes_used, account.bytes_reserved) == (60, 0)

    brief = web.bind("lead", until=(until := int(time.time()) + 3))
    time.sleep(max(0, until - time.time()))
    assert web.secret(brief) == "chain_expired"


def test_a_chain_from_before_a_change_gains_nothing(site, web):
    lead = web.bind("lead")
    site.change(agents={"lead": {"allow": [site.rule]}})
    assert web.secret(lead) == "placeholder_misuse"
    site.change(identities=[{"tokens": ["web"], "agents": ["payroll"]}])
    assert web.secret(lead) == "chain_revoked"
    assert web.secret(web.bind("payroll"), "other") == OTHER


def test_a_writer_is_its_own_identitys(site, web):
    writer, other = web.post("writers").json["writer"], Asker(site, "web-2")
    assert other.lease(writer, other.bind("lead"), 1).status == 409
    assert other.post(f"writers/{writer}/heartbeat").status == 409
    assert other.post(f"writers/{writer}/cases", method="GET").status == 409
    other.post(f"writers/{writer}", method="DELETE")
    assert web.post(f"writers/{writer}/heartbeat").status == 204


def test_the_broker_says_who_launched_and_records_the_binding(site, web):
    binding = web.bind("reviewer", task="T-1")
    [record] = [each for each in site.records("bind") if each["chain"] == web.held.chain.id]
    assert (record["agent"], record["launched_by"]) == ("lead/reviewer/T-1", "token:web")
    assert binding not in json.dumps(record)
    assert web.ask_for("lead", launched_by="ops").status == 400
    assert web.ask_for("lead", vacancy=["warm", "c" * 32]).status == 403


def test_only_the_proxys_login_goes_to_a_chain_that_lacks_it(site, web):
    site.change(upstream={"proxy": {"url": "http://127.0.0.1:1", "credentials": "other"}})
    assert web.secret(web.bind("reviewer"), "other") == OTHER
    assert web.secret("d" * 32, "other") == "not_bound"
