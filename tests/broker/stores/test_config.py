import pytest
from pydantic import ValidationError

from broker.stores.config import StoresConfig, read_password
from exeat.config.loader import load
from policies.errors import ExeatError
from tests.support.programs import ROOT

BOTH = {"redis": "redis://redis.test", "postgres": "postgresql://exeat@db.test/exeat"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"redis": None}, "redis is missing"),
        ({"postgres": None}, "postgres is missing"),
        ({"redis": "redis.test:6379"}, "write the URL like"),
        ({"redis": "redis://:hunter2@redis.test"}, "must not hold a password"),
        ({"postgres": "postgresql://db.test/x?password=hunter2"}, "must not hold a password"),
        ({"redis": {"url": "redis://redis.test", "password": "hunter2"}}, "env:NAME or file:PATH"),
        ({"redis": {"sentinels": "redis://redis.test"}}, "sentinels and master"),
        ({"redis": {"url": "redis://redis.test", "ca_file": "ca.pem"}}, "has no TLS"),
        ({"redis": "rediss://redis.test?ssl_cert_reqs=none"}, "only a database's number"),
    ],
)
def test_a_mistake_is_named_without_showing_a_password(change, cause):
    with pytest.raises(ValidationError, match=cause) as refused:
        StoresConfig.model_validate(BOTH | change)
    assert "hunter2" not in str(refused.value)


def test_a_password_file_is_beside_the_configuration(tmp_path):
    (tmp_path / "secret").write_text("a b \n")
    section = BOTH | {"redis": {"url": "redis://redis.test", "password": "file:secret"}}
    config = StoresConfig.model_validate(section, context={"folder": tmp_path})
    assert read_password(config.redis.password, "Redis") == "a b "


def test_the_example_in_the_docs_loads_and_a_password_in_it_is_not_shown(tmp_path):
    example = (ROOT / "docs/stores.md").read_text().split("```yaml")[1].split("```")[0]
    file = tmp_path / "exeat.yaml"
    file.write_text(f"version: 1{example}")
    assert load(file).stores.postgres.ca_file == tmp_path / "internal-ca.pem"
    file.write_text(f"version: 1{example}".replace("exeat@", "exeat:hunter2@"))
    with pytest.raises(ExeatError, match="must not hold a password") as refused:
        load(file)
    assert "hunter2" not in str(refused.value)
