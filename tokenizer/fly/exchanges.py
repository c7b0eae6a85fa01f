"""The processors that trade a lasting credential for a token, which comes back sealed."""

import json
from datetime import datetime
from functools import partial
from typing import Any
from urllib.parse import urlencode, urlsplit

from tokenizer.fly import keys
from tokenizer.fly.steps import Base64, Parameters, Processor, Rewrite

USUAL_LIFE = 3600  # seconds, where a reply does not say

GOOGLE = "https://oauth2.googleapis.com/token"
GITHUB = "https://api.github.com/app/installations/{installation_id}/access_tokens"


class JwtBearer(Processor):
    """RFC 7523."""

    private_key: Base64
    email: str
    sub: str = ""
    scopes: str = ""
    token_url: str = ""

    def apply(self, request: Rewrite, parameters: Parameters) -> None:
        now = int(request.now)
        claims = {
            "iss": self.email,
            "scope": parameters.get("scopes", self.scopes),
            "aud": self.token_url or GOOGLE,
            "iat": now,
            "exp": now + 3600,
        }
        if subject := parameters.get("sub", self.sub):
            claims["sub"] = subject
        assertion = request.hide(keys.signed(claims, self.private_key))
        _ask(request, grant_type="urn:ietf:params:oauth:grant-type:jwt-bearer", assertion=assertion)


class ClientCredentials(Processor):
    """RFC 6749 section 4.4."""

    client_id: str
    client_secret: str
    token_url: str = ""
    scopes: str = ""

    def apply(self, request: Rewrite, parameters: Parameters) -> None:
        _ask(
            request,
            grant_type="client_credentials",
            client_id=self.client_id,
            client_secret=request.hide(self.client_secret),
            scope=self.scopes,
        )


class GitHubApp(Processor):
    private_key: Base64
    app_id: str
    installation_id: str
    token_url: str = ""

    def path(self) -> str:
        url = (self.token_url or GITHUB).replace("{installation_id}", self.installation_id)
        return urlsplit(url).path

    def apply(self, request: Rewrite, parameters: Parameters) -> None:
        claims = {"iss": self.app_id, "iat": int(request.now), "exp": int(request.now) + 600}
        signed = request.hide(keys.signed(claims, self.private_key, rsa_only=True))
        request.set("Authorization", b"Bearer " + signed)
        request.set("Accept", b"application/vnd.github+json")
        request.drop("Content-Type")
        request.set_body(b"")
        request.reseal = partial(_installation_token, request.now)


def _ask(request: Rewrite, **form: str | bytes) -> None:
    request.set("Content-Type", b"application/x-www-form-urlencoded")
    request.set_body(urlencode({name: value for name, value in form.items() if value}).encode())
    request.reseal = _access_token


def _access_token(reply: bytes) -> tuple[dict[str, Any], int]:
    fields = json.loads(reply)
    life = int(fields.get("expires_in") or USUAL_LIFE)
    return {"inject_processor": {"token": fields["access_token"]}}, life


def _installation_token(now: float, reply: bytes) -> tuple[dict[str, Any], int]:
    fields = json.loads(reply)
    end = fields.get("expires_at")
    life = int(datetime.fromisoformat(end).timestamp() - now) if end else 0
    token = {
        "inject_processor": {"token": fields["token"], "fmt": "token %s"},
        "allowed_hosts": ["api.github.com"],
        "allowed_host_pattern": None,
    }
    return token, life if life > 0 else USUAL_LIFE
