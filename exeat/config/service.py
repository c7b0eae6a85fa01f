"""The `service` section of `exeat.yaml`: how `exeat broker` listens and knows people."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from policies.config import TokenPlace, Url
from policies.model import ONE_OR_MANY, ConfigPath, Model, Seconds

_Word = Annotated[str, StringConstraints(min_length=1, max_length=512)]
_Words = Annotated[tuple[_Word, ...], ONE_OR_MANY]
# Never a shared-key algorithm, with which whoever can check a token can also make one.
Algorithm = Literal[
    "RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"
]


class Tls(Model):
    cert_file: ConfigPath
    """PEM, the leaf first. It is read again when it changes."""
    key_file: ConfigPath
    """PEM, with no password."""


class Oidc(Model):
    issuer: Url
    """As the provider's tokens spell it. The rest is found by discovery."""
    client_id: _Word
    """Of `exeat login` and the console. Tokens must be meant for it, or for one of `audiences`."""
    client_secret: TokenPlace | None = None
    """env:NAME or file:PATH. Only the console's sign-in sends it."""
    audiences: _Words = ()
    """Further audiences, as in access tokens made for this broker."""
    algorithms: Annotated[tuple[Algorithm, ...], ONE_OR_MANY] = ("RS256", "ES256")
    """Those that a token may be signed with."""
    scopes: _Words = ("openid", "email", "offline_access")
    """What a sign-in asks for."""
    groups_claim: _Word = "groups"
    """The claim that lists a person's groups. Dots lead into objects."""
    ca_file: ConfigPath | None = None
    """Vouches for the provider's certificate, in place of the system's roots."""


class TokenReview(Model):
    """The defaults are those of a pod in the cluster."""

    audience: _Word = "exeat-broker"
    """Sidecars' tokens must be made for it, so that one made for anything else is refused."""
    api_url: Url | None = None
    """Of the API server."""
    token: TokenPlace | None = None
    """The broker's own, as env:NAME or file:PATH. It must be allowed to create tokenreviews."""
    ca_file: ConfigPath | None = None
    """Vouches for the API server's certificate."""


class ServiceConfig(Model):
    listen: _Word = "127.0.0.1:8443"
    """ADDR:PORT. Any address but loopback needs `tls`."""
    url: Url | None = None
    """Where people reach it, if that is not where it listens."""
    tls: Tls | None = None
    """Its certificate and key."""
    keys: ConfigPath | None = None
    """The folder that `exeat broker keys` fills. By default, `keys` in the state folder."""
    admin_token_sha256: Annotated[str, StringConstraints(pattern="^[0-9a-f]{64}$")] | None = None
    """The hash of a first admin's token. EXEAT_ADMIN_TOKEN_SHA256 does the same."""
    oidc: Oidc | None = None
    """The identity provider that people sign in with."""
    token_review: TokenReview | None = None
    """With it, a Kubernetes service-account token proves a sidecar's identity."""
    drain: Annotated[Seconds, Field(le=600)] = 10
    """How long requests under way may take to finish, once it is told to stop."""
    offline: Annotated[Seconds, Field(ge=1, le=3600)] = 60
    """How long a sidecar that can't reach the broker carries on."""
    report: Annotated[Seconds, Field(ge=1, le=60)] = 5
    """How often a sidecar reports what it has spent."""
    strict: bool = False
    """`broker.strict`, for every sidecar."""
