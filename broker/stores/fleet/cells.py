"""The ledger's cells in one transaction: read from Redis or else PostgreSQL, and saved to both.

A root's hash holds some of its cells as they were at its stamp, and says so of an empty one too.
So a hash that was dropped is rebuilt a cell at a time, and nothing waits for all of it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import orjson

from broker.stores.fleet.sheet import Sheet, tags_of
from broker.stores.fleet.stamps import Hashes, Turn
from broker.stores.postgres import Connection

_EMPTY = "{}"
# The lateral join keeps to the index, however out of date the planner's figures are.
_LOAD = """
    SELECT asked.root, asked.kind, asked.name, found.value
    FROM json_to_recordset(%s::json) AS asked (kind text, root text, name text),
    LATERAL (SELECT value FROM ledger_cells AS c
        WHERE (c.kind, c.root, c.name) = (asked.kind, asked.root, asked.name) LIMIT 1) AS found
"""
_SAVE = """
    INSERT INTO ledger_cells SELECT * FROM json_to_recordset(%s::json)
        AS new (kind text, root text, name text, value text, writer text, expires float8)
    ON CONFLICT (kind, root, name) DO UPDATE
    SET value = excluded.value, writer = excluded.writer, expires = excluded.expires
"""


class Cells:
    def __init__(self, db: Connection, hashes: Hashes, stamps: Mapping[str, str]) -> None:
        """A root that has no stamp here is read from PostgreSQL alone."""
        self.sheets: dict[str, Sheet] = defaultdict(Sheet)
        self._db = db
        self._hashes = hashes
        self._stamps = stamps
        self._loaded: dict[tuple[str, str], str] = {}  # by root and field
        self._missed: set[tuple[str, str]] = set()

    def load(self, wanted: Iterable[tuple[str, str]]) -> None:
        """Each is a root and a field."""
        values = dict.fromkeys((key for key in wanted if key not in self._loaded), _EMPTY)
        by_root = defaultdict(list)
        for root, field in values:
            if root in self._stamps:
                by_root[root].append(field)
        missed = set(values)
        asked = [(root, self._stamps[root], fields) for root, fields in by_root.items()]
        for root, found in zip(by_root, self._hashes.read(asked), strict=True):
            for field, value in found.items():
                values[root, field] = value
                missed.remove((root, field))
        if missed:
            keys = orjson.dumps([_key(*key) for key in missed]).decode()
            for root, kind, name, value in self._db.execute(_LOAD, (keys,)):
                values[root, f"{kind} {name}"] = value
        for (root, field), value in values.items():
            self.sheets[root].cells[field] = orjson.loads(value)
        self._loaded |= values
        self._missed |= missed

    def save(self, turns: Mapping[str, Turn]) -> None:
        rows = []
        fields: dict[str, dict[str, str]] = {root: {} for root in turns}
        for (root, field), was in self._loaded.items():
            cell = self.sheets[root].cells[field]
            value = orjson.dumps(cell, option=orjson.OPT_SORT_KEYS).decode()
            if value != was:
                writer, expires = tags_of(field, cell)
                row = {"value": value, "writer": writer, "expires": expires}
                rows.append({**_key(root, field), **row})
            if value != was or (root, field) in self._missed:
                fields[root][field] = value
        if rows:
            self._db.execute(_SAVE, (orjson.dumps(rows).decode(),))
        self._hashes.write((turn, fields[root]) for root, turn in turns.items())


def _key(root: str, field: str) -> dict[str, str]:
    kind, _, name = field.partition(" ")
    return {"kind": kind, "root": root, "name": name}
