"""Tokens that are minted outside the sandbox, against servers that check them for themselves."""

import json

import pytest

from tests.support.serve import Project
from tests.support.token_endpoints import (
    CLIENT,
    CLIENT_SECRET,
    PEM,
    GitHubServer,
    GoogleServer,
    OAuthServer,
)

pytestmark = pytest.mark.slow


def project_for(folder, ca, server, source, secret, **rule):
    allow = [{"host": server.host, "addresses": ["127.0.0.1"], **rule}]
    config = {
        "secrets": {"api": {"source": "env:REAL", "env": "TOKEN", "hosts": server.host, **secret}},
        "agents": {"lead": {"allow": allow, "secrets": ["api"]}},
        "upstream": {"ca_file": ca.file, "hosts": {"mint.test": "127.0.0.1"}},
    }
    return Project(folder, config, env={"REAL": source})


def use(project, server, *real, path="/api", times=1):
    """Calls the API from a sandbox. No real value may turn up in it, or in any file."""
    call = f'curl -sS -x "$HTTPS_PROXY" -H "Authorization: Bearer $TOKEN" {server.url}{path}'
    script = "; sleep 0.5; ".join([call] * times) + "; env; cat /proc/[0-9]*/environ; true"
    done = project.exeat("run", "--agent", "lead", "--", "sh", "-c", script)
    assert done.stdout.count("accepted " + "*" * 40) == times, done.stdout[:500] + done.stderr
    files = b"".join(path.read_bytes() for path in project.folder.rglob("*") if path.is_file())
    seen = done.stdout + done.stderr + files.decode("latin-1")
    assert [value for value in (*real, *server.minted) if value in seen] == []


def test_client_credentials_are_refreshed_before_they_expire(tmp_path, ca):
    with OAuthServer(ca, lifetime=3) as server:
        secret = {"kind": "oauth2", "token_url": f"{server.url}/token", "client_id": CLIENT}
        secret |= {"scopes": ["read", "list"], "parameters": {"audience": "api"}}

        use(
            project_for(tmp_path, ca, server, CLIENT_SECRET, secret), server, CLIENT_SECRET, times=8
        )

        first, *later = (asked for _, asked in server.minted.values())
        assert later
        assert first == {
            "grant_type": "client_credentials",
            "scope": "read list",
            "audience": "api",
        }


def test_a_rotated_refresh_token_outlasts_the_process(tmp_path, ca):
    with OAuthServer(ca) as server:
        source = {"client_id": CLIENT, "client_secret": CLIENT_SECRET}
        source = json.dumps(source | {"refresh_token": server.refresh_tokens[0]})
        secret = {"kind": "oauth2", "token_url": f"{server.url}/token", "client_auth": "body"}
        secret["grant"] = "refresh_token"
        wider = project_for(tmp_path, ca, server, source, secret | {"scopes": "all"})
        assert [wider.exeat("secrets check").returncode for _ in range(2)] == [0, 0]
        assert len(server.minted) == 1

        use(project := project_for(tmp_path, ca, server, source, secret), server, CLIENT_SECRET)

        assert (len(server.refresh_tokens), server.replayed) == (3, False)
        [kept] = (
            p.read_bytes() for p in (project.home / "refresh-tokens").iterdir() if not p.suffix
        )
        assert not any(token.encode() in kept for token in server.refresh_tokens)


def test_a_google_service_account(tmp_path, ca):
    with GoogleServer(ca) as server:
        key = json.dumps(
            {"client_email": server.ACCOUNT, "private_key": PEM, "private_key_id": "k"}
        )
        secret = {"kind": "google", "token_url": f"{server.url}/token", "scopes": ["a", "b"]}

        use(project_for(tmp_path, ca, server, key, secret), server, *PEM.splitlines()[1:-2])

        assert [claims["scope"] for _, claims in server.minted.values()] == ["a b"]


def test_a_github_apps_token_has_only_what_the_chain_allows(tmp_path, ca):
    with GitHubServer(ca) as server:
        secret = {"kind": "github-app", "app_id": 7, "installation_id": 42, "owner": "acme"}
        secret |= {"api_url": server.url, "permissions": {"contents": "write", "issues": "write"}}
        rule = {"methods": ["GET"], "paths": ["/repos/acme/app/issues/**"]}
        project = project_for(tmp_path, ca, server, PEM, secret, **rule)

        use(project, server, *PEM.splitlines()[1:-2], path="/repos/acme/app/issues")

        narrowed = {"repositories": ["app"], "permissions": {"issues": "read", "metadata": "read"}}
        assert [asked for _, asked in server.minted.values()] == [narrowed]

        project = project_for(tmp_path, ca, server, PEM, secret, paths=["/repos/other/app"])
        assert "allows no repository of acme" in project.exeat("secrets check").stderr
        assert len(server.minted) == 1


def test_what_a_refusing_endpoint_says_is_not_repeated(tmp_path, ca):
    with OAuthServer(ca) as server:
        secret = {"kind": "oauth2", "token_url": f"{server.url}/token", "client_id": CLIENT}
        done = project_for(tmp_path, ca, server, "a-wrong-secret", secret).exeat("secrets check")

    assert done.returncode == 1
    assert "401 invalid_client" in done.stderr
    assert "a-wrong-secret" not in done.stdout + done.stderr
