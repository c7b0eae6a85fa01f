"""Teams, who has which role in them, and which sidecars may run as which agent."""

import re
from collections.abc import Iterator, Mapping
from enum import StrEnum
from fnmatch import fnmatchcase
from itertools import combinations
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, StringConstraints, model_validator

from broker.config import AgentConfig, lineage
from exeat.spelling import suggest
from policies.model import ONE_OR_MANY, Model, Name

EVERY = "*"

Names = Annotated[tuple[Name, ...], ONE_OR_MANY]
NamesOrEvery = Annotated[
    tuple[Annotated[str, StringConstraints(pattern=r"^(\*|[A-Za-z0-9][\w.-]{0,63})$")], ...],
    ONE_OR_MANY,
]
_Words = Annotated[tuple[Annotated[str, StringConstraints(min_length=1)], ...], ONE_OR_MANY]
_TokenPattern = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9._*-]{1,64}$")]
_AccountPattern = Annotated[str, StringConstraints(pattern=r"^[a-z0-9*-]+/[a-z0-9.*-]+$")]

type Location = tuple[str | int, ...]


class Role(StrEnum):
    ADMIN = "admin"  # has every other role too, in the same teams
    AUTHOR = "author"
    LAUNCHER = "launcher"
    APPROVER = "approver"
    AUDITOR = "auditor"


def _role(value: object) -> object:
    word = value.strip().lower() if isinstance(value, str) else value
    return "author" if word in ("policy author", "policy-author", "policy_author") else word


RoleName = Annotated[
    Literal["admin", "author", "launcher", "approver", "auditor"], BeforeValidator(_role)
]


class Team(Model):
    agents: Names = ()
    """The agents that it owns, each with all below it. Their grants are the team's."""
    issuers: Names = ()
    """The outside issuers whose chains it owns."""


class RoleBinding(Model):
    role: RoleName
    """admin, author, launcher, approver or auditor."""
    teams: NamesOrEvery
    """Where the role holds. "*" is every team, and what belongs to none."""
    users: _Words = ()
    """Verified email addresses, or subjects. Write a subject that has an @ as oidc:SUBJECT."""
    groups: _Words = ()
    """From the provider's groups claim."""

    @model_validator(mode="after")
    def _names_somebody(self) -> Self:
        if not (self.users or self.groups):
            raise ValueError("a role needs users or groups")
        if any(user.count("@") > 1 and re.search(r"[\s,;]", user) for user in self.users):
            raise ValueError("write several users as a list: [one@example.com, two@example.com]")
        return self


class IdentityRule(Model):
    tokens: Annotated[tuple[_TokenPattern, ...], ONE_OR_MANY] = ()
    """Names of enrolment tokens. * stands for any run of characters."""
    service_accounts: Annotated[tuple[_AccountPattern, ...], ONE_OR_MANY] = ()
    """NAMESPACE/NAME. * stands for any run of characters in either."""
    agents: NamesOrEvery = ()
    """What they may run as, each with all below it. "*" is every configured agent."""
    issuers: Names = ()
    """The outside issuers whose chains they may present."""
    gateway: bool = False
    """They may run `exeat serve --gateway`, and so are given the key of the gateways' CA."""

    @model_validator(mode="after")
    def _names_somebody(self) -> Self:
        if not (self.tokens or self.service_accounts):
            raise ValueError("a rule needs tokens or service_accounts")
        return self

    def names_token(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.tokens)

    def names_account(self, namespace: str, name: str) -> bool:
        halves = (pattern.split("/") for pattern in self.service_accounts)
        return any(
            fnmatchcase(namespace, left) and fnmatchcase(name, right) for left, right in halves
        )


def access_problems(
    teams: Mapping[str, Team],
    roles: tuple[RoleBinding, ...],
    identities: tuple[IdentityRule, ...],
    agents: Mapping[str, AgentConfig],
    issuers: Mapping[str, object],
) -> Iterator[tuple[Location, str]]:
    """Names that stand for nothing, and what two teams both own. `agents` is a sound tree."""
    owners: list[tuple[Location, Team | IdentityRule]] = [
        *((("teams", name), team) for name, team in teams.items()),
        *((("identities", index), rule) for index, rule in enumerate(identities)),
    ]
    for at, owner in owners:
        yield from _unknown((*at, "agents"), owner.agents, agents, "agent")
        yield from _unknown((*at, "issuers"), owner.issuers, issuers, "issuer")
    for index, binding in enumerate(roles):
        yield from _unknown(("roles", index, "teams"), binding.teams, teams, "team")

    def with_ancestors(team: Team) -> set[str]:
        return {each for name in team.agents if name in agents for each in lineage(agents, name)}

    # A team's Rego applies to all that it owns, so an overlap would let it rule another's agents.
    for (first, one), (second, other) in combinations(teams.items(), 2):
        shared = with_ancestors(one) & set(other.agents) | with_ancestors(other) & set(one.agents)
        for name in sorted(shared | set(one.issuers) & set(other.issuers)):
            text = f"{first} and {second} both own {name}, or part of it; give it to one"
            yield ("teams", second), text


def _unknown(
    at: Location, names: tuple[str, ...], known: Mapping[str, object], noun: str
) -> Iterator[tuple[Location, str]]:
    for index, name in enumerate(names):
        if name != EVERY and name not in known:
            yield (*at, index), f"there is no {noun} {name!r}; {suggest(name, known, noun + 's')}"
