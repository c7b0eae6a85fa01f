"""Signing in to the console: by a link on one machine; by a provider or a token on a broker."""

import asyncio
import hmac
import re
from collections.abc import AsyncIterator, Awaitable
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, unquote, urlsplit

from aiohttp import web
from pydantic import BaseModel

from exeat.console.entrance import Entrance, holding_ipv6
from exeat.console.rendering import Visit, address, see
from exeat.office.provider import Attempt
from exeat.office.tokens import TOKEN, digest
from exeat.service import sessions
from exeat.service.authentication import Authenticator
from exeat.service.credentials import Credentials, Proof
from exeat.service.errors import Forbidden, NotFound, Unauthenticated, to_wire
from exeat.service.oidc import Verifier
from exeat.service.principal import ANONYMOUS
from exeat.service.routing import ANY_ROLE, ANYONE, lifespan, route
from exeat.service.service import Service
from policies.errors import ExeatError

ATTEMPT_SECONDS = 600

# One slash, and then nothing that a browser could read as the start of another host.
_OWN_PAGE = re.compile(r"/(?:[a-z][!-\[\]-~]{0,1000}|\?[!-~]{0,1000})?")
# Apart, so that a provider that hangs keeps out nobody who has a token.
_asking_provider = ThreadPoolExecutor(4, "provider")


class Onward(BaseModel):
    next: str = ""

    @property
    def page(self) -> str:
        return self.next if _OWN_PAGE.fullmatch(self.next) else "/"


class Link(Onward):
    key: str = ""


class Token(Onward):
    token: str = ""


class Return(BaseModel):
    state: str = ""
    code: str = ""
    error: str = ""


@lifespan(only="console")
async def hold_the_port(service: Service) -> AsyncIterator[None]:
    with holding_ipv6(urlsplit(service.url).port or 80):
        yield


@route("GET", "/sign-in", to=ANYONE, page=True)
async def sign_in(service: Service, request: web.Request, query: Onward) -> web.Response:
    return _form(service, request, query.page)


@route("GET", "/sign-in/link", to=ANYONE, page=True, only="console")
async def by_link(service: Service, request: web.Request, query: Link) -> web.Response:
    entrance, url = service.part(Entrance), request.url

    async def enter() -> web.Response:
        entrance.check(query.key)
        # Only a browser says this, and only a browser shares its cookies with other servers.
        if "Sec-Fetch-Mode" in request.headers and entrance.host and url.host != entrance.host:
            return see(str(url.with_host(entrance.host)))
        entrance.spend()
        return await _admit(service, service.part(Credentials).owner, query.page)

    return await _or_again(service, request, query.page, enter())


@route("POST", "/sign-in/token", to=ANYONE, page=True, only="broker")
async def by_token(service: Service, request: web.Request, form: Token) -> web.Response:
    # For a browser too old to send Sec-Fetch-Site: no other site may sign it in as somebody.
    if (origin := request.headers.get("Origin")) and origin.partition("//")[2] not in (
        request.host,
        urlsplit(service.url).netloc,
    ):
        raise Forbidden("another site sent this request")
    credentials = service.part(Credentials)

    def check(token: str) -> Proof:
        credentials.principal(proof := credentials.proof(token))
        return proof

    async def enter() -> web.Response:
        token = form.token.strip()
        own = bool(TOKEN.fullmatch(token)) or "." not in token  # so no JWT
        proof = await service.part(Authenticator).attempt(request, token, check, own=own)
        return await _admit(service, proof, form.page)

    return await _or_again(service, request, form.page, enter())


@route("GET", "/sign-in/provider", to=ANYONE, page=True, only="broker")
async def to_provider(service: Service, request: web.Request, query: Onward) -> web.Response:
    """The attempt is kept by the browser, so strangers fill no store and any replica can end it."""
    verifier, attempt = _verifier(service), Attempt.new(_callback(service))
    scope = " ".join(each for each in verifier.config.scopes if each != "offline_access")

    async def leave() -> web.Response:
        asked = _asking_provider.submit(
            lambda: verifier.provider().authorization_url(attempt, scope)
        )
        reply = see(await asyncio.wrap_future(asked))
        kept = (attempt.state, attempt.nonce, attempt.verifier, quote(query.page, safe=""))
        _keep(service, reply, ":".join(kept), ATTEMPT_SECONDS)
        return reply

    return await _or_again(service, request, query.page, leave())


@route("GET", "/sign-in/callback", to=ANYONE, page=True, only="broker")
async def from_provider(service: Service, request: web.Request, query: Return) -> web.Response:
    verifier, kept = _verifier(service), request.cookies.get(_attempt_cookie(service), "")
    state, nonce, secret, onward = (*kept.split(":"), "", "", "")[:4]
    page = Onward(next=unquote(onward)).page

    def check(code: str) -> Proof:
        if not (state and hmac.compare_digest(digest(state), digest(query.state))):
            raise Unauthenticated("this browser did not start that sign-in, or it took too long")
        if query.error:
            raise Unauthenticated("the identity provider did not sign you in")
        try:
            attempt = Attempt(_callback(service), state, nonce, secret)
            tokens = verifier.provider().finish(attempt, code)
        except ExeatError as error:  # counted, since each is a call to the provider
            raise Unauthenticated(error.reason, error.hint) from None
        return verifier.verify(str(tokens.get("id_token")), nonce)

    async def enter() -> web.Response:
        proof = await service.part(Authenticator).attempt(request, query.code, check)
        return await _admit(service, proof, page)

    reply = await _or_again(service, request, page, enter())
    _keep(service, reply, "", 0)
    return reply


@route("POST", "/sign-out", to=ANY_ROLE, page=True)
def sign_out(service: Service, request: web.Request) -> web.Response:
    sessions.sign_out(service, request, reply := see("/sign-in"))
    return reply


async def _admit(service: Service, proof: Proof, page: str) -> web.Response:
    await asyncio.to_thread(sessions.sign_in, service, reply := see(page), proof)
    return reply


async def _or_again(
    service: Service, request: web.Request, page: str, step: Awaitable[web.Response]
) -> web.Response:
    try:
        return await step
    except ExeatError as error:
        return _form(service, request, page, error)


def _form(
    service: Service, request: web.Request, page: str, error: ExeatError | None = None
) -> web.Response:
    # By the broker's own name, since that is where the provider sends the browser back to.
    provider = service.config.service.oidc and address(f"{service.url}/sign-in/provider", next=page)
    values = {"next": page, "provider": provider, "error": error}
    status = to_wire(error)[0] if error else 200
    return Visit(service, ANONYMOUS, request).render("sign_in", values, status)


def _verifier(service: Service) -> Verifier:
    if not (verifier := service.part(Credentials).verifier):
        raise NotFound("this broker has no identity provider", "sign in with a token")
    return verifier


def _callback(service: Service) -> str:
    return f"{service.url}/sign-in/callback"


def _attempt_cookie(service: Service) -> str:
    return f"{sessions.cookie_name(service)}-attempt"


def _keep(service: Service, reply: web.Response, value: str, seconds: int) -> None:
    name, secure = _attempt_cookie(service), service.url.startswith("https:")
    reply.set_cookie(name, value, max_age=seconds, httponly=True, secure=secure, samesite="Lax")
