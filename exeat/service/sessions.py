"""Signing a browser in: a cookie that names a paper, and a second secret against forged forms."""

import secrets
import time
from dataclasses import replace
from typing import Literal

from aiohttp import web
from pydantic import BaseModel

from exeat.office.tokens import digest
from exeat.service.credentials import Credentials, Proof
from exeat.service.errors import Forbidden, Unauthenticated
from exeat.service.principal import Principal
from exeat.service.service import Service

LIFE = 8 * 3600

_KIND = "session"


class _Session(BaseModel):
    version: Literal[1] = 1
    proof: Proof
    csrf: str


def sign_in(service: Service, reply: web.StreamResponse, proof: Proof) -> Principal:
    """Blocks. The cookie lasts `LIFE`, or until the token that it came from is revoked."""
    who = service.part(Credentials).principal(proof)
    if who.kind == "sidecar" or not who.has():
        raise Forbidden(f"{who.name} has no role", "ask an admin for one")
    cookie, session = secrets.token_urlsafe(32), _Session(proof=proof, csrf=secrets.token_hex(32))
    service.record(who, "sign_in", {})
    body = session.model_dump(mode="json")
    service.stores.papers.put(_KIND, digest(cookie), body, expires=time.time() + LIFE)
    # Lax, since the identity provider sends the browser back from another site.
    name, secure = cookie_name(service), service.url.startswith("https:")
    reply.set_cookie(name, cookie, max_age=LIFE, httponly=True, secure=secure, samesite="Lax")
    return replace(who, csrf=session.csrf)


def sign_out(service: Service, request: web.Request, reply: web.StreamResponse) -> None:
    """Blocks."""
    name = cookie_name(service)
    service.stores.papers.delete(_KIND, digest(request.cookies.get(name, "")))
    reply.set_cookie(name, "", max_age=0, secure=service.url.startswith("https:"))


def signed_in(service: Service, cookie: str) -> Principal:
    if not (paper := service.stores.papers.get(_KIND, digest(cookie))):
        raise Unauthenticated("the sign-in has ended", "sign in again")
    session = _Session.model_validate(paper.body)
    who = service.part(Credentials).principal(session.proof)
    until = paper.expires if who.kind == "person" else who.expires_at
    return replace(who, csrf=session.csrf, expires_at=until)


def cookie_name(service: Service) -> str:
    """No sibling host can set a `__Host-` cookie. On loopback, all ports share their cookies."""
    secure = service.url.startswith("https:")
    return "__Host-exeat" if secure else f"exeat-{digest(service.url)[:8]}"
