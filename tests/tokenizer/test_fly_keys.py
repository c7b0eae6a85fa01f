"""Anyone can seal a key, and checking its primes would stop the whole sidecar for seconds."""

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import dsa, ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from policies.errors import Refusal
from tokenizer.fly import keys

PKCS8, TRADITIONAL = PrivateFormat.PKCS8, PrivateFormat.TraditionalOpenSSL
RSA, P256 = rsa.generate_private_key(65537, 2048), ec.generate_private_key(ec.SECP256R1())


def pem(key, form=PKCS8):
    return key.private_bytes(Encoding.PEM, form, NoEncryption())


@pytest.fixture
def loads(monkeypatch):
    """For each key that reaches OpenSSL, whether its primes were checked."""
    checked, load = [], keys.load_pem_private_key

    def watched(text, password, *, unsafe_skip_rsa_key_validation=False):
        checked.append(not unsafe_skip_rsa_key_validation)
        return load(text, password, unsafe_skip_rsa_key_validation=True)

    monkeypatch.setattr(keys, "load_pem_private_key", watched)
    return checked


@pytest.mark.parametrize(
    ("key", "form", "algorithm"),
    [
        (RSA, PKCS8, "RS256"),
        (RSA, TRADITIONAL, "RS256"),
        (P256, PKCS8, "ES256"),
        (P256, TRADITIONAL, "ES256"),
        (ed25519.Ed25519PrivateKey.generate(), PKCS8, "EdDSA"),
    ],
)
def test_a_key_signs_with_no_search_for_primes(loads, key, form, algorithm):
    signed = keys.signed({"iss": "a"}, pem(key, form))
    assert jwt.decode(signed, key.public_key(), [algorithm]) == {"iss": "a"}
    assert loads == [False]


@pytest.mark.parametrize(("p", "q"), [(2**4423 - 1, 2**61 - 1), (2**1279 - 1, 2**607 - 1)])
def test_a_key_that_is_too_large_or_does_not_add_up_is_refused(p, q):
    numbers = rsa.RSAPrivateNumbers(p, q, 3, 3, 3, 3, rsa.RSAPublicNumbers(65537, p * q))
    with pytest.raises(Refusal, match="up to 4096 bits"):
        keys.signed({}, pem(numbers.private_key(unsafe_skip_rsa_key_validation=True)))


@pytest.mark.parametrize("form", [PKCS8, TRADITIONAL])
def test_another_type_of_key_is_never_loaded(loads, form):
    with pytest.raises(Refusal, match="is not PEM for"):
        keys.signed({}, pem(dsa.generate_private_key(1024), form))
    assert loads == []
