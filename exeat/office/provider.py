"""Talking to an OpenID Connect provider. All of it blocks."""

import hashlib
import http.client
import json
import secrets
import urllib.request
from base64 import b64encode
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote_plus, urlencode

from broker.keys import encode
from exeat.office.client import checked_url, opener_for
from exeat.service.errors import Unavailable
from policies.errors import ExeatError

TIMEOUT = 5
MAX_REPLY = 2**20


class Declined(ExeatError):
    """RFC 6749 section 5.2."""

    def __init__(self, reply: dict[str, Any]) -> None:
        self.error = str(reply["error"])[:80]
        said = str(reply.get("error_description") or self.error)[:200]
        super().__init__(f"the identity provider said no: {said}")


@dataclass(frozen=True, slots=True)
class Attempt:
    """One run of the code flow, with PKCE (RFC 7636)."""

    redirect_uri: str
    state: str
    nonce: str
    verifier: str

    @classmethod
    def new(cls, redirect_uri: str) -> Self:
        return cls(redirect_uri, *(secrets.token_urlsafe(32) for _ in range(3)))


class Provider:
    def __init__(
        self, issuer: str, client_id: str, ca_file: Path | None = None, secret: str = ""
    ) -> None:
        self.issuer, self.client_id, self.ca_file = issuer, client_id, ca_file
        self._secret = secret
        self._metadata: dict[str, Any] | None = None

    @property
    def metadata(self) -> dict[str, Any]:
        if self._metadata is None:
            found = self.get(f"{self.issuer.rstrip('/')}/.well-known/openid-configuration")
            if (named := found.get("issuer")) != self.issuer:  # Discovery 1.0, section 4.3
                reason = f"{self.issuer} calls itself {str(named)[:200]!r}"
                raise Unavailable(reason, "spell service.oidc.issuer as the provider does")
            self._metadata = found
        return self._metadata

    def endpoint(self, name: str) -> str:
        if not isinstance(url := self.metadata.get(f"{name}_endpoint"), str):
            raise ExeatError(f"{self.issuer} has no {name.replace('_', ' ')} endpoint")
        checked_url(url)
        return url

    def authorization_url(self, attempt: Attempt, scope: str) -> str:
        query = {
            "response_type": "code",
            "client_id": self.client_id,
            "redirect_uri": attempt.redirect_uri,
            "scope": scope,
            "state": attempt.state,
            "nonce": attempt.nonce,
            "code_challenge": encode(hashlib.sha256(attempt.verifier.encode()).digest()),
            "code_challenge_method": "S256",
        }
        page = self.endpoint("authorization")
        return f"{page}{'&' if '?' in page else '?'}{urlencode(query)}"

    def finish(self, attempt: Attempt, code: str) -> dict[str, Any]:
        """The tokens, not yet verified. The caller has compared the state, and checks the nonce."""
        return self.redeem(
            grant_type="authorization_code",
            code=code,
            redirect_uri=attempt.redirect_uri,
            code_verifier=attempt.verifier,
        )

    def redeem(self, **form: str) -> dict[str, Any]:
        return self.post(self.endpoint("token"), **form)

    def get(self, url: str) -> dict[str, Any]:
        return self._ask(url, None, {})

    def post(self, url: str, **form: str) -> dict[str, Any]:
        pair = f"{quote_plus(self.client_id)}:{quote_plus(self._secret)}"  # RFC 6749, 2.3.1
        basic = {"Authorization": f"Basic {b64encode(pair.encode()).decode()}"}
        body = urlencode(form | {"client_id": self.client_id}).encode()
        return self._ask(url, body, basic if self._secret else {})

    def _ask(self, url: str, body: bytes | None, headers: dict[str, str]) -> dict[str, Any]:
        checked_url(url)
        headers = headers | {"Accept": "application/json", "User-Agent": "exeat"}
        request = urllib.request.Request(url, body, headers)
        try:
            with opener_for(url, self.ca_file).open(request, timeout=TIMEOUT) as reply:
                status, data = reply.status, reply.read(MAX_REPLY)
        except (OSError, http.client.HTTPException) as error:
            raise Unavailable(f"can't reach the identity provider at {url}: {error}") from None
        try:
            answer = json.loads(data)
        except (ValueError, RecursionError):
            answer = None
        if isinstance(answer, dict) and body is not None and status < 500 and "error" in answer:
            raise Declined(answer)
        if status != 200 or not isinstance(answer, dict):
            raise Unavailable(f"the identity provider answered {status} at {url}, with no result")
        return answer
