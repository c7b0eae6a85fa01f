"""Who is verified, and that no way of starting an agent gets under its floor."""

import time
from dataclasses import replace

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from broker.config import AgentConfig
from broker.issuers import IssuerConfig
from broker.keys import local_key
from broker.minting import Held, extend, mint_held
from exeat.config import Config
from exeat.identity import admit
from policies.grants import Grant

CONFIG = Config("p", agents={"lead": AgentConfig(), "reviewer": AgentConfig(parent="lead")})


def written(key):
    return key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def passed_on(held, name, **marks):
    key = Ed25519PrivateKey.generate()
    return Held(extend(held, name, Grant(), None, time.time(), key.public_key(), **marks), key)


def trust(held, home, **changes):
    return admit(held.chain.tokens, replace(CONFIG, **changes), home, time.time()).trust


@pytest.mark.parametrize("task", [None, "T-1"])
def test_the_operator_confirms_a_key_and_its_holder_cannot(tmp_path, task):
    ci = passed_on(mint_held(tmp_path, "p", CONFIG.agents, "reviewer", task), "ci")
    lint = passed_on(ci, "lint")
    below = passed_on(lint, "below")
    assert trust(ci, tmp_path) == "verified"
    assert trust(lint, tmp_path) == "unverified"
    assert trust(lint, tmp_path, confirmed_keys=(written(lint.key),)) == "verified"
    assert trust(below, tmp_path, confirmed_keys=(written(below.key),)) == "unverified"


def test_a_mark_cannot_be_signed_or_listed_away(tmp_path):
    guest = passed_on(mint_held(tmp_path, "p", CONFIG.agents, "lead"), "guest", unverified=True)
    child = passed_on(guest, "child")
    keys = (written(guest.key), written(child.key))
    assert trust(guest, tmp_path) == trust(child, tmp_path, confirmed_keys=keys) == "unverified"


def test_marking_an_agent_reaches_chains_that_were_signed_before(tmp_path):
    ci = passed_on(mint_held(tmp_path, "p", CONFIG.agents, "reviewer"), "ci")
    marked = CONFIG.agents | {"lead": AgentConfig(trust="unverified")}
    assert trust(ci, tmp_path, agents=marked) == "unverified"


def test_so_does_moving_an_agent_below_an_unverified_one(tmp_path):
    ci = passed_on(mint_held(tmp_path, "p", CONFIG.agents, "reviewer"), "ci")
    above = {"guest": AgentConfig(trust="unverified"), "lead": AgentConfig(parent="guest")}
    assert trust(ci, tmp_path, agents=CONFIG.agents | above) == "unverified"


def test_another_issuer_confirms_nobody_until_the_configuration_says_so(tmp_path):
    there, here = tmp_path / "there", tmp_path / "here"
    ci = passed_on(mint_held(there, "p", CONFIG.agents, "lead"), "ci")
    key = written(local_key(there, "issuer"))
    assert trust(ci, here, issuers={"hq": IssuerConfig(keys=key)}) == "unverified"
    assert trust(ci, here, issuers={"hq": IssuerConfig(keys=key, trust="verified")}) == "verified"


@pytest.mark.slow
def test_neither_serve_nor_a_sibling_gets_under_the_floor(desk):
    desk.edit("parent: lead", "parent: lead\n    trust: unverified")
    serving = desk.exeat("serve", "--agent", "reviewer", "--env-file", "a.env", exits=2)
    assert "lead/reviewer is unverified, so it needs the isolation level vm" in serving.stderr

    child = ("exeat", "run", "--agent", "reviewer", "--", "echo", "started")
    refused = desk.exeat("run", "--agent", "lead", "--", *child, exits=2)
    assert "needs the isolation level vm, and this sandbox has process" in refused.stderr
    assert not refused.stdout

    desk.edit("upstream:", "isolation: {unverified: process}\nupstream:")
    assert desk.exeat("run", "--agent", "lead", "--", *child).stdout == "started\n"


@pytest.mark.slow
def test_a_served_agent_that_becomes_unverified_is_cut_off_until_it_is_confirmed(desk):
    served = desk.serve()
    assert served.client.get("/").status_code == 200

    desk.edit("parent: lead", "parent: lead\n    trust: unverified")
    served.wait_for("reloaded")
    assert "every request is refused: lead/reviewer is unverified" in served.log
    assert served.client.get("/").headers["Exeat-Denied"] == "chain_expired"

    desk.edit("trust: unverified", "trust: verified")
    served.wait_for("reloaded", times=2)
    assert served.client.get("/").status_code == 200
