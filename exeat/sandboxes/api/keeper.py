"""What the manager's routes work with, and the checks that each begins with."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from exeat.config.access import EVERY, Role
from exeat.sandboxes import terms
from exeat.sandboxes.api import access
from exeat.sandboxes.api.currency import Currency
from exeat.sandboxes.execution import Execution
from exeat.sandboxes.manager import Manager
from exeat.sandboxes.site import seen_through
from exeat.sandboxes.terms import SandboxInfo
from exeat.service.errors import Forbidden
from exeat.service.principal import Principal, team_of
from exeat.station import Station

type Rule = Callable[[Principal, SandboxInfo], bool]

_NEEDS: dict[Rule, str] = {
    access.may_use: "a launcher whom it is open to, and who may run every agent that it has",
    access.may_stop: "its owner, an admin of its team, or a launcher who may use it",
    access.may_remove: "its owner, or an admin of its team",
}


class Started(NamedTuple):
    execution: Execution
    who: Principal


@dataclass(eq=False)
class Keeper:
    station: Station
    manager: Manager
    currency: Currency
    commands: dict[str, Started] = field(default_factory=dict)
    _lasting: WeakKeyDictionary[Execution, tuple[str, Principal]] = field(
        default_factory=WeakKeyDictionary
    )
    _turns: WeakValueDictionary[str, asyncio.Lock] = field(default_factory=WeakValueDictionary)

    async def find(self, who: Principal, name: str, rule: Rule = access.may_see) -> SandboxInfo:
        """A sandbox that the caller may not see is refused as one that does not exist."""
        info = await self.manager.get(name)
        if not access.may_see(who, info):
            reason = f"there is no sandbox {name[:80]!r}"
            raise terms.NotFound(reason, "`exeat sandbox list` shows them")
        if not rule(who, info):
            reason = f"{who.name} may not do that to the sandbox {info.name}"
            raise Forbidden(reason, f"that is for {_NEEDS[rule]}")
        return info

    @asynccontextmanager
    async def using(self, who: Principal, name: str) -> AsyncIterator[SandboxInfo]:
        """Meanwhile no other caller attaches an agent, which the check would have missed."""
        identifier = (await self.find(who, name)).id
        async with self._turns.setdefault(identifier, asyncio.Lock()):
            yield await self.find(who, identifier, access.may_use)

    def enter(self, execution: Execution, sandbox: str, who: Principal) -> str:
        """Returns its id in `commands`. Whose it is stays known while it has a process."""
        self.commands[identifier := os.urandom(16).hex()] = Started(execution, who)
        self._lasting[execution] = sandbox, who
        return identifier

    async def attach(self, who: Principal, name: str, agent: str, task: str | None) -> SandboxInfo:
        require_agent(who, agent)
        path = self.station.config.agent_path(self.station.config.choose_agent(agent))
        async with self.using(who, name) as info:
            # Or what somebody has left running would come to have this agent's network.
            for execution, (sandbox, starter) in list(self._lasting.items()):
                if sandbox == info.id and not starter.may_run(path):
                    execution.stop("killed")
                    await execution.gone.wait()
            return await seen_through(self.manager.attach(info.id, agent, task, by=who.name))


def may_attach(who: Principal, agent: str) -> bool:
    config = who.config
    return config is not None and agent in config.agents and who.may_run(config.agent_path(agent))


def require_agent(who: Principal, agent: str) -> None:
    if who.config and who.has(Role.LAUNCHER, team=EVERY):
        who.config.choose_agent(agent)
    # To others, an agent that does not exist is refused alike, so that no team's names are told.
    if not may_attach(who, agent):
        reason = f"{who.name} is not a launcher of a team with the agent {agent} on this host"
        raise Forbidden(reason, "check the name, or ask an admin")


def may_choose(who: Principal, profile: str) -> bool:
    """A set-up leaves behind what its agent fetched, which is for that agent's team."""
    found = who.config.profiles.get(profile) if who.config else None
    agent = found.setup_agent if found else None
    return agent is None or _team_of(who, agent) is None or may_attach(who, agent)


def choose_team(who: Principal, team: str | None, agent: str | None) -> str | None:
    team = team or _team_of(who, agent)
    if who.has(Role.LAUNCHER, team=EVERY):
        return team
    own = sorted(who.teams(Role.LAUNCHER).intersection(who.config.teams if who.config else ()))
    if team is None and len(own) == 1:
        return own[0]
    if team not in own:
        hint = f"name one of the teams {', '.join(own)}" if own else "ask an admin"
        raise Forbidden(f"{who.name} is not a launcher of that team on this host", hint)
    return team


def _team_of(who: Principal, agent: str | None) -> str | None:
    config = who.config
    known = config and config.teams and agent in config.agents
    return team_of(config, config.agent_path(agent)) if config and agent and known else None
