"""What a collector has still to take. Every function blocks."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Literal, NamedTuple

from broker.proof.archive import Archive
from broker.proof.shelf import Entry
from broker.search.findings import Past, past_of
from broker.search.followers import Follower, has_taken, waiting
from broker.search.log import Log
from exeat.outlets.events import Event
from exeat.outlets.places import Found, Place

DAY = 86_400
MAX_RUNS = 200  # of segments that are passed over after a rebuild; the longest count

type Followed = Literal["requests", "acts"]
FOLLOWED: tuple[Followed, ...] = ("requests", "acts")


class Lag(NamedTuple):
    records: int
    seconds: float  # since the first of them ended


def next_events(log: Log, place: Place, kind: Followed, limit: int) -> tuple[list[Event], str]:
    """And the cursor to keep once they are delivered."""
    follow = log.follow if kind == "requests" else log.follow_acts
    cursor, without = place.cursors.get(kind), _done(log.archive, place)
    page = follow(place.scope, cursor=cursor, limit=limit, without=without)
    return [Event(kind, row) for row in page.rows], page.cursor or ""


def new_findings(
    log: Log, place: Place, found: Found, past: Past | None
) -> tuple[list[Event], Found, Past]:
    """Each UTC day is asked about by itself, as a finding's first request depends on the span.

    Give back the `Past` that it returns, and all before yesterday is read only once a day.
    """
    today = time.time() // DAY * DAY
    if past is None or past.until != today - DAY:
        past = log.read(partial(past_of, scope=place.scope, until=today - DAY))
    spans = [(found.since, today - DAY), (today - DAY, today), (today, None)]
    events, recent = [], set()
    for since, until in (span for span in spans if span[1] is None or span[0] < span[1]):
        known = past if since >= past.until else None
        its = [
            Event("findings", asdict(it)) for it in log.findings(place.scope, since, until, known)
        ]
        events += [event for event in reversed(its) if event.id not in found.sent]
        if since >= today - DAY:
            recent |= {event.id for event in its}
    return events, Found(since=today - DAY, sent=recent), past


def lag(log: Log, place: Place) -> Lag:
    records, first = log.read(partial(waiting, follower=_follower(log.archive, place)))
    return Lag(records, 0 if first is None else max(0, time.time() - first))


def awaits(log: Log, place: Place, entry: Entry) -> bool:
    """Whether the segment holds anything that the collector has not been sent."""
    follower = _follower(log.archive, place)
    return not (
        follower.passes_over(entry.number) or log.read(lambda db: has_taken(db, follower, entry))
    )


def tally(log: Log, place: Place) -> dict[str, object]:
    """The place's `done` and `anchor`, as they are now."""
    follower, runs = _follower(log.archive, place), list[tuple[int, int]]()
    anchor = "", 0
    for entry in _unchanging(log, follower):
        first = runs.pop()[0] if runs and runs[-1][1] == entry.number - 1 else entry.number
        runs.append((first, entry.number))
        anchor = entry.writer, entry.size
    longest = sorted(runs[:-1], key=lambda run: run[0] - run[1])[: MAX_RUNS - 1]
    return {"done": sorted(longest) + runs[-1:], "anchor": anchor}


def _unchanging(log: Log, follower: Follower) -> Iterator[Entry]:
    for entry in log.archive.segments():
        if entry.state != "open" and (
            entry.state == "pruned"
            or follower.passes_over(entry.number)
            or log.read(partial(has_taken, follower=follower, entry=entry, for_good=True))
        ):
            yield entry


def _follower(archive: Archive, place: Place) -> Follower:
    cursors = {kind: place.cursors.get(kind) for kind in FOLLOWED if kind in place.send}
    return Follower(place.scope, cursors, _done(archive, place))


def _done(archive: Archive, place: Place) -> list[tuple[int, int]]:
    last = archive.segment(place.done[-1][1]) if place.done else None
    same = last and last.state != "open" and (last.writer, last.size) == place.anchor
    return place.done if same else []
