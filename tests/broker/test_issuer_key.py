import time

import pytest

from broker.chains import append_link, sign_link
from broker.config import AgentConfig
from broker.issuers import verify_presented
from broker.minting import extend, mint, mint_held
from policies.errors import Code, ExeatError, Refusal
from policies.grants import Grant
from tests.support.vault import VaultServer
from tokenizer.vault.client import Vault
from tokenizer.vault.transit import REFRESH, STALE, TransitKey

AGENTS = {"lead": AgentConfig(), "reviewer": AgentConfig(parent="lead")}


@pytest.fixture(scope="module")
def vault(tmp_path_factory):
    with VaultServer(tmp_path_factory.mktemp("vault")) as server:
        server.call("POST", "sys/mounts/transit", {"type": "transit"})
        for name, kind in (("exeat", "ed25519"), ("turning", "ed25519"), ("aes", "aes256-gcm96")):
            server.call("POST", f"transit/keys/{name}", {"type": kind})
        yield server


def test_chains_are_signed_in_transit_and_no_key_is_stored(vault, tmp_path, monkeypatch):
    of_the_file = mint(tmp_path / "old", "test", AGENTS, "lead")
    policy = vault.policy({"transit/keys/exeat": "read", "transit/sign/exeat": "update"})
    for name, value in vault.approle(policy).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("EXEAT_ISSUER_KEY", "vault:transit/exeat")

    chain = mint(tmp_path / "new", "test", AGENTS, "reviewer")

    assert verify_presented(chain.tokens, {}, tmp_path / "new", time.time()) == chain
    assert not list((tmp_path / "new").rglob("*.pem"))
    with pytest.raises(Refusal, match="not signed by a trusted issuer"):
        verify_presented(of_the_file.tokens, {}, tmp_path / "old", time.time())


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("vault:transit/aes", "not a plain Ed25519 key"),
        ("vault:transit/missing", "404 for transit/keys/missing"),
        ("vault:transit/../exeat", "vault:MOUNT/NAME"),
        ("exeat", "vault:MOUNT/NAME"),
    ],
)
def test_a_bad_key_never_falls_back_to_a_file(vault, tmp_path, monkeypatch, setting, message):
    for name, value in (vault.environ | {"EXEAT_ISSUER_KEY": setting}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ExeatError, match=message):
        mint(tmp_path, "test", AGENTS, "lead")


def test_an_old_version_is_trusted_until_it_is_retired_and_an_outage_has_a_limit(vault):
    now = 0
    key = TransitKey(Vault(vault.environ), "transit", "turning", clock=lambda: now)
    [first] = key.public_keys()

    vault.call("POST", "transit/keys/turning/rotate", {})
    now += REFRESH
    second = key.newest().public_key()
    second.verify(key.newest().sign(b"a link"), b"a link")
    assert key.public_keys() == [second, first]

    vault.call("POST", "transit/keys/turning/config", {"min_decryption_version": 2})
    now += REFRESH
    assert key.public_keys() == [second]

    vault.seal()
    try:
        now += STALE - 1
        assert key.public_keys() == [second]
        now += 1
        with pytest.raises(Refusal) as refusal:
            key.public_keys()
        assert refusal.value.code is Code.VAULT_SEALED
    finally:
        vault.unseal()


def test_only_the_names_that_the_issuer_gave_are_assigned(tmp_path):
    lead = mint_held(tmp_path, "test", AGENTS, "lead")
    reviewer = mint_held(tmp_path, "test", AGENTS, "reviewer")
    now = time.time()

    assert reviewer.chain.assigned == "lead/reviewer"
    assert extend(reviewer, "helper", Grant(), None, now).chain.assigned == "lead/reviewer"
    assert mint(tmp_path, "test", AGENTS, "reviewer", "T-1").assigned == "lead/reviewer"
    posing = extend(lead, "reviewer", Grant(), None, now).chain
    assert (posing.path, posing.assigned) == ("lead/reviewer", "lead")


def test_a_holder_cannot_vouch(tmp_path):
    lead = mint_held(tmp_path, "test", AGENTS, "lead")
    link = sign_link(
        lead.key,
        name="a",
        grant=Grant(),
        holder=lead.key.public_key(),
        issued_at=0,
        expires_at=lead.chain.expires_at,
        previous=lead.chain.tokens[-1],
        vouches=["b"],
    )
    with pytest.raises(Refusal, match="does not follow"):
        append_link(lead.chain, link, time.time())
