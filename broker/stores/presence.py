"""Remote writers: whose each is, and whether it still beats."""

import secrets
from collections.abc import Callable

from broker.stores.errors import Lapsed
from broker.stores.interface import Presence
from broker.stores.sql import Sql, is_storable
from policies.errors import ExeatError

MAX_TTL = 7 * 86400
MAX_IDENTITY = 1024
OUTAGE = 5.0  # seconds without a look for the silent, after which everybody's time starts anew

_COLUMNS = "id, identity, state, registered, seen, ttl"
_ALIVE = "NOT settled AND state = 'alive'"


class SqlWriters:
    """Ending a writer locks its row, so it waits for the renewals that found it alive."""

    def __init__(
        self,
        sql: Sql,
        clock: Callable[[], float],
        on_register: Callable[[str], object] = lambda writer: None,
    ) -> None:
        self._sql = sql
        self._clock = clock
        self._on_register = on_register

    def register(self, identity: str, ttl: float = 60) -> Presence:
        if not (0 < len(identity) <= MAX_IDENTITY and is_storable(identity)):
            raise ExeatError(f"{identity[:80]!r} cannot be a sidecar's identity")
        if not 0 < ttl <= MAX_TTL:
            raise ExeatError(f"a sidecar cannot be waited for {ttl} s", "choose up to 7 days")
        now = self._clock()
        new = Presence(secrets.token_hex(8), identity, "alive", now, now, ttl)
        with self._sql.atomically() as run:
            run(f"INSERT INTO writers ({_COLUMNS}) VALUES (?,?,?,?,?,?)", *new)
            self._on_register(new.id)
        return new

    def get(self, writer: str) -> Presence | None:
        query = f"SELECT {_COLUMNS} FROM writers WHERE id = ?"
        rows = self._sql.run(query, writer) if is_storable(writer) else []
        return Presence(*rows[0]) if rows else None

    def heartbeat(self, writer: str, identity: str) -> None:
        query = (
            f"UPDATE writers SET seen = ? WHERE id = ? AND identity = ? AND {_ALIVE} RETURNING 1"
        )
        with self._sql.atomically(durable=False) as run:
            if not (is_storable(writer + identity) and run(query, self._clock(), writer, identity)):
                raise Lapsed

    def leave(self, writer: str, identity: str) -> None:
        if is_storable(writer + identity):
            self._end("left", "id = ? AND identity = ?", writer, identity)

    def alive(self) -> list[Presence]:
        query = f"SELECT {_COLUMNS} FROM writers WHERE {_ALIVE} ORDER BY registered, id"
        return [Presence(*row) for row in self._sql.run(query)]

    def lapse(self) -> list[str]:
        with self._sql.atomically(durable=False) as run:
            [(last, since)] = run(f"SELECT last, steady_since FROM pulse {self._sql.for_update}")
            now = self._clock()
            # Nobody can beat while the broker is down. A clock that is far off counts the same.
            since = now if abs(now - last) > OUTAGE else since
            run("UPDATE pulse SET last = ?, steady_since = ?", now, since)
        return self._end("lapsed", "seen + ttl < ? AND ttl < ?", now, now - since)

    def unsettled(self) -> list[str]:
        """Those that have ended, and whose leases may still be open."""
        query = "SELECT id FROM writers WHERE NOT settled AND state IN ('lapsed', 'left')"
        return [writer for (writer,) in self._sql.run(query)]

    def settled(self, writers: list[str]) -> None:
        for writer in writers:
            self._sql.run("UPDATE writers SET settled = TRUE WHERE id = ?", writer)

    def _end(self, state: str, where: str, *values: object) -> list[str]:
        chosen = f"SELECT id FROM writers WHERE {_ALIVE} AND {where} ORDER BY id"
        query = f"UPDATE writers SET state = ? WHERE id IN ({chosen} {self._sql.for_update})"
        with self._sql.atomically() as run:
            return [writer for (writer,) in run(f"{query} RETURNING id", state, *values)]
