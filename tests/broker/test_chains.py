import dataclasses
import json
import string

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from broker import keys
from broker.chains import LINK_TYPE, MAX_CHAIN_BYTES, MAX_DEPTH, sign_link, verify_chain
from policies.errors import Code, Refusal
from policies.grants import Grant

ISSUER, LEAD, REVIEWER, STRANGER = (
    Ed25519PrivateKey.from_private_bytes(bytes([n]) * 32) for n in range(4)
)
TRUSTED = {"corp": [ISSUER.public_key()]}


def link(signer, name, holder, previous=None, expires_at=2000, **more):
    start = {} if previous else {"issuer": "corp", "project": "acme"}
    return sign_link(
        signer,
        name=name,
        grant=Grant(allow=["a.test"]),
        holder=holder.public_key(),
        issued_at=0,
        expires_at=expires_at,
        previous=previous,
        **start | more,
    )


FIRST = link(ISSUER, "lead", LEAD)
SECOND = link(LEAD, "reviewer", REVIEWER, FIRST)
THIRD = link(REVIEWER, "42", STRANGER, SECOND, task=True)
CLAIMS = jwt.decode(FIRST, options={"verify_signature": False})


def signed(claims, key=ISSUER, algorithm="EdDSA", typ=LINK_TYPE):
    return jwt.PyJWS().encode(json.dumps(claims).encode(), key, algorithm, {"typ": typ})


def refusal(tokens, issuers=TRUSTED, now=1000):
    with pytest.raises(Refusal) as caught:
        verify_chain(tokens, issuers, now)
    return caught.value


def test_a_sound_chain():
    chain = verify_chain([FIRST, SECOND, THIRD], TRUSTED, 1000)
    assert (chain.issuer, chain.project, chain.task) == ("corp", "acme", "42")
    assert chain.paths == ["lead", "lead/reviewer", "lead/reviewer/42"]
    assert verify_chain([signed(CLAIMS)], TRUSTED, 1000).path == "lead"


BROKEN = {
    "empty": [],
    "forged issuer": [link(STRANGER, "lead", LEAD)],
    "forged child": [FIRST, link(STRANGER, "reviewer", REVIEWER, FIRST)],
    "signed by the issuer, not the holder": [FIRST, link(ISSUER, "reviewer", REVIEWER, FIRST)],
    "reordered": [FIRST, THIRD, SECOND],
    "reversed": [SECOND, FIRST],
    "middle removed": [FIRST, THIRD],
    "front removed": [SECOND, THIRD],
    "front removed, where the issuer was a holder": [link(ISSUER, "reviewer", REVIEWER, FIRST)],
    "spliced onto another link of the same holder": [link(ISSUER, "admin", LEAD), SECOND],
    "child names a project": [FIRST, link(LEAD, "reviewer", REVIEWER, FIRST, project="other")],
    "no algorithm": [signed(CLAIMS, None, "none")],
    "no algorithm, with a signature": [signed(CLAIMS, None, "none") + FIRST.rpartition(".")[2]],
    "public key as an HMAC key": [
        signed(CLAIMS, ISSUER.public_key().public_bytes_raw() * 2, "HS512")
    ],
    "another kind of JWT": [signed(CLAIMS, typ="JWT")],
    "no expiry": [signed({key: CLAIMS[key] for key in CLAIMS if key != "exp"})],
    "endless": [signed(CLAIMS | {"exp": float("inf")})],
    "unknown restriction": [signed(CLAIMS | {"only_on": "mondays"})],
    "slash in a name": [signed(CLAIMS | {"sub": "lead/reviewer"})],
    "too large": [signed(CLAIMS | {"grant": {"secrets": ["x" * 60] * (MAX_CHAIN_BYTES // 60)}})],
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_chain_is_refused(case):
    assert refusal(BROKEN[case]).code is Code.CHAIN_INVALID


def test_one_issuer_cannot_speak_for_another():
    issuers = TRUSTED | {"guest": [STRANGER.public_key()]}
    assert "another signed it" in refusal([link(STRANGER, "lead", LEAD)], issuers).reason


def test_an_issuer_may_have_several_keys():
    rotating = {"corp": [STRANGER.public_key(), ISSUER.public_key()]}
    assert verify_chain([FIRST], rotating, 1000).issuer == "corp"


def test_the_earliest_expiry_ends_the_chain():
    tokens = [FIRST, link(LEAD, "reviewer", REVIEWER, FIRST, expires_at=9000)]
    assert verify_chain(tokens, TRUSTED, 1999).expires_at == 2000
    assert refusal(tokens, now=2000).code is Code.CHAIN_EXPIRED


def test_depth_is_limited():
    tokens = [FIRST]
    while len(tokens) <= MAX_DEPTH:
        tokens.append(link(LEAD, "again", LEAD, tokens[-1]))
    assert len(verify_chain(tokens[:-1], TRUSTED, 1000).links) == MAX_DEPTH
    assert refusal(tokens).code is Code.CHAIN_INVALID


def test_a_newer_version_says_to_upgrade():
    assert refusal([signed(CLAIMS | {"v": 2, "new": 1})]).hint == "upgrade exeat"


def test_only_verification_makes_a_chain():
    with pytest.raises(TypeError, match="verify_chain"):
        dataclasses.replace(verify_chain([FIRST], TRUSTED, 1000), proof=None, path="admin")


def test_a_signature_has_one_spelling():
    for other in set(string.printable) - {FIRST[-1]}:
        assert refusal([FIRST[:-1] + other]).code is Code.CHAIN_INVALID


def test_key_ids_are_rfc_8037_thumbprints():
    key = Ed25519PrivateKey.from_private_bytes(
        keys.decode("nWGxne_9WmC6hEr0kuwsxERJxWl7MmkZcDusAxyuf2A")
    )
    assert keys.key_id(key.public_key()) == "kPrK_qmxVWaYVA9wwBF6Iuo3vVzz7TxHCTwXBygrS4k"


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=12),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["allow", "host", "git", "budget", "alg", "kid"]), inner)
    ),
    max_leaves=6,
)
seeded = settings(max_examples=200, deadline=None, database=None)


@seed(1)
@seeded
@given(st.integers(0, 2), st.integers(0, 600), st.integers(0, 3), st.text(max_size=3))
def test_any_edit_is_refused(which, at, length, text):
    tokens = [FIRST, SECOND, THIRD]
    edited = tokens[which][:at] + text + tokens[which][at + length :]
    if edited != tokens[which]:
        tokens[which] = edited
        assert refusal(tokens).code is Code.CHAIN_INVALID


@seed(2)
@seeded
@given(st.lists(st.sampled_from([FIRST, SECOND, THIRD]), min_size=1, max_size=4))
def test_only_the_order_of_signing_verifies(tokens):
    if tokens == [FIRST, SECOND, THIRD][: len(tokens)]:
        assert verify_chain(tokens, TRUSTED, 1000).tokens == tokens
    else:
        assert refusal(tokens).code is Code.CHAIN_INVALID


@seed(3)
@seeded
@given(JSON)
def test_any_header_is_refused_cleanly(header):
    encoded = keys.encode(json.dumps(header).encode())
    assert refusal([f"{encoded}.{FIRST.partition('.')[2]}"]).code is Code.CHAIN_INVALID


@seed(4)
@seeded
@given(st.sampled_from([*CLAIMS, "prev", "task"]), JSON)
def test_any_signed_claim_gives_a_live_chain_or_a_refusal(name, value):
    try:
        chain = verify_chain([signed(CLAIMS | {name: value})], TRUSTED, 1000)
    except Refusal as refused:
        assert refused.code in (Code.CHAIN_INVALID, Code.CHAIN_EXPIRED)
    else:
        assert chain.expires_at > 1000
        assert "/" not in chain.path
