"""No change to a chain passes, and whatever a link's holder signs can only narrow it."""

import jwt
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from broker.chains import LINK_TYPE, sign_link, verify_chain
from policies.errors import Code, Refusal
from policies.grants import Grant
from policies.layout import rego_data

ISSUER, LEAD, CHILD = (Ed25519PrivateKey.from_private_bytes(bytes([n]) * 32) for n in range(3))
NOW, END = 1000, 2000
RULES = [
    {"host": "*.a.test:8443", "methods": "GET", "paths": "/a/*/**", "addresses": "10.0.0.0/8"},
    {"host": "b.test", "git": {"repos": "acme/app", "push": "refs/heads/*"}},
]
GRANT = Grant(allow=RULES, deny="c.test", secrets="github", budget={"bytes": "1MB"})
_common = {"grant": GRANT, "issued_at": 0, "expires_at": END}
FIRST = sign_link(
    ISSUER, name="lead", holder=LEAD.public_key(), issuer="corp", project="acme", **_common
)
SECOND = sign_link(LEAD, name="child", holder=CHILD.public_key(), previous=FIRST, **_common)

SEEDS = [
    f"{FIRST} {SECOND}".encode(),
    f"{SECOND} {FIRST}".encode(),
    jwt.PyJWS().decode(SECOND, LEAD.public_key(), ["EdDSA"]),
]


def check(data):
    """`data` is tried as a chain, and as claims: no fuzzer would get past the signature alone."""
    if chain := _verified(data.decode(errors="surrogateescape").split(" ")):
        assert chain.tokens in ([FIRST], [FIRST, SECOND])

    signed = jwt.PyJWS().encode(data, LEAD, "EdDSA", {"typ": LINK_TYPE})
    if chain := _verified([FIRST, signed]):
        assert (chain.issuer, chain.project) == ("corp", "acme")
        assert chain.paths == ["lead", f"lead/{chain.name}"]
        assert NOW < chain.expires_at <= END
        assert chain.secrets <= {"github"}
        grant = chain.links[1].grant
        assert Grant.model_validate(grant.to_claims()) == grant
        assert len(rego_data([grant])["links"]) == 1
    assert not _verified([signed])


def _verified(tokens):
    try:
        return verify_chain(tokens, {"corp": [ISSUER.public_key()]}, NOW)
    except Refusal as refusal:
        assert refusal.code in (Code.CHAIN_INVALID, Code.CHAIN_EXPIRED)
        return None
