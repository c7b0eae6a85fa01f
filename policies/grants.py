"""A grant: what one link of a chain permits. The same model reads `exeat.yaml` and signed links."""

import ipaddress
import re
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from policies.budgets import Budget
from policies.hosts import WEB_PORTS, Endpoint, HostPattern
from policies.intents import GitRule, GraphqlRule, JsonRpcRule, McpRule
from policies.model import LOWER_CASE, ONE_OR_MANY, Model, Name
from policies.paths import path_pattern

MAX_RULES = 1000

_INTENTS = {
    "git": "{repos: [acme/app]}",
    "graphql": "{operations: [query]}",
    "mcp": "{tools: [search]}",
    "jsonrpc": "{methods: [eth_call]}",
}


def _host(text: str) -> str:
    return str(HostPattern.parse(text))


def _method(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z_-]{0,31}", text.strip()):
        raise ValueError(f"{text!r} is not a method; write a list like [GET, POST], or omit it")
    return text.strip().upper()


def _network(text: str) -> str:
    network = ipaddress.ip_network(text.strip())
    if isinstance(network, ipaddress.IPv6Network) and network.network_address.ipv4_mapped:
        raise ValueError(f"write {text!r} as an IPv4 range")
    return str(network)


Host = Annotated[str, AfterValidator(_host)]
Method = Annotated[str, AfterValidator(_method)]
PathPattern = Annotated[str, AfterValidator(path_pattern)]
Network = Annotated[str, AfterValidator(_network)]


class Rule(Model):
    """What all rules share. An omitted list matches anything; an empty one, nothing."""

    host: Host
    methods: Annotated[tuple[Method, ...] | None, ONE_OR_MANY] = None
    paths: Annotated[tuple[PathPattern, ...] | None, ONE_OR_MANY] = None
    git: GitRule | None = None
    graphql: GraphqlRule | None = None
    mcp: McpRule | None = None
    jsonrpc: JsonRpcRule | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_host(cls, value: Any) -> Any:
        for key, example in _INTENTS.items():
            if isinstance(value, dict) and key in value and value[key] is None:
                raise ValueError(f"{key} is empty; write it like {key}: {example}")
        return {"host": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_intent(self) -> Self:
        named = [key for key in _INTENTS if getattr(self, key)]
        if len(named) > 1:
            raise ValueError(f"{named[0]} and {named[1]} each need a rule of their own")
        if self.git and (self.methods is not None or self.paths is not None):
            raise ValueError("a git rule takes no methods or paths; put those in a second rule")
        # On any other path, a body that merely looks like a call could mean something else.
        if self.reads and self.paths is None:
            raise ValueError(f"say where the service is, as in paths: [/{named[0]}]")
        return self

    @property
    def reads(self) -> Literal["graphql", "rpc"] | None:
        """The kind of call for which the rule needs a request's whole body."""
        return "graphql" if self.graphql else "rpc" if self.mcp or self.jsonrpc else None

    @cached_property
    def pattern(self) -> HostPattern:
        return HostPattern.parse(self.host)

    @property
    def looks_inside(self) -> bool:
        """Whether the rule reads anything that an opaque tunnel would hide."""
        return self.methods is not None or self.paths is not None or self.git is not None


class DenyRule(Rule):
    """Also an ask rule. With no port it covers every port, so that it can't be walked round."""

    @model_validator(mode="after")
    def _denies_something(self) -> Self:
        git, graphql, mcp = self.git, self.graphql, self.mcp
        lists = [
            *(self.methods, self.paths),
            *((git.repos, git.actions) if git else ()),
            *((graphql.operations, graphql.fields) if graphql else ()),
            mcp and mcp.tools + mcp.methods,
            self.jsonrpc and self.jsonrpc.methods,
        ]
        if () in lists:
            raise ValueError("with an empty list this rule denies nothing; fill or remove it")
        if git and git.actions and not git.push:
            raise ValueError("actions needs the refs that it is about, as in push: [refs/**]")
        return self


class AllowRule(Rule):
    addresses: Annotated[tuple[Network, ...], ONE_OR_MANY] = ()
    protocol: Annotated[Literal["http", "tcp", "tls"], LOWER_CASE] = "http"
    http2: bool = False
    other_credentials: bool = False

    @property
    def ports(self) -> tuple[int, ...]:
        return (self.pattern.port,) if self.pattern.port else WEB_PORTS

    def applies_to(self, endpoint: Endpoint) -> bool:
        return endpoint.port in self.ports and self.pattern.matches(endpoint.host)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.pattern.host == "*" and self.addresses:
            raise ValueError("* matches public hosts only; name the host that needs addresses")
        if self.protocol != "http" and self.looks_inside:
            raise ValueError(f"protocol: {self.protocol} hides methods, paths and git; remove them")
        if self.protocol == "tcp" and self.pattern.port is None:
            raise ValueError(f"protocol: tcp needs a port, as in host: {self.host}:22")
        return self


AllowRules = Annotated[tuple[AllowRule, ...], Field(max_length=MAX_RULES), ONE_OR_MANY]
DenyRules = Annotated[tuple[DenyRule, ...], Field(max_length=MAX_RULES), ONE_OR_MANY]
SecretNames = Annotated[tuple[Name, ...], ONE_OR_MANY]


class Grant(Model):
    allow: AllowRules = ()
    deny: DenyRules = ()
    ask: DenyRules = ()
    """Of what is allowed, what must wait for a person's approval."""
    secrets: SecretNames = ()
    budget: Budget | None = None

    def to_claims(self) -> dict[str, Any]:
        """The JSON form, as signed into a link. Defaults are left out, so new keys cost nothing."""
        return self.model_dump(mode="json", exclude_defaults=True)
