"""A fleet's revocations. They work without Redis, since nothing may keep an agent running."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple

import orjson

from broker.approvals import RecordAct
from broker.revocations import Revocation
from broker.stores.answering import Answering
from broker.stores.errors import Unavailable
from broker.stores.fleet.redis import Redis
from broker.stores.fleet.stamps import Hashes, Turn, stamp_of, take_turns
from broker.stores.interface import Events
from broker.stores.postgres import Postgres
from broker.stores.revoking import Revoking

NAME = "revocations"
KEEP = 86400

_COLUMNS = "issuer, project, kind, subject, agent, time, revoked_by"


class FleetRevocations(Revoking):
    """The version is the list's stamp in PostgreSQL."""

    def __init__(
        self,
        postgres: Postgres,
        redis: Redis,
        approvals: Answering,
        events: Events,
        record: RecordAct,
        clock: Callable[[], float],
    ) -> None:
        super().__init__(approvals, events, record, clock)
        self._postgres = postgres
        self._redis = redis
        self._hashes = Hashes(redis, KEEP)

    def version(self) -> str:
        with self._postgres.connection() as db:
            return stamp_of(db, NAME)

    def _read(self) -> tuple[str, list[Revocation]]:
        version = self.version()
        if not self._redis.failing:  # one that hangs would delay the news by its time-out
            with suppress(Unavailable):
                [copy] = self._hashes.read([(NAME, version, ["list"])])
                if copy:
                    return version, [Revocation(*row) for row in orjson.loads(copy["list"])]
        with self._postgres.transaction() as db:
            db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
            version = stamp_of(db, NAME)
            query = f"SELECT {_COLUMNS} FROM revocations ORDER BY time, issuer, project, subject"
            rows = db.execute(query).fetchall()
        if not self._redis.failing:
            with suppress(Unavailable):
                listed = orjson.dumps(rows).decode()
                self._hashes.write([(Turn(NAME, "", version), {"list": listed})])
        return version, [Revocation(*row) for row in rows]

    def _add(self, new: Revocation) -> bool:
        query = f"INSERT INTO revocations ({_COLUMNS}) VALUES (%s,%s,%s,%s,%s,%s,%s)"
        return self._change(f"{query} ON CONFLICT DO NOTHING", astuple(new))

    def _remove(self, old: Revocation) -> None:
        query = "DELETE FROM revocations WHERE (issuer, project, kind, subject) = (%s,%s,%s,%s)"
        self._change(query, astuple(old)[:4])

    def _change(self, query: str, values: tuple[object, ...]) -> bool:
        with self._postgres.transaction() as db:
            if changed := db.execute(query, values).rowcount:
                take_turns(db, [NAME])
            return bool(changed)
