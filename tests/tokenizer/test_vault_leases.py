import json
import time

import pytest

from policies.errors import Refusal
from tests.support.programs import wait_until
from tests.support.vault import Accounts, VaultServer
from tokenizer.context import Holder
from tokenizer.vault import paths
from tokenizer.vault.client import Vault, connect
from tokenizer.vault.leases import Tenancy
from tokenizer.vault.records import FOLDER, sweep


@pytest.fixture(scope="module")
def vault(tmp_path_factory):
    with VaultServer(tmp_path_factory.mktemp("vault")) as server:
        yield server


@pytest.mark.slow
def test_a_lease_is_renewed_and_is_replaced_before_its_maximum(vault, tmp_path):
    with Accounts(vault, ttl=4, max_ttl=8) as accounts:
        tenancy = Tenancy(connect(vault.environ), accounts.path, tmp_path)
        first, began = tenancy.current(), time.time()

        wait_until(lambda: tenancy.current() is not first, "a second lease")

        assert first.expires_at > began + 5
        assert len(accounts.users) == 2
        tenancy.close()
        assert accounts.users == {}
        with pytest.raises(Refusal, match="has ended"):
            tenancy.current()


def test_a_new_login_brings_a_new_lease_since_the_old_one_ends_with_its_token(vault, tmp_path):
    with Accounts(vault) as accounts:
        now = time.time()
        login = vault.approle(vault.policy(accounts.rights), token_ttl=60, token_type="batch")
        client = Vault(login, lambda: now)
        tenancy = Tenancy(client, accounts.path, tmp_path)
        first = tenancy.current()

        now += 61
        wait_until(lambda: tenancy.current() is not first, "a second lease")

        tenancy.close()
        client.close()
        assert accounts.users == {}


def test_a_sweep_takes_only_what_its_owner_has_left(vault, tmp_path):
    with Accounts(vault) as accounts:
        reader = vault.environ | {"VAULT_TOKEN": vault.token_for(accounts.path)}
        tenancy = Tenancy(connect(reader), accounts.path, tmp_path)
        tenancy.current()
        assert (sweep(tmp_path, vault.environ), len(accounts.users)) == ([], 1)

        tenancy.close()  # this token may not revoke
        assert "not yet revoked" in sweep(tmp_path, reader)[0]
        assert sweep(tmp_path, vault.environ | {"VAULT_NAMESPACE": "other"}) == []
        assert len(accounts.users) == 1

        assert (sweep(tmp_path, vault.environ), accounts.users) == ([], {})


@pytest.mark.parametrize(
    ("text", "message"), [(json.dumps({"version": 2}), "newer exeat"), ("{", "can't be read")]
)
def test_a_record_that_is_not_understood_is_named_and_kept(tmp_path, text, message):
    (tmp_path / FOLDER).mkdir()
    (record := tmp_path / FOLDER / "a.json").write_text(text)

    assert message in sweep(tmp_path, {})[0]
    assert record.exists()


def test_a_lease_that_cannot_be_recorded_is_given_back(vault, tmp_path):
    (tmp_path / FOLDER).touch()
    with Accounts(vault) as accounts:
        with pytest.raises(Refusal, match="can't be recorded"):
            Tenancy(connect(vault.environ), accounts.path, tmp_path).current()
        assert (len(accounts.ever), accounts.users) == (1, {})


def holder(assigned):
    return Holder("box", "ci", "test", f"{assigned}/chosen", assigned, (), frozenset())


def test_a_path_is_filled_with_what_the_issuer_assigned():
    path = "secret/{issuer}/{agent.path}/key-{agent.name}"
    assert paths.fill(path, holder("lead/tester")) == "secret/ci/lead/tester/key-tester"


@pytest.mark.parametrize("assigned", ["..", "a/../b", "", "a%2f", "a#b"])
def test_a_name_cannot_leave_the_prefix(assigned):
    with pytest.raises(Refusal):
        paths.fill("secret/agents/{agent.path}", holder(assigned))


@pytest.mark.parametrize("locator", ["{agent.path}/a#b", "secret/{task}#b", "secret/a#{issuer}"])
def test_a_blank_in_the_wrong_place_is_an_error(locator):
    with pytest.raises(ValueError, match=r"\{agent.path\}"):
        paths.split(locator)
