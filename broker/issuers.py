"""Who may sign a chain's first link beside this machine, and how much each may grant."""

import ipaddress
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from pydantic import AfterValidator, Field, TypeAdapter, ValidationInfo, model_validator
from pydantic.functional_validators import PlainValidator

from broker import jwks
from broker.chains import LOCAL_ISSUER, Chain, Issuers, UnknownIssuer, verify_chain
from broker.config import Trust
from broker.issuer_key import issuer_public_keys
from broker.keyfiles import MAX_KEYS, PREFIX, parse_public_keys, read_public_keys
from policies.errors import Code, ExeatError, Refusal
from policies.grants import AllowRule, Host, Network, SecretNames
from policies.model import ONE_OR_MANY, ConfigPath, Model, Seconds
from policies.units import format_duration

CLOCK_SKEW = 60  # seconds by which an issuer's clock may be ahead


def _key_or_file(value: Any, info: ValidationInfo) -> str | Path:
    if isinstance(value, str) and value.strip().startswith((PREFIX, "ssh-", "-----")):
        try:
            parse_public_keys(value.encode(), "this")
        except ExeatError as error:
            raise ValueError(f"{error.reason}; {error.hint}") from None
        return value
    return _file(value, info)


def _url_or_file(value: Any, info: ValidationInfo) -> str | Path:
    if not isinstance(value, str) or "://" not in value:
        return _file(value, info)
    url = urlsplit(value)
    if url.scheme != "https" or not url.hostname or "@" in url.netloc or url.port == 0:
        raise ValueError("write an https:// URL with no password in it, or a file's path")
    return value


def _file(value: Any, info: ValidationInfo) -> Path:
    return TypeAdapter(ConfigPath).validate_python(value, context=info.context)


def _outside(name: str) -> str:
    if name == LOCAL_ISSUER:
        raise ValueError(f"{LOCAL_ISSUER} is this machine's own name; choose another")
    return name


NOT_LOCAL = AfterValidator(_outside)
"""Annotates an issuer's name."""


class IssuerConfig(Model):
    keys: Annotated[
        tuple[Annotated[str | Path, PlainValidator(_key_or_file)], ...],
        Field(max_length=MAX_KEYS),
        ONE_OR_MANY,
    ] = ()
    jwks: Annotated[str | Path | None, PlainValidator(_url_or_file)] = None
    ca_file: ConfigPath | None = None
    refresh: Annotated[Seconds, Field(le=86400)] = 300

    secrets: SecretNames = ()
    addresses: Annotated[tuple[Network, ...], ONE_OR_MANY] = ()
    hosts: Annotated[tuple[Host, ...], ONE_OR_MANY] | None = None
    max_ttl: Seconds | None = None
    trust: Trust = "unverified"

    @model_validator(mode="before")
    @classmethod
    def _no_blank_bound(cls, data: Any) -> Any:
        for key in ("hosts", "max_ttl"):  # a template that left one blank would lift it
            if isinstance(data, dict) and key in data and data[key] is None:
                raise ValueError(f"{key} is empty; fill it in or remove it")
        return data

    @model_validator(mode="after")
    def _has_keys(self) -> Self:
        if not (self.keys or self.jwks):
            raise ValueError("an issuer needs keys or jwks; to stop trusting it, remove it")
        return self

    @property
    def files(self) -> list[Path]:
        """Whoever can write one of these can become the issuer."""
        return [each for each in (*self.keys, self.jwks, self.ca_file) if isinstance(each, Path)]


def verify_presented(
    tokens: Sequence[str], issuers: Mapping[str, IssuerConfig], home: Path, now: float
) -> Chain:
    """`verify_chain` under this machine's key and `issuers`, each held to its bounds."""
    chain = _verify(tokens, issuers, home, now)
    if chain.issuer != LOCAL_ISSUER and (over := list(_beyond(chain, issuers[chain.issuer], now))):
        reason = f"the issuer {chain.issuer} may not grant {'; '.join(over[:10])}"
        hint = f"ask for a narrower chain, or widen issuers.{chain.issuer} in the configuration"
        raise Refusal(Code.CHAIN_INVALID, reason, hint)
    return chain


def signer_of(
    chain: Chain, issuers: Mapping[str, IssuerConfig], home: Path, now: float
) -> Ed25519PublicKey:
    """The trusted key that signed the first link."""
    name = chain.issuer
    local = name == LOCAL_ISSUER
    for key in (
        issuer_public_keys(home) if local else _keys(name, issuers[name], home, now, False, {})
    ):
        with suppress(UnknownIssuer):
            verify_chain(chain.tokens[:1], {name: [key]}, 0)
            return key
    raise Refusal(Code.CHAIN_INVALID, f"the key that signed {chain.path} is no longer trusted")


def _verify(
    tokens: Sequence[str], issuers: Mapping[str, IssuerConfig], home: Path, now: float
) -> Chain:
    local = {LOCAL_ISSUER: issuer_public_keys(home)}
    problems: dict[str, str] = {}

    def trusted(eager: bool) -> Issuers:
        outside = issuers.items()
        return {name: _keys(name, it, home, now, eager, problems) for name, it in outside} | local

    with suppress(UnknownIssuer):  # this machine's own chains never wait for a server
        return verify_chain(tokens, local, now)
    with suppress(UnknownIssuer):
        return verify_chain(tokens, trusted(eager=False), now)
    try:  # its key may have been published since the JWKS was cached
        return verify_chain(tokens, trusted(eager=True), now)
    except UnknownIssuer as refusal:
        hint = "; ".join(problems.values()) or "list its issuer's key under `issuers:`"
        raise Refusal(refusal.code, refusal.reason, hint) from None


def _keys(
    name: str, issuer: IssuerConfig, home: Path, now: float, eager: bool, problems: dict[str, str]
) -> list[Ed25519PublicKey]:
    """A source that can't be read gives no key, and takes none from the others."""
    found = []
    for source in (*issuer.keys, *filter(None, [issuer.jwks])):
        try:
            if isinstance(source, Path):
                found += read_public_keys(source)
            elif source == issuer.jwks:
                found += jwks.keys_at(source, issuer.ca_file, issuer.refresh, home, now, eager)
            else:
                found += parse_public_keys(source.encode(), "a key")
        except ExeatError as error:
            problems[name] = f"issuer {name}: {error.reason}"
    return found


def _beyond(chain: Chain, issuer: IssuerConfig, now: float) -> Iterator[str]:
    """Every link must allow a request, so one link within a bound holds the chain to it."""
    yield from (f"the secret {name}" for name in sorted(chain.secrets - set(issuer.secrets)))
    for outside in (_hosts_outside, _addresses_outside):
        by_link = [
            dict.fromkeys(claim for rule in link.grant.allow for claim in outside(rule, issuer))
            for link in chain.links
        ]
        yield from by_link[-1] if all(by_link) else ()
    if issuer.max_ttl and chain.expires_at - now > issuer.max_ttl + CLOCK_SKEW:
        yield f"a ttl of more than {format_duration(issuer.max_ttl)}"


def _hosts_outside(rule: AllowRule, issuer: IssuerConfig) -> Iterator[str]:
    if issuer.hosts is None:
        return
    bounds = [AllowRule(host=host) for host in issuer.hosts]
    ports = {
        port for bound in bounds if bound.pattern.matches(rule.pattern.host) for port in bound.ports
    }
    if not ports.issuperset(rule.ports):
        yield f"the host {rule.host}"


def _addresses_outside(rule: AllowRule, issuer: IssuerConfig) -> Iterator[str]:
    bounds = [ipaddress.ip_network(text) for text in issuer.addresses]
    for claimed in map(ipaddress.ip_network, rule.addresses):
        if not any(claimed[0] in bound and claimed[-1] in bound for bound in bounds):
            yield f"the addresses {claimed}"
