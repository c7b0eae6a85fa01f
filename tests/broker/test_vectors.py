"""The published vectors, under our verifier and under one written from the doc page alone."""

import hashlib
import json
import re

import jwt
import pytest

from broker.chains import sign_link, verify_chain
from policies.errors import Refusal
from policies.grants import Grant
from tests.support.programs import ROOT

VECTORS = json.loads((ROOT / "docs/chain-vectors.json").read_text())
PRIVATE = {name: jwt.PyJWK(jwk).key for name, jwk in VECTORS["keys"].items()}
EVERY_LINK = {"v", "sub", "grant", "iat", "exp", "cnf"}


def ours(tokens, issuers, now):
    try:
        chain = verify_chain(tokens, issuers, now)
    except Refusal as refusal:
        return refusal.code.value, None
    names = ("id", "issuer", "project", "task", "path", "expires_at")
    return "valid", {name: getattr(chain, name) for name in names} | {
        "secrets": sorted(chain.secrets)
    }


def signed_by(token, key):
    try:
        options = {"verify_exp": False, "verify_iat": False}
        signed = jwt.decode_complete(token, key, ["EdDSA"], options=options)
    except jwt.PyJWTError:
        return None
    one_spelling = jwt.utils.base64url_encode(signed["signature"]).decode() == token.split(".")[2]
    return one_spelling and signed["header"]["typ"] == "exeat-link+jwt" and signed["payload"]


def bare_pyjwt(tokens, issuers, now):
    invalid = "chain_invalid", None
    if not 0 < len(tokens) <= 16:
        return invalid
    first = {
        name: claims
        for name, keys in issuers.items()
        for key in keys
        if (claims := signed_by(tokens[0], key))
    }
    links = list(first.values())[:1]
    if not links or links[0].keys() != EVERY_LINK | {"iss", "project"}:
        return invalid
    issuer = links[0]["iss"]
    if issuer not in first:
        if issuer != "local" or len(first) > 1:
            return invalid
        [issuer] = first
    ids = [hashlib.sha256(token.rpartition(".")[0].encode()).hexdigest() for token in tokens]
    for token, previous in zip(tokens[1:], ids, strict=False):
        claims = signed_by(token, jwt.PyJWK(links[-1]["cnf"]["jwk"]).key)
        if not claims or claims.keys() - {"task"} != EVERY_LINK | {"prev"}:
            return invalid
        if claims["prev"] != previous:
            return invalid
        links.append(claims)
    for link in links:
        if link["v"] != 1 or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", link["sub"]):
            return invalid
    if now >= (expires_at := min(link["exp"] for link in links)):
        return "chain_expired", None
    return "valid", {
        "id": ids[-1],
        "issuer": issuer,
        "project": links[0]["project"],
        "task": next((link["sub"] for link in links if link.get("task")), None),
        "path": "/".join(link["sub"] for link in links),
        "expires_at": expires_at,
        "secrets": sorted(set.intersection(*(set(link["grant"]["secrets"]) for link in links))),
    }


@pytest.mark.parametrize("verify", [ours, bare_pyjwt])
@pytest.mark.parametrize("case", VECTORS["cases"], ids=lambda case: case["name"])
def test_each_case_has_its_published_outcome(case, verify):
    tokens = [VECTORS["links"][name] for name in case["links"]]
    issuers = {
        issuer: [PRIVATE[name].public_key() for name in names]
        for issuer, names in case["issuers"].items()
    }
    assert verify(tokens, issuers, case["now"]) == (case["outcome"], case.get("chain"))


def test_signing_the_same_claims_gives_the_published_tokens():
    previous, signer = None, "corp-old"
    for name in ("lead", "reviewer", "task"):
        claims = jwt.decode(VECTORS["links"][name], options={"verify_signature": False})
        token = sign_link(
            PRIVATE[signer],
            name=claims["sub"],
            grant=Grant(**claims["grant"]),
            holder=PRIVATE[name].public_key(),
            issued_at=claims["iat"],
            expires_at=claims["exp"],
            issuer=claims.get("iss"),
            project=claims.get("project"),
            previous=previous,
            task="task" in claims,
        )
        assert token == VECTORS["links"][name]
        previous, signer = token, name
