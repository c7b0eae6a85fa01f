"""Per-agent secrets, leases and rotation, with a real Vault and real `exeat` processes."""

import json
import ssl
from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import pytest

from tests.support.programs import wait_until
from tests.support.serve import Project
from tests.support.upstream import Upstream, reply
from tests.support.vault import Accounts, VaultServer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def vault(tmp_path_factory):
    with VaultServer(tmp_path_factory.mktemp("vault")) as server:
        yield server


@pytest.fixture
def api(ca):
    with Upstream(ca.server_context("api.test")) as server:
        server.host = f"api.test:{server.port}"
        server.url = f"https://{server.host}/"
        yield server


@pytest.fixture
def project_of(tmp_path, ca, api):
    def project_of(environ, **sources):
        shared = {"hosts": api.host, "refresh": "1s"}
        secrets = {n: {"source": s, "env": n.upper(), **shared} for n, s in sources.items()}
        rights = {"allow": [{"host": api.host, "addresses": "127.0.0.1"}], "secrets": [*secrets]}
        config = {
            "secrets": secrets,
            "agents": {"lead": rights, "reviewer": {"parent": "lead", **rights}},
            "upstream": {"ca_file": ca.file, "hosts": {"api.test": "127.0.0.1"}},
        }
        return Project(tmp_path, config, env=environ)

    return project_of


@pytest.fixture
def leased(vault, api, project_of):
    with Accounts(vault) as accounts:
        api.answer = lambda request, _: reply(b"in" if accounts.accepts(request) else b"out")
        source = f"vault-lease:{accounts.path}"
        login = vault.approle(vault.policy(accounts.rights))
        yield accounts, project_of(login, name=f"{source}#username", word=f"{source}#password")


def curl(api, credential):
    return f'curl -sS -x "$HTTPS_PROXY" {credential} {api.url}'


def test_a_sandbox_has_one_lease_while_it_runs_and_sees_nothing_of_vault(leased, api):
    accounts, project = leased
    (file := project.work / "secret-id").write_text(login := project.env.pop("VAULT_SECRET_ID"))
    project.env["VAULT_SECRET_ID_FILE"] = str(file)
    script = curl(api, '-u "$NAME:$WORD"') + "; echo; env; cat secret-id; true"

    done = project.exeat("run", "--agent", "lead", "--", "sh", "-c", script)

    assert done.stdout.startswith("in\n"), done.stderr
    assert (len(accounts.ever), accounts.users) == (1, {})
    assert not list((project.home / "vault-leases").iterdir())
    state = b"".join(path.read_bytes() for path in project.home.rglob("*") if path.is_file())
    seen = done.stdout + done.stderr + state.decode("latin-1")
    for real in (login, project.env["VAULT_ROLE_ID"], *accounts.ever.values()):
        assert real not in seen


def test_a_lease_is_revoked_with_its_chain_and_after_a_crash(leased):
    accounts, project = leased
    with project.serve("lead") as lead:
        [leads] = accounts.users
        with project.serve("reviewer"):
            assert len(accounts.users) == 2
            assert project.exeat("revoke", "--agent", "reviewer").returncode == 0
            wait_until(lambda: list(accounts.users) == [leads], "the reviewer's lease to end", 10)

        lead.process.kill()
        lead.process.wait()
    assert list(accounts.users) == [leads]

    done = project.exeat("secrets check", "--format", "jsonl")

    assert [json.loads(row)["status"] for row in done.stdout.splitlines()] == ["ok"] * 4
    assert (done.returncode, len(accounts.ever), accounts.users) == (0, 4, {})
    assert not any(password in done.stdout + done.stderr for password in accounts.ever.values())


def test_an_agent_gets_its_own_secret_and_a_delegate_its_ancestors(vault, api, project_of):
    for path in ("lead", "lead/reviewer", "lead/T-1", "lead/admin"):
        vault.put(f"secret/agents/{path}", token=f"the-token-of-{path}")
    project = project_of(vault.environ, token="vault:secret/agents/{agent.path}#token")
    call = ["--", "sh", "-c", curl(api, '-H "Authorization: $TOKEN"')]
    delegate = ["exeat", "run", "--agent", "admin", "--allow", "inherit", "--secret", "token"]

    for words in (["reviewer"], ["lead", "--task", "T-1", "--", *delegate]):
        done = project.exeat("run", "--agent", *words, *call)
        assert done.stdout == "ok", done.stderr

    sent = [request["Authorization"] for request in api.requests]
    assert sent == ["the-token-of-lead/reviewer", "the-token-of-lead"]


def test_twenty_rotations_fail_no_request(vault, api, project_of):
    """The upstream takes the newest value and the one before, as a real rotation must."""
    values = ["the-value-number-0"]
    vault.put("secret/rotating", token=values[0])
    api.answer = lambda request, _: reply(status=200 if request["Key"] in values[-2:] else 401)
    project = project_of(vault.environ, token="vault:secret/rotating#token")
    project.config["secrets"]["token"]["headers"] = ["Key"]
    project.write(project.config)
    statuses = []

    def rotate():
        for number in range(1, 21):
            values.append(f"the-value-number-{number}")
            vault.put("secret/rotating", token=values[-1])
            wait_until(lambda: api.requests and api.requests[-1]["Key"] == values[-1], "its use")

    with project.serve("lead") as served, ThreadPoolExecutor() as pool:
        trust = ssl.create_default_context(cafile=served.env["SSL_CERT_FILE"])
        with httpx.Client(proxy=served.env["HTTPS_PROXY"], verify=trust, timeout=30) as client:
            rotating = pool.submit(rotate)
            while not wait([rotating], 0.02).done:
                response = client.get(api.url, headers={"Key": served.env["TOKEN"]})
                statuses.append(response.status_code)
        rotating.result()

    assert set(statuses) == {200}
    assert {request["Key"] for request in api.requests} >= set(values[1:])
