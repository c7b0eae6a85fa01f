"""One `Proxy-Tokenizer` header, opened.

An agent can seal a token of its own, so all that is in one is as untrusted as the request.
"""

import base64
import hashlib
import hmac
import json
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote_to_bytes

import re2

from policies.errors import Code, Refusal
from tokenizer.fly import exchanges, processors
from tokenizer.fly.steps import Base64, Fields, Parameters, Processor, Reseal, invalid, refused
from tokenizer.sealed import OpenKey, box

MAX_PATTERN = 1024  # characters of allowed_host_pattern
MAX_PATTERN_MEMORY = 256 * 1024
EARLY = 60  # seconds: a minted token is said to end this much sooner than it does

PROCESSORS: dict[str, type[Processor]] = {
    "inject_processor": processors.Inject,
    "inject_hmac_processor": processors.InjectHmac,
    "inject_body_processor": processors.InjectBody,
    "oauth2_processor": processors.OAuth2,
    "oauth2_body_processor": processors.OAuth2Body,
    "sigv4_processor": processors.SigV4,
    "jwt_processor": exchanges.JwtBearer,
    "client_credentials_processor": exchanges.ClientCredentials,
    "github_app_processor": exchanges.GitHubApp,
}
_MULTI = "multi_processor"
_FLYS_OWN = ("macaroon_auth", "flyio_macaroon_auth", "fly_src_auth")


class _Bearer(Fields):
    digest: Base64


class _Terms(Fields):
    bearer_auth: _Bearer | None = None
    no_auth: Fields | None = None
    allowed_hosts: list[str] | None = None
    allowed_host_pattern: str = ""


class Token:
    """Raises `Refusal` if `header` can't be opened or read."""

    def __init__(self, header: bytes, key: OpenKey) -> None:
        text, _, parameters = header.partition(b";")
        self.parameters = _read_parameters(parameters)
        self._seal_key = key.seal_key
        try:
            sealed = base64.b64decode(text.strip(), validate=True)
        except ValueError:
            raise invalid("it is not base64") from None
        self.id = hashlib.sha256(sealed).hexdigest()[:16]
        if (opened := key.open(sealed)) is None:
            raise invalid("it is damaged, or was sealed to another key")
        try:
            fields = {name: value for name, value in _json(opened).items() if value is not None}
            if kind := next((name for name in _FLYS_OWN if name in fields), None):
                raise Refusal(
                    Code.PROXY_AUTH_REQUIRED,
                    f"the sealed token uses {kind}, which only Fly.io can check",
                    "seal it with bearer_auth or no_auth",
                )
            terms = self._written = {n: fields.pop(n) for n in _Terms.model_fields if n in fields}
            self._terms = _Terms.model_validate(terms)
            self.steps = list(_processors(fields))
        except (ValueError, RecursionError):
            raise invalid("it is not JSON of the tokenizer's format") from None
        if (self._terms.bearer_auth is None) == (self._terms.no_auth is None):
            raise invalid("it needs either bearer_auth or no_auth")

    @property
    def limits_hosts(self) -> bool:
        return self._terms.allowed_hosts is not None or bool(self._terms.allowed_host_pattern)

    def check_bearer(self, authorizations: Iterable[bytes]) -> None:
        """`authorizations` are the values of Proxy-Authorization."""
        if auth := self._terms.bearer_auth:
            shown = (hashlib.sha256(text).digest() for a in authorizations for text in _bearers(a))
            if not any(hmac.compare_digest(digest, auth.digest) for digest in shown):
                raise Refusal(
                    Code.PROXY_AUTH_REQUIRED,
                    "the sealed token's bearer_auth does not match",
                    "send its password in Proxy-Authorization",
                )

    def check_host(self, host: str) -> None:
        """`host` is the request's Host, in canonical form. Ports 80 and 443 lead to one place."""
        hosts, pattern = self._terms.allowed_hosts, self._terms.allowed_host_pattern
        host = _without_web_port(host)
        listed = hosts is None or host in (_without_web_port(each.lower()) for each in hosts)
        if not listed or (pattern and not _search(pattern, host)):
            raise refused(f"the sealed token is not for {host}")

    def resealed(self, reseal: Reseal, reply: bytes) -> bytes:
        """What the client gets in place of a token endpoint's `reply`."""
        try:
            fields, life = reseal(reply)
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
            raise Refusal(Code.UPSTREAM_PROTOCOL, "the upstream's reply holds no token") from None
        sealed = box(json.dumps(self._written | fields).encode(), self._seal_key)
        answer = {
            "sealed_token": base64.b64encode(sealed).decode(),
            "expires_in": life - EARLY if life > EARLY else life,
            "token_type": "sealed",
        }
        return json.dumps(answer).encode()


def _without_web_port(host: str) -> str:
    return host.removesuffix(":80").removesuffix(":443")


def _json(text: bytes) -> dict[str, Any]:
    document = json.loads(text)
    json.dumps(document, ensure_ascii=False).encode()  # raises at half a surrogate pair
    if not isinstance(document, dict):
        raise ValueError("not an object")
    return document


def _read_parameters(text: bytes) -> Parameters:
    try:
        parameters = _json(text.strip() or b"{}")
        if all(isinstance(value, str) for value in parameters.values()):
            return parameters
    except (ValueError, RecursionError):
        pass
    raise refused("what follows ; in Proxy-Tokenizer must be a JSON object of strings")


def _processors(fields: Any) -> Iterator[tuple[str, Processor]]:
    match list(fields.items()) if isinstance(fields, dict) else None:
        case [(name, [*several])] if name == _MULTI:
            for each in several:
                yield from _processors(each)
        case [(name, settings)] if name in PROCESSORS:
            yield name, PROCESSORS[name].model_validate(settings)
        case _:
            raise invalid("it must hold one known processor, and no unknown field")


def _bearers(authorization: bytes) -> tuple[bytes, ...]:
    scheme, _, value = authorization.strip().partition(b" ")
    if scheme.lower() == b"bearer":
        return (value.strip(),)
    try:
        password = base64.b64decode(value).partition(b":")[2]
    except ValueError:
        return ()
    readings = password, unquote_to_bytes(password), unquote_to_bytes(password.replace(b"+", b" "))
    return readings if scheme.lower() == b"basic" else ()


def _search(pattern: str, host: str) -> bool:
    """RE2 never backtracks, so a bound on the pattern's size is a bound on its time."""
    options = re2.Options()
    options.max_mem, options.log_errors = MAX_PATTERN_MEMORY, False
    try:
        if len(pattern) <= MAX_PATTERN:
            return re2.search(pattern, host, options) is not None
    except re2.error:
        pass
    raise invalid("its allowed_host_pattern is not RE2, or is too large")
