"""Each kind of secret through a broker, which alone has Vault's token and the long-lived keys."""

import asyncio
import hashlib
import hmac
import json
import ssl
from contextlib import ExitStack

import pytest

from broker.remote.line import Line
from exeat.identity import Identity
from tests.support.asker import Asker
from tests.support.brokers import until
from tests.support.fleet import Fleet
from tests.support.joined import Site
from tests.support.token_endpoints import (
    CLIENT,
    CLIENT_SECRET,
    PEM,
    GitHubServer,
    OAuthServer,
)
from tests.support.upstream import reply
from tests.support.vault import Accounts, VaultServer

pytestmark = pytest.mark.slow

FIRST, SECOND = "first-value-0123456789abcdef", "second-value-0123456789abcdef"
KEY = "an-hmac-key-0123456789"
AWS = {"access_key": "AKIAR3ALR3ALR3ALR3AL", "secret_key": "r3al/Secr3t+Key0123456789abcdefghij"}


class World(ExitStack):
    def __init__(self, folder, servers):
        super().__init__()
        self.vault = self.enter_context(VaultServer(folder / "vault"))
        self.accounts = self.enter_context(Accounts(self.vault))
        self.stores = servers.fresh()
        self.site = self.enter_context(Site(folder, self._config, Fleet, env=self.vault.environ))

    def _config(self, site):
        self.oauth = self.enter_context(OAuthServer(site.ca))
        self.github = self.enter_context(GitHubServer(site.ca))
        certificate, key = (path.read_text() for path in site.ca.issue("client.test"))
        put = self.vault.put
        put("secret/kv", token=FIRST, key=KEY, app=PEM, pem=certificate + key)
        put("secret/aws", **AWS)
        put("secret/db", username="the-user-of-it", password="the-password-of-it")
        put("secret/oauth", client_secret=CLIENT_SECRET, refresh_token=self.oauth.refresh_tokens[0])
        for name in ("one", "two", "mixed"):
            put(f"secret/agents/{name}", token=f"the-own-token-of-{name}")
        oauth = {"kind": "oauth2", "grant": "refresh_token", "client_id": CLIENT}
        app = {"kind": "github-app", "app_id": "7", "installation_id": 42, "owner": "acme"}
        app |= {"permissions": {"contents": "read"}, "api_url": self.github.url, "git": False}
        keys = {
            "kv": {"source": "vault:secret/kv#token"},
            "own": {"source": "vault:secret/agents/{agent.name}#token"},
            "user": {"source": f"vault-lease:{self.accounts.path}#username"},
            "password": {"source": f"vault-lease:{self.accounts.path}#password"},
            "hook": {"kind": "hmac", "source": "vault:secret/kv#key", "header": "X-Sig"},
            "aws": {"kind": "aws", "source": "vault:secret/aws"},
            "db": {"kind": "postgres", "source": "vault:secret/db", "hosts": ["db.test"]},
            "mtls": {"kind": "client-certificate", "source": "vault:secret/kv#pem"},
            "oauth": oauth
            | {"source": "vault:secret/oauth", "token_url": f"{self.oauth.url}/token"},
            "app": app | {"source": "vault:secret/kv#app"},
        }
        granted = {
            **dict.fromkeys(("one", "two"), ("kv", "own")),
            "leased": ("user", "password"),
            "mixed": ("user", "own"),
            "signing": ("hook", "mtls", "aws", "db"),
            "refreshing": ("oauth",),
            "installed": ("app",),
        }
        rules = [site.rule, {"host": self.github.host}]
        usual = {"hosts": [site.host], "refresh": 1}
        return {
            "stores": self.stores,
            "secrets": {name: usual | {"env": name.upper()} | it for name, it in keys.items()},
            "agents": {name: {"allow": rules, "secrets": its} for name, its in granted.items()},
            "teams": {},
            "identities": [{"tokens": ["web"], "agents": "*"}],
            "upstream": {
                "ca_file": site.ca.file,
                "hosts": dict.fromkeys(("api.test", "mint.test"), "127.0.0.1"),
            },
        }


@pytest.fixture(scope="module")
def whole(tmp_path_factory, servers):
    with World(tmp_path_factory.mktemp("secrets"), servers) as world:
        yield world


@pytest.fixture
def world(whole):
    yield whole
    whole.site.api.reset()


@pytest.fixture
def heard(monkeypatch):
    """All that the broker has said to sidecars, with base64 undone."""
    said, call = [], Line.call

    def listening(self, *args, **options):
        said.append(answer := call(self, *args, **options))
        return answer

    def everything():
        given = [it for each in said if isinstance(each, list) for it in each if type(it) is dict]
        values = [each.value for answers in given for each in answers.values() if each.value]
        pieces = [piece for it in values for piece in (it.value, *(f[1] for f in it.fields))]
        return f"{said} {pieces}"

    monkeypatch.setattr(Line, "call", listening)
    return everything


async def sent(agent, name):
    assert (await agent.get(token=name)).status == 200
    return agent.site.api.requests[-1]["Authorization"].removeprefix("Bearer ")


async def test_a_vault_secret_rotates_is_scrubbed_and_is_recorded_with_its_version(world, heard):
    site = world.site
    async with site.sidecar("one") as agent:
        assert await sent(agent, "kv") == FIRST
        world.vault.call("POST", "secret/data/kv", {"data": kv(world) | {"token": SECOND}})
        async with asyncio.timeout(20):
            while await sent(agent, "kv") != SECOND:
                await asyncio.sleep(0.2)
        site.api.answer = reply(f"{FIRST} {SECOND}")
        assert b"value" not in (await agent.get()).body
    rows = site.rows(agent="one", secrets=["kv"])
    versions = {(it["source"], it["version"]) for row in rows for it in row["secret_versions"]}
    assert versions == {("vault:secret/kv#token", "1"), ("vault:secret/kv#token", "2")}
    assert world.vault.token not in heard()


def kv(world):
    return world.vault.call("GET", "secret/data/kv")["data"]["data"]


async def test_agents_of_one_sidecar_each_have_their_own_value(world):
    async with world.site.station() as station:
        for name in ("one", "two"):
            agent = await world.site.seat(station, Identity.of(station.config, name))
            assert await sent(agent, "own") == f"the-own-token-of-{name}"


async def test_a_vault_lease_is_one_agents_and_ends_with_it_or_with_its_revocation(world):
    users = world.accounts.users
    async with world.site.station() as station:
        agents = [
            await world.site.seat(station, Identity.of(station.config, "leased", task))
            for task in ("a", "b")
        ]
        logins = [(await sent(each, "user"), await sent(each, "password")) for each in agents]
        assert dict(logins) == users
        assert len(users) == 2
        await agents[0].session.end()
        await until(lambda: list(users.items()) == logins[1:])
        world.site.revoke("leased")
        await until(lambda: not users)


async def test_a_lease_ends_with_its_grant_though_the_sidecar_keeps_asking(world):
    site, users = world.site, world.accounts.users
    asker, before = Asker(site), set(users)
    binding = asker.bind("mixed")
    assert asker.secret(binding, "user") in users
    site.change(agents={"mixed": site.config["agents"]["mixed"] | {"secrets": ["own"]}})
    assert asker.secret(binding, "own") == "the-own-token-of-mixed"
    await until(lambda: set(users) <= before)


async def test_kinds_that_sign_or_log_in_have_what_they_need(world):
    api = world.site.api
    demanding = world.site.ca.server_context("api.test")
    demanding.verify_mode = ssl.CERT_REQUIRED
    demanding.load_verify_locations(world.site.ca.file)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(api, "tls", demanding)
        async with world.site.sidecar("signing") as agent:
            assert (await agent.get()).status == 200
            store, holder = agent.broker.secrets, agent.session.caller.holder
            aws, db = await store.get("aws", holder), await store.get("db", holder)
            assert "AWS_SECRET_ACCESS_KEY" in agent.session.placeholders.environment()
    assert api.requests[0]["X-Sig"] == hmac.new(KEY.encode(), b"", hashlib.sha256).hexdigest()
    assert [aws.reveal().decode(), aws.reveal("secret_key").decode()] == list(AWS.values())
    assert (db.reveal("user"), db.reveal()) == (b"the-user-of-it", b"the-password-of-it")
    for hidden in (aws.reveal("secret_key"), db.reveal("user")):
        assert hidden not in store.scrubber.scrub(b"an echo of " + hidden)


async def test_a_refresh_token_stays_with_the_brokers_who_take_turns_at_it(world, heard):
    with world.site.fleet.replica() as second:
        async with (
            world.site.sidecar("refreshing") as here,
            world.site.sidecar("refreshing", url=second.url) as there,
        ):
            assert {await sent(here, "oauth"), await sent(there, "oauth")} == set(
                world.oauth.minted
            )
    assert (len(world.oauth.minted), world.oauth.replayed) == (1, False)
    assert next(iter(world.oauth.minted)) in heard()
    kept = [*world.oauth.refresh_tokens, CLIENT_SECRET, CLIENT, world.oauth.url]
    assert [value for value in kept if value in heard()] == []


async def test_a_github_apps_key_stays_with_the_broker(world, heard):
    async with world.site.sidecar("installed") as agent:
        assert await sent(agent, "app") in world.github.minted
    assert PEM.split()[6] not in heard()
    assert "installation_id" not in json.dumps(agent.station.config.charter.sections)
