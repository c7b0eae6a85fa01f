"""Getting an ID token from a provider: by device code (RFC 8628) or on loopback (RFC 8252)."""

import time
import urllib.parse
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import jwt

from exeat.office.logins import Login, Renewal
from exeat.office.provider import Attempt, Declined, Provider
from policies.errors import ExeatError

PATIENCE = 600  # seconds that a person has to sign in
_DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"

type Tokens = dict[str, Any]


def by_device(provider: Provider, scope: str, show: Callable[[str, str], None]) -> Tokens:
    """`show` is given a page, and the code to enter there."""
    offer = provider.post(provider.endpoint("device_authorization"), scope=scope)
    try:
        page = offer.get("verification_uri_complete") or offer["verification_uri"]
        show(str(page), str(offer["user_code"]))
        code, interval = offer["device_code"], max(1.0, float(offer.get("interval", 5)))
        deadline = time.monotonic() + min(PATIENCE, float(offer["expires_in"]))
    except (KeyError, TypeError, ValueError):
        raise ExeatError(f"{provider.issuer} gave no device code", "try --flow browser") from None
    while time.monotonic() + interval < deadline:
        time.sleep(interval)
        try:
            return provider.redeem(grant_type=_DEVICE_GRANT, device_code=code)
        except Declined as declined:
            if declined.error not in ("authorization_pending", "slow_down"):
                raise
            interval += 5 * (declined.error == "slow_down")
    raise ExeatError("nobody signed in before the code expired", "run `exeat login` again")


def by_browser(provider: Provider, scope: str, port: int, show: Callable[[str], None]) -> Tokens:
    answer: dict[str, str] = {}

    class Callback(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            query = dict(urllib.parse.parse_qsl(self.path.partition("?")[2]))
            ours = query.get("state") == attempt.state
            answer.update(query if ours else {})
            self.send_response(200 if ours else 404)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            self.wfile.write(b"You can go back to the terminal.\n" if ours else b"")

        def log_message(self, format: str, *args: object) -> None:
            """The request's line holds the code."""

    with HTTPServer(("127.0.0.1", port), Callback) as server:
        server.timeout = 1
        attempt = Attempt.new(f"http://127.0.0.1:{server.server_port}/callback")
        show(provider.authorization_url(attempt, scope))
        deadline = time.monotonic() + PATIENCE
        while not answer and time.monotonic() < deadline:
            server.handle_request()
    if "code" not in answer:
        why = answer.get("error_description") or answer.get("error") or "nobody signed in in time"
        raise ExeatError(f"the sign-in failed: {why[:200]}", "run `exeat login` again")
    tokens = provider.finish(attempt, answer["code"])
    if _unverified_claims(tokens).get("nonce") != attempt.nonce:
        raise ExeatError("the provider's token belongs to another sign-in", "try again")
    return tokens


def login_from(tokens: Tokens, broker: str, ca_file: Path | None, provider: Provider) -> Login:
    renewal = None
    if refresh := tokens.get("refresh_token"):
        renewal = Renewal(
            token_endpoint=provider.endpoint("token"),
            client_id=provider.client_id,
            refresh_token=str(refresh),
            ca_file=provider.ca_file,
        )
    return Login(broker=broker, ca_file=ca_file, renewal=renewal, **_token_and_expiry(tokens))


def renewed(login: Login, renewal: Renewal) -> Login:
    provider = Provider(renewal.token_endpoint, renewal.client_id, renewal.ca_file)
    tokens = provider.post(
        renewal.token_endpoint, grant_type="refresh_token", refresh_token=renewal.refresh_token
    )
    refresh = str(tokens.get("refresh_token") or renewal.refresh_token)
    following = renewal.model_copy(update={"refresh_token": refresh})
    return login.model_copy(update=_token_and_expiry(tokens) | {"renewal": following})


def _token_and_expiry(tokens: Tokens) -> dict[str, Any]:
    expiry = _unverified_claims(tokens).get("exp")
    return {"token": tokens["id_token"], "expires_at": expiry if type(expiry) is int else None}


def _unverified_claims(tokens: Tokens) -> dict[str, Any]:
    """The broker verifies them. Here they only say when to ask for more."""
    try:
        return jwt.decode(tokens.get("id_token", ""), options={"verify_signature": False})
    except jwt.PyJWTError:
        raise ExeatError("the provider gave no ID token", "allow it the scope openid") from None
