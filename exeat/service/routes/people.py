"""Signing in, and the tokens of programs and sidecars."""

from broker.chains import LOCAL_ISSUER
from exeat.config.access import Role
from exeat.office.terms import Me, SignIn
from exeat.office.tokens import NewToken, TokenInfo, TokenOrder, Tokens
from exeat.service.errors import NotFound
from exeat.service.principal import Principal
from exeat.service.routing import ANY_ROLE, ANYONE, Audience, route
from exeat.service.service import Service


@route("GET", "/v1/sign-in", to=ANYONE, only="broker")
async def sign_in(service: Service) -> SignIn:
    """The identity provider whose tokens this broker takes."""
    if not (oidc := service.config.service.oidc):
        hint = "set service.oidc, or ask an admin for a token and use `exeat login --with-token`"
        raise NotFound("this broker has no identity provider", hint)
    return SignIn(issuer=oidc.issuer, client_id=oidc.client_id, scopes=oidc.scopes)


@route("GET", "/v1/me", to=(*ANY_ROLE, Audience.SIDECAR))
async def me(service: Service, who: Principal) -> Me:
    """Who the caller is, its roles, and the agents that it may run as."""
    roles = {role: sorted(teams) for role, teams in who.roles.items()}
    roots = [(LOCAL_ISSUER, "")] if who.runs.roots is None else sorted(who.runs.roots)
    runs = [path or "*" if issuer == LOCAL_ISSUER else f"{issuer}:*" for issuer, path in roots]
    return Me(who.name, who.kind, roles, runs, who.expires_at, service.config.project)


@route("GET", "/v1/tokens", to=Role.ADMIN, only="broker")
def tokens(service: Service, who: Principal) -> list[TokenInfo]:
    """The tokens that lie wholly within the caller's teams, without their secrets."""
    return _tokens(service, who).all()


@route("POST", "/v1/tokens", to=Role.ADMIN, only="broker")
def new_token(service: Service, who: Principal, body: TokenOrder) -> NewToken:
    """Make or rotate a token. It can't have more teams than the caller, nor outlive its token."""
    return _tokens(service, who).new(body)


@route("DELETE", "/v1/tokens/{name}", to=Role.ADMIN, only="broker")
def revoke_token(service: Service, who: Principal, name: str) -> TokenInfo:
    """End a token at once, on every replica."""
    return _tokens(service, who).revoke(name)


def _tokens(service: Service, who: Principal) -> Tokens:
    return Tokens(service.stores.papers, who, service.archive.record)
