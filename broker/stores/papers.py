"""Small durable JSON documents, by kind and id."""

import secrets
from collections.abc import Callable, Mapping
from typing import Any

import orjson

from broker.stores.interface import Paper
from broker.stores.sql import Sql, is_storable
from policies.errors import ExeatError

MAX_NAME = 1024  # bytes in a kind or an id
MAX_BODY = 32 * 1024 * 1024  # a policy revision holds its bundle

_COLUMNS = "id, body, version, expires"
_LIVE = "(expires IS NULL OR expires > ?)"
_ONE = f"kind = ? AND id = ? AND {_LIVE}"
_LAST = "\U0010ffff"


class SqlPapers:
    def __init__(self, sql: Sql, clock: Callable[[], float]) -> None:
        self._sql = sql
        self._clock = clock

    def get(self, kind: str, id: str) -> Paper | None:
        if not _are_names(kind, id):
            return None
        query = f"SELECT {_COLUMNS} FROM papers WHERE {_ONE}"
        return next(map(_paper, self._sql.run(query, kind, id, self._clock())), None)

    def put(
        self,
        kind: str,
        id: str,
        body: Mapping[str, Any],
        *,
        expires: float | None = None,
        if_version: int | None = None,
    ) -> Paper | None:
        if not (kind and id and _are_names(kind, id)):
            raise ExeatError(f"{id[:80]!r} cannot be a name", f"use 1 to {MAX_NAME} bytes of text")
        # Random, so that one deleted and made again is not taken for the one that was read.
        new = _encoded(body), 1 + secrets.randbits(52), expires
        query = (
            "INSERT INTO papers (body, version, expires, kind, id) VALUES (?,?,?,?,?)"
            " ON CONFLICT (kind, id) DO UPDATE"
            " SET body = excluded.body, version = excluded.version, expires = excluded.expires"
        )
        conditions: tuple[float, ...] = ()
        if if_version == 0:
            query, conditions = f"{query} WHERE papers.expires <= ?", (self._clock(),)
        elif if_version is not None:
            query = "UPDATE papers SET body = ?, version = ?, expires = ?"
            query += f" WHERE {_ONE} AND version = ?"
            conditions = self._clock(), if_version
        written = self._sql.run(f"{query} RETURNING 1", *new, kind, id, *conditions)
        return _paper((id, *new)) if written else None

    def delete(self, kind: str, id: str, *, if_version: int | None = None) -> Paper | None:
        if not _are_names(kind, id):
            return None
        query = f"DELETE FROM papers WHERE {_ONE} AND version = coalesce(?, version)"
        rows = self._sql.run(f"{query} RETURNING {_COLUMNS}", kind, id, self._clock(), if_version)
        return next(map(_paper, rows), None)

    def list(
        self, kind: str, *, prefix: str = "", after: str = "", limit: int | None = None
    ) -> list[Paper]:
        if not _are_names(kind, prefix, after):
            return []
        rows = self._sql.run(
            f"SELECT {_COLUMNS} FROM papers WHERE kind = ? AND id > ? AND id >= ? AND id < ?"
            f" AND {_LIVE} ORDER BY id LIMIT ?",
            *(kind, after, prefix, prefix + _LAST, self._clock()),
            2**62 if limit is None else max(0, limit),
        )
        return [_paper(row) for row in rows]

    def prune(self) -> None:
        self._sql.run("DELETE FROM papers WHERE expires <= ?", self._clock())


def _are_names(*texts: str) -> bool:
    return all(is_storable(t) and _LAST not in t and len(t.encode()) <= MAX_NAME for t in texts)


def _encoded(body: Mapping[str, Any]) -> str:
    try:
        encoded = orjson.dumps(dict(body))
    except TypeError as error:
        raise ExeatError(f"the document cannot be stored as JSON: {error}") from None
    if len(encoded) > MAX_BODY:
        raise ExeatError(f"the document has {len(encoded):,} bytes", f"keep it to {MAX_BODY:,}")
    return encoded.decode()


def _paper(row: tuple[Any, ...]) -> Paper:
    return Paper(row[0], orjson.loads(row[1]), *row[2:])
