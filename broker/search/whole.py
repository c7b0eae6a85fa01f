"""One decision whole. Its chain comes from the journal itself, as the index keeps no links."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import orjson

from broker import keys
from broker.audit import CONTEXT, Record, microseconds, rfc3339
from broker.chains import MAX_DEPTH, link_id
from broker.proof.archive import Archive
from broker.proof.shelf import Entry
from broker.records import CLIPPED
from broker.search.terms import LinkSeen, Row, Whole

_UNREADABLE = (LookupError, TypeError, ValueError, AttributeError, OverflowError, OSError)
_PLACE = re.compile(r"(allow|deny)\[([0-9]{1,4})\]")


def whole(archive: Archive, row: Row, segment: int, context_at: int, at: int) -> Whole:
    entry = archive.segment(segment)
    context, decision = (_record(archive, entry, offset) for offset in (context_at, at))
    return Whole(
        row=row,
        links=_links(context.get("links"), row["detail"].get("rules")),
        segment=entry.name if entry else str(segment),
        offset=at,
        sidecar=entry.sidecar if entry else "",
        in_journal=_agrees(row, context, decision),
    )


def _record(archive: Archive, entry: Entry | None, offset: int) -> Record:
    with suppress(ValueError):
        record = orjson.loads(next(archive.lines(entry, offset), b"") if entry else b"")
        if isinstance(record, dict):
            return record
    return {}


def _agrees(row: Row, context: Record, decision: Record) -> bool:
    with suppress(*_UNREADABLE):
        request = ("protocol", "method", "host", "port", "path", "query", "count")
        told = {name: context[name] for name in CONTEXT}
        told |= {name: decision[name] for name in request if name in decision}
        told |= {"decision_id": decision["id"], "time": rfc3339(microseconds(decision["time"]))}
        told |= {"secrets": [each[0] for each in decision.get("secrets", ()) if each != CLIPPED]}
        told |= {"detail": decision.get("detail") or {}}
        if decision["code"]:
            told |= {"code": decision["code"], "decision": "deny"}
        return all(row[name] in (value, _without_nul(value)) for name, value in told.items())
    return False


def _without_nul(value: object) -> object:
    return value.replace("\0", r"\x00") if isinstance(value, str) else value


def _links(tokens: Any, places: Any) -> list[LinkSeen]:
    """As far as they can be read. They were verified before they were recorded."""
    links: list[LinkSeen] = []
    places = places if isinstance(places, list) else []
    with suppress(*_UNREADABLE):
        for depth, token in enumerate(tokens[:MAX_DEPTH]):
            claims = orjson.loads(keys.decode(token.split(".")[1]))
            grant = dict(claims["grant"])
            orjson.dumps(grant)  # refuses one that is nested too deeply to show
            place, rule = _matched(grant, places[depth : depth + 1])
            link = LinkSeen(
                agent="/".join([*(each.agent for each in links[-1:]), claims["sub"]]),
                id=link_id(token),
                expires_at=rfc3339(microseconds(claims["exp"])),
                place=place,
                rule=rule,
                grant=grant,
            )
            links.append(link)
    return links


def _matched(grant: Record, place: Sequence[object]) -> tuple[str | None, Record | None]:
    if not (place and (match := _PLACE.fullmatch(str(place[0])))):
        return None, None
    with suppress(*_UNREADABLE):
        return match[0], dict(grant[match[1]][int(match[2])])
    return match[0], None
