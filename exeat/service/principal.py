"""Who is calling, and what the configuration in force lets them see and do."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from broker.chains import LOCAL_ISSUER
from broker.scope import Scope
from exeat.config import Config
from exeat.config.access import EVERY, IdentityRule, Role
from exeat.launcher import launched_by
from exeat.service.errors import Forbidden

NOTHING = Scope(roots=frozenset())

type Roles = Mapping[Role, frozenset[str]]
"""The teams in which each is held. `EVERY` stands for all."""


@dataclass(frozen=True, slots=True)
class Pod:
    """As the API server said. The last three are empty for a token that is bound to no pod."""

    namespace: str
    service_account: str
    name: str = ""
    uid: str = ""
    node: str = ""


@dataclass(frozen=True, slots=True)
class Member:
    """A person, as the identity provider described them."""

    subject: str
    email: str
    groups: tuple[str, ...]

    def roles(self, config: Config) -> dict[Role, frozenset[str]]:
        # Some providers let people choose a subject, so one must never pass for an address.
        subjects = {f"oidc:{self.subject}"}
        if "@" not in self.subject and not self.subject.startswith("oidc:"):
            subjects.add(self.subject)
        email = self.email.lower() if self.email.isascii() and ":" not in self.email else ""
        roles: dict[Role, frozenset[str]] = {}
        for binding in config.roles:
            named = any(user in subjects or user.lower() == email for user in binding.users)
            if named or {*self.groups} & {*binding.groups}:
                role = Role(binding.role)
                roles[role] = roles.get(role, frozenset()) | {*binding.teams}
        return roles


@dataclass(frozen=True, slots=True)
class Sponsors:
    """Those whom a right came from, and with whom it ends. The broker's own machine needs none."""

    person: Member | None = None
    tokens: tuple[tuple[str, str], ...] = ()
    """Each a name and a uid."""


@dataclass(frozen=True, slots=True)
class Principal:
    name: str
    """For the log: an email address or subject, `token:NAME`, `system:serviceaccount:NS:NAME`."""
    kind: Literal["person", "program", "sidecar", "anonymous"]
    id: str = ""
    """Never another's, even after a name is reused. For a pod, it holds the pod's uid."""
    roles: Roles = field(default_factory=dict)
    runs: Scope = NOTHING
    """The agents that it may run a sidecar as."""
    gateway: bool = False
    """Whether it may have the key of the gateways' CA."""
    pod: Pod | None = None
    expires_at: float | None = None
    csrf: str = field(default="", repr=False)
    """If it came by cookie: what a form sends as `csrf`, or a script as `X-CSRF-Token`."""
    config: Config | None = field(default=None, repr=False, compare=False)
    sponsors: Sponsors = field(default=Sponsors(), repr=False)
    """Of any API token that it makes."""

    def teams(self, *roles: Role) -> frozenset[str]:
        """Where it has one of `roles`; with none named, any role. May hold `EVERY`."""
        wanted = (*roles, Role.ADMIN) if roles else tuple(Role)
        return frozenset(team for role in wanted for team in self.roles.get(role, ()))

    def has(self, *roles: Role, team: str | None = None) -> bool:
        """In `team`, or else in any. `team=EVERY` asks for the whole fleet."""
        teams = self.teams(*roles)
        return bool(teams) if team is None else not teams.isdisjoint((team, EVERY))

    def scope(self, *roles: Role) -> Scope:
        """The agents of the teams in which it has one of `roles`; with none named, any role."""
        teams = self.teams(*roles)
        if self.config is None:
            return Scope() if EVERY in teams else NOTHING
        return scope_of(self.config, teams)

    def require(self, *roles: Role, team: str = EVERY) -> None:
        if not self.has(*roles, team=team):
            where = "every team" if team == EVERY else f"the team {team}"
            raise Forbidden(f"{self.name} is not {' or '.join(roles)} of {where}", "ask an admin")

    def may_run(self, path: str, issuer: str = LOCAL_ISSUER) -> bool:
        return self.config is not None and self.runs.covers(issuer, self.config.project, path)


ANONYMOUS = Principal("anonymous", "anonymous")


def owner(config: Config | None) -> Principal:
    """Whoever can open the stores themselves, and so can do anything."""
    name, roles = launched_by(), {Role.ADMIN: frozenset([EVERY])}
    return Principal(name, "person", f"user:{name}", roles, Scope(), config=config)


def scope_of(config: Config, teams: Iterable[str]) -> Scope:
    if EVERY in (teams := set(teams)):
        return Scope()
    owned = [config.teams[name] for name in teams if name in config.teams]
    roots = frozenset(
        root for team in owned for root in roots_of(config, team.agents, team.issuers)
    )
    return Scope(config.project, roots)


def roots_of(config: Config, agents: Iterable[str], issuers: Iterable[str]) -> set[tuple[str, str]]:
    roots = {(issuer, "") for issuer in issuers if issuer in config.issuers}
    for name in agents:
        if name == EVERY or name in config.agents:
            roots.add((LOCAL_ISSUER, "" if name == EVERY else config.agent_path(name)))
    return roots


def runs_under(config: Config, rules: Iterable[IdentityRule]) -> Scope:
    roots = (root for rule in rules for root in roots_of(config, rule.agents, rule.issuers))
    return Scope(config.project, frozenset(roots))


def account_runs(config: Config, namespace: str, name: str) -> Scope:
    """What `identities:` lets a Kubernetes service account run as."""
    return runs_under(config, (r for r in config.identities if r.names_account(namespace, name)))


def team_of(config: Config, path: str, issuer: str = LOCAL_ISSUER) -> str | None:
    """The one team that owns an agent, if any does."""
    scopes = ((name, scope_of(config, [name])) for name in config.teams)
    return next((name for name, it in scopes if it.covers(issuer, config.project, path)), None)
