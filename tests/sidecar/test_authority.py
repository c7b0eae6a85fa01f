import ssl
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Barrier

import pytest
from cryptography import x509

from policies.errors import ExeatError
from sidecar.authority import CA_LIFE, CA_RENEWAL, DAY, LEAF_LIFE, Authority


def handshake(authority, issued_for, expected=None, trusted=None):
    """In memory, as a client that checks X.509 strictly."""
    context = ssl.create_default_context(cadata=(trusted or authority).certificate_pem.decode())
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = context.wrap_bio(down, up, server_hostname=expected or issued_for)
    server = authority.server_context(issued_for).wrap_bio(up, down, server_side=True)
    for side in (client, server) * 2:
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
    return client.getpeercert()


@pytest.mark.parametrize("host", ["api.test", "127.0.0.1", "::1", "a." * 100 + "test"], ids=len)
def test_a_strict_client_accepts_a_leaf_for_its_one_host(tmp_path, host):
    authority = Authority.open(tmp_path)
    assert len(handshake(authority, host)["subjectAltName"]) == 1
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        handshake(authority, host, expected="other.test")


def test_a_leaf_is_dated_by_the_clock_with_a_day_of_slack(tmp_path):
    Authority.open(tmp_path)
    pem = (tmp_path / "ca-v1.pem").read_bytes()
    assert handshake(Authority(pem, lambda: time.time() + DAY - 60), "api.test")
    with pytest.raises(ssl.SSLCertVerificationError, match="expired"):
        handshake(Authority(pem, lambda: time.time() - LEAF_LIFE - 60), "api.test")


def test_the_key_is_private_and_outlasts_the_process(tmp_path):
    first, second = Authority.open(tmp_path / "keys"), Authority.open(tmp_path / "keys")
    assert handshake(second, "api.test", trusted=first)
    assert b"PRIVATE" not in first.certificate_pem
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")] == [0o700, 0o600]


def test_it_is_renewed_only_near_its_end(tmp_path):
    start = 1_772_366_400
    due = start + CA_LIFE - CA_RENEWAL
    first, early, late, later = (
        Authority.open(tmp_path, lambda now=now: now).certificate_pem
        for now in (start, due - 1, due + 1, due + 2)
    )
    assert first == early != late == later


@pytest.mark.parametrize("kept", [slice(0), slice(100), slice(400), slice(250, None)], ids=str)
def test_a_damaged_file_is_named_and_left_alone(tmp_path, kept):
    Authority.open(tmp_path)
    path = tmp_path / "ca-v1.pem"
    path.write_bytes(damaged := path.read_bytes()[kept])
    with pytest.raises(ExeatError, match=r"ca-v1.pem is damaged"):
        Authority.open(tmp_path)
    assert path.read_bytes() == damaged


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ExeatError, match="can't keep the CA in"):
        Authority.open(tmp_path / "file/keys")


def test_first_users_that_race_all_get_the_same_one(tmp_path):
    together = Barrier(6, timeout=30)

    def clock():
        together.wait()  # it is first read after the file is found missing, so all make one
        return time.time()

    def first_use(_):
        return Authority.open(tmp_path, clock).certificate_pem

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(first_use, range(6)))) == 1
    assert len(list(tmp_path.iterdir())) == 1


def test_a_leaf_names_its_issuers_key_as_another_tools_certificate_does(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        other = x509.SubjectKeyIdentifier(b"not the SHA-1 of key")
        patch.setattr(x509.SubjectKeyIdentifier, "from_public_key", lambda _: other)
        authority = Authority.open(tmp_path)
    assert handshake(authority, "api.test")
