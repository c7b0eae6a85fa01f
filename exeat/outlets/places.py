"""How far each collector has come, and what it would not take. Both are kept in the stores."""

import json
from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import Literal

import orjson
from pydantic import BaseModel, ValidationError

from broker.scope import Scope
from broker.stores.interface import Paper, Papers
from exeat.config import Config
from exeat.outlets.config import Kind
from exeat.outlets.events import Event
from policies.errors import ExeatError

MAX_ASIDE_BATCHES = 1000
MAX_ASIDE_RECORDS = 20_000

_PLACE, _ASIDE, _FOUND = "collector", "collector-aside", "collector-findings"


class Place(BaseModel):
    v: Literal[1] = 1
    project: str | None = None  # None is every project
    send: tuple[Kind, ...] = ()
    cursors: dict[Kind, str] = {}
    done: list[tuple[int, int]] = []
    """Runs of sealed segments that it has whole. Unlike cursors, they outlast the index."""
    anchor: tuple[str, int] = ("", 0)
    """The writer and size of the last of those. A log restored from a backup reuses numbers."""
    aside: dict[str, int] = {}
    """The batches that it rejected, and how many records each has."""
    problem: str = ""

    @property
    def scope(self) -> Scope:
        return Scope(self.project)


class Found(BaseModel):
    """The findings that it has been sent, of those since a midnight."""

    v: Literal[1] = 1
    since: float = 0
    sent: set[str] = set()


class Bookmark:
    """One collector's papers. Every method blocks."""

    def __init__(self, papers: Papers, config: Config, name: str) -> None:
        self.key = name if "/" in name else f"{config.project}/{name}"
        self.papers = papers
        collector = config.collectors.get(name)
        self._settings = {
            # One machine's log holds other projects too, which are not this collector's to see.
            "project": None if config.stores.postgres else config.project,
            "send": collector.send if collector else (),
        }

    def read(self) -> Place:
        return self._place(self.papers.get(_PLACE, self.key))

    def update(self, change: Callable[[Place], dict[str, object]]) -> Place:
        while True:
            paper = self.papers.get(_PLACE, self.key)
            place = self._place(paper)
            place = place.model_copy(update=change(place))
            body, version = place.model_dump(mode="json"), paper.version if paper else 0
            if (paper and paper.body == body) or self.papers.put(
                _PLACE, self.key, body, if_version=version
            ):
                return place

    def advance(self, kind: Kind, cursor: str) -> None:
        self.update(lambda place: {"cursors": place.cursors | {kind: cursor}})

    def set_aside(self, events: Sequence[Event]) -> bool:
        """False if there is no room. A copy is kept, so that the log's can be pruned."""
        name = sha256("\n".join(event.id for event in events).encode()).hexdigest()[:24]
        aside = self.read().aside | {name: len(events)}
        if len(aside) > MAX_ASIDE_BATCHES or sum(aside.values()) > MAX_ASIDE_RECORDS:
            return False
        copies = [orjson.dumps(list(event)).decode() for event in events]
        self.papers.put(_ASIDE, f"{self.key}/{name}", {"v": 1, "events": copies})
        self.update(lambda place: {"aside": place.aside | {name: len(events)}})
        return True

    def aside(self, name: str) -> list[Event]:
        paper = self.papers.get(_ASIDE, f"{self.key}/{name}")
        return [Event(*json.loads(each)) for each in paper.body["events"]] if paper else []

    def drop_aside(self, name: str) -> None:
        self.update(lambda place: {"aside": {k: n for k, n in place.aside.items() if k != name}})
        self.papers.delete(_ASIDE, f"{self.key}/{name}")

    def found(self) -> Found:
        paper = self.papers.get(_FOUND, self.key)
        return Found.model_validate(paper.body) if paper else Found()

    def note_found(self, found: Found) -> None:
        self.papers.put(_FOUND, self.key, found.model_dump(mode="json"))

    def forget(self) -> bool:
        while papers := self.papers.list(_ASIDE, prefix=f"{self.key}/", limit=20):
            for paper in papers:
                self.papers.delete(_ASIDE, paper.id)
        self.papers.delete(_FOUND, self.key)
        return self.papers.delete(_PLACE, self.key) is not None

    def _place(self, paper: Paper | None) -> Place:
        place = _parsed(paper) if paper else Place()
        if self._settings["send"] and not set(self._settings["send"]) <= set(place.send):
            place = place.model_copy(update={"done": []})  # it has none of the new kind
        return place.model_copy(update=self._settings)


def stored_places(papers: Papers) -> dict[str, Place]:
    """By `PROJECT/NAME`."""
    return {paper.id: _parsed(paper) for paper in papers.list(_PLACE)}


def _parsed(paper: Paper) -> Place:
    try:
        return Place.model_validate(paper.body)
    except ValidationError:
        reason = f"the place of the collector {paper.id} is in a format that this exeat can't read"
        raise ExeatError(reason, "upgrade exeat") from None
