"""The stores' tables in PostgreSQL. See `docs/stores.md`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from broker.stores.postgres import Connection, Postgres
from broker.stores.sql import Run

MIGRATIONS = (
    """
    CREATE TABLE stamps (
        name text COLLATE "C" PRIMARY KEY, stamp text NOT NULL, previous text NOT NULL DEFAULT ''
    ) WITH (fillfactor = 50);
    INSERT INTO stamps VALUES ('revocations', md5(random()::text));
    CREATE TABLE ledger_cells (
        kind text COLLATE "C", root text COLLATE "C", name text COLLATE "C", value text NOT NULL,
        writer text, expires float8,
        PRIMARY KEY (kind, root, name)
    ) WITH (fillfactor = 70);
    CREATE INDEX open_leases ON ledger_cells (writer) WHERE writer IS NOT NULL;
    CREATE INDEX expiring_cells ON ledger_cells (expires) WHERE expires IS NOT NULL;
    CREATE TABLE ledger_forfeits (
        id text, meter text, writer text, issuer text, project text, path text,
        hour text NOT NULL, spent bigint NOT NULL, ceiling bigint NOT NULL,
        recorder text NOT NULL DEFAULT '', until float8 NOT NULL DEFAULT 0,
        PRIMARY KEY (id, meter, writer, issuer, project, path));
    CREATE TABLE writers (
        id text PRIMARY KEY, identity text NOT NULL, state text NOT NULL,
        registered float8 NOT NULL, seen float8 NOT NULL, ttl float8 NOT NULL,
        settled boolean NOT NULL DEFAULT FALSE
    ) WITH (fillfactor = 70);
    CREATE INDEX unsettled_writers ON writers (state) WHERE NOT settled;
    CREATE TABLE pulse (last float8 NOT NULL, steady_since float8 NOT NULL);
    INSERT INTO pulse VALUES (0, 0);
    CREATE TABLE revocations (
        issuer text, project text, kind text, subject text,
        agent text NOT NULL, time float8 NOT NULL, revoked_by text NOT NULL,
        PRIMARY KEY (issuer, project, kind, subject));
    CREATE TABLE papers (
        kind text COLLATE "C", id text COLLATE "C", body text NOT NULL,
        version bigint NOT NULL, expires float8,
        PRIMARY KEY (kind, id));
    CREATE INDEX expiring_papers ON papers (expires) WHERE expires IS NOT NULL
    """,
)


class Tables:
    """PostgreSQL as an `Sql`."""

    for_update = "FOR UPDATE"

    def __init__(self, postgres: Postgres) -> None:
        self._postgres = postgres

    def run(self, query: str, *values: object) -> list[tuple[Any, ...]]:
        with self._postgres.connection() as db:
            return _run(db, query, *values)

    @contextmanager
    def atomically(self, *, durable: bool = True) -> Iterator[Run]:
        with self._postgres.transaction() as db:
            if not durable:
                db.execute("SET LOCAL synchronous_commit = off")
            yield partial(_run, db)


def _run(db: Connection, query: str, *values: object) -> list[tuple[Any, ...]]:
    cursor = db.execute(query.replace("?", "%s"), values)
    return cursor.fetchall() if cursor.description else []
