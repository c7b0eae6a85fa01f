import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from policies.errors import Code, ExeatError, Refusal
from tests.support.ca import Ca
from tests.support.upstream import Upstream, reply
from tests.support.vault import VaultServer
from tokenizer.config import SecretConfig
from tokenizer.placeholders import Placeholders
from tokenizer.store import SecretStore

VALUE = "ghp_Zq8wN3xK5vB7mC1dF9gH2jL4pR6tY0sA8eUi"


@pytest.fixture(scope="module")
def vault(tmp_path_factory):
    with VaultServer(tmp_path_factory.mktemp("vault")) as server:
        server.mount("old", 1)
        server.mount("team/kv", 2)
        server.call("POST", "sys/mounts/transit", {"type": "transit"})
        for path in ("secret/github", "old/github", "team/kv/a b/github"):
            server.put(path, token=VALUE, number=12345678)
        yield server


def store_of(environ, source="secret/github#token", **options):
    config = SecretConfig(source=f"vault:{source}", env="TOKEN", hosts="api.test", refresh="1s")
    return SecretStore({"github": config}, environ, **options)


async def value_in(store):
    return (await store.get("github")).reveal().decode()


async def refusal_of(store):
    with pytest.raises(Refusal) as refusal:
        await store.get("github")
    return refusal.value


@pytest.mark.parametrize(
    ("path", "api_path"),
    [
        ("secret/github", "secret/data/github"),
        ("old/github", "old/github"),
        ("team/kv/a b/github", "team/kv/data/a b/github"),
    ],
)
async def test_a_token_that_can_read_only_the_path_is_enough(vault, path, api_path):
    environ = vault.environ | {"VAULT_TOKEN": vault.token_for(api_path)}
    assert await value_in(store_of(environ, f"{path}#token")) == VALUE


async def test_the_token_of_a_later_vault_login_is_used(vault, tmp_path):
    store = store_of({"VAULT_ADDR": vault.address, "HOME": str(tmp_path)})
    assert "vault login" in (await refusal_of(store)).hint

    (tmp_path / ".vault-token").write_text(vault.token + "\n")

    assert await value_in(store) == VALUE


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("secret/missing#token", "no secret at its path"),
        ("secret/data/github#token", "no /data/"),
        ("secret/github#missing", "no such field"),
        ("secret/github#number", "not a string"),
        ("secret#token", "names a mount"),
        ("nowhere/github#token", "mount's name"),
        ("transit/keys/a#token", "key-value engines"),
    ],
)
async def test_a_lasting_fault_stops_the_launch(vault, source, message):
    with pytest.raises(ExeatError, match=message) as error:
        await Placeholders(store_of(vault.environ, source)).issue(["github"])
    assert source in error.value.reason


async def test_a_token_without_the_right_stops_the_launch(vault):
    token = vault.token_for("secret/data/other")
    with pytest.raises(ExeatError, match="403") as error:
        await Placeholders(store_of(vault.environ | {"VAULT_TOKEN": token})).issue(["github"])
    assert token not in str(error.value)


@pytest.mark.parametrize("path", ["secret/rotating", "old/rotating"])
async def test_rotation_arrives_without_a_wait_and_the_old_value_stays_scrubbed(vault, path):
    vault.put(path, token="the-first-value")
    store = store_of(vault.environ, f"{path}#token", clock=lambda: 0)
    assert (await store.get("github")).version == "1"

    vault.put(path, token="the-second-value")
    async with asyncio.timeout(10):
        while (secret := store.cached("github")).reveal() != b"the-second-value":
            await asyncio.sleep(0.01)

    assert secret.version == "2"
    assert store.scrubber.scrub(b"the-first-value the-second-value").strip(b"*") == b" "


async def test_a_thousand_requests_on_a_cold_cache_cause_one_read(vault, tmp_path):
    log = tmp_path / "audit.log"
    vault.call("PUT", "sys/audit/file", {"type": "file", "options": {"file_path": str(log)}})
    store = store_of(vault.environ)

    values = await asyncio.gather(*(value_in(store) for _ in range(1000)))

    vault.call("DELETE", "sys/audit/file")
    records = map(json.loads, log.read_text().splitlines())
    paths = [record["request"].get("path") for record in records if record["type"] == "request"]
    assert set(values) == {VALUE}
    assert paths.count("secret/data/github") == 1


@pytest.mark.slow
async def test_a_sealed_vault_is_ridden_out_for_a_while_then_named_then_forgotten(vault, caplog):
    now = 0
    store = store_of(vault.environ, clock=lambda: now)
    await store.get("github")

    vault.seal()
    try:
        async with asyncio.timeout(10):
            while "can't be refreshed: Vault is sealed" not in caplog.text:
                await asyncio.sleep(0.01)
        assert await value_in(store) == VALUE
        now = 3
        assert (await refusal_of(store)).code is Code.VAULT_SEALED
    finally:
        vault.unseal()

    assert await value_in(store) == VALUE


async def test_a_slow_vault_times_out_and_recovers(vault):
    store = store_of(vault.environ | {"VAULT_CLIENT_TIMEOUT": "1s"})
    with vault.frozen():
        assert (await refusal_of(store)).code is Code.VAULT_TIMEOUT
    assert await value_in(store) == VALUE


@pytest.mark.slow
async def test_a_sandbox_starts_while_vault_is_down_and_works_once_it_is_back(tmp_path):
    with VaultServer(tmp_path) as vault:
        vault.stop()
        store = store_of(vault.environ)
        placeholders = Placeholders(store)

        [warning] = await placeholders.issue(["github"])

        assert "Vault can't be reached" in warning
        assert len(placeholders.of("github")) == 40
        assert (await refusal_of(store)).code is Code.VAULT_UNREACHABLE
        vault.start().put("secret/github", token=VALUE)
        assert await value_in(store) == VALUE


@pytest.mark.slow
async def test_vaults_certificate_is_verified(tmp_path):
    with VaultServer(tmp_path, tls=True) as vault:
        vault.put("secret/github", token=VALUE)
        assert await value_in(store_of(vault.environ)) == VALUE
        named = vault.environ | {"VAULT_TLS_SERVER_NAME": "localhost"}
        assert await value_in(store_of(named)) == VALUE

        for setting, message in [
            ({"VAULT_CACERT": ""}, "handshake"),
            ({"VAULT_CACERT": "", "VAULT_SKIP_VERIFY": "1"}, "handshake"),
            ({"VAULT_TLS_SERVER_NAME": "other.test"}, "handshake"),
            ({"VAULT_CACERT": str(tmp_path / "missing")}, "missing"),
        ]:
            assert message in (await refusal_of(store_of(vault.environ | setting))).reason


async def test_the_token_does_not_follow_a_redirect_out_of_tls(tmp_path):
    ca = Ca(tmp_path)
    (token := tmp_path / "token").write_text("the-vault-token")
    with Upstream(ca.server_context("localhost")) as standby, Upstream() as active:
        standby.answer = reply("", 307, {"Location": f"http://127.0.0.1:{active.port}/v1/a"})
        environ = {
            "VAULT_ADDR": f"https://127.0.0.1:{standby.port}",
            "VAULT_TLS_SERVER_NAME": "localhost",
            "VAULT_CACERT": str(ca.file),
            "VAULT_TOKEN_FILE": str(token),
        }
        refusal = await refusal_of(store_of(environ))
        assert b"the-vault-token" in standby.received
        assert b"the-vault-token" not in active.received
    assert "plain HTTP" in refusal.reason


async def test_the_namespace_is_sent():
    """Namespaces are not in Vault's free edition, so a stand-in server takes the request."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["X-Vault-Namespace"])
            self.send_error(502)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        environ = {"VAULT_ADDR": address, "VAULT_TOKEN": "t", "VAULT_NAMESPACE": "team/a"}
        assert (await refusal_of(store_of(environ))).code is Code.VAULT_UNREACHABLE
    assert seen == ["team/a"]
