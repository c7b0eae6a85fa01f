"""Delegation chains: signing one link, and verifying a whole chain. See `docs/chains.md`."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, field, replace
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

import jwt
import orjson
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from pydantic import Field, StrictBool, StrictInt, ValidationError

from broker import keys
from policies.errors import Code, Refusal
from policies.grants import Grant
from policies.model import Model, Name

VERSION = 1
LOCAL_ISSUER = "local"
MAX_DEPTH = 16
MAX_CHAIN_BYTES = 1024 * 1024
MAX_PROJECT = 1024
LINK_TYPE = "exeat-link+jwt"  # so that no other JWT from the same key passes (RFC 8725, 3.11)

type Issuers = Mapping[str, Sequence[Ed25519PublicKey]]
"""Trusted keys by issuer name. Accounts follow the name, so that keys can rotate."""

# The signature's last character has spare bits, which would give one link several spellings.
_COMPACT = re.compile(r"[\w-]+\.[\w-]+\.[\w-]{85}[AQgw]", re.ASCII)
_VERIFIED = object()
_Time = Annotated[StrictInt, Field(ge=0, lt=2**37)]


class UnknownIssuer(Refusal):
    """No trusted key signed the first link. Newer keys may change that."""


class _Jwk(Model):
    kty: Literal["OKP"]
    crv: Literal["Ed25519"]
    x: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{43}$")]


class _Confirmation(Model):
    jwk: _Jwk  # RFC 7800 section 3.2


class _Claims(Model):
    """An unknown claim refuses the link: it may be a restriction that this version can't apply."""

    v: Annotated[StrictInt, Field(ge=VERSION, le=VERSION)]
    sub: Name
    grant: Grant
    iat: _Time
    exp: _Time
    cnf: _Confirmation
    iss: Annotated[str, Field(min_length=1, max_length=256)] | None = None
    project: Annotated[str, Field(min_length=1, max_length=MAX_PROJECT)] | None = None
    prev: str | None = None
    task: StrictBool = False
    trust: Literal["unverified"] | None = None  # no link can claim to be verified
    vouches: Annotated[tuple[Name, ...], Field(max_length=MAX_DEPTH - 1)] = ()


@dataclass(frozen=True, slots=True)
class Link:
    id: str
    name: str
    grant: Grant = field(repr=False)
    expires_at: int
    holder: Ed25519PublicKey = field(repr=False, compare=False)
    token: str = field(repr=False)
    task: bool = False
    vouches: tuple[str, ...] = ()
    """On a first link: the names that its issuer gave to the links that follow."""
    unverified: bool = False


@dataclass(frozen=True, slots=True)
class Chain:
    """Links that `verify_chain` has accepted. Nothing else can make one."""

    proof: InitVar[object]
    id: str  # the last link's, which commits to all before it
    links: tuple[Link, ...] = field(compare=False, repr=False)
    issuer: str
    project: str
    name: str  # the last link's
    path: str
    task: str | None
    trust: str
    expires_at: int  # the earliest
    secrets: frozenset[str]  # those that every link grants

    def __post_init__(self, proof: object) -> None:
        if proof is not _VERIFIED:
            raise TypeError("a Chain comes only from verify_chain()")

    @property
    def tokens(self) -> list[str]:
        return [link.token for link in self.links]

    @property
    def paths(self) -> list[str]:
        """The path of each link, root first: `lead`, `lead/reviewer`."""
        names = self.path.split("/")
        return ["/".join(names[: depth + 1]) for depth in range(len(names))]

    @property
    def assigned(self) -> str:
        """As much of `path` as the issuer vouched for. A holder may have chosen any of the rest."""
        root, *below = self.links
        names = [root.name]
        for link, vouched in zip(below, root.vouches, strict=False):
            if link.name != vouched or link.task:
                break
            names.append(link.name)
        return "/".join(names)

    def unverified(self) -> Self:
        return replace(self, proof=_VERIFIED, trust="unverified")

    def ended(self, now: float) -> Self:
        """The same chain, expired by `now` and with no secrets, for when trust in it is lost."""
        at = min(int(now), self.expires_at)
        links = tuple(replace(link, expires_at=min(at, link.expires_at)) for link in self.links)
        return replace(self, proof=_VERIFIED, links=links, expires_at=at, secrets=frozenset())


def sign_link(
    signer: keys.Signer,
    *,
    name: str,
    grant: Grant,
    holder: Ed25519PublicKey,
    issued_at: int,
    expires_at: int,
    issuer: str | None = None,
    project: str | None = None,
    previous: str | None = None,
    task: bool = False,
    vouches: Sequence[str] = (),
    unverified: bool = False,
) -> str:
    """A first link names `issuer` and `project`; any other follows the token `previous`."""
    claims = {
        "v": VERSION,
        "iss": issuer,
        "project": project,
        "prev": previous and link_id(previous),
        "sub": name,
        "task": task or None,
        "trust": "unverified" if unverified else None,
        "vouches": list(vouches) or None,
        "grant": grant.to_claims(),
        "iat": issued_at,
        "exp": expires_at,
        "cnf": {"jwk": keys.to_jwk(holder)},
    }
    present = {claim: value for claim, value in claims.items() if value is not None}
    header = {"alg": "EdDSA", "kid": keys.key_id(signer.public_key()), "typ": LINK_TYPE}
    # RFC 7515 section 7.1. PyJWT signs only with a key that it holds, and Vault's never leaves.
    parts = (json.dumps(part, separators=(",", ":")).encode() for part in (header, present))
    signed = ".".join(map(keys.encode, parts))
    return f"{signed}.{keys.encode(signer.sign(signed.encode()))}"


def link_id(token: str) -> str:
    """The SHA-256 of what was signed."""
    return hashlib.sha256(token.rpartition(".")[0].encode()).hexdigest()


def verify_chain(tokens: Sequence[str], issuers: Issuers, now: float) -> Chain:
    """Raises `Refusal` unless a trusted issuer signed the first link and each holder the next."""
    _check_size(tokens)
    root = _read(tokens[0], 1, [key for trusted in issuers.values() for key in trusted])
    if root.iss is None or root.project is None or root.prev is not None or root.task:
        raise _invalid("link 1 is not the start of a chain")
    issuer = _issuer(tokens[0], root.iss, issuers)
    links = [_link(tokens[0], root)]
    for token in tokens[1:]:
        links.append(_next_link(links, token))
    return _chain(links, issuer, root.project, now)


def append_link(chain: Chain, token: str, now: float) -> Chain:
    """As `verify_chain` of the two together, without checking `chain`'s signatures again."""
    _check_size([*chain.tokens, token])
    links = [*chain.links, _next_link(chain.links, token)]
    longer = _chain(links, chain.issuer, chain.project, now)
    return longer if chain.trust == "verified" else longer.unverified()


def _check_size(tokens: Sequence[str]) -> None:
    if not 0 < len(tokens) <= MAX_DEPTH:
        raise _invalid(f"it has {len(tokens)} links, and must have 1 to {MAX_DEPTH}")
    if sum(map(len, tokens)) > MAX_CHAIN_BYTES:
        raise _invalid(f"it is larger than {MAX_CHAIN_BYTES} bytes")


def _issuer(token: str, claimed: str, issuers: Issuers) -> str:
    if _payload(token, 1, issuers.get(claimed, ())) is not None:
        return claimed
    # Every machine calls itself `local`. Another's chains go by the name its key is trusted under.
    names = [name for name, trusted in issuers.items() if _payload(token, 1, trusted) is not None]
    if claimed != LOCAL_ISSUER:
        raise _invalid(f"link 1 names the issuer {claimed!r}, but another signed it", UnknownIssuer)
    if len(names) > 1:
        raise _invalid(f"the key that signed link 1 belongs to both {names[0]} and {names[1]}")
    return names[0]


def _next_link(links: Sequence[Link], token: str) -> Link:
    number = len(links) + 1
    claims = _read(token, number, [links[-1].holder])
    of_an_issuer = claims.iss or claims.project or claims.vouches
    if claims.prev != links[-1].id or of_an_issuer:
        raise _invalid(f"link {number} does not follow link {number - 1}")
    return _link(token, claims)


def _chain(links: Sequence[Link], issuer: str, project: str, now: float) -> Chain:
    first_to_end = min(links, key=lambda link: link.expires_at)
    if now >= first_to_end.expires_at:
        when = datetime.fromtimestamp(first_to_end.expires_at, UTC)
        reason = f"the link for {first_to_end.name} expired at {when:%Y-%m-%d %H:%M:%S} UTC"
        raise Refusal(Code.CHAIN_EXPIRED, reason, "start the agent again, or raise its ttl")
    return Chain(
        _VERIFIED,
        id=links[-1].id,
        links=tuple(links),
        issuer=issuer,
        project=project,
        name=links[-1].name,
        path="/".join(link.name for link in links),
        task=next((link.name for link in links if link.task), None),
        trust="unverified" if any(link.unverified for link in links) else "verified",
        expires_at=first_to_end.expires_at,
        secrets=frozenset.intersection(*(frozenset(link.grant.secrets) for link in links)),
    )


def _read(token: str, number: int, signers: Sequence[Ed25519PublicKey]) -> _Claims:
    payload = _payload(token, number, signers)
    if payload is None:
        if number == 1:
            raise _invalid("link 1 was not signed by a trusted issuer", UnknownIssuer)
        raise _invalid(f"link {number} was not signed by the holder of link {number - 1}")
    try:
        claims: Any = orjson.loads(payload)
        version = claims.get("v") if isinstance(claims, dict) else None
        if isinstance(version, int) and version > VERSION:
            reason = f"link {number} has version {version}, and this exeat reads {VERSION}"
            raise Refusal(Code.CHAIN_INVALID, reason, "upgrade exeat")
        return _Claims.model_validate(claims)
    except orjson.JSONDecodeError:
        raise _invalid(f"link {number} does not hold JSON") from None
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise _invalid(f"link {number} has a bad claim {where[:80]!r}: {first['msg']}") from None


def _payload(token: str, number: int, signers: Sequence[Ed25519PublicKey]) -> bytes | None:
    """What one of `signers` signed. No claim is parsed before its signature has been checked."""
    if not _COMPACT.fullmatch(token):
        raise _invalid(f"link {number} is not a JWT with an Ed25519 signature")
    for key in signers:
        try:
            signed = jwt.PyJWS().decode_complete(token, key, algorithms=["EdDSA"])
        except jwt.InvalidSignatureError:
            continue
        except (jwt.PyJWTError, TypeError, RecursionError):
            raise _invalid(f"link {number} is not a JWT with an Ed25519 signature") from None
        if signed["header"].get("typ") != LINK_TYPE:
            raise _invalid(f"link {number} is a JWT of some other type")
        return bytes(signed["payload"])
    return None


def _link(token: str, claims: _Claims) -> Link:
    holder = Ed25519PublicKey.from_public_bytes(keys.decode(claims.cnf.jwk.x))
    marks = claims.task, claims.vouches, claims.trust is not None
    return Link(link_id(token), claims.sub, claims.grant, claims.exp, holder, token, *marks)


def _invalid(why: str, kind: type[Refusal] = Refusal) -> Refusal:
    return kind(Code.CHAIN_INVALID, f"the chain is not valid: {why}", "ask for a new chain")
