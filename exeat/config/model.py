"""The whole configuration, put together from the parts that each package owns."""

import hashlib
import ipaddress
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, model_validator

from broker.approvals_config import ApprovalsConfig
from broker.config import AgentConfig, GrantConfig
from broker.issuers import NOT_LOCAL, IssuerConfig
from broker.proof.config import Retention
from broker.stores.config import StoresConfig
from exeat.capabilities import catalogue
from exeat.capabilities.catalogue import Capability, Catalogue
from exeat.capabilities.registries import RegistriesConfig
from exeat.config.access import IdentityRule, RoleBinding, Team
from exeat.config.gateway import GatewayConfig
from exeat.config.joining import BrokerLink
from exeat.config.kubernetes import KubernetesConfig
from exeat.config.sandboxes import SandboxesConfig
from exeat.config.service import ServiceConfig
from exeat.outlets.config import Collector
from exeat.profiles import ConfirmedKeys, Floors, Prices, Profile
from exeat.spelling import suggest
from policies.config import PolicyConfig
from policies.errors import ExeatError
from policies.grants import Grant
from policies.hosts import HostPattern, is_address
from policies.model import Model, Name
from sidecar.config import Limits, UpstreamConfig
from tokenizer.config import SecretConfig
from tokenizer.sealed_config import TokenizerConfig

VERSION = 1
DEFAULT_FILE = Path("exeat.yaml")
AD_HOC_AGENT = "ad-hoc"


class PlainFile(Model):
    """The sections that one sandbox on one machine needs. Its validator is quicker to build."""

    version: int
    project: Name | None = None
    secrets: dict[Name, SecretConfig] = Field(default_factory=dict)
    agents: dict[Name, AgentConfig] = Field(default_factory=dict)
    capabilities: dict[Name, Capability] = Field(default_factory=dict)
    registries: RegistriesConfig = Field(default_factory=RegistriesConfig)
    issuers: dict[Annotated[Name, NOT_LOCAL], IssuerConfig] = Field(default_factory=dict)
    approvals: ApprovalsConfig = Field(default_factory=ApprovalsConfig)
    policy: PolicyConfig = Field(default_factory=PolicyConfig)
    upstream: UpstreamConfig = Field(default_factory=UpstreamConfig)
    limits: Limits = Field(default_factory=Limits)
    profiles: dict[Name, Profile] = Field(default_factory=dict)
    isolation: Floors = Field(default_factory=Floors)
    confirmed_keys: ConfirmedKeys = ()
    prices: Prices | None = None
    tokenizer: TokenizerConfig | None = None

    @model_validator(mode="before")
    @classmethod
    def _empty_sections(cls, data: dict[str, Any]) -> dict[str, Any]:
        """A section whose lines are all commented out is the same as no section."""
        known = cls.model_fields
        return {key: value for key, value in data.items() if value is not None or key not in known}


class ConfigFile(PlainFile):
    """The top level of the file."""

    broker: BrokerLink | None = None
    service: ServiceConfig = Field(default_factory=ServiceConfig)
    stores: StoresConfig = Field(default_factory=StoresConfig)
    teams: dict[Name, Team] = Field(default_factory=dict)
    roles: tuple[RoleBinding, ...] = ()
    identities: tuple[IdentityRule, ...] = ()
    retention: Retention = Field(default_factory=Retention)
    collectors: dict[Name, Collector] = Field(default_factory=dict)
    gateway: GatewayConfig = Field(default_factory=GatewayConfig)
    kubernetes: KubernetesConfig = Field(default_factory=KubernetesConfig)
    sandboxes: SandboxesConfig = Field(default_factory=SandboxesConfig)


@dataclass(frozen=True, slots=True)
class Config:
    project: str
    path: Path | None = None
    """In its real folder."""
    named: Path | None = None
    """As the user wrote it, made absolute. It may pass through links, and those may move."""
    digest: str = ""
    """SHA-256, in hex, of the very bytes that were parsed."""
    secrets: dict[str, SecretConfig] = field(default_factory=dict)
    agents: dict[str, AgentConfig] = field(default_factory=dict)
    """With their capabilities turned into rules."""
    catalogue: Catalogue = field(default_factory=Catalogue, compare=False)
    issuers: dict[str, IssuerConfig] = field(default_factory=dict)
    approvals: ApprovalsConfig = field(default_factory=ApprovalsConfig)
    policy: PolicyConfig = field(default_factory=PolicyConfig)
    upstream: UpstreamConfig = field(default_factory=UpstreamConfig)
    limits: Limits = field(default_factory=Limits)
    profiles: dict[str, Profile] = field(default_factory=dict)
    isolation: Floors = field(default_factory=Floors)
    confirmed_keys: tuple[str, ...] = ()
    prices: Prices | None = None
    tokenizer: TokenizerConfig | None = None
    broker: BrokerLink | None = None
    # Made without their validators, which `exeat run` would build only to check defaults.
    service: ServiceConfig = field(default_factory=ServiceConfig.model_construct)
    stores: StoresConfig = field(default_factory=StoresConfig.model_construct)
    teams: dict[str, Team] = field(default_factory=dict)
    roles: tuple[RoleBinding, ...] = ()
    identities: tuple[IdentityRule, ...] = ()
    retention: Retention = field(default_factory=Retention.model_construct)
    collectors: dict[str, Collector] = field(default_factory=dict)
    gateway: GatewayConfig = field(default_factory=GatewayConfig.model_construct)
    kubernetes: KubernetesConfig = field(default_factory=KubernetesConfig.model_construct)
    sandboxes: SandboxesConfig = field(default_factory=SandboxesConfig.model_construct)
    warnings: tuple[str, ...] = ()

    @property
    def sections(self) -> dict[str, Any]:
        """What the secrets' sources read of the configuration."""
        return {"tokenizer": self.tokenizer} if self.tokenizer else {}

    @property
    def sources(self) -> dict[str, SecretConfig]:
        """All whose source must stay out of a sandbox, by what to call it."""
        sources = {f"the secret {name}": secret for name, secret in self.secrets.items()}
        return sources | ({"tokenizer.open_key": self.tokenizer.secret} if self.tokenizer else {})

    @classmethod
    def ad_hoc(cls, allowed: Iterable[str]) -> Self:
        """One agent with these hosts and capabilities, in the working folder's project."""
        words = [word.strip() for text in allowed for word in _listed(text)]
        named = [word for word in words if "." not in word and word in catalogue.names()]
        rules = [_ad_hoc_rule(word) for word in words if word not in named]
        try:
            agent = AgentConfig.model_validate({"allow": rules, "capabilities": named})
        except ValidationError as error:
            raise ExeatError(f"--allow: {error.errors()[0]['msg']}") from None
        known = Catalogue()
        agents = {AD_HOC_AGENT: known.expand(agent, inherited=())}
        return cls(default_project(Path.cwd()), agents=agents, catalogue=known)

    def grant_from(self, data: Mapping[str, Any], parent: Grant | None = None) -> Grant:
        """The grant that `data` describes, in an agent's keys. It may claim more than `parent`."""
        from exeat.config.problems import in_words  # which describes the models here

        try:
            written = GrantConfig.model_validate(data)
        except ValidationError as error:
            raise ExeatError(in_words(error, GrantConfig)) from None
        if written.allow == "inherit" and parent is None:
            raise ExeatError("allow: inherit needs a parent", "list the rules")
        inherited = parent.allow if parent else ()
        return self.catalogue.expand(written, inherited).grant(inherited)

    def client_settings(self, grants: Iterable[Grant]) -> dict[str, str]:
        """The variables that point package managers at the registries that a chain may reach."""
        return self.catalogue.client_settings(list(grants))

    def choose_agent(self, name: str | None) -> str:
        """The agent that `--agent` names. It may be left out when there is only one."""
        where = self.path or "the configuration"
        if name in self.agents or (name is None and len(self.agents) == 1):
            return name or next(iter(self.agents))
        if not self.agents:
            raise ExeatError(f"{where} defines no agents", "add one under `agents:`")
        if name is None:
            raise ExeatError("name an agent with --agent", suggest("", self.agents, "agents"))
        hint = suggest(name.rpartition("/")[2], self.agents, "agents")
        raise ExeatError(f"{where} has no agent {name!r}", hint)

    def agent_path(self, name: str) -> str:
        """The names on the agent's chain, such as `lead/reviewer`."""
        parent = self.agents[name].parent
        return f"{self.agent_path(parent)}/{name}" if parent else name


def default_project(folder: Path) -> str:
    """The folder's name and a hash of where it is.

    A project holds budgets, revocations and agents' homes. By name alone, a cloned repository
    called `app` would share all three with your own `app`.
    """
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", folder.name).strip("._-")[:40] or "project"
    return f"{name}-{hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:8]}"


def _listed(text: str) -> list[str]:
    return [text] if "/" in text else text.split(",")


def _ad_hoc_rule(text: str) -> dict[str, Any]:
    authority = re.split(r"[/?#]", text.strip().split("://", 1)[-1])[0].rpartition("@")[2]
    try:
        if "://" not in text and re.fullmatch(r"[0-9a-fA-F:.\[\]]+/[0-9]+", text):
            raise ValueError(f"{text!r} is a range; name each host")
        pattern = HostPattern.parse(authority)
    except ValueError as error:
        raise ExeatError(f"--allow: {error}", "write it like --allow api.github.com") from None
    # Whoever types an address means it. A name gets no such trust: its owner picks the answer.
    addresses = []
    if pattern.host == "localhost":
        addresses = ["127.0.0.1/32", "::1/128"]
    elif is_address(pattern.host):
        addresses = [str(ipaddress.ip_network(pattern.host))]
    return {"host": str(pattern), "addresses": addresses}
