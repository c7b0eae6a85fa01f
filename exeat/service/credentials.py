"""From a credential to its `Principal`, under the configuration in force. All of it blocks."""

import hmac
import os
import secrets
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import jwt
from pydantic import BaseModel, Field

from broker.scope import Scope
from exeat.config import Config
from exeat.config.access import EVERY, Role
from exeat.office import tokens
from exeat.service.errors import Forbidden, Unauthenticated
from exeat.service.oidc import Person, Verifier
from exeat.service.principal import Member, Pod, Principal, Sponsors, owner, runs_under, scope_of
from exeat.service.service import Service
from exeat.service.token_review import Reviewer
from policies.errors import ExeatError

MIN_ADMIN_TOKEN = 32


class TokenHolder(BaseModel):
    kind: Literal["token"] = "token"
    name: str
    sha256: str


class Owner(BaseModel):
    """Whoever followed the link that `exeat console` printed."""

    kind: Literal["owner"] = "owner"
    console: str


type Proof = Annotated[Person | TokenHolder | Owner, Field(discriminator="kind")]
"""What a sign-in established. It holds no secret, and no role: those are looked up each time."""


class Credentials:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._verifier: Verifier | None = None
        self._reviewer: Reviewer | None = None
        self.owner = Owner(console=secrets.token_hex(16))

    @property
    def verifier(self) -> Verifier | None:
        config = self._service.config.service.oidc
        if config and not (self._verifier and self._verifier.config == config):
            self._verifier = Verifier(config)
        return self._verifier if config else None

    def bearer(self, token: str) -> Principal:
        if self._service.face == "console":
            raise Unauthenticated("a console takes no token", "use the link that it printed")
        config, claims = self._service.config, _unverified_claims(token)
        # Sorted by what it claims to be, so that no token is shown to another's judge.
        if str(claims.get("sub")).startswith("system:serviceaccount:"):
            return _of_pod(self._review(token, config), config)
        return self.principal(self.proof(token))

    def proof(self, token: str) -> Person | TokenHolder:
        """Of an API token, an enrolment token or the provider's."""
        verifier, claims = self.verifier, _unverified_claims(token)
        if verifier and claims.get("iss") == verifier.config.issuer:
            return verifier.verify(token)
        match = tokens.TOKEN.fullmatch(token)
        hashed = tokens.digest(token)
        # Guesses are never shut out, so a short one is no token, though its hash be configured.
        first = len(token) >= MIN_ADMIN_TOKEN and self._is_first_admin(hashed)
        if first or match:
            name = match[1] if match and not first else tokens.FIRST_ADMIN
            return TokenHolder(name=name, sha256=hashed)
        raise Unauthenticated("this is no kind of credential that the broker takes")

    def principal(self, proof: Proof) -> Principal:
        service, config = self._service, self._service.config
        match proof:
            case Owner() if proof == self.owner and service.face == "console":
                return owner(config)
            case Person() if (oidc := config.service.oidc) and oidc.issuer == proof.issuer:
                return _of_person(proof, config)
            case TokenHolder(name=tokens.FIRST_ADMIN) if self._is_first_admin(proof.sha256):
                name, roles = f"token:{proof.name}", {Role.ADMIN: frozenset([EVERY])}
                return _with_roles(name, "program", name, roles, None, config)
            case TokenHolder():
                found = tokens.verify(service.stores.papers, config, proof.name, proof.sha256)
                return _of_token(found, found.hashes[proof.sha256], config)
        raise Unauthenticated("the sign-in has ended", "sign in again")

    def _is_first_admin(self, hashed: str) -> bool:
        known = _first_admins(self._service.config)
        return any(hmac.compare_digest(hashed, each) for each in known)

    def _review(self, token: str, config: Config) -> Pod:
        if not (settings := config.service.token_review):
            hint = "set service.token_review in the broker's configuration"
            raise Unauthenticated("this broker takes no service-account token", hint)
        expiry = _unverified_claims(token).get("exp")
        if isinstance(expiry, int | float) and expiry <= time.time():  # whatever was remembered
            raise Unauthenticated("the service-account token has expired")
        if not (self._reviewer and self._reviewer.config == settings):
            self._reviewer = Reviewer(settings)
        return self._reviewer.review(token)


def first_admin_token() -> str:
    """Empty once its file is taken away, which is how it is revoked."""
    if not (path := os.environ.get("EXEAT_ADMIN_TOKEN_FILE")):
        return ""
    try:
        token = Path(path).read_text(errors="replace").strip()
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise ExeatError(f"can't read the first admin's token {path}: {error.strerror}") from None
    if 0 < len(token) < MIN_ADMIN_TOKEN:
        raise ExeatError(f"the token in {path} has under {MIN_ADMIN_TOKEN} characters")
    return token


def _first_admins(config: Config) -> list[str]:
    """The hashes of the tokens that the broker's own settings vouch for."""
    hashes = [config.service.admin_token_sha256, os.environ.get("EXEAT_ADMIN_TOKEN_SHA256")]
    with suppress(ExeatError):  # a file that has gone bad must not shut everybody else out
        hashes.append((token := first_admin_token()) and tokens.digest(token))
    return [each.strip().lower() for each in hashes if each and each.isascii()]


def _of_token(token: tokens.Stored, until: float, config: Config) -> Principal:
    name, unique = f"token:{token.name}", f"token:{token.name}:{token.uid}"
    if token.kind == "api":
        roles = dict.fromkeys(token.roles, frozenset(token.teams))
        who = _with_roles(name, "program", unique, roles, until, config)
        line = (*token.sponsors.tokens, (token.name, token.uid))
        return replace(who, sponsors=replace(token.sponsors, tokens=line))
    # Its maker chose its name, so `identities:` alone must not take it beyond its maker's teams.
    rules = [rule for rule in config.identities if rule.names_token(token.name)]
    runs = _both(runs_under(config, rules), scope_of(config, token.teams), config.project)
    gateway = EVERY in token.teams and any(rule.gateway for rule in rules)  # the CA is all teams'
    return Principal(name, "sidecar", unique, {}, runs, gateway, expires_at=until, config=config)


def _of_pod(pod: Pod, config: Config) -> Principal:
    name = f"system:serviceaccount:{pod.namespace}:{pod.service_account}"
    rules = [r for r in config.identities if r.names_account(pod.namespace, pod.service_account)]
    if not rules:  # every pod in the cluster can get a token for our audience
        hint = "name it under `identities:` in the broker's configuration"
        raise Forbidden(f"{name} may not run as any agent", hint)
    runs, gateway = runs_under(config, rules), any(rule.gateway for rule in rules)
    return Principal(name, "sidecar", f"{name}:{pod.uid}", {}, runs, gateway, pod, config=config)


def _of_person(person: Person, config: Config) -> Principal:
    member, unique = Member(person.subject, person.email, person.groups), f"oidc:{person.subject}"
    name = person.email if person.email and ":" not in person.email else unique
    who = _with_roles(name, "person", unique, member.roles(config), person.expires_at, config)
    return replace(who, sponsors=Sponsors(member))


def _with_roles(
    name: str,
    kind: Literal["person", "program"],
    unique: str,
    roles: dict[Role, frozenset[str]],
    until: float | None,
    config: Config,
) -> Principal:
    launches = roles.get(Role.LAUNCHER, frozenset()) | roles.get(Role.ADMIN, frozenset())
    runs = scope_of(config, launches)
    return Principal(name, kind, unique, roles, runs, expires_at=until, config=config)


def _both(one: Scope, other: Scope, project: str) -> Scope:
    inner = (
        (issuer, path)
        for narrow, wide in ((one, other), (other, one))
        for issuer, path in narrow.roots or ()
        if wide.covers(issuer, project, path)
    )
    return Scope(project, frozenset(inner))


def _unverified_claims(token: str) -> dict[str, Any]:
    try:
        return jwt.decode(token, options={"verify_signature": False})
    except (jwt.PyJWTError, ValueError, RecursionError):
        return {}
