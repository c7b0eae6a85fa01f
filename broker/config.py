"""The `agents:` section of `exeat.yaml`: a tree of named grants, from which chains are minted."""

import difflib
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, field_validator

from policies.budgets import Budget, Window
from policies.errors import ExeatError
from policies.grants import AllowRule, AllowRules, DenyRules, Grant, SecretNames
from policies.model import LOWER_CASE, ONE_OR_MANY, Model, Name, Seconds
from policies.narrowing import excess
from policies.units import format_duration

DEFAULT_TTL = 8 * 3600
MAX_GENERATIONS = 15  # one less than a chain may hold, which leaves room for a task
MAX_CAPABILITIES = 100

Names = Annotated[tuple[Name, ...], Field(max_length=MAX_CAPABILITIES), ONE_OR_MANY]
Trust = Annotated[Literal["verified", "unverified"], LOWER_CASE]


class AgentError(ExeatError):
    """The tree of agents is broken at `agent`."""

    def __init__(self, agent: str, reason: str, hint: str = "") -> None:
        super().__init__(reason, hint)
        self.agent = agent


class TaskBudget(Budget):
    """A ticket's cap lasts as long as the ticket, unless `per` says otherwise."""

    per: Window = "total"


class GrantConfig(Model):
    """A grant as a person or an agent writes it."""

    capabilities: Names = ()
    """These grant nothing until `exeat.capabilities` has turned them into rules."""
    allow: tuple[AllowRule, ...] | Literal["inherit"] = ()
    deny: DenyRules = ()
    ask: DenyRules = ()
    secrets: SecretNames = ()
    budget: Budget | None = None

    @field_validator("allow", mode="plain")
    @classmethod
    def _rules_or_inherit(cls, value: Any) -> Any:
        # Left to a union, each mistake in a rule would also be reported as "not 'inherit'".
        word = value[0] if isinstance(value, list) and len(value) == 1 else value
        if isinstance(word, str) and word.strip().lower() == "inherit":
            return "inherit"
        return _allow_rules().validate_python(value)

    def grant(self, inherited: tuple[AllowRule, ...]) -> Grant:
        allow = inherited if self.allow == "inherit" else self.allow
        return Grant(
            allow=allow, deny=self.deny, ask=self.ask, secrets=self.secrets, budget=self.budget
        )


class AgentConfig(GrantConfig):
    parent: Name | None = None
    task_budget: TaskBudget | None = None
    ttl: Seconds | None = None
    trust: Trust = "verified"
    profile: Name | None = None


@cache
def _allow_rules() -> TypeAdapter[AllowRules]:
    return TypeAdapter(AllowRules)


def lineage(agents: Mapping[str, AgentConfig], name: str) -> list[str]:
    """The names from the root of the tree down to `name`."""
    if name not in agents:
        raise AgentError(name, f"there is no agent named {name!r}", _choices(agents, name))
    names = [name]
    while (parent := agents[names[0]].parent) is not None:
        if parent not in agents:
            reason = f"the parent of {names[0]}, {parent!r}, is not an agent"
            raise AgentError(names[0], reason, _choices(agents.keys() - {names[0]}, parent))
        if parent in names:
            circle = " -> ".join([parent, *names[: names.index(parent) + 1]])
            raise AgentError(parent, f"{parent} is its own ancestor: {circle}", "remove a parent")
        names.insert(0, parent)
        if len(names) > MAX_GENERATIONS:
            reason = f"{name} is more than {MAX_GENERATIONS} generations deep"
            raise AgentError(name, reason, "give it a parent nearer the root")
    if agents[names[0]].allow == "inherit":
        reason = f"{names[0]} has allow: inherit but no parent"
        raise AgentError(names[0], reason, "name a parent, or list its rules")
    return names


def delegations(agents: Mapping[str, AgentConfig], name: str) -> list[tuple[str, Grant, int]]:
    """The name, grant and lifetime of each link from the root down to `name`."""
    allow: tuple[AllowRule, ...] = ()
    ttl = DEFAULT_TTL
    links = []
    for each in lineage(agents, name):
        grant = agents[each].grant(inherited=allow)
        allow, ttl = grant.allow, agents[each].ttl or ttl
        links.append((each, grant, ttl))
    return links


def check_agents(agents: Mapping[str, AgentConfig]) -> list[tuple[str, str]]:
    """(agent, warning) for each thing that an agent claims and an ancestor withholds."""
    warnings = []
    for name, agent in agents.items():
        *ancestors, (_, grant, ttl) = delegations(agents, name)
        if agent.allow == "inherit":  # any excess in those rules is reported where they are written
            grant = grant.model_copy(update={"allow": ()})
        withheld_by: dict[str, str] = {}
        for ancestor, wider, longer in reversed(ancestors):
            claims = excess(grant, wider)
            if agent.ttl and ttl > longer:
                claims.append(f"a ttl of {format_duration(ttl)}")
            for claim in claims:
                withheld_by.setdefault(claim, ancestor)
        warnings += [
            (name, f"{name} claims {claim}, beyond what {ancestor} has; {ancestor}'s limit applies")
            for claim, ancestor in withheld_by.items()
        ]
    return warnings


def _choices(names: Mapping[str, object] | set[str], wanted: str) -> str:
    if close := difflib.get_close_matches(wanted, list(names), n=1):
        return f"did you mean {close[0]}?"
    return f"the agents are {', '.join(sorted(names))}" if names else "add it under agents:"
