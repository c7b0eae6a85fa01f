"""Checking a bearer ID token, or an access token in JWT form, from the identity provider."""

import threading
import time
from contextlib import suppress
from typing import Any, Literal

import jwt
from pydantic import BaseModel

from exeat.config.service import Oidc
from exeat.office.provider import Provider
from exeat.service.errors import Unauthenticated, Unavailable
from policies.disk import authorization
from policies.errors import ExeatError

REFRESH = 300  # seconds after which the provider's keys are fetched again
RETRY = 5  # between two fetches, however many unknown keys are named
GRACE = 3600  # how long keys outlive a refresh that fails
LEEWAY = 30  # by which the provider's clock may differ
MAX_KEYS = 64


class Person(BaseModel):
    """What the provider vouched for."""

    kind: Literal["person"] = "person"
    issuer: str
    subject: str
    email: str = ""
    """Only if it is verified: anybody can type another's address into a profile."""
    groups: tuple[str, ...] = ()
    expires_at: float


class Verifier:
    """It blocks, and is safe for several threads."""

    def __init__(self, config: Oidc) -> None:
        self.config = config
        self._lock = threading.Lock()
        self._keys: list[dict[str, Any]] = []
        self._fetched = self._tried = -float("inf")
        self._problem = ""

    def provider(self) -> Provider:
        """With the client's secret, for the console's sign-in."""
        header = authorization(self.config.client_secret).get("Authorization", "")
        config, secret = self.config, header.removeprefix("Bearer ")
        return Provider(config.issuer, config.client_id, config.ca_file, secret)

    def verify(self, token: str, nonce: str | None = None) -> Person:
        claims = self._claims(token)
        if "events" in claims:  # such as a logout token, which has the same issuer and audience
            raise _refused("it is not for signing in")
        if not self._is_for_us(claims):
            raise _refused("it was given to another client")
        if nonce is not None and claims.get("nonce") != nonce:
            raise _refused("it belongs to another sign-in")
        if not (isinstance(subject := claims["sub"], str) and 0 < len(subject) <= 255):
            raise _refused("it names nobody")
        email = claims.get("email") if claims.get("email_verified") is True else None
        return Person(
            issuer=self.config.issuer,
            subject=subject,
            email=email if isinstance(email, str) and "@" in email else "",
            groups=_groups(claims, self.config.groups_claim),
            expires_at=claims["exp"],
        )

    def _is_for_us(self, claims: dict[str, Any]) -> bool:
        """Another application's token may list our client too (OIDC Core, section 3.1.3.7)."""
        named = {claims["aud"]} if isinstance(claims["aud"], str) else set(claims["aud"])
        if named & set(self.config.audiences):
            return True
        return bool(claims["azp"] == self.config.client_id) if "azp" in claims else len(named) == 1

    def _claims(self, token: str) -> dict[str, Any]:
        try:
            header = jwt.get_unverified_header(token)
            if (algorithm := header.get("alg")) not in self.config.algorithms:
                raise _refused("its algorithm is not in service.oidc.algorithms")
            for key in self._candidates(header.get("kid"), algorithm):
                with suppress(jwt.InvalidSignatureError):
                    return jwt.decode(
                        token,
                        key,
                        algorithms=[algorithm],
                        issuer=[self.config.issuer],
                        audience=[self.config.client_id, *self.config.audiences],
                        leeway=LEEWAY,
                        options={"require": ["exp", "iss", "aud", "sub"]},
                    )
        except (jwt.PyJWTError, TypeError, ValueError, RecursionError) as error:
            raise _refused(str(error)[:200].lower()) from None
        raise _refused("no key of the provider's signed it")

    def _candidates(self, kid: object, algorithm: str) -> list[jwt.PyJWK]:
        age = time.monotonic() - self._fetched
        known = age <= REFRESH + GRACE and any(kid in (None, key.get("kid")) for key in self._keys)
        # Any stranger can start a fetch, so whoever has a good key does not wait for another's.
        if (not known or age > REFRESH) and self._lock.acquire(blocking=not known):
            try:
                if time.monotonic() - self._tried > RETRY:
                    self._fetch()
            finally:
                self._lock.release()
        if time.monotonic() - self._fetched > REFRESH + GRACE:
            raise Unavailable(f"the provider's keys can't be read: {self._problem}")
        found = []
        for key in self._keys:
            fits = key.get("use", "sig") == "sig" and key.get("alg", algorithm) == algorithm
            if fits and kid in (None, key.get("kid")):
                with suppress(jwt.PyJWTError, ValueError, TypeError):  # a key of another kind
                    found.append(jwt.PyJWK(key, algorithm))
        return found

    def _fetch(self) -> None:
        provider = Provider(self.config.issuer, self.config.client_id, self.config.ca_file)
        try:
            listed = provider.get(str(provider.metadata.get("jwks_uri"))).get("keys")
            if not isinstance(listed, list):
                raise ExeatError("its jwks_uri lists no keys")
            self._keys = [key for key in listed if isinstance(key, dict)][:MAX_KEYS]
            self._fetched = time.monotonic()
        except ExeatError as error:
            self._problem = str(error)
        self._tried = time.monotonic()


def _groups(claims: dict[str, Any], name: str) -> tuple[str, ...]:
    value: Any = claims.get(name)  # some providers name a claim by a URL, dots and all
    if value is None:
        value = claims
        for part in name.split("."):
            value = value.get(part) if isinstance(value, dict) else None
    listed = value if isinstance(value, list) else [value]
    return tuple(each for each in listed if isinstance(each, str))


def _refused(why: str) -> Unauthenticated:
    return Unauthenticated(f"the provider's token is not accepted: {why}", "sign in again")
