"""A grant: what one link of a chain permits. The same model reads `exeat.yaml` and signed links."""

import ipaddress
import re
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from policies.hosts import HostPattern
from policies.model import ONE_OR_MANY, Model, Name, Size
from policies.paths import normalise
from policies.patterns import check_pattern

MAX_RULES = 1000


def _host(text: str) -> str:
    return str(HostPattern.parse(text))


def _method(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z_-]{0,31}", text.strip()):
        raise ValueError(f"{text!r} is not a method; write a list like [GET, POST], or omit it")
    return text.strip().upper()


def _path(text: str) -> str:
    if not text.startswith("/"):
        raise ValueError(f"{text!r} must start with /")
    if re.search(r"[?#\x00-\x1f\x7f]", text):
        raise ValueError(f"{text!r} must be a path alone: rules do not match a query or fragment")
    if "%2a" in text.lower():
        raise ValueError(f"{text!r} holds an escaped *; write a plain * to match it")
    return check_pattern(normalise(text.replace(" ", "%20")))


def _repository(text: str) -> str:
    if ":" in text:
        raise ValueError("a repository is its path on the host, like acme/app, and not a URL")
    return _path("/" + text.strip("/").removesuffix(".git"))[1:]


def _ref(text: str) -> str:
    if not text.startswith("refs/"):
        raise ValueError(f"{text!r} must be a full ref, like refs/heads/{text}")
    return check_pattern(text)


def _network(text: str) -> str:
    network = ipaddress.ip_network(text.strip())
    if isinstance(network, ipaddress.IPv6Network) and network.network_address.ipv4_mapped:
        raise ValueError(f"write {text!r} as an IPv4 range")
    return str(network)


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Host = Annotated[str, AfterValidator(_host)]
Method = Annotated[str, AfterValidator(_method)]
PathPattern = Annotated[str, AfterValidator(_path)]
Network = Annotated[str, AfterValidator(_network)]
Window = Annotated[Literal["hour", "day", "month", "total"], BeforeValidator(_lower)]


class GitRule(Model):
    """git over HTTPS. An allow rule grants fetch, and push to the refs in `push`.

    A deny rule with `push` refuses those refs, and one without refuses the repositories whole.
    """

    repos: Annotated[tuple[Annotated[str, AfterValidator(_repository)], ...], ONE_OR_MANY]
    push: Annotated[tuple[Annotated[str, AfterValidator(_ref)], ...], ONE_OR_MANY] = ()


class Rule(Model):
    """What allow and deny rules share. An omitted list matches anything; an empty one, nothing."""

    host: Host
    methods: Annotated[tuple[Method, ...] | None, ONE_OR_MANY] = None
    paths: Annotated[tuple[PathPattern, ...] | None, ONE_OR_MANY] = None
    git: GitRule | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_host(cls, value: Any) -> Any:
        if isinstance(value, dict) and "git" in value and value["git"] is None:
            raise ValueError("git is empty; name the repositories, as in git: {repos: [acme/app]}")
        return {"host": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _git_stands_alone(self) -> Self:
        if self.git and (self.methods is not None or self.paths is not None):
            raise ValueError("a git rule takes no methods or paths; put those in a second rule")
        return self

    @cached_property
    def pattern(self) -> HostPattern:
        return HostPattern.parse(self.host)

    @property
    def looks_inside(self) -> bool:
        """Whether the rule reads anything that an opaque tunnel would hide."""
        return self.methods is not None or self.paths is not None or self.git is not None


class DenyRule(Rule):
    """With no port it covers every port, so that a refusal can't be walked round."""

    @model_validator(mode="after")
    def _denies_something(self) -> Self:
        if () in (self.methods, self.paths) or (self.git and not self.git.repos):
            raise ValueError("a deny rule with an empty list denies nothing; fill or remove it")
        return self


class AllowRule(Rule):
    addresses: Annotated[tuple[Network, ...], ONE_OR_MANY] = ()
    protocol: Annotated[Literal["http", "tcp", "tls"], BeforeValidator(_lower)] = "http"
    http2: bool = False
    other_credentials: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.pattern.host == "*" and self.addresses:
            raise ValueError("* matches public hosts only; name the host that needs addresses")
        if self.protocol != "http" and self.looks_inside:
            raise ValueError(f"protocol: {self.protocol} hides methods, paths and git; remove them")
        if self.protocol == "tcp" and self.pattern.port is None:
            raise ValueError(f"protocol: tcp needs a port, as in host: {self.host}:22")
        return self


class Budget(Model):
    """A cap on bytes in both directions, for each UTC calendar window."""

    bytes: Size | None = None
    per: Window = "day"

    @model_validator(mode="after")
    def _caps_something(self) -> Self:
        if self.bytes is None:
            raise ValueError("a budget needs a cap, as in {bytes: 500MB}")
        return self


AllowRules = Annotated[tuple[AllowRule, ...], Field(max_length=MAX_RULES), ONE_OR_MANY]
DenyRules = Annotated[tuple[DenyRule, ...], Field(max_length=MAX_RULES), ONE_OR_MANY]
SecretNames = Annotated[tuple[Name, ...], ONE_OR_MANY]


class Grant(Model):
    allow: AllowRules = ()
    deny: DenyRules = ()
    secrets: SecretNames = ()
    budget: Budget | None = None

    def to_claims(self) -> dict[str, Any]:
        """The JSON form, as signed into a link. Defaults are left out, so new keys cost nothing."""
        return self.model_dump(mode="json", exclude_defaults=True)
