"""The configuration under test: three links, each with its rules, secrets and budget."""

from dataclasses import dataclass
from typing import Any

from bench.origin import BASE, HOST, Origin

AGENTS = ("lead", "builder", "reviewer")


@dataclass(frozen=True, slots=True)
class Setup:
    rules: int = 10
    """In each link."""
    secrets: int = 3
    engine: str = "auto"
    http2: bool = False


def configuration(origin: Origin, setup: Setup) -> dict[str, Any]:
    host = f"{HOST}:{origin.port}"
    # Every secret may go to the measured host, so each is looked for in both directions.
    secrets = {
        f"token{n}": {"source": f"env:REAL_{n}", "env": f"TOKEN_{n}", "hosts": [host]}
        for n in range(setup.secrets)
    }
    agents = {}
    for depth, name in enumerate(AGENTS):
        agents[name] = {
            **({"parent": AGENTS[depth - 1]} if depth else {}),
            **_rules(origin, setup, depth),
            "secrets": list(secrets),
            "budget": {"bytes": f"{900 - 100 * depth}GB"},
        }
    return {
        "version": 1,
        "project": "bench",
        "secrets": secrets,
        "agents": agents,
        "upstream": {"ca_file": str(origin.ca_file), "hosts": {HOST: "127.0.0.1"}},
    }


def _rules(origin: Origin, setup: Setup, depth: int) -> dict[str, list[dict[str, Any]]]:
    """In each ten: a deny and five allows on the measured host, and four for other hosts.

    The rule that matches comes last, and no two links are the same.
    """
    host = f"{HOST}:{origin.port}"
    local = {"addresses": ["127.0.0.1/32"]}
    here = {"host": host, "http2": setup.http2, **local}
    methods = ["GET", "HEAD", "OPTIONS"][: len(AGENTS) - depth]
    allow: list[dict[str, Any]] = []
    deny: list[dict[str, Any]] = []
    for n in reversed(range(setup.rules // 10)):
        repo = f"{BASE}{n or ''}"
        tunnel = f"db{n}.example.test:5432" if n else f"{HOST}:{origin.tunnel_port}"
        deny.append({"host": host, "paths": [f"/repos/*/payroll{n}-{depth}/**", f"{repo}/keys/**"]})
        allow += [
            {"host": f"packages{n}.example.test", "methods": methods},
            {"host": f"*.cdn{n}.example.test", "methods": methods, "paths": ["/assets/**"]},
            {"host": f"git{n}.example.test", "git": {"repos": ["acme/app"]}},
            {"host": tunnel, "protocol": "tls", **local},
            {**here, "methods": ["POST"], "paths": [f"{repo}/pulls", f"{repo}/issues/*/comments"]},
            {**here, "methods": ["PUT"], "paths": [f"{repo}/uploads/*"]},
            {**here, "methods": methods, "paths": [f"/orgs/acme{n}/**", "/user"]},
            {**here, "methods": methods, "paths": [f"{repo}/releases/**"]},
            {**here, "methods": methods, "paths": [f"{repo}/issues/**"]},
        ]
    return {"allow": allow, "deny": deny}
