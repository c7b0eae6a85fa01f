"""Signed bundles, from a file and from a URL."""

import gzip
import io
import subprocess
import tarfile

import jwt
import orjson
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)
from pydantic import ValidationError

from policies import bundles, download
from policies.bundles import DATA, MANIFEST, SIGNATURES, WASM, Bundle
from policies.config import PolicyConfig
from policies.errors import ExeatError
from policies.policy import Policy
from policies.signing import public_key, signatures, verify
from tests.policies.asking import ask, subject_of
from tests.policies.opa import compiled
from tests.support.ca import Ca
from tests.support.programs import program
from tests.support.upstream import Upstream, reply

pytestmark = pytest.mark.slow

RULES = 'deny contains "blocked" if input.request.host == data.blocked'
AWKWARD = '{"z": [1.0, 1e3, -0, 12345678901234567890123], "é": "<&>\\u2028\\b\\u001f\\u007f😀"}'


class Key:
    def __init__(self, folder, key=None):
        key = key or ed25519.Ed25519PrivateKey.generate()
        self.private, self.public = folder / f"{id(self)}.key", folder / f"{id(self)}.pub"
        self.private.write_bytes(
            key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        )
        form = PublicFormat.SubjectPublicKeyInfo
        self.public.write_bytes(key.public_key().public_bytes(Encoding.PEM, form))

    def sign(self, bundle):
        return bundle.adding(
            SIGNATURES, signatures(bundle, self.private.read_bytes(), self.private)
        )


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("org"), RULES)


@pytest.fixture
def key(tmp_path):
    return Key(tmp_path)


@pytest.fixture
def release(base, key):
    def release(serial, host, key=key):
        data = orjson.dumps({"blocked": host})
        return key.sign(base.adding(DATA, data).released(f"v{serial}", serial))

    return release


@pytest.fixture
def site(tmp_path, key, monkeypatch):
    """A bundle server, with the configuration that follows it."""
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("BUNDLE_TOKEN", "t0ken\n")
    ca = Ca(tmp_path)
    with Upstream(ca.server_context("127.0.0.1")) as site:

        def publish(bundle):
            archive = bundle.pack()
            tag = f'"{hash(archive)}"'
            fresh, same = reply(archive, headers={"ETag": tag}), reply(status=304)
            site.answer = lambda request, _: same if request["If-None-Match"] == tag else fresh

        site.publish = publish
        site.config = PolicyConfig(
            bundle_url=f"https://127.0.0.1:{site.port}/{tmp_path.name}.tar.gz?signature=hidden",
            bundle_keys=[key.public],
            bundle_token="env:BUNDLE_TOKEN",
            bundle_ca_file=ca.file,
        )
        yield site


def blocked(policy):
    judge = policy.judge(subject_of({"allow": ["a.test", "b.test"]}))
    return [
        host for host in ("a.test", "b.test") if not ask(judge, "GET", f"https://{host}/").allow
    ]


def test_a_url_is_polled_by_etag_and_a_new_bundle_is_a_new_policy(site, release, cache):
    site.publish(release(1, "a.test"))
    first = Policy.load(site.config, cache)
    assert first.refreshed() == (first, [])
    assert [bool(request["If-None-Match"]) for request in site.requests] == [False, True]
    assert site.requests[1]["Authorization"] == "Bearer t0ken"

    site.publish(release(2, "b.test"))
    second, warnings = first.refreshed()
    assert (blocked(first), blocked(second), warnings) == (["a.test"], ["b.test"], [])
    assert (first.revision[:3], second.revision[:3]) == ("v1@", "v2@")
    assert first.refreshed()[0].revision == second.revision  # if the switch failed, it is retried


def test_each_bad_bundle_leaves_the_last_good_one(site, release, base, key, cache, tmp_path):
    site.publish(release(5, "a.test"))
    policy, newer = Policy.load(site.config, cache), release(6, "b.test")

    def without(name):
        return Bundle({each: text for each, text in newer.files.items() if each != name}, "")

    def with_token(secret, algorithm):
        (token,) = orjson.loads(newer.files[SIGNATURES])["signatures"]
        claims = jwt.decode(token, options={"verify_signature": False})
        token = jwt.encode(claims, secret, algorithm)
        return newer.adding(SIGNATURES, orjson.dumps({"signatures": [token]}))

    for bundle, why in [
        (without(SIGNATURES), "is not signed"),
        (release(6, "b.test", Key(tmp_path)), "not signed by any key"),
        (with_token(None, "none"), "not signed by any key"),
        (with_token("s" * 32, "HS256"), "not signed by any key"),
        (newer.adding(SIGNATURES, b"[]"), "malformed"),
        (newer.adding(DATA, b"{}"), "'data.json' was changed"),
        (newer.adding(WASM, base.wasm + b"\0"), "'policy.wasm' was changed"),
        (release(4, "b.test").released("v7", 7), "'.manifest' was changed"),
        (newer.adding("extra.rego", b""), "'extra.rego' was added"),
        (without(DATA), "'data.json' was changed or removed"),
        (release(4, "b.test"), "has serial 4, and 5 was already in use"),
        (release(5, "b.test"), "has serial 5, and 5 was already in use"),
        (key.sign(base), "has no serial"),
        (key.sign(release(99, "b.test").adding(WASM, b"\0asm junk")), "not valid Wasm"),
    ]:
        site.publish(bundle)
        kept, (warning,) = policy.refreshed()
        assert kept is policy, why
        assert why in warning
    site.publish(newer)  # and none of them raised the mark
    assert blocked(policy.refreshed()[0]) == ["b.test"]


def test_a_restart_keeps_the_last_good_bundle_and_its_serial(site, release, cache, tmp_path):
    site.answer = reply(status=503)
    with pytest.raises(ExeatError, match="answered 503"):
        Policy.load(site.config, cache)
    site.publish(release(2, "a.test"))
    Policy.load(site.config, cache)

    site.publish(release(1, "b.test"))
    assert blocked(Policy.load(site.config, cache)) == ["a.test"]
    site.close()
    policy = Policy.load(site.config, cache)
    assert blocked(policy) == ["a.test"]
    assert "can't fetch" in policy.warnings[0]
    assert "hidden" not in policy.warnings[0]
    with pytest.raises(ExeatError, match="can't fetch"):  # what a retired key signed is no fallback
        Policy.load(site.config.model_copy(update={"bundle_keys": (Key(tmp_path).public,)}), cache)


def test_a_download_is_bounded_verified_and_never_redirected(site, release, monkeypatch, tmp_path):
    def error(config=site.config):
        with pytest.raises(ExeatError) as caught:
            Policy.load(config)
        return str(caught.value)

    site.answer = reply(status=302, headers={"Location": "/elsewhere"})
    assert "redirects are not followed" in error()
    site.publish(release(1, "a.test"))
    assert "CERTIFICATE_VERIFY" in error(
        site.config.model_copy(update={"bundle_ca_file": Ca(tmp_path).file})
    )
    monkeypatch.setattr(download, "MAX_BUNDLE", 1000)
    assert "larger than 1000 bytes" in error()


def test_a_file_is_verified_and_never_goes_back(release, base, key, cache, tmp_path):
    file = tmp_path / "bundle.tar.gz"

    def load(bundle):
        file.write_bytes(bundle.pack())
        return Policy.load(PolicyConfig(rego=[file], bundle_keys=[key.public]), cache)

    assert blocked(load(release(2, "a.test"))) == ["a.test"]
    with pytest.raises(ExeatError, match="is not signed"):
        load(base)
    with pytest.raises(ExeatError, match="already in use"):
        load(release(1, "b.test"))


def test_an_archive_that_could_be_read_two_ways_or_is_too_large_is_refused(base, monkeypatch):
    plain = io.BytesIO()
    with tarfile.open(fileobj=plain, mode="w") as archive:
        for name in ("/data.json", "./data.json"):
            archive.addfile(tarfile.TarInfo(name))
    with pytest.raises(ExeatError, match="there twice"):
        Bundle.unpack(gzip.compress(plain.getvalue()), "it")
    with pytest.raises(ExeatError, match="would go unread"):
        base.adding("lists/data.json", b"{}")
    with pytest.raises(ExeatError, match="newer exeat"):
        base.adding(MANIFEST, b'{"metadata": {"exeat": {"version": 2}}}')
    monkeypatch.setattr(bundles, "MAX_BUNDLE", 100_000)
    with pytest.raises(ExeatError, match="unpacks to more"):
        Bundle.unpack(base.pack(), "it")


@pytest.mark.parametrize(
    ("algorithm", "generate"),
    [
        ("RS256", lambda: rsa.generate_private_key(65537, 2048)),
        ("ES256", lambda: ec.generate_private_key(ec.SECP256R1())),
        ("EdDSA", ed25519.Ed25519PrivateKey.generate),
    ],
)
def test_opa_and_exeat_accept_each_other_s_signatures(base, tmp_path, algorithm, generate):
    key, opa = Key(tmp_path, generate()), program("opa")

    def opa_accepts(bundle):
        (tmp_path / "ours.tar.gz").write_bytes(bundle.pack())
        options = ["--verification-key", key.public, "--signing-alg", algorithm]
        command = [opa, "run", "--skip-version-check", *options, "--bundle", "ours.tar.gz"]
        done = subprocess.run(command, cwd=tmp_path, input=b"", env={"HOME": tmp_path}, timeout=60)
        return done.returncode == 0

    ours = key.sign(base.adding(DATA, AWKWARD.encode()).released("v1", 1))
    assert opa_accepts(ours)
    assert not opa_accepts(ours.adding(DATA, b"{}"))

    (tmp_path / "org").mkdir()
    (tmp_path / "org/org.rego").write_text(f"package exeat.org\n{RULES}")
    (tmp_path / "org/data.json").write_text(AWKWARD, "utf-8")
    options = ["--signing-key", key.private, "--signing-alg", algorithm]
    command = [opa, "build", "-t", "wasm", "-e", "exeat/org", *options, "-b", "org"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=60)
    theirs = Bundle.unpack((tmp_path / "bundle.tar.gz").read_bytes(), "theirs")
    verify(theirs, [public_key(key.public.read_bytes(), key.public)])


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"bundle_url": "https://a.test/b"}, "needs bundle_keys"),
        ({"shadow": {"bundle_url": "https://a.test/b"}}, "needs bundle_keys"),
        ({"bundle_url": "http://a.test/b", "bundle_keys": "k"}, "use https"),
        ({"bundle_url": "https://me:pw@a.test/b", "bundle_keys": "k"}, "password"),
        ({"bundle_url": "https://a.test/b", "bundle_keys": "k", "rego": "org"}, "not both"),
        ({"bundle_keys": "k", "rego": "org"}, "or a built bundle"),
        ({"opa_url": "http://a.test:8181"}, "use https"),
        ({"opa_url": "https://a.test", "opa_token": "t0ken"}, "env:NAME"),
    ],
)
def test_unsafe_settings_are_refused(settings, why):
    with pytest.raises(ValidationError, match=why):
        PolicyConfig(**settings)


def test_an_archive_of_nothing_but_extended_headers_is_refused():
    header = tarfile.TarInfo("x")
    header.type = tarfile.XHDTYPE
    with pytest.raises(ExeatError, match="not an OPA bundle"):
        Bundle.unpack(gzip.compress(header.tobuf(tarfile.USTAR_FORMAT) * 3000), "it")
