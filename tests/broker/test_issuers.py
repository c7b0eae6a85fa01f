import json

import pytest
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import ValidationError

from broker.chains import sign_link
from broker.issuers import IssuerConfig, verify_presented
from broker.jwks import GRACE, RETRY
from broker.keyfiles import MAX_KEY_BYTES, parse_public_keys, public_pem, public_text, to_jwks
from broker.keys import private_pem, to_jwk
from broker.leases import Payer
from broker.minting import Held, extend, mint
from broker.revocations import read_revocations, revoke
from policies.errors import ExeatError, Refusal
from policies.grants import Grant
from tests.support.brokers import agents
from tests.support.ca import Ca
from tests.support.upstream import Upstream, reply

OLD, NEW, HOLDER = (Ed25519PrivateKey.generate() for _ in range(3))
NOW = 1_800_000_000


def issued(key, ttl=86400, issuer="corp", **grant):
    times = {"issued_at": NOW, "expires_at": NOW + ttl}
    link = {"name": "ci", "grant": Grant(**grant), "holder": HOLDER.public_key()}
    return [sign_link(key, issuer=issuer, project="acme", **link, **times)]


def corp(*keys, **more):
    return {"corp": IssuerConfig(keys=[public_text(key.public_key()) for key in keys], **more)}


def jwks(*keys):
    return json.dumps(to_jwks(key.public_key() for key in keys))


def refused(*args):
    with pytest.raises(Refusal) as caught:
        verify_presented(*args)
    return str(caught.value)


@pytest.fixture
def published(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    ca = Ca(tmp_path / "ca")
    with Upstream(ca.server_context("127.0.0.1")) as server:
        server.answer = reply(jwks(OLD))
        server.url = f"https://127.0.0.1:{server.port}/jwks.json"
        server.issuers = {"corp": IssuerConfig(jwks=server.url, ca_file=ca.file, refresh="5m")}
        yield server


def test_a_rotation_keeps_the_accounts_and_the_revocations(home):
    before, after = (verify_presented(issued(key), corp(OLD, NEW), home, NOW) for key in (OLD, NEW))
    assert Payer.of(before).caps == Payer.of(after).caps
    revoke(home, "acme", "ci", by="admin", issuer="corp")
    assert read_revocations(home).covers(after)
    assert not read_revocations(home).covers(mint(home, "acme", agents(ci={}), "ci"))
    assert "not signed by a trusted issuer" in refused(issued(OLD), corp(NEW), home, NOW)


def test_an_outside_issuer_cannot_pass_for_this_machine(home):
    assert verify_presented(issued(OLD, issuer="local"), corp(OLD), home, NOW).issuer == "corp"
    assert "trusted issuer" in refused(
        issued(OLD, issuer="local"), {"local": corp(OLD)["corp"]}, home, NOW
    )


PRIVATE_HOST = {"host": "wiki.test", "addresses": "10.2.0.0/16"}


@pytest.mark.parametrize(
    ("grant", "too_narrow", "enough", "named"),
    [
        ({"secrets": "github"}, {}, {"secrets": "github"}, "the secret github"),
        ({"allow": PRIVATE_HOST}, {}, {"addresses": "10.0.0.0/8"}, "addresses 10.2.0.0/16"),
        (
            {"allow": PRIVATE_HOST},
            {"addresses": "10.2.0.0/24"},
            {"addresses": "10.2.0.0/16"},
            "10.2",
        ),
        ({"allow": "*"}, {"hosts": "*.a.test"}, {"hosts": "*"}, "the host *"),
        ({"allow": "x.a.test:22"}, {"hosts": "*.a.test"}, {"hosts": "*.a.test:22"}, "a.test:22"),
        ({"allow": "a.test"}, {"hosts": []}, {}, "the host a.test"),
        ({"ttl": 7200}, {"max_ttl": "1h"}, {"max_ttl": "2h"}, "a ttl of more than 1h"),
    ],
)
def test_an_issuer_is_held_to_its_bounds(home, grant, too_narrow, enough, named):
    assert named in refused(issued(OLD, **grant), corp(OLD, **too_narrow), home, NOW)
    assert verify_presented(issued(OLD, **grant), corp(OLD, **enough), home, NOW).path == "ci"


def test_a_chain_narrowed_to_within_the_bounds_is_accepted(home):
    wide = issued(OLD, allow="*", secrets="github")
    held = Held(verify_presented(wide, corp(OLD, secrets="github"), home, NOW), HOLDER)
    child = extend(held, "lint", Grant(allow="a.test"), None, NOW).chain
    assert verify_presented(child.tokens, corp(OLD, hosts="a.test"), home, NOW) == child


def test_a_jwks_is_cached_and_follows_a_rotation(home, published):
    trusted = published.issuers
    for second in (0, 299):
        assert verify_presented(issued(OLD), trusted, home, NOW + second).issuer == "corp"
    assert len(published.requests) == 1

    published.answer = reply(jwks(OLD, NEW))  # a key not seen before is fetched at once
    assert verify_presented(issued(NEW), trusted, home, NOW + 200).issuer == "corp"
    assert verify_presented(issued(OLD), trusted, home, NOW + 200).issuer == "corp"

    published.answer = reply(jwks())
    assert "trusted issuer" in refused(issued(OLD), trusted, home, NOW + 500)
    assert "trusted issuer" in refused(issued(NEW), trusted, home, NOW + 500 + RETRY - 1)
    assert len(published.requests) == 3


def test_cached_keys_outlast_an_outage_but_not_for_ever(home, published):
    verify_presented(issued(OLD), published.issuers, home, NOW)
    published.answer = reply("down", 503)
    assert verify_presented(issued(OLD), published.issuers, home, NOW + 299 + GRACE).path == "ci"
    assert "it answered 503" in refused(issued(OLD), published.issuers, home, NOW + 300 + GRACE)


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        (reply("", 302, {"Location": "/elsewhere"}), "it answered 302"),
        (reply("<html>"), "not an Ed25519 public key"),
        (reply('{"error": 1}'), "neither a JWK nor a JWKS"),
        (reply(" " * MAX_KEY_BYTES + jwks(OLD)), "is over"),
    ],
    ids=["redirect", "html", "other json", "too large"],
)
def test_a_bad_answer_gives_no_keys(home, published, answer, why):
    published.answer = answer
    assert why in refused(issued(OLD), published.issuers, home, NOW)
    assert len(published.requests) == 1


def test_a_jwks_needs_a_trusted_certificate(home, published):
    trusted = {"corp": IssuerConfig(jwks=published.url)}
    assert "CERTIFICATE_VERIFY_FAILED" in refused(issued(OLD), trusted, home, NOW)


def test_this_machines_chains_fetch_nothing(home, published):
    tokens = mint(home, "acme", agents(a={}), "a", now=NOW).tokens
    assert verify_presented(tokens, published.issuers, home, NOW).issuer == "local"
    assert published.connections == []


def test_a_missing_key_file_is_named_and_spoils_no_other(home, tmp_path):
    (tmp_path / "jwks.json").write_text(jwks(NEW))
    trusted = {"corp": IssuerConfig(keys=[tmp_path / "gone.pub"], jwks=tmp_path / "jwks.json")}
    assert verify_presented(issued(NEW), trusted, home, NOW).issuer == "corp"
    assert "gone.pub" in refused(issued(OLD), trusted, home, NOW)


@pytest.mark.parametrize(
    ("written", "why"),
    [
        ({}, "needs keys or jwks"),
        ({"jwks": "http://id.test/keys"}, "https://"),
        ({"keys": "ed25519:short"}, "not an Ed25519 public key"),
        ({"keys": "a.pub", "hosts": None}, "hosts is empty"),
    ],
)
def test_a_mistaken_issuer_does_not_load(written, why):
    with pytest.raises(ValidationError, match=why):
        IssuerConfig(**written)


def test_a_public_key_is_read_in_each_of_its_forms():
    key = OLD.public_key()
    ssh = key.public_bytes(forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH).decode()
    mixed = {"keys": [{"kty": "RSA"}, to_jwk(NEW.public_key()) | {"use": "enc"}, to_jwk(key)]}
    for text in (
        public_text(key),
        public_pem(key),
        ssh,
        json.dumps(to_jwk(key)),
        json.dumps(mixed),
    ):
        assert parse_public_keys(f" {text}\r\n".encode(), "it") == [key]


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (private_pem(OLD).decode(), "is a private key"),
        (json.dumps(to_jwk(OLD.public_key()) | {"d": "x"}), "holds a private key"),
        (public_pem(ec.generate_private_key(ec.SECP256R1()).public_key()), "not an Ed25519"),
        (public_pem(OLD.public_key()) * 2, "several keys"),
        ('{"kty": "OKP", "crv": "Ed25519", "x": 7}', "not an Ed25519"),
        ("", "not an Ed25519"),
    ],
    ids=["private", "private jwk", "another curve", "two", "bad jwk", "empty"],
)
def test_what_is_no_public_key_is_refused(data, why):
    with pytest.raises(ExeatError, match=why):
        parse_public_keys(data.encode(), "it")
