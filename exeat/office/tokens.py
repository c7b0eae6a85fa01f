"""API tokens and enrolment tokens. Only a hash of each is kept."""

import hashlib
import hmac
import re
import secrets
import time
from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from broker.stores.interface import Papers
from exeat.config import Config
from exeat.config.access import EVERY, NamesOrEvery, Role, RoleName
from exeat.office.client import BrokerClient, segment
from exeat.service.errors import BadRequest, Conflict, Forbidden, NotFound, Unauthenticated
from exeat.service.principal import Principal, Sponsors
from exeat.spelling import suggest
from policies.model import Model, Name
from policies.units import format_duration

DAY = 86400
DEFAULT_TTL, MAX_TTL = 90 * DAY, 366 * DAY
OVERLAP = 600  # seconds for which a token that was rotated still works
MAX_SPONSORS = 8  # tokens that one may descend from; each is read at each request
LISTED_AFTER_EXPIRY = 7 * DAY
FIRST_ADMIN = "first-admin"
TOKEN = re.compile(r"exeat_[0-9a-f]{48}_([A-Za-z0-9][A-Za-z0-9._-]{0,63})")

_KIND = "token"


class TokenOrder(Model):
    name: Name
    roles: Annotated[tuple[RoleName, ...], Field(max_length=len(Role))] = ()
    enrolment: bool = False
    teams: Annotated[NamesOrEvery, Field(max_length=1000)] = ()
    """By default, all in which its maker is admin."""
    ttl: Annotated[int, Field(gt=0, le=MAX_TTL)] | None = None
    rotate: bool = False
    """A new secret for the token of this name, which keeps its identity and rights."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if bool(self.roles) + self.enrolment + self.rotate != 1 or (self.rotate and self.teams):
            raise ValueError("give roles, or enrolment, or rotate alone")
        return self


class TokenInfo(BaseModel):
    name: str
    kind: Literal["api", "enrolment"]
    roles: tuple[Role, ...]
    teams: tuple[str, ...]
    created: float
    expires: float
    by: str
    orphaned: bool = False
    """It no longer works, because of whoever made it."""


class NewToken(TokenInfo):
    token: str
    """Shown this once."""


class Stored(TokenInfo):
    version: Literal[1] = 1
    uid: str
    hashes: dict[str, float]
    """With the time until which each is good."""
    sponsors: Sponsors = Sponsors()

    def info(self) -> TokenInfo:
        return TokenInfo.model_validate(self.model_dump())

    def is_orphaned(self, papers: Papers, config: Config | None) -> bool:
        """Else an admin who has left, or a thief, would keep their rights in another token."""
        if (person := self.sponsors.person) and config:
            held = person.roles(config).get(Role.ADMIN, frozenset())
            # A team that no longer exists can be nobody's, and gives nothing.
            if not held or (EVERY not in held and {*self.teams} & {EVERY, *config.teams} - held):
                return True
        makers = ((_read(papers, name), uid) for name, uid in self.sponsors.tokens)
        return not all(it and it.uid == uid and time.time() < it.expires for it, uid in makers)


def digest(token: str) -> str:
    """A token is too random to guess, so a slow hash would add nothing."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def verify(papers: Papers, config: Config, name: str, hashed: str) -> Stored:
    if found := _read(papers, name):
        for known, until in found.hashes.items():
            if not hmac.compare_digest(known, hashed):
                continue
            if time.time() >= until:
                raise Unauthenticated(f"the token {name} has expired", "ask for another")
            if found.is_orphaned(papers, config):
                reason = f"the token {name} ended with the rights of whoever made it"
                raise Unauthenticated(reason, "ask an admin to rotate it")
            return found
    raise Unauthenticated("the token is not one of this broker's, or was revoked")


def _read(papers: Papers, name: str) -> Stored | None:
    paper = papers.get(_KIND, name)
    return Stored.model_validate(paper.body) if paper else None


class RemoteTokens:
    def __init__(self, client: BrokerClient) -> None:
        self._client = client

    def all(self) -> list[TokenInfo]:
        return self._client.get("/v1/tokens", list[TokenInfo])

    def new(self, order: TokenOrder) -> NewToken:
        return self._client.post("/v1/tokens", NewToken, order)

    def revoke(self, name: str) -> TokenInfo:
        return self._client.call("DELETE", f"/v1/tokens/{segment(name)}", TokenInfo)


class Tokens:
    """Those that `who` may manage: all whose teams it is admin of."""

    def __init__(
        self, papers: Papers, who: Principal, record: Callable[[str, Mapping[str, object]], object]
    ) -> None:
        self._papers, self._who, self._record = papers, who, record

    def all(self) -> list[TokenInfo]:
        found = (Stored.model_validate(paper.body) for paper in self._papers.list(_KIND))
        papers, config = self._papers, self._who.config
        return [
            each.info().model_copy(update={"orphaned": each.is_orphaned(papers, config)})
            for each in found
            if self._manages(each.teams)
        ]

    def new(self, order: TokenOrder) -> NewToken:
        now, paper = time.time(), self._papers.get(_KIND, order.name)
        token = f"exeat_{secrets.token_hex(24)}_{order.name}"
        expires = self._expiry(order.ttl, now)
        old = Stored.model_validate(paper.body) if paper else None
        if order.rotate:
            old = self._managed(old, order.name)
            going = {key: min(at, now + OVERLAP) for key, at in old.hashes.items() if at > now}
            if old.is_orphaned(self._papers, self._who.config):
                going = {}  # or whoever has left would be let back in
            changes = {"hashes": going | {digest(token): expires}, "by": self._who.name}
            new = old.model_copy(update=changes | {"created": now, "expires": expires})
        elif order.name == FIRST_ADMIN or (old and old.expires > now):
            hint = "choose another name, or give that one a new secret with --rotate"
            raise Conflict(f"there is already a token named {order.name}", hint)
        else:
            new = Stored(
                name=order.name,
                kind="enrolment" if order.enrolment else "api",
                roles=tuple(dict.fromkeys(map(Role, order.roles))),
                teams=self._teams(order.teams),
                created=now,
                expires=expires,
                by=self._who.name,
                uid=secrets.token_hex(8),
                hashes={digest(token): expires},
            )
        if new.kind == "api":  # a fleet's machines must not stop because somebody has left
            new.sponsors = self._sponsors(new)
        self._note("token_rotate" if order.rotate else "token_new", new)  # first: none unrecorded
        body, until = new.model_dump(mode="json"), expires + LISTED_AFTER_EXPIRY
        version = paper.version if paper else 0
        if not self._papers.put(_KIND, new.name, body, expires=until, if_version=version):
            raise Conflict(f"somebody else has just changed the token {new.name}", "try again")
        return NewToken(**new.info().model_dump(), token=token)

    def revoke(self, name: str) -> TokenInfo:
        while True:
            paper = self._papers.get(_KIND, name)
            found = self._managed(Stored.model_validate(paper.body) if paper else None, name)
            if paper and self._papers.delete(_KIND, name, if_version=paper.version):
                self._note("token_revoke", found)  # last: a broken log must not keep it alive
                return found.info()

    def _manages(self, teams: tuple[str, ...]) -> bool:
        return all(self._who.has(Role.ADMIN, team=team) for team in teams)

    def _managed(self, found: Stored | None, name: str) -> Stored:
        if found and self._manages(found.teams):
            return found
        hint = suggest(name, [each.name for each in self.all()], "tokens")
        if name == FIRST_ADMIN:
            hint = "it ends when it is taken out of the broker's settings"
        raise NotFound(f"there is no token named {name[:80]!r}", hint)

    def _teams(self, asked: tuple[str, ...]) -> tuple[str, ...]:
        known = self._who.config.teams if self._who.config else {}
        for team in asked:
            self._who.require(Role.ADMIN, team=team)
            if team != EVERY and team not in known:
                raise BadRequest(f"there is no team {team!r}", suggest(team, known, "teams"))
        if not (teams := set(asked or self._who.teams(Role.ADMIN))):
            raise Forbidden(f"{self._who.name} is admin of no team")
        return (EVERY,) if EVERY in teams else tuple(sorted(teams))

    def _sponsors(self, token: Stored) -> Sponsors:
        """Whoever rotates a token takes it over."""
        own, itself = self._who.sponsors, (token.name, token.uid)
        line = tuple(takewhile(lambda each: each != itself, own.tokens))
        if len(line) > MAX_SPONSORS:
            reason = f"{self._who.name} descends from {MAX_SPONSORS} tokens, and can make no more"
            raise Forbidden(reason, "use a token nearer the first")
        return Sponsors(own.person, line)

    def _expiry(self, ttl: int | None, now: float) -> float:
        """Else a stolen token could renew itself for ever."""
        own = self._who.expires_at if self._who.kind == "program" else None
        if own is not None and ttl and now + ttl > own:
            left = format_duration(max(0, int(own - now)))
            raise Forbidden(f"a token can't outlive {self._who.name}, which has {left} left")
        return min(now + (ttl or DEFAULT_TTL), own or now + MAX_TTL)

    def _note(self, act: str, token: Stored) -> None:
        about = token.model_dump(mode="json", include={"name", "kind", "roles", "teams", "expires"})
        self._record(act, about | {"by": self._who.name})
