"""The revisions of Rego that people have published. The last for each team is in force."""

import base64
import hashlib
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from broker.acts import checked_reason
from broker.stores.interface import Papers
from exeat.config import Config
from exeat.config.access import EVERY, Role
from exeat.service.errors import BadRequest, Conflict, NotFound, Unavailable
from exeat.service.principal import Principal, scope_of
from exeat.spelling import suggest
from policies.bundles import Bundle
from policies.embedded import Embedded, LacksBuiltIn
from policies.errors import ExeatError
from policies.published import Layer, Rules
from policies.revisions import revision_of
from policies.team import Team

TOPIC = "policy"
MAX_ARCHIVE = 4 * 2**20
MAX_UNPACKED = 16 * 2**20  # a gateway holds every team's

_HEAD = "policy", "head"


@dataclass(frozen=True, slots=True)
class Revision:
    number: int
    team: str  # or "*"
    digest: str  # empty: the team's Rego was withdrawn
    label: str
    message: str
    by: str
    time: float
    restores: int | None = None
    in_force: bool = False


def numbers_in_force(papers: Papers) -> dict[str, int]:
    """By team."""
    head = papers.get(*_HEAD)
    return dict(head.body["teams"]) if head else {}


def rules_of(config: Config, own: Team, papers: Papers, numbers: Mapping[str, int]) -> Rules:
    layers = []
    for team, number in sorted(numbers.items()):
        if (team == EVERY or team in config.teams) and (digest := _read(papers, number).digest):
            if not (paper := papers.get("bundle", digest)):
                raise Unavailable(f"the bundle of revision {number} is gone", "push it again")
            roots = scope_of(config, [team]).roots
            whom = None if roots is None else tuple(sorted(roots))
            archive = base64.b64decode(paper.body["archive"])
            layers.append(Layer(number=number, roots=whom, archive=archive))
    enforced = own.org.bundle if own.org else None
    shadow = own.shadow.org.bundle if own.shadow else None
    revision = revision_of(enforced)
    if layers:
        whole = repr((revision, [(layer.number, layer.roots) for layer in layers])).encode()
        revision = f"r{max(numbers.values())}@{hashlib.sha256(whole).hexdigest()[:16]}"
    own_archive, shadow_archive = (each.pack() if each else None for each in (enforced, shadow))
    return Rules(revision=revision, own=own_archive, shadow=shadow_archive, layers=tuple(layers))


class Revisions:
    """As `who` may see and change them."""

    def __init__(
        self,
        papers: Papers,
        config: Config,
        who: Principal,
        record: Callable[[str, Mapping[str, object]], object],
    ) -> None:
        self._papers, self._config, self._who, self._record = papers, config, who, record

    def all(self) -> list[Revision]:
        """Those of its teams, and those for every team, oldest first."""
        latest, teams = numbers_in_force(self._papers), (EVERY, *self._config.teams)
        current = {latest.get(team) for team in teams}
        found = (_revision(paper.body) for paper in self._papers.list("revision"))
        return [replace(r, in_force=r.number in current) for r in found if self._sees(r)]

    def push(self, archive: bytes, team: str | None, message: str, cache: Path) -> Revision:
        """An empty `archive` withdraws the team's Rego."""
        team = self._chosen(team)
        if not archive:
            return self._publish(team, "", "", message)
        bundle = Bundle.unpack(archive, "the bundle")
        if sum(map(len, bundle.files.values())) > MAX_UNPACKED:
            raise BadRequest(f"the bundle unpacks to more than {MAX_UNPACKED:,} bytes")
        try:
            Embedded(bundle, cache, self._config.policy.timeout)
        except LacksBuiltIn as error:
            raise BadRequest(error.reason, "do without: a pushed revision runs embedded") from None
        body = {"version": 1, "archive": base64.b64encode(bundle.pack()).decode()}
        self._papers.put("bundle", bundle.digest, body)
        return self._publish(team, bundle.digest, bundle.label, message)

    def restore(self, number: int, message: str) -> Revision:
        if not self._sees(old := _read(self._papers, number)):
            raise _no_such(number)
        return self._publish(self._chosen(old.team), old.digest, old.label, message, number)

    def _sees(self, revision: Revision) -> bool:
        return revision.team == EVERY or self._who.has(team=revision.team)

    def _chosen(self, team: str | None) -> str:
        own = self._who.teams(Role.AUTHOR)
        if team is None:
            # Never a guess that would reach further than its author meant.
            if len(own) != 1 or (EVERY in own and self._config.teams):
                raise BadRequest("say whom it is for", "add --team NAME, or --team '*' for all")
            [team] = own
        self._who.require(Role.AUTHOR, team=team)
        if team != EVERY and team not in self._config.teams:
            hint = suggest(team, self._config.teams, "teams")
            raise NotFound(f"there is no team {team[:80]!r}", hint)
        return team

    def _publish(
        self, team: str, digest: str, label: str, message: str, restores: int | None = None
    ) -> Revision:
        """The paper of a number is written once, so whoever writes it owns that number."""
        papers, message = self._papers, checked_reason(message)
        number = max(numbers_in_force(papers).values(), default=0) + 1
        new = Revision(number, team, digest, label, message, self._who.name, time.time(), restores)
        while not papers.put("revision", _id(new.number), _body(new), if_version=0):
            new = replace(new, number=new.number + 1)
        about = {key: getattr(new, key) for key in ("team", "digest", "label", "message", "by")}
        self._record("policy_push", about | {"number": new.number, "restores": restores})
        while True:
            head = papers.get(*_HEAD)
            teams = head.body["teams"] if head else {}
            if teams.get(team, 0) > new.number:
                raise Conflict(f"revision {teams[team]} has just overtaken it", "push it again")
            body = {"version": 1, "teams": teams | {team: new.number}}
            if papers.put(*_HEAD, body, if_version=head.version if head else 0):
                return replace(new, in_force=True)


def _read(papers: Papers, number: int) -> Revision:
    if not (paper := papers.get("revision", _id(number))):
        raise _no_such(number)
    return _revision(paper.body)


def _no_such(number: int) -> ExeatError:
    return NotFound(f"there is no revision {number}", "`exeat policy revisions` lists them")


def _id(number: int) -> str:
    return f"{number:012}"


def _body(revision: Revision) -> dict[str, Any]:
    return {"version": 1, "revision": asdict(revision)}


def _revision(body: dict[str, Any]) -> Revision:
    return Revision(**body["revision"])
