"""How a Redis that has lost or gone back on anything is found out.

A hash in Redis carries a random stamp, which every change replaces. PostgreSQL keeps the stamp too,
in the transaction that makes the change last, and the lock on that row is the turn to change it.
A hash with any other stamp is never read. So it is all the same whether Redis was emptied, went
back to a snapshot, failed over to a replica that lagged, or ran ahead of a commit that failed.
"""

import hashlib
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import orjson

from broker.stores.fleet.redis import PREFIX, Redis
from broker.stores.postgres import Connection
from policies.errors import Code

# Values cross Lua only as text: its numbers are doubles, which would round a large count.
_READ = """
if redis.call('HGET', KEYS[1], 'stamp') ~= ARGV[1] then return '{}' end
if ARGV[2] == 'null' then
    local all, found = redis.call('HGETALL', KEYS[1]), {}
    for i = 1, #all, 2 do found[all[i]] = all[i + 1] end
    found.stamp = nil
    return cjson.encode(found)
end
local found = {}
for _, field in ipairs(cjson.decode(ARGV[2])) do
    found[field] = redis.call('HGET', KEYS[1], field) or nil
end
return cjson.encode(found)
"""
# The stamp goes first: if the script then fails, so does the transaction that would vouch for it.
_WRITE = """
if redis.call('HGET', KEYS[1], 'stamp') ~= ARGV[1] then redis.call('UNLINK', KEYS[1]) end
redis.call('HSET', KEYS[1], 'stamp', ARGV[2])
for field, value in pairs(cjson.decode(ARGV[4])) do
    if value == cjson.null then redis.call('HDEL', KEYS[1], field)
    else redis.call('HSET', KEYS[1], field, value) end
end
redis.call('EXPIRE', KEYS[1], ARGV[3])
"""


class Turn(NamedTuple):
    """The right to change one hash, until the transaction ends."""

    name: str
    before: str
    after: str


def take_turns(db: Connection, names: Iterable[str], era: str = "") -> dict[str, Turn]:
    """Waits for them, in one order so that replicas can't deadlock. A new `era` empties a hash."""
    after = f"{era}.{secrets.token_hex(12)}"
    rows = db.execute(
        "INSERT INTO stamps (name, stamp)"
        " SELECT name, %s FROM unnest(%s::text[]) AS name ORDER BY name"
        " ON CONFLICT (name) DO UPDATE SET previous = stamps.stamp, stamp = excluded.stamp"
        " RETURNING name, previous",
        (after, list(set(names))),
    )
    return {name: Turn(name, was if was.startswith(f"{era}.") else "", after) for name, was in rows}


def stamp_of(db: Connection, name: str, *, wait: bool = False) -> str:
    """With `wait`, after any change that is under way, and holding off the next."""
    query = f"SELECT stamp FROM stamps WHERE name = %s {'FOR SHARE' if wait else ''}"
    (stamp,) = db.execute(query, (name,)).fetchone() or ("",)
    return str(stamp)


def key_of(name: str) -> str:
    """Its hash tag puts all of a root account on one server. Agents' names don't choose it."""
    return f"{PREFIX}:{{{hashlib.sha256(name.encode()).hexdigest()[:32]}}}"


class Hashes:
    """Each call is one round trip, and one atomic script for each hash."""

    def __init__(self, redis: Redis, keep: int, code: Code = Code.LEDGER_FAILED) -> None:
        self._redis = redis
        self._keep = keep  # seconds after its last change
        self._code = code

    def read(self, asked: Iterable[tuple[str, str, Sequence[str] | None]]) -> list[dict[str, str]]:
        """For each name, stamp and fields (None is all): those that a hash with that stamp has."""
        calls = [(key_of(name), stamp, orjson.dumps(fields)) for name, stamp, fields in asked]
        return [orjson.loads(found) for found in self._run(_READ, calls)]

    def bears(self, name: str, stamp: str) -> bool:
        return bool(self.read([(name, stamp, ["stamp"])])[0])

    def write(self, changes: Iterable[tuple[Turn, Mapping[str, str | None]]]) -> None:
        """Before the commit. None removes a field."""
        calls = [
            (key_of(turn.name), turn.before, turn.after, self._keep, orjson.dumps(fields))
            for turn, fields in changes
        ]
        self._run(_WRITE, calls)

    def _run(self, script: str, calls: Sequence[tuple[object, ...]]) -> list[Any]:
        if not calls:
            return []
        with self._redis.client(self._code) as client, client.pipeline(transaction=False) as pipe:
            for call in calls:
                pipe.eval(script, 1, *call)  # not by its digest, which a restart forgets
            return list(pipe.execute())
