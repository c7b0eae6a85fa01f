"""One `exeat serve` for a module's tests, whose agent has the given rules on one local service."""

import ssl
from contextlib import contextmanager

import httpx

from tests.support.serve import Project

HOST = "service.test"


@contextmanager
def serving(folder, ca, port, rego=None, **rules):
    """`rules` are the agent's `allow` and `deny`, less their host."""
    host = {"host": f"{HOST}:{port}"}
    agent = {
        "allow": [host | {"addresses": ["127.0.0.1/32"]} | rule for rule in rules["allow"]],
        "deny": [host | rule for rule in rules.get("deny", ())],
    }
    config = {
        "agents": {"a": agent},
        "upstream": {"ca_file": ca.file, "hosts": {HOST: "127.0.0.1"}},
    }
    if rego:
        (folder / "org.rego").write_text(f"package exeat.org\n{rego}")
        config["policy"] = {"rego": [folder / "org.rego"], "timeout": "20s"}
    with Project(folder, config, env={"TMPDIR": str(folder)}).serve("a") as served:
        served.url = f"https://{HOST}:{port}"
        served.client_options = {
            "proxy": served.env["HTTPS_PROXY"],
            "verify": ssl.create_default_context(cafile=served.env["SSL_CERT_FILE"]),
            "trust_env": False,
            "timeout": 30,
        }
        with httpx.Client(base_url=served.url, **served.client_options) as served.http:
            yield served
