"""What the kinds that mint short-lived tokens share. See `docs/credentials.md`.

An agent reads these refusals, so nothing that an endpoint wrote is quoted, but for a known code.
"""

import json
import math
from collections.abc import Mapping
from typing import Annotated, Any
from urllib.parse import urlencode, urlsplit

from pydantic import AfterValidator

from policies.errors import Code, Refusal
from tokenizer.context import Context
from tokenizer.secret import unavailable

UNSTATED_LIFETIME = 600  # seconds, for a reply with no expires_in
MAX_LIFETIME = 86400

# RFC 6749 section 5.2
_ERRORS = (
    *("invalid_request", "invalid_client", "invalid_grant", "invalid_scope"),
    *("unauthorized_client", "unsupported_grant_type", "access_denied"),
)


def _url(text: str) -> str:
    try:
        url = urlsplit(text := text.strip())
        plain = url.scheme == "https" and url.hostname and "@" not in url.netloc and url.port != 0
    except ValueError:
        plain = False
    if not plain or not all("!" <= character <= "~" for character in text):
        raise ValueError("write an https:// URL with no password in it")
    return text


Url = Annotated[str, AfterValidator(_url)]


def call(
    context: Context, url: str, headers: Mapping[str, str], body: bytes, hint: str
) -> dict[str, Any]:
    status, content = context.post(url, {"Accept": "application/json", **headers}, body)
    if status >= 500 or status in (408, 429):
        reason = f"its token endpoint answered {status}"
        raise Refusal(Code.UPSTREAM_UNREACHABLE, reason, "try again shortly")
    try:
        reply = json.loads(content)
    except (ValueError, RecursionError):
        reply = None
    error = reply.get("error") if isinstance(reply, dict) else None
    if error or status not in (200, 201):  # some servers send an error as a 200
        named = f" {error}" if error in _ERRORS else ""
        raise unavailable(f"its token endpoint refused: {status}{named}", hint)
    if not isinstance(reply, dict):
        raise unavailable("its token endpoint did not answer with a JSON object", "check its URL")
    return reply


def call_with_form(
    context: Context, url: str, headers: Mapping[str, str], form: Mapping[str, str], hint: str
) -> dict[str, Any]:
    headers = {"Content-Type": "application/x-www-form-urlencoded", **headers}
    return call(context, url, headers, urlencode(form).encode(), hint)


def token_in(reply: Mapping[str, Any], name: str) -> str:
    if not (token := reply.get(name)) or not isinstance(token, str):
        raise unavailable(f"its token endpoint's reply has no {name}", "check its URL")
    return token


def lifetime_in(reply: Mapping[str, Any]) -> float:
    """RFC 6749 section 5.1. Some servers send the number as a string."""
    try:
        seconds = float(reply["expires_in"])
    except (KeyError, TypeError, ValueError, OverflowError):
        return UNSTATED_LIFETIME
    return min(seconds, MAX_LIFETIME) if 0 < seconds < math.inf else UNSTATED_LIFETIME


def assertion(claims: Mapping[str, Any], pem: bytes, key_id: str = "") -> str:
    """A JWT, signed with RS256."""
    import jwt

    try:
        return jwt.encode(dict(claims), pem, "RS256", {"kid": key_id} if key_id else None)
    except (jwt.PyJWTError, ValueError, TypeError, AttributeError):
        hint = "store the PEM text whole, with no passphrase"
        raise unavailable("its source does not hold an RSA private key", hint) from None
