"""The ledger set against the log: what each account was charged, and what accounts for it.

A lease that was settled was charged what its requests' outcomes say. One that is open or was
forfeited is charged what it reported, and its forfeit, in place of those outcomes.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import orjson

from broker.audit import Record
from broker.leases import hour_of
from broker.proof.archive import Archive
from broker.scope import Scope
from broker.search.conditions import of_requests
from broker.search.log import ALL, Log
from broker.search.schema import Session
from broker.stores.interface import Books, Ledger

METERS = ("bytes", "bytes_sent")
PAUSES = (0.5, 1.0, 2.0)  # before each further look, for records that are on their way
HOURS_KEPT_DAYS = 30  # a fleet's ledger forgets older hours

_HOUR = "2026-03-01T14"

type _Key = tuple[str, str, str, str]  # issuer, project, path and meter


@dataclass(frozen=True, slots=True, kw_only=True)
class Reckoning:
    """Of an account and all below it, over all time: `ledger` is the sum of the four after it."""

    agent: str
    project: str
    issuer: str
    meter: str
    agrees: bool
    ledger: int
    logged: int
    forfeited: int
    unsettled: int  # reported by open or forfeited leases, less what their requests have logged
    difference: int  # what nothing accounts for
    margin: int  # how much of a difference could hide where leases can't be told apart
    reserved: int  # in open blocks, and not yet charged
    unknown: int  # requests with no outcome
    uneven: list[str]  # the ledger's windows that are not the sum of the shorter ones in them


class _Held(NamedTuple):
    """A lease that is open or was forfeited."""

    key: _Key
    writer: str
    reported: int
    forfeited: int = 0
    block: int = 0
    ended: float = float("inf")


class _Logged(NamedTuple):
    amount: int = 0
    sittings: int = 0  # each chain in each sandbox may have had a lease of its own
    unknown: int = 0
    last: float = 0


@dataclass(slots=True)
class _Story:
    """What the log says."""

    logged: dict[_Key, dict[str, _Logged]] = field(default_factory=lambda: defaultdict(dict))
    forfeits: dict[tuple[str, str], _Held] = field(default_factory=dict)


_PRUNED = ""  # in place of a writer: a prune's totals don't say whose they were


def reconcile(
    log: Log, scope: Scope, ledger: Ledger, pauses: tuple[float, ...] = PAUSES
) -> list[Reckoning]:
    """Sidecars may be running: the log is read between two looks at the ledger."""
    for pause in (*pauses, None):
        before = ledger.books(scope)
        log.refresh()
        story = log.read(lambda db: _story(db, scope))
        after = ledger.books(scope, windows=True)
        uneven = _uneven(after, time.time())
        early, late = (_sums(log.archive, story, each) for each in (before, after))
        keys = sorted(late.keys() | uneven, key=lambda key: (*key[:2], key[2].split("/"), key[3]))
        reckonings = [
            _reckoning(key, early[key], late[key], uneven[key])
            for key in keys
            if key[3] in METERS and scope.covers(*key[:3])
        ]
        if pause is None or not any(each.difference for each in reckonings):
            break
        time.sleep(pause)
    return reckonings


def _reckoning(key: _Key, early: Counter[str], late: Counter[str], uneven: list[str]) -> Reckoning:
    short = late["ledger"] - late["least"]
    over = early["ledger"] - early["least"] - early["margin"]
    difference = short if short < 0 else max(0, over)
    return Reckoning(
        agent=key[2],
        project=key[1],
        issuer=key[0],
        meter=key[3],
        agrees=not (difference or uneven),
        ledger=late["ledger"],
        logged=late["logged"],
        forfeited=late["forfeited"],
        unsettled=late["ledger"] - late["logged"] - late["forfeited"] - difference,
        difference=difference,
        margin=late["margin"],
        reserved=late["reserved"],
        unknown=late["unknown"],
        uneven=uneven,
    )


def _uneven(books: Books, now: float) -> dict[_Key, list[str]]:
    """A cap binds in one window, so an edit of that alone would give budget back."""
    excess: Counter[tuple[_Key, str]] = Counter()
    for issuer, project, path, meter, used, window in books.totals:
        key = issuer, project, path, meter
        if len(window) < len(_HOUR):
            excess[key, window] += used
        if window != "total":
            excess[key, window[:-3] if len(window) > len("2026-03") else "total"] -= used
    oldest = hour_of(now - HOURS_KEPT_DAYS * 86400)
    uneven = defaultdict(list)
    for (key, window), amount in sorted(excess.items()):
        if amount and not (len(window) == len("2026-03-01") and window < oldest):
            uneven[key].append(window)
    return uneven


def _sums(archive: Archive, story: _Story, books: Books) -> dict[_Key, Counter[str]]:
    held = dict(story.forfeits)
    for leases, kind in ((books.forfeits, "forfeited"), (books.leases, "block")):
        for lease in leases:
            key = lease.issuer, lease.project, lease.path, lease.meter
            rest = {kind: lease.ceiling - lease.spent}
            held[lease.id, lease.meter] = _Held(key, lease.writer, lease.spent, **rest)
    by_writer: dict[_Key, dict[str, list[_Held]]] = defaultdict(lambda: defaultdict(list))
    for each in held.values():
        if each.key[3] in METERS:
            by_writer[each.key][each.writer].append(each)

    sums: dict[_Key, Counter[str]] = defaultdict(Counter)
    for key in {*story.logged, *by_writer}:
        own = _own(archive, story.logged.get(key, {}), by_writer[key])
        names = key[2].split("/")
        for depth in range(len(names)):
            sums[key[0], key[1], "/".join(names[: depth + 1]), key[3]].update(own)
    for issuer, project, path, meter, used, window in books.totals:
        if window == "total":
            sums[issuer, project, path, meter]["ledger"] = used
    return sums


def _own(
    archive: Archive, logged: dict[str, _Logged], held: dict[str, list[_Held]]
) -> Counter[str]:
    """For one agent alone. The ledger should hold `least`, or up to `margin` more."""
    own = Counter[str]()
    own["least"] = own["logged"] = sum(each.amount for each in logged.values())
    own["unknown"] = sum(each.unknown for each in logged.values())
    for writer, leases in held.items():
        forfeited, block = (sum(each.forfeited for each in leases), sum(e.block for e in leases))
        charged = forfeited + sum(each.reported for each in leases)
        its = logged.get(writer, _Logged())
        states = {entry.state for entry in archive.shelf.entries(0, writer)}
        if not states:  # a sidecar that was cut off has joined anew, and kept its journal
            candidates, certain = own["logged"], False
        elif "pruned" in states:
            candidates, certain = its.amount + logged.get(_PRUNED, _Logged()).amount, False
        else:
            went_on = its.last > max(each.ended for each in leases)
            candidates, certain = its.amount, its.sittings <= len(leases) and not went_on
        replaced = min(candidates, charged + block)
        own.update(least=charged - replaced, forfeited=forfeited, reserved=block)
        own.update(margin=0 if certain else replaced)
    return own


def _story(db: Session, scope: Scope) -> _Story:
    story = _Story()
    sql, values = of_requests(scope, ALL)
    for issuer, project, path, writer, sent, received, sittings, unknown, last in db.stream(
        "SELECT c.issuer, c.project, c.agent, c.writer, total(g.sent), total(g.received),"
        " count(DISTINCT c.chain || c.sandbox), total(g.lost), max(g.latest) FROM"
        " (SELECT r.context, total(coalesce(r.sent, 0)) AS sent, max(r.time) AS latest,"
        " total(coalesce(r.received, 0)) AS received,"
        " total(CASE WHEN r.outcome = 'unknown' THEN 1 ELSE 0 END) AS lost"
        f" FROM search_requests r WHERE {sql} AND r.host <> 'exeat.internal'"
        " AND (r.outcome <> 'refused' OR r.sent + r.received > 0) GROUP BY r.context) g"
        " CROSS JOIN search_contexts c WHERE c.seq = g.context GROUP BY 1, 2, 3, 4",
        values,
    ):
        for meter, amount in zip(METERS, (int(sent) + int(received), int(sent)), strict=True):
            told = _Logged(amount, sittings, int(unknown), last / 1e6)
            story.logged[issuer, project, path, meter][writer] = told
    for record in _acts(db):
        for forfeit in record["forfeits"] if record["type"] == "prune" else [record]:
            _add_forfeit(story, forfeit)
        for account in record.get("accounts", ()):
            _add_pruned(story, account)
    return story


def _acts(db: Session) -> Iterator[Record]:
    """Only the broker's own: a sidecar could otherwise explain away any difference."""
    names = ("type", "time", "issuer", "project", "agent")
    for act, when, *account, detail in db.stream(
        "SELECT act, time, issuer, project, agent, detail FROM search_acts"
        " WHERE act IN ('forfeit', 'prune') AND sidecar = ''"
    ):
        yield dict(zip(names, (act, when / 1e6, *account), strict=True)) | orjson.loads(detail)


def _add_forfeit(story: _Story, record: Record) -> None:
    key = record["issuer"], record["project"], record["agent"], record["meter"]
    held = _Held(key, record["writer"], record["reported"], record["forfeited"])
    story.forfeits.setdefault(
        (record["lease"], record["meter"]), held._replace(ended=record.get("time", 0))
    )


def _add_pruned(story: _Story, account: Record) -> None:
    amounts = account["sent"] + account["received"], account["sent"]
    for meter, amount in zip(METERS, amounts, strict=True):
        writers = story.logged[account["issuer"], account["project"], account["agent"], meter]
        old = writers.get(_PRUNED, _Logged())
        writers[_PRUNED] = _Logged(old.amount + amount, unknown=old.unknown + account["unknown"])
