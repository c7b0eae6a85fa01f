from pathlib import Path

import pytest
from pydantic import ValidationError

from policies.hosts import Endpoint
from tokenizer.config import SecretConfig

PASTED = "ghp_Zq8wN3xK5vB7mC1dF9gH2jL4pR6tY0sA8eUi"


def config(**keys):
    keys = {"source": "env:REAL", "env": "TOKEN", "hosts": "api.test", **keys}
    return SecretConfig.model_validate(keys, context={"folder": Path("/project")})


def test_a_source_names_what_the_launcher_must_hide():
    assert config(source="file:keys/a").source_file == Path("/project/keys/a")
    assert config(source="file:~/a").source_file == Path.home() / "a"
    assert config(source="env:REAL").source_variable == "REAL"
    vault = config(source="vault:/secret/a#token")
    assert vault.source == "vault:secret/a#token"
    assert vault.source_file is vault.source_variable is None


@pytest.mark.parametrize(
    ("host", "port", "bound"),
    [
        ("api.test", 443, True),
        ("api.test", 80, False),
        ("api.test", 8443, False),
        ("evilapi.test", 443, False),
        ("a.b.wiki.test", 8443, True),
        ("a.wiki.test", 443, False),
        ("wiki.test", 8443, False),
    ],
)
def test_a_secret_binds_host_and_port(host, port, bound):
    secret = config(hosts=["API.test.", "*.wiki.test:8443"])
    assert secret.is_bound_to(Endpoint(host, port)) is bound


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"source": PASTED}, "never the secret itself"),
        ({"source": f"user:{PASTED}"}, "never the secret itself"),
        ({"source": f"env:A={PASTED}"}, "name of a variable"),
        ({"source": f"vault:{PASTED}"}, "with its field"),
        ({"source": "vault:secret/a/../b#token"}, r"\.\. segment"),
        ({"source": "vault:secret/a/%2e%2e/b#token"}, "no %"),
        ({"env": f"TOKEN={PASTED}"}, "name of a variable"),
        ({"hosts": "*"}, "never carries a secret"),
        ({"hosts": "*:443"}, "never carries a secret"),
        ({"hosts": []}, "needs the hosts"),
        ({"hosts": f"https://api.test/{PASTED}"}, "not a URL"),
        ({"hosts": f"Bearer {PASTED}"}, "write a host like"),
        ({"headers": f"Authorization: Bearer {PASTED}"}, "name of a header alone"),
        ({"headers": "Host"}, "routes or frames"),
        ({"headers": "transfer-encoding"}, "routes or frames"),
        ({"headers": "Proxy-Authorization"}, "routes or frames"),
        ({"headers": []}, "needs a place"),
        ({"headers": "X-Api-Key", "git": True}, "git sends its token"),
        ({"query": f"key={PASTED}"}, "query parameter alone"),
        ({"shape": {"prefix": PASTED}}, "public start"),
        ({"shape": {"alphabet": PASTED}}, "one of digits, hex"),
        ({"shape": {"length": 8, "alphabet": "hex"}}, "length: 16"),
        ({"kind": PASTED}, "a kind is one of token, aws"),
        ({"header": "X-Sig"}, "not permitted"),
        ({"kind": "hmac"}, "header\n  Field required"),
        ({"kind": "hmac", "header": "X-Sig", "query": "key"}, "never sent"),
        ({"path_prefix": f"/bot{PASTED}"}, "end of the token"),
        ({"value": PASTED}, "not permitted"),
    ],
)
def test_a_mistake_is_named_and_never_quoted(keys, message):
    with pytest.raises(ValidationError, match=message) as error:
        config(**keys)
    assert PASTED[4:14].lower() not in str(error.value).lower()
