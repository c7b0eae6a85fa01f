import json
import time

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from policies.errors import Refusal
from tests.support.ca import Ca
from tests.support.programs import wait_until
from tests.support.upstream import Upstream, reply
from tests.support.vault import VaultServer
from tokenizer.context import Context, Surroundings
from tokenizer.sources import open_source
from tokenizer.vault.client import Vault, connect
from tokenizer.vault.settings import SERVICE_ACCOUNT_TOKEN, vault_files

VALUE = "ghp_Zq8wN3xK5vB7mC1dF9gH2jL4pR6tY0sA8eUi"
KEY = ec.generate_private_key(ec.SECP256R1())
PUBLIC = KEY.public_key().public_bytes(
    serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
)


@pytest.fixture(scope="module")
def vault(tmp_path_factory):
    with VaultServer(tmp_path_factory.mktemp("vault")) as server:
        server.put("secret/github", token=VALUE)
        server.reader = server.policy({"secret/data/github": "read"})
        yield server


def read(environ, path="secret/github"):
    context = Context(Surroundings(environ), post=None)
    return open_source(f"vault:{path}#token", context).read().value.decode()


def signed(**claims):
    now = int(time.time())
    return jwt.encode({"iat": now, "exp": now + 600, "aud": ["vault"], **claims}, KEY, "ES256")


def test_an_agents_token_file_is_read_anew(vault, tmp_path):
    sink = tmp_path / "sink"
    environ = {"VAULT_ADDR": vault.address, "VAULT_TOKEN_FILE": str(sink)}
    with pytest.raises(Refusal, match="VAULT_TOKEN_FILE can't be read"):
        read(environ)

    for _ in range(2):
        sink.write_text(token := vault.token_for("secret/data/github"))
        assert read(environ) == VALUE
        vault.call("POST", "auth/token/revoke", {"token": token})


def test_every_source_shares_one_approle_login(vault, tmp_path):
    environ = vault.approle(vault.reader, secret_id_num_uses=1)
    (tmp_path / "id").write_text(environ.pop("VAULT_SECRET_ID") + "\n")
    environ["VAULT_SECRET_ID_FILE"] = str(tmp_path / "id")

    assert [read(dict(environ)) for _ in range(3)] == [VALUE] * 3


def test_a_jwt_logs_in(vault):
    vault.call("POST", "sys/auth/jwt", {"type": "jwt"})
    vault.call("POST", "auth/jwt/config", {"jwt_validation_pubkeys": [PUBLIC.decode()]})
    role = {"role_type": "jwt", "user_claim": "sub", "bound_subject": "ci"}
    role |= {"bound_audiences": ["vault"], "token_policies": [vault.reader]}
    vault.call("POST", "auth/jwt/role/ci", role)
    environ = {"VAULT_ADDR": vault.address, "VAULT_AUTH_METHOD": "jwt", "VAULT_ROLE": "ci"}

    assert read(environ | {"VAULT_JWT": signed(sub="ci")}) == VALUE
    with pytest.raises(Refusal, match="refused the jwt login"):
        read(environ | {"VAULT_JWT": signed(sub="stranger")})


def test_a_kubernetes_service_account_logs_in(vault, tmp_path):
    """Vault is real. The API server that it asks for a TokenReview is a stand-in."""
    name = "system:serviceaccount:agents:exeat"
    account = {"namespace": "agents", "serviceaccount": {"name": "exeat", "uid": "u-1"}}
    (tmp_path / "token").write_text(token := signed(sub=name, **{"kubernetes.io": account}))
    status = {"authenticated": True, "audiences": ["vault"]}
    status["user"] = {"username": name, "uid": "u-1"}
    ca = Ca(tmp_path / "ca")
    with Upstream(ca.server_context("127.0.0.1")) as cluster:
        cluster.answer = reply(json.dumps({"status": status}), 201)
        config = {"kubernetes_host": f"https://127.0.0.1:{cluster.port}"}
        config |= {"kubernetes_ca_cert": ca.file.read_text(), "disable_local_ca_jwt": True}
        role = {"bound_service_account_names": "exeat", "token_policies": [vault.reader]}
        role |= {"bound_service_account_namespaces": "agents", "audience": "vault"}
        vault.call("POST", "sys/auth/kubernetes", {"type": "kubernetes"})
        vault.call("POST", "auth/kubernetes/config", config)
        vault.call("POST", "auth/kubernetes/role/pod", role)
        environ = {"VAULT_ADDR": vault.address, "VAULT_AUTH_METHOD": "kubernetes"}
        environ |= {"VAULT_ROLE": "pod", "VAULT_JWT_FILE": str(tmp_path / "token")}

        assert read(environ) == VALUE
        assert json.loads(cluster.requests[0].body)["spec"]["token"] == token


def test_a_revoked_login_is_replaced_and_a_forbidden_path_is_not_mistaken_for_one(vault):
    now = time.time()
    client = Vault(vault.approle(vault.reader), clock=lambda: now)
    first = client.token()
    with pytest.raises(Refusal, match="403"):
        client.call("GET", "secret/data/other")
    assert client.token() == first

    now += 10
    vault.call("POST", "auth/token/revoke", {"token": first})

    assert client.call("GET", "secret/data/github")["data"]["data"] == {"token": VALUE}
    assert client.token() != first
    client.close()


@pytest.mark.slow
def test_a_login_is_renewed_while_idle_and_replaced_at_its_maximum(vault):
    client = Vault(vault.approle(vault.reader, token_ttl=4, token_max_ttl=8))
    first = client.token()
    given = vault.call("POST", "auth/token/create", {"policies": [vault.reader], "ttl": "3s"})
    environ = vault.environ | {"VAULT_TOKEN": given["auth"]["client_token"]}
    assert read(environ) == VALUE

    wait_until(lambda: client.token() != first, "a new login")

    assert vault.call("POST", "auth/token/lookup", {"token": first})["data"]["last_renewal"]
    assert client.call("GET", "secret/data/github")["data"]["data"] == {"token": VALUE}
    assert read(environ) == VALUE
    client.close()
    connect(environ).close()


def test_bad_logins_do_not_lock_the_role_out(vault, tmp_path):
    environ = vault.approle(vault.reader)
    good, file = environ.pop("VAULT_SECRET_ID"), tmp_path / "id"
    environ["VAULT_SECRET_ID_FILE"] = str(file)
    file.write_text("not-the-secret-id")
    for _ in range(10):
        with pytest.raises(Refusal, match="refused the approle login") as refusal:
            read(environ)
    assert "not-the-secret-id" not in str(refusal.value)

    file.write_text(good)

    assert read(environ) == VALUE


@pytest.mark.parametrize(
    ("method", "message"),
    [("ldap", "no known method"), ("approle", "VAULT_ROLE_ID"), ("JWT", "VAULT_JWT_FILE")],
)
def test_a_login_that_lacks_something_names_it(vault, method, message):
    with pytest.raises(Refusal, match=message):
        read(vault.environ | {"VAULT_AUTH_METHOD": method})


def test_the_namespace_goes_with_the_login():
    """Namespaces are not in Vault's free edition, so a stand-in server takes the requests."""
    with Upstream() as server:
        server.answer = reply(json.dumps({"auth": {"client_token": "t", "lease_duration": 0}}))
        environ = {"VAULT_ADDR": f"http://127.0.0.1:{server.port}", "VAULT_NAMESPACE": "team/a"}
        Vault(environ | {"VAULT_AUTH_METHOD": "jwt", "VAULT_JWT": "j"}).call("GET", "secret/a")

        assert [request["X-Vault-Namespace"] for request in server.requests] == ["team/a"] * 2


def test_every_login_file_is_listed_for_hiding(tmp_path):
    names = ("TOKEN", "ROLE_ID", "SECRET_ID", "JWT")
    environ = {f"VAULT_{name}_FILE": str(tmp_path / name) for name in names}

    files = vault_files(environ | {"VAULT_AUTH_METHOD": "kubernetes"})

    assert {tmp_path / name for name in names} <= set(files)
    assert {SERVICE_ACCOUNT_TOKEN, SERVICE_ACCOUNT_TOKEN.parent} & set(files)
