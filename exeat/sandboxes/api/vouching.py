"""The broker tells a manager who its caller is. All of it blocks.

For the console, the broker acts with a *pass*: a random word that stands for one person, at one
host, for one call. So a host never sees that person's own credential, and can use the pass nowhere.
"""

import secrets
import time
from typing import Literal

from pydantic import BaseModel, Field

from broker.scope import Scope
from broker.stores.interface import Papers
from exeat.config import Config
from exeat.config.access import EVERY, Role, Team
from exeat.office.tokens import digest
from exeat.service.principal import Principal, scope_of, team_of

PATH = "/v1/sidecar/callers"
PASS = "exeat-pass-"
PASS_SECONDS = 900  # if the broker dies in mid-call; a profile's set-up may take this long

_KIND = "sandbox_pass"


class Shown(BaseModel):
    credential: str = Field(max_length=2**15, repr=False)


class Caller(BaseModel):
    version: Literal[1] = 1
    name: str
    kind: Literal["person", "program"]
    id: str
    roles: dict[Role, frozenset[str]]
    teams: dict[str, Team] = {}
    """Those that the host serves, each with its topmost agents there."""

    def principal(self, config: Config) -> Principal:
        """`config` is the host's own, which knows of no teams."""
        known = Config(config.project, agents=config.agents, profiles=config.profiles)
        known.teams.update(self.teams)
        launches = {
            team for role in (Role.LAUNCHER, Role.ADMIN) for team in self.roles.get(role, ())
        }
        runs = Scope() if EVERY in launches else scope_of(known, launches)
        return Principal(self.name, self.kind, self.id, self.roles, runs, config=known)


def caller_of(who: Principal) -> Caller | None:
    if who.kind not in ("person", "program"):
        return None
    return Caller(name=who.name, kind=who.kind, id=who.id, roles=dict(who.roles))


def teams_at(host: Principal, config: Config) -> dict[str, Team]:
    agents: dict[str, list[str]] = {}
    for name in config.agents:
        if host.may_run(path := config.agent_path(name)) and (team := team_of(config, path)):
            agents.setdefault(team, []).append(name)
    # Only the topmost, or a new sub-agent would change each caller's rights, and end its commands.
    return {
        team: Team(agents=tuple(name for name in names if config.agents[name].parent not in names))
        for team, names in agents.items()
    }


def issue_pass(papers: Papers, caller: Caller, identity: str) -> str:
    word = PASS + secrets.token_urlsafe(32)
    body = {"identity": identity, "caller": caller.model_dump(mode="json")}
    papers.put(_KIND, digest(word), body, expires=time.time() + PASS_SECONDS)
    return word


def read_pass(papers: Papers, word: str, host: Principal) -> Caller | None:
    paper = papers.get(_KIND, digest(word))
    if paper is None or paper.body["identity"] != host.name:
        return None
    return Caller.model_validate(paper.body["caller"])


def end_pass(papers: Papers, word: str) -> None:
    papers.delete(_KIND, digest(word))
