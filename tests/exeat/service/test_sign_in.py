"""People, against a stand-in provider."""

import io
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import rsa

from exeat.cli import login
from exeat.config.access import RoleBinding
from exeat.office import signing_in
from exeat.service import oidc, sessions
from exeat.service.credentials import Credentials
from exeat.service.errors import Forbidden, Unauthenticated, Unavailable
from tests.support.fleet import TWO_TEAMS, InProcess
from tests.support.oidc import Provider

ROLES = [
    {"role": "admin", "teams": "*", "users": ["Ops@example.com"]},
    {"role": "approver", "teams": ["web"], "groups": ["web-team"]},
    {"role": "policy author", "teams": ["data"], "users": ["u-7", "oidc:u-8@corp"]},
]


@pytest.fixture(scope="module")
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, provider):
    config = TWO_TEAMS | {
        "roles": ROLES,
        "service": {"oidc": provider.config | {"audiences": "api"}},
    }
    with InProcess(tmp_path_factory.mktemp("fleet"), config) as fleet:
        fleet.place = {"EXEAT_BROKER": fleet.url, "EXEAT_BROKER_CA": fleet.ca.file}
        yield fleet


@pytest.fixture
def browser(monkeypatch):
    """Follows the link that `exeat login` shows."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    with ThreadPoolExecutor(1) as thread:

        def visit(page, code=""):
            thread.submit(lambda: opener.open(page, timeout=30).close())

        monkeypatch.setattr(login, "_show_code", visit)
        monkeypatch.setattr(login, "_open", visit)
        yield


@pytest.mark.parametrize(
    ("claims", "name", "roles"),
    [
        ({}, "ops@example.com", {"admin": ["*"]}),
        ({"email": None, "groups": ["web-team"]}, "oidc:u-1", {"approver": ["web"]}),
        ({"sub": "u-8@corp", "email": None}, "oidc:u-8@corp", {"author": ["data"]}),
        ({"aud": ["exeat", "other"], "azp": "exeat"}, "ops@example.com", {"admin": ["*"]}),
        ({"aud": ["exeat", "api"], "azp": "other"}, "ops@example.com", {"admin": ["*"]}),
        ({"sub": "u-7", "email_verified": False}, "oidc:u-7", {"author": ["data"]}),
        ({"sub": "u-7", "email_verified": "false"}, "oidc:u-7", {"author": ["data"]}),
    ],
)
def test_roles_come_from_subjects_groups_and_verified_addresses(
    fleet, provider, claims, name, roles
):
    me = fleet.ask("GET", "/v1/me", provider.token(**claims)).json
    assert (me["name"], me["kind"], me["roles"]) == (name, "person", roles)


@pytest.mark.parametrize(
    "wrong",
    [
        {"aud": "another-app"},
        {"aud": None},
        {"aud": ["exeat", "another-app"]},
        {"azp": "another-app"},
        {"iss": "https://elsewhere.test"},
        {"exp": 1},
        {"exp": None},
        {"nbf": 2**33},
        {"sub": None},
        {"sub": "system:serviceaccount:agents:default"},
        {"events": {}},
        {"algorithm": "none"},
        {"algorithm": "RS512"},
        {"algorithm": "HS256", "key": "k" * 32},
        {"key": rsa.generate_private_key(65537, 2048)},
    ],
    ids=lambda wrong: "-".join(wrong),
)
def test_a_token_that_is_wrong_in_one_way_is_refused(fleet, provider, wrong):
    assert fleet.ask("GET", "/v1/me", provider.token(**wrong)).status == 401


@pytest.mark.parametrize("subject", ["Ops@example.com", "oidc:u-8@corp"])
def test_a_subject_passes_for_nobody_else(fleet, provider, subject):
    assert fleet.ask("GET", "/v1/me", provider.token(sub=subject, email=None)).status == 403


def test_two_addresses_in_one_text_are_not_taken_for_one_user():
    with pytest.raises(ValueError, match="as a list"):
        RoleBinding(role="admin", teams="*", users="ops@example.com, approver@example.com")


@pytest.mark.parametrize("left", [[], [ROLES[0] | {"teams": "web"}]], ids=["none", "fewer"])
def test_a_persons_api_tokens_end_with_their_role(fleet, provider, left):
    def new(maker, name):
        order = {"name": f"{name}-{len(left)}", "roles": ["admin"]}
        return fleet.ask("POST", "/v1/tokens", maker, order).json["token"]

    made = [first := new(provider.token(), "first"), new(first, "second")]
    config = fleet.project.config
    try:
        fleet.reload(config | {"roles": left})
        assert [fleet.ask("GET", "/v1/me", each).status for each in made] == [401, 401]
    finally:
        fleet.reload(config)
    assert [fleet.ask("GET", "/v1/me", each).status for each in made] == [200, 200]


def test_the_providers_keys_rotate_and_outlive_an_outage_for_a_time(fleet, monkeypatch):
    with Provider() as provider:
        config = fleet.service.config.service.oidc.model_copy(update=provider.config)
        verify, old = oidc.Verifier(config).verify, provider.token()
        verify(old)
        provider.keys.clear()
        provider.rotate()
        monkeypatch.setattr(oidc, "RETRY", 3600)
        with pytest.raises(Unauthenticated):
            verify(provider.token())
        assert provider.asked.count("/jwks") == 1
        monkeypatch.setattr(oidc, "RETRY", -1)
        assert verify(provider.token()).subject == "u-1"
        with pytest.raises(Unauthenticated):
            verify(old)
        provider.down = True
        monkeypatch.setattr(oidc, "REFRESH", -1)
        assert verify(provider.token()).subject == "u-1"
        monkeypatch.setattr(oidc, "GRACE", 0)
        with pytest.raises(Unavailable):
            verify(provider.token())


def _nap(_):
    time.sleep(0.02)


@pytest.mark.parametrize("flow", ["device", "browser"])
def test_a_sign_in_is_kept_renewed_and_forgotten(
    fleet, provider, exeat, browser, flow, tmp_path, monkeypatch
):
    monkeypatch.setattr(signing_in, "time", SimpleNamespace(monotonic=time.monotonic, sleep=_nap))
    monkeypatch.setattr(provider, "life", 20)  # so near its end that each command renews it
    said = exeat("login --flow", flow, env=fleet.place).out
    assert said == f"Signed in to {fleet.url} as ops@example.com: admin of every team.\n"
    [file] = (tmp_path / "own-state/logins").iterdir()
    assert file.stat().st_mode & 0o777 == 0o600
    for _ in range(2):
        before = file.read_text()
        assert exeat("login --status --broker", fleet.url).out == said  # the CA is remembered
        assert file.read_text() != before
    other = fleet.url.replace("127.0.0.1", "localhost")
    assert "no credential came" in exeat("budget --broker", other, env=fleet.place).err
    exeat("login --logout", env=fleet.place)
    assert "exeat login" in exeat("budget", env=fleet.place).err


def test_login_keeps_nothing_that_is_of_no_use(
    fleet, provider, exeat, browser, tmp_path, monkeypatch
):
    monkeypatch.setattr(provider, "user", {"sub": "u-9", "email": "visitor@example.com"})
    refused = exeat("login --flow browser", env=fleet.place)
    assert "visitor@example.com has no role" in refused.err
    monkeypatch.setattr("sys.stdin", io.StringIO(fleet.enrolment("web-1")))
    assert "is a sidecar's" in exeat("login --with-token", env=fleet.place).err
    assert not (tmp_path / "own-state/logins").exists()
    monkeypatch.setattr("sys.stdin", io.StringIO(fleet.token("auditor", teams=["web"]) + "\n"))
    assert "auditor of web" in exeat("login --with-token", env=fleet.place).out


def cookie_for(fleet, token):
    reply, proof = web.Response(), fleet.service.part(Credentials).proof(token)
    who = sessions.sign_in(fleet.service, reply, proof)
    cookie = reply.cookies["__Host-exeat"]
    assert (cookie["secure"], cookie["httponly"], cookie["path"]) == (True, True, "/")
    return {"Cookie": f"{cookie.key}={cookie.value}"}, who.csrf


def test_a_cookie_alone_reads_and_changes_nothing(fleet, provider, monkeypatch):
    cookie, csrf = cookie_for(fleet, provider.token())
    assert fleet.ask("GET", "/v1/me", headers=cookie).json["name"] == "ops@example.com"
    _, anothers = cookie_for(fleet, provider.token())
    statuses = [
        fleet.ask("POST", "/v1/chains/show", None, {}, cookie | more).status
        for more in ({}, {"X-CSRF-Token": anothers}, {"X-CSRF-Token": csrf})
    ]
    assert statuses == [403, 403, 200]
    later = time.time() + sessions.LIFE + 1
    monkeypatch.setattr(fleet.service.stores.papers, "_clock", lambda: later)
    assert fleet.ask("GET", "/v1/me", headers=cookie).status == 401


def test_a_cookie_ends_with_its_token_and_a_sidecar_gets_none(fleet):
    cookie, _ = cookie_for(fleet, fleet.token("auditor", name="brief"))
    assert fleet.ask("GET", "/v1/me", headers=cookie).status == 200
    fleet.ask("DELETE", "/v1/tokens/brief", fleet.admin)
    assert fleet.ask("GET", "/v1/me", headers=cookie).status == 401
    with pytest.raises(Forbidden):
        cookie_for(fleet, fleet.enrolment("web-1"))
    with pytest.raises(Unauthenticated):  # that is a local console's
        credentials = fleet.service.part(Credentials)
        credentials.principal(credentials.owner)
